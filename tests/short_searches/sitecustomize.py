"""With this folder on PYTHONPATH, a program's searches wait for no other test, and their finals are short."""

import atexit
import gc
import importlib
import os
import sys
from contextlib import nullcontext
from importlib.machinery import PathFinder

CHANGES = {
    "speedtune.search.tuning": {"cpu_lock": nullcontext},
    "speedtune.search.grid": {"cpu_lock": nullcontext},
    "speedtune.search.winner": {"ROUNDS": 2},
    "speedtune.search.finals_runner": {"_LEAST_HEAT_RUNS": 0},
}


def as_if_started_here(host):
    from speedtune.system.launch import without_rank_variables

    def take_over(beat, environment, path, folder):
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        importlib.invalidate_caches()
        os.chdir(folder)

    environment = {**without_rank_variables(os.environ), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    host.call(take_over, environment, sys.path, os.getcwd(), timeout=60)
    return host


def borrowed_host():
    """From the fixture `lent_hosts`, which also ends it."""
    from multiprocessing.connection import Client, Connection
    from multiprocessing.reduction import recv_handle

    from speedtune.measure.process.client import Host

    with Client(os.environ["LENT_HOSTS"]) as lender:
        connection = Connection(recv_handle(lender))
        return as_if_started_here(Host(connection, *lender.recv(), lambda: None))


class ChangeOnImport:
    """Importing the modules here would load torch into programs that must do without it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in CHANGES:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), vars(module).update(CHANGES[name]))
        return spec


if __name__ == "sitecustomize":
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # the last collections would go through all of torch
    sys.meta_path.insert(0, ChangeOnImport)
    if "LENT_HOSTS" in os.environ:
        CHANGES["speedtune.measure.hosts"] = {"start_host": borrowed_host}
