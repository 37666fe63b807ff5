"""Find the fastest PyTorch data loader for a job on this machine, and hand it back ready to use."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("speedtune needs fork and file locks, which Windows lacks. Run it under WSL.")

from speedtune.config import Config
from speedtune.errors import InputError, NotTunedError, SpeedtuneError, UnsupportedError

if TYPE_CHECKING:
    from speedtune.api import load_best, make_loader, tune
    from speedtune.best import Best
    from speedtune.profiling import profile
    from speedtune.run.activation import disable, enable

__all__ = [
    "Best",
    "Config",
    "InputError",
    "NotTunedError",
    "SpeedtuneError",
    "UnsupportedError",
    "disable",
    "enable",
    "load_best",
    "make_loader",
    "profile",
    "tune",
]

# These need torch, which takes seconds to import.
_LAZY = {"tune": "api", "load_best": "api", "make_loader": "api", "Best": "best", "profile": "profiling"}
_LAZY |= dict.fromkeys(["enable", "disable"], "run.activation")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"speedtune.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'speedtune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
