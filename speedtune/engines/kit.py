"""Load the kit: the compiled kernels and the results of probing the libraries. Both are built once and cached."""

import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import xxhash

from speedtune.engines.kernels import Kernels
from speedtune.errors import UnsupportedError
from speedtune.system.children import start_helper
from speedtune.system.log import logger
from speedtune.system.machine import cpu_model
from speedtune.system.paths import default_cache

_PACKAGE = Path(__file__).parents[1]
_KERNEL_SOURCES = ("engines/*.py",)
_PROBED_SOURCES = ("fastpath/*.py", "adapters/**/*.py")
_LOOK_SECONDS = 1.0
_PROBED_LIBRARIES = ("PIL", "numpy", "simplejpeg", "timm", "torch", "torchvision")


@dataclass(frozen=True)
class Facts:
    """The probed behaviour of the installed libraries, on points where their releases and builds differ."""

    resizes_down_first: bool = False
    """When true, Pillow runs the vertical pass first for a resize that mostly reduces the height."""
    uniform_variant: int = 0
    twister_offset: int = 0
    """This is the byte offset of the Mersenne Twister state in a torch generator's C++ object."""
    unequal: list[str] = field(default_factory=list)
    """These features gave different results from their library."""

    def is_down_first(self, less_width: Any, less_height: Any) -> Any:
        """Return whether a resize that shrinks the sides by this much starts vertically. Arrays give an array."""
        return self.resizes_down_first & (less_height > 0) & (less_height > 2 * less_width)


@dataclass(frozen=True)
class Kit:
    kernels: Kernels
    facts: Facts


def is_exact_here() -> bool:
    """Return False where compilers fuse the libraries' multiplies and adds in ways that the kernels do not follow."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


@cache
def files() -> tuple[Path, Path]:
    """Return the paths of the cached kernels and facts. Each name is a hash of everything that the file depends on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    code = _digest(_KERNEL_SOURCES, cpu_model(), flags, _stamp("llvmlite"))
    facts = _digest(_PROBED_SOURCES, code, os.environ.get("ATEN_CPU_CAPABILITY"), *map(_stamp, _PROBED_LIBRARIES))
    beside = _PACKAGE / "engines/__pycache__"
    is_writable = os.access(beside if beside.exists() else beside.parent, os.W_OK)
    folder = beside if is_writable or (beside / f"facts-{facts}.json").exists() else default_cache().parent / "kernels"
    return folder / f"kernels-{code}.o", folder / f"facts-{facts}.json"


class _KitFinder:
    """A callable that returns the kit, or None until it is built. By default it checks the disk once a second."""

    def __init__(self) -> None:
        self._kit: Kit | None = None
        self._next_look = 0.0

    def __call__(self, *, looks_now: bool = False) -> Kit | None:
        if self._kit is None and (looks_now or time.monotonic() >= self._next_look):
            self._next_look = time.monotonic() + _LOOK_SECONDS
            with suppress(OSError, ValueError, ImportError):
                code, facts = files()
                known = Facts(**json.loads(facts.read_text()))
                self._kit = Kit(load_kernels(code), known)
        return self._kit


available = _KitFinder()


def start_compiling(**streams: Any) -> "subprocess.Popen[bytes]":
    """Start building the kit in another process. That takes about half a minute, once after an install."""
    return start_helper("speedtune.adapters.make_kit", **streams)


def load() -> Kit:
    """Return the kit, and wait for it to be built if necessary.

    Raises:
        UnsupportedError: The kit cannot be built on this machine.
    """
    if (kit := available(looks_now=True)) is None:
        logger.info("Compiling the kernels. That takes about half a minute, once after an install.")
        try:
            with start_compiling(stdout=subprocess.PIPE) as helper:
                problem = helper.communicate()[0].decode(errors="replace").strip()
        except OSError as error:
            problem = str(error)
        if (kit := available(looks_now=True)) is None:
            why = problem or "the compiler crashed"
            raise UnsupportedError(f"the compiled engine fails to load ({why}). Run: pip install --upgrade numba")
    return kit


def sealed(code: bytes) -> bytes:
    """Add a checksum to machine code, since running a damaged file would crash the job."""
    return code + xxhash.xxh3_128_digest(code)


def load_kernels(path: Path) -> Kernels:
    content = path.read_bytes()
    if sealed(content[:-16]) != content:
        raise ValueError(f"{path} is damaged.")
    return Kernels(content[:-16])


def _digest(patterns: tuple[str, ...], *more: object) -> str:
    sources = [path.read_bytes() for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))]
    return xxhash.xxh3_64_hexdigest(b"".join(sources) + repr(more).encode())


def _stamp(package: str) -> tuple[str, int] | None:
    """Identify an installed package by its path and mtime, which any reinstall changes, without importing it."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or PathFinder.find_spec(package)
    return (spec.origin, os.stat(spec.origin).st_mtime_ns) if spec and spec.origin else None
