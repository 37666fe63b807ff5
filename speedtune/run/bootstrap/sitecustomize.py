"""Python runs this as it starts, since `speedtune run` puts this folder first on PYTHONPATH.

It enables speedtune once the program has imported torch. Any Python that the job starts runs it too, so it keeps to
syntax that Python 2.7 reads.
"""

import atexit
import os
import sys

_MARK = os.environ.get("SPEEDTUNE_MARK", "")


class _AfterTorch:
    """An import hook that enables speedtune after torch. Other finders still find and load torch."""

    is_finding = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.is_finding:
            return None
        from importlib.util import find_spec

        self.is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self.is_finding = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_enable(module):
                run(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                _enable()

            spec.loader.exec_module = run_and_enable
        return spec


def _enable():
    try:
        from speedtune.run.activation import start_as_launched
    except ImportError:  # This Python has torch, and no speedtune.
        return
    start_as_launched()


def _say_if_no_loader():
    """Run at the exit of the script's first process. The session's module is imported with the first loader."""
    pid, _, mark = _MARK.partition(":")
    if pid != str(os.getpid()):
        return
    if os.path.exists(mark):
        os.remove(mark)
    elif "speedtune.run.session" not in sys.modules and sys.stderr and not getattr(sys.stderr, "closed", False):
        sys.stderr.write("speedtune: the script iterated no torch DataLoader, so nothing was measured or sped up.\n")


def _run_the_hidden_one():
    """Run the sitecustomize that this Python would have run."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if sys.version_info >= (3, 11):  # noqa: UP036
    sys.meta_path.insert(0, _AfterTorch())
    atexit.register(_say_if_no_loader)
_run_the_hidden_one()
