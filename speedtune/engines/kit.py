"""The compiled kernels, with what probing the installed libraries has shown. Both are made once, and kept on disk."""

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
_PROBED_LIBRARIES = ("PIL", "numpy", "timm", "torch", "torchvision")


@dataclass(frozen=True)
class Facts:
    """How the installed libraries compute, where their releases and builds differ."""

    resizes_down_first: bool = False
    """Whether Pillow starts with the pass down for an image that mostly loses height."""
    uniform_variant: int = 0
    twister_offset: int = 0
    """Where the state of a torch generator lies in its C++ object."""
    unequal: list[str] = field(default_factory=list)
    """The features whose results differed from their library's."""


@dataclass(frozen=True)
class Kit:
    kernels: Kernels
    facts: Facts


def is_exact_here() -> bool:
    """Return False where compilers fuse the libraries' multiplies and adds in ways that the kernels do not follow."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


@cache
def files() -> tuple[Path, Path]:
    """Return where the kernels and the facts are kept. Their names change with all that they depend on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    code = _digest(_KERNEL_SOURCES, cpu_model(), flags, _stamp("llvmlite"))
    facts = _digest(_PROBED_SOURCES, code, os.environ.get("ATEN_CPU_CAPABILITY"), *map(_stamp, _PROBED_LIBRARIES))
    beside = _PACKAGE / "engines/__pycache__"
    is_writable = os.access(beside if beside.exists() else beside.parent, os.W_OK)
    folder = beside if is_writable or (beside / f"facts-{facts}.json").exists() else default_cache().parent / "kernels"
    return folder / f"kernels-{code}.o", folder / f"facts-{facts}.json"


class _KitFinder:
    """It loads the kit once for the process, as soon as that has been made."""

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
    """Have another process make the kit. That takes about half a minute, once after an install."""
    return start_helper("speedtune.adapters.make_kit", **streams)


def load() -> Kit:
    """Return the kit, and wait for it to be made if need be.

    Raises:
        UnsupportedError: It cannot be made here.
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
    """Identify an installed package without importing it. Any install of it writes its files anew."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or PathFinder.find_spec(package)
    return (spec.origin, os.stat(spec.origin).st_mtime_ns) if spec and spec.origin else None
