"""One adapter per library. Each lists in `PATCHES` the library's functions that have a fast path."""

import os
import pkgutil
import sys
import threading
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope, current, making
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
        self._lock, self._users, self._modules, self._are_applied = threading.RLock(), set[object](), 0, False
        self._waiting, self._unresolved, self._resolved = dict(ADAPTERS), list[Patch](), list[Patch]()
        self.rewrites = Rewrites()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def find(self, just_run: str | None = None) -> None:
        """Load the adapters of any libraries that have been imported since the last call."""
        with self._lock:
            if self._modules == len(sys.modules) and not just_run:
                return
            for library in [name for name in self._waiting if name == just_run or _is_imported(name)]:
                adapter = import_module(f"{__name__}.{ADAPTERS[library]}")
                self._unresolved += adapter.PATCHES if self._waiting.pop(library, None) else []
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

    def acquire(self, user: object = None) -> None:
        """Keep the patches in place until `user` releases them."""
        with self._lock:
            self.find()
            if self not in sys.meta_path:
                sys.meta_path = [self, *sys.meta_path]
            self._users.add(user)
            if not self._are_applied:
                self.rewrites.apply()
                for patch in self._resolved:
                    patch.apply()
                self._are_applied = True

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._are_applied = False
                self.rewrites.undo()
                for patch in self._resolved:
                    patch.undo()


def _is_imported(name: str) -> bool:
    """Return whether a library has finished importing. A mock of it does not count."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return isinstance(getattr(spec, "origin", None), str) and not getattr(spec, "_initializing", False)


patches = _Patches()


class fast_path:
    """A context manager that speeds up this thread's library calls. It materialises all lazy values on exit."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self._outer = scope, current.scope

    def __enter__(self) -> None:
        patches.acquire(self)
        making.append(self.scope)
        current.scope = self.scope

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave the fast path. If a signal's error has interrupted the entry or the exit, this finishes the work."""
        current.scope = self._outer
        try:
            if self.scope.ahead:
                self.scope.ahead.close()
            self.scope.settle()
        finally:
            making[:] = [each for each in making if each is not self.scope]
            patches.release(self)
            if self.scope.cache:
                self.scope.cache.close()
