"""Import torchvision's modules lazily, since that takes longer than all the rest of looking a result up."""

from importlib import import_module
from typing import Any

_MODULES = {"v1": "transforms", "v2": "transforms.v2", "tv_tensors": "tv_tensors", "models": "models"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    globals()[name] = module = import_module(f"torchvision.{_MODULES[name]}")
    return module


def get_size(image: Any) -> list[int]:
    return import_module("torchvision.transforms.v2.functional").get_size(image)


def load() -> None:
    """Import torchvision before workers are forked, each of which would otherwise import it again."""
    import_module("torchvision.transforms.v2")
