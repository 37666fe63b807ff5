"""Searches are made short, and start from a process that has its imports done. Two fixtures undo that."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

import pytest
from short_searches.sitecustomize import CHANGES

from speedtune.measure import runner
from speedtune.measure.process import entry
from speedtune.system.launch import without_rank_variables

_START_HOST = runner.start_host
_PYTHONPATH = os.environ.get("PYTHONPATH", "")
_IMPORTED = ("torchvision.transforms.v2", "helpers", "webdataset", "torchdata.nodes")
_USUAL = {
    f"{module}.{name}": getattr(importlib.import_module(module), name) for module in CHANGES for name in CHANGES[module]
}


@cache
def _warm_host():
    host = _START_HOST()
    host.call(lambda beat: [__import__(name) and None for name in _IMPORTED], timeout=runner.SETUP_SECONDS)
    if importlib.util.find_spec("numba"):  # which a bare GPU machine may lack
        host.call(entry.load_engine, "compiled", timeout=runner.SETUP_SECONDS)
    return host


def _forked_host():
    def take_over(beat, environment, path, folder):
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        importlib.invalidate_caches()
        os.chdir(folder)

    host = _warm_host().fork()
    environment = {**without_rank_variables(os.environ), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    host.call(take_over, environment, sys.path, os.getcwd(), timeout=60)
    return host


@pytest.fixture(scope="session", autouse=True)
def short_searches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "start_host", _forked_host)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "short_searches"), prepend=os.pathsep)
        for module, changes in CHANGES.items():
            for name, value in changes.items():
                patch.setattr(f"{module}.{name}", value)
        yield
    if _warm_host.cache_info().currsize:
        _warm_host().close()


@pytest.fixture
def warm_host():
    """For a test that counts this process's children."""
    return _warm_host()


@pytest.fixture
def new_interpreter(monkeypatch):
    monkeypatch.setattr(runner, "start_host", _START_HOST)


@pytest.fixture
def full_finals(monkeypatch):
    """With the lock on the cores too, here and in the programs that the test starts."""
    monkeypatch.setenv("PYTHONPATH", _PYTHONPATH)
    for target, value in _USUAL.items():
        monkeypatch.setattr(target, value)
