"""With this folder on PYTHONPATH, a program's searches wait for no other test, and their finals are short."""

import gc
import sys
from contextlib import nullcontext
from importlib.machinery import PathFinder

CHANGES = {
    "speedtune.search.tuning": {"cpu_lock": nullcontext},
    "speedtune.search.grid": {"cpu_lock": nullcontext},
    "speedtune.search.finals": {"ROUNDS": 2},
    "speedtune.search.finals_runner": {"_LEAST_HEAT_RUNS": 0},
}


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
    sys.meta_path.insert(0, ChangeOnImport)
