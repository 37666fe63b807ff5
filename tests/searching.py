"""Searches are short, have made-up rates, and start from a process that has its imports done. Fixtures vary that."""

import importlib.util
import math
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import send_handle
from pathlib import Path

import pytest
from forking import settle_heap
from short_searches.sitecustomize import CHANGES, as_if_started_here

from speedtune.measure import hosts, runner
from speedtune.measure.meter import Reading
from speedtune.measure.process import entry
from speedtune.measure.process.family import Usage

_START_HOST = hosts.start_host
_PYTHONPATH = os.environ.get("PYTHONPATH", "")
_IMPORTED = ("torchvision.transforms.v2", "helpers", "webdataset", "torchdata.nodes")
_USUAL = {
    f"{module}.{name}": getattr(importlib.import_module(module), name) for module in CHANGES for name in CHANGES[module]
}
_MEASURE, _BEST_POSSIBLE = runner.TrialRunner._measure, runner.TrialRunner.best_possible
_RATES = {"source": 1000, "encoded": 1500, "decoded": 4000}


def _made_up(reading, config, floor, ranks, part):
    """Give a reading a rate that depends only on the setting, so that no test depends on the clock's winner."""
    is_fast = config.options.get("engine") == "compiled" or "reuse" in config.options
    rate = _RATES[config.layout] * (1 + 2 * is_fast) * (1 + config.num_workers / 10) * (ranks or 1)
    rate = 100_000 if part == "step" else rate
    return replace(reading, rate=rate, pruned=rate < floor)


def _run_with_a_made_up_rate(self, config, bound, floor, ranks, part):
    reading, usage = _MEASURE(self, config, bound, 0.0, ranks, part)
    return _made_up(reading, config, floor, ranks, part), usage


def _make_up_a_trial(self, config, bound, floor, ranks, part):
    self._warm_cache(config, self._warm_host(config))
    return _made_up(Reading(0.0, 0.01, 0.9), config, floor, ranks, part), Usage(2**28, 2**20, 1.0)


@cache
def _warm_host():
    host = _START_HOST()
    host.call(lambda beat: [__import__(name) and None for name in _IMPORTED], timeout=hosts.SETUP_SECONDS)
    if importlib.util.find_spec("numba"):  # which a bare GPU machine may lack
        host.call(entry.load_engine, timeout=hosts.SETUP_SECONDS)
    host.call(lambda beat: settle_heap(), timeout=hosts.SETUP_SECONDS)
    return host


def _forked_host():
    return as_if_started_here(_warm_host().fork())


@pytest.fixture(scope="session", autouse=True)
def short_searches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hosts, "start_host", _forked_host)
        patch.setattr(runner.TrialRunner, "_measure", _run_with_a_made_up_rate)
        # The real time that decoding takes is no limit to a made-up rate.
        patch.setattr(runner.TrialRunner, "best_possible", lambda self, config: math.inf)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "short_searches"), prepend=os.pathsep)
        for module, changes in CHANGES.items():
            for name, value in changes.items():
                patch.setattr(f"{module}.{name}", value)
        yield
    if _warm_host.cache_info().currsize:
        _warm_host().close()


@pytest.fixture
def no_trials(monkeypatch):
    """For a test of what a search stores, finds or prints. It converts and checks its settings, but runs no trial."""
    monkeypatch.setattr(runner.TrialRunner, "_measure", _make_up_a_trial)


@pytest.fixture
def real_clock(monkeypatch):
    """For a test of what trials measure."""
    monkeypatch.setattr(runner.TrialRunner, "_measure", _MEASURE)
    monkeypatch.setattr(runner.TrialRunner, "best_possible", _BEST_POSSIBLE)


@pytest.fixture
def warm_host():
    """For a test that counts this process's children."""
    return _warm_host()


@pytest.fixture
def lent_hosts(monkeypatch):
    """The searches of the programs that a test starts fork from that process too. The test must run none itself."""
    warm, is_over = _warm_host(), threading.Event()

    def lend():
        with ExitStack() as lent:
            while (borrower := listener.accept()) and not is_over.is_set():
                host = lent.enter_context(warm.fork())
                with borrower, host._connection:
                    send_handle(borrower, host._connection.fileno(), None)
                    borrower.send((host.process.pid, host._log))

    with Listener() as listener:
        monkeypatch.setenv("LENT_HOSTS", listener.address)
        (lender := threading.Thread(target=lend)).start()
        yield
        is_over.set()
        Client(listener.address).close()
        lender.join()


@pytest.fixture
def new_interpreter(monkeypatch):
    monkeypatch.setattr(hosts, "start_host", _START_HOST)


@pytest.fixture
def full_finals(monkeypatch):
    """With the lock on the cores too, here and in the programs that the test starts."""
    monkeypatch.setenv("PYTHONPATH", _PYTHONPATH)
    for target, value in _USUAL.items():
        monkeypatch.setattr(target, value)
