import gc
import importlib.util
import itertools
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid

os.environ.update(SPEEDTUNE_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", OTEL_SDK_DISABLED="true")
os.environ.update(HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", NO_ALBUMENTATIONS_UPDATE="1")
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="PASSIVE")  # idle threads would spin on the cores

import pytest
import servers
from forking import settle_heap
from helpers import FULL_MATRIX, needs
from oracle import write_photos
from searching import full_finals, lent_hosts, new_interpreter, no_trials, real_clock, short_searches, warm_host  # noqa: F401

from speedtune.cli import main
from speedtune.engines import kit
from speedtune.fastpath import cached_calls
from speedtune.regions import finding
from speedtune.testing.pictures import write_numbered

multiprocessing.set_start_method("fork", force=True)  # which the tests' plain loaders need, from Python 3.14 on
gc.set_threshold(100_000)  # a quarter of the imports' time goes to collections otherwise
finding._LIBRARIES.add("observing")  # whose own regions must not count as a test's

FORKING = ("test_run_", "test_own_code")

NEED_MORE_THAN_THE_BASE = (
    *("dashboard", "frameworks", "notebook", "own_dataset_search", "report", "run_frameworks", "postgres", "s3"),
    *(
        "examples",
        "arrow_types",
        "parquet",
        "label_tables",
        "zarr",
        "downloads",
        "shared_prepare",
        "readers",
        "adapters",
    ),
    *("audio_calls", "table_calls", "processors", "detection", "regions", "run_random_regions"),
    *("split_classes", "video", "volumes", "structure"),
)
collect_ignore_glob = [f"*/test_{name}.py" for name in NEED_MORE_THAN_THE_BASE if os.environ.get("BASE_INSTALL")]


def turn_of(item):
    """Forks take three times as long once Deep Lake is loaded, and longer with each library. So those come last."""
    if item.get_closest_marker("last") or re.search(r"lake|ffcv", item.nodeid, re.IGNORECASE):
        return 2
    return int(not item.path.stem.startswith(FORKING))


def is_further(item):
    """A class's `further` is a pattern for the names of inherited tests, which cannot be marked."""
    return item.get_closest_marker("matrix") or (
        hasattr(item.cls, "further") and re.search(item.cls.further, item.name)
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not FULL_MATRIX:
        config.hook.pytest_deselected(items=list(filter(is_further, items)))
        items[:] = itertools.filterfalse(is_further, items)
    items.sort(key=turn_of)
    for item in items:  # which keeps together the tests that share a fixture
        item.add_marker(pytest.mark.xdist_group(f"{item.parent.name}-{turn_of(item)}"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a store and a cache of its own."""
    monkeypatch.setenv("SPEEDTUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True, scope="class")
def settled_heap(request):
    """Anew after each large import."""
    if len(sys.modules) > getattr(request.session, "modules", 0) + 200:
        request.session.modules = len(sys.modules)
        settle_heap()


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def kernels():
    """A job would compile them as it runs, and so use them only after a while."""
    subprocess.run([sys.executable, "-m", "speedtune.adapters.make_kit"], check=True)
    assert kit.available(looks_now=True)


@pytest.fixture
def every_result_is_worth_storing(monkeypatch):
    """The clock no longer decides what the call cache stores."""
    for name in ("_LEAST_GAIN", "_LEAST_GAIN_ON_A_GUESS", "_LONGEST_REST"):
        monkeypatch.setattr(cached_calls, name, 0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory, kernels):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process, which has torch imported already."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["speedtune", *map(str, arguments)])
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            handle = signal.signal
            patch.setattr("signal.signal", lambda number, handler: number == signal.SIGTERM or handle(number, handler))
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No browser. Run: sudo apt-get install chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--disable-quic"])
        yield browser.new_page(viewport={"width": 1200, "height": 1200})
        browser.close()


@pytest.fixture(scope="session")
def minio():
    needs(importlib.util.find_spec("boto3") and servers.minio_program(), "boto3 and minio are needed")
    with servers.minio() as port:
        yield port


@pytest.fixture
def point_at(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    return lambda port: [monkeypatch.setenv(*pair) for pair in servers.aws_variables(port).items()]


@pytest.fixture
def bucket(minio, point_at):
    import boto3

    point_at(minio)
    boto3.Session().client("s3").create_bucket(Bucket=(name := uuid.uuid4().hex))
    return f"s3://{name}"


@pytest.fixture
def proxy(minio, bucket, point_at):
    with servers.Proxy(minio) as proxy:
        point_at(proxy.port)
        yield proxy


@pytest.fixture
def files_settle_at_once(monkeypatch):
    """Let a file that is known by its times be cached as soon as it is written."""
    monkeypatch.setattr("speedtune.fastpath.stamps.SETTLED_SECONDS", -1)
