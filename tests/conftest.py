import os
from contextlib import nullcontext

os.environ.update(SPEEDTUNE_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", OTEL_SDK_DISABLED="true")

import pytest

from speedtune.measure import lab
from speedtune.search import finals, tuning
from speedtune.testing.pictures import write_numbered


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a store and a cache of its own."""
    monkeypatch.setenv("SPEEDTUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def warm_host():
    with lab.start_host() as host:
        yield host


@pytest.fixture
def quick_start(warm_host, monkeypatch):
    """Searches fork their first process from one that has imported torch already, wait for no other test, and
    have short finals. The tests of the finals and of the commands do without this.
    """
    monkeypatch.setattr(lab, "start_host", warm_host.fork)
    monkeypatch.setattr(tuning, "exclusive_turn", lambda key: nullcontext())
    monkeypatch.setattr(finals, "ROUNDS", 2)


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("pictures"))
