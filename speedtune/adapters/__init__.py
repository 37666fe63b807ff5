"""One adapter per library. Each lists in `PATCHES` the library's functions that have a fast path."""

import os
import pkgutil
import sys
import threading
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope, making, using
from speedtune.regions.finding import Rewrites
from speedtune.system.torch_internals import compiler_skip

_LIBRARY_OF = {"opencv": "cv2", "pillow": "PIL.Image", "timm": "timm.data"}
ADAPTERS = {
    _LIBRARY_OF.get(module.name, module.name.replace("__", ".")): module.name
    for module in pkgutil.iter_modules(__path__)
    if module.name not in ("make_kit", "probes")
}
"""Each adapter is named after its library's module (`__` is a dot), and loads once the job has imported that."""
_STAY_OPEN = ("av", "torchcodec")


class _Patches:
    """The patches of all imported libraries, which are in place while any thread is making a batch."""

    def __init__(self) -> None:
        self._lock, self._users, self._modules = threading.RLock(), 0, 0
        self._waiting, self._unresolved, self._resolved = dict(ADAPTERS), list[Patch](), list[Patch]()
        self.rewrites = Rewrites()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def find(self, just_run: str | None = None) -> None:
        """Load the adapters of any libraries that have been imported since the last call."""
        with self._lock:
            if self._modules == len(sys.modules) and not just_run:
                return
            for library in [name for name in self._waiting if name == just_run or _is_imported(name)]:
                self._unresolved += import_module(f"{__name__}.{self._waiting.pop(library)}").PATCHES
            found = [patch for patch in self._unresolved if patch.resolve()]
            self._unresolved = [patch for patch in self._unresolved if patch not in found]
            self._resolved += found
            self._modules = len(sys.modules)
            if skip_code := compiler_skip():
                for patch in self._resolved:
                    patch.hide(skip_code)
            for patch in found if self._users else ():
                patch.apply()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As an import hook, load a video library's adapter at once. A reader that it misses may stay open for good."""
        if name not in _STAY_OPEN or name not in self._waiting or not self._users:
            return None
        specs: Any = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, specs), None)
        if isinstance(getattr(spec, "loader", None), SourceFileLoader):

            def run(module: Any) -> None:
                del spec.loader.exec_module
                spec.loader.exec_module(module)
                self.find(name)

            spec.loader.exec_module = run
        return spec

    def adopt(self, *roots: Any) -> None:
        """Find the regions of the user's code that these objects hold, such as a dataset and a `collate_fn`."""
        with self._lock:
            self.rewrites.add(*roots)
            if self._users:
                self.rewrites.apply()

    def acquire(self) -> None:
        with self._lock:
            self.find()
            if self not in sys.meta_path:
                sys.meta_path = [self, *sys.meta_path]
            self._users += 1
            if self._users == 1:
                self.rewrites.apply()
                for patch in self._resolved:
                    patch.apply()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.rewrites.undo()
                for patch in self._resolved:
                    patch.undo()


def _is_imported(name: str) -> bool:
    """Return whether a library has finished importing. A mock of it does not count."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return isinstance(getattr(spec, "origin", None), str) and not getattr(spec, "_initializing", False)


patches = _Patches()


class fast_path(using):
    """A context manager that speeds up this thread's library calls. It materialises all lazy values on exit."""

    scope: Scope

    def __enter__(self) -> None:
        patches.acquire()
        making.append(self.scope)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        try:
            if self.scope.ahead:
                self.scope.ahead.close()
            self.scope.settle()
        finally:
            making[:] = [each for each in making if each is not self.scope]
            patches.release()
