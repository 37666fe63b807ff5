"""Python runs this as it starts, since `speedtune run` puts this folder first on PYTHONPATH.

It enables speedtune once the program has imported torch. It may run under another Python than speedtune's own.
"""

import importlib.abc
import importlib.util
import os
import sys


class _AfterTorch(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None):  # type: ignore[no-untyped-def]
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_enable(module: object) -> None:
                run(module)  # type: ignore[arg-type]
                sys.meta_path.remove(self)
                _enable()

            spec.loader.exec_module = run_and_enable  # type: ignore[method-assign]
        return spec


def _enable() -> None:
    # One of speedtune's modules may be what imported torch, and is then only half made.
    try:
        from speedtune.integrate.deferred import enable_on_first_use
    except ImportError:
        return
    enable_on_first_use()


def _run_the_hidden_one() -> None:
    """The sitecustomize that this Python would have run."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _AfterTorch())
_run_the_hidden_one()
