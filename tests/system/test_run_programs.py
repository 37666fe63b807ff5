"""The programs of programs.py, with Python and with the command."""

import programs
import pytest
from oracle import assert_same_result, both_ways

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(photos, tmp_path_factory):
    return both_ways(tmp_path_factory.mktemp("programs"), programs.__file__, photos)[:2]


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_it_sees_what_it_sees_under_python(folders, name):
    stock, ours = folders
    assert (stock / f"{name}.pickle").exists(), (stock / f"{name}.log").read_text()
    ((seen, _),) = assert_same_result(
        stock, ours, (ours / f"{name}.log").read_text(), {"decode", "resize", "hits"}, name
    )
    assert "Error'" not in repr(seen)
