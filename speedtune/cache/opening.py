"""Open the call cache that a user's jobs share on one machine, with one set of installed libraries."""

import importlib.util
import os
import re
import socket
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from speedtune.cache import lanes
from speedtune.cache.calls import CallCache
from speedtune.cache.store import Cache
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of
from speedtune.system.machine import allowed_cpus, cpu_model, storage_kind
from speedtune.system.paths import default_cache, nodes_scratch
from speedtune.system.units import show_bytes

CALLS = "calls-"
"""The name of each call cache starts with this."""
_EDITED_IN_PLACE = ["PIL", "decord", "h5py", "librosa", "monai", "nibabel", "pydicom", "soundfile"]
_EDITED_IN_PLACE += ["torchaudio", "torchcodec", "torchvision", "transformers"]
"""Cached calls run these libraries' Python code, which can be edited with no change of version."""
_NUMERIC = re.compile(
    r"(ATEN|BLIS|DNNL|FFMPEG|GOTO|HDF5|ITK|JSIMD|LC|LIBROSA|MKL|MONAI|NPY|NUMBA|OMP|ONEDNN|OPENBLAS|OPENCV|PANDAS|SCIPY)"
    r"_\w+|LD_LIBRARY_PATH|LD_PRELOAD|LANG|TZ"
)
"""These variables can change what a library computes."""


def open_call_cache(cache: Cache, version: str | None, max_bytes: int | None, closing: ExitStack) -> CallCache:
    """Open the call cache for one job, until `closing` ends. Raise `SpeedtuneError` if there is no place for it."""
    cache = place_for_calls(cache)
    variables = sorted(pair for pair in os.environ.items() if _NUMERIC.fullmatch(pair[0]))
    machine = [os.getuid(), socket.gethostname(), cpu_model(), len(allowed_cpus())]
    name = f"{CALLS}{key_of([machine, variables, _installed(), version])[:16]}"
    about = "Decoded files" + f", version {version}" * bool(version)
    folder = closing.enter_context(cache.scratch(name, about, lasting=True)).path
    closing.callback((calls := CallCache(folder, max_bytes, cache)).close)
    closing.enter_context(lanes.job_lock(folder, calls.job))
    closing.callback(_mark_used, calls, os.getpid())
    calls.allowance.look()
    return calls


def place_for_calls(cache: Cache) -> Cache:
    """Return this cache or, for a home on a network file system, the node's scratch. Raise if there is none."""
    if cache.root != default_cache() or storage_kind(cache.root) != "network":
        return cache
    if local := next((each for each in nodes_scratch() if storage_kind(each) == "local"), None):
        return Cache(local)
    raise SpeedtuneError(f"{cache.root} is on a network file system, and there is no local scratch. Give a cache_dir.")


def notice(calls: CallCache, off: str) -> str:
    """Return what the user is told when a job first stores something. `off` is how they turn the cache off."""
    most, where = show_bytes(calls.limit), calls.folder.parents[1]
    return f"keeping up to {most} of decoded data in {where}, also for later runs. {off} turns that off."


def _mark_used(calls: CallCache, owner: int) -> None:
    used = lanes.lanes_of(calls.folder, calls.job) if os.getpid() == owner else set()
    for each in lanes.segments_in(calls.folder):
        if each.lane in used:
            lanes.note_use(calls.folder, calls.job, each.name)


@cache
def _installed() -> list[object]:
    """Describe the installed packages and system libraries, so that no result outlives the code that made it."""
    found: list[object] = [sys.version, _stamp("/etc/ld.so.cache"), _stamp(f"{sys.prefix}/conda-meta")]
    for folder in sorted({each for each in sys.path if each.endswith("-packages")}):
        with suppress(OSError):
            found += [_stamp(f"{folder}/{name}") for name in sorted(os.listdir(folder)) if name.endswith("-info")]
    found += sorted(map(_stamp, _sources(Path(__file__).parents[1])))
    for name in _EDITED_IN_PLACE:
        with suppress(ImportError, ValueError, AttributeError, TypeError):
            origin = Path(importlib.util.find_spec(name).origin)  # type: ignore[union-attr, arg-type]
            found += sorted(map(_stamp, _sources(origin.parent) if origin.stem == "__init__" else [str(origin)]))
    return found


def _sources(package: Path) -> list[str]:
    return [f"{parent}/{name}" for parent, _, names in os.walk(package) for name in names if name.endswith(".py")]


def _stamp(path: str) -> tuple[str, int]:
    with suppress(OSError):
        return path, os.stat(path).st_mtime_ns
    return path, 0
