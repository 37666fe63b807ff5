"""In a script under `speedtune run`, put off all work until a `DataLoader` is made."""

from functools import wraps
from typing import Any

from torch.utils.data import DataLoader

from speedtune.integrate.settings import Settings


def enable_on_first_use() -> None:
    """That of torchdata never calls `DataLoader.__init__`, but every kind sets attributes."""
    original = DataLoader.__setattr__
    settings = Settings.of_the_launcher()

    @wraps(original)
    def set_attribute(loader: Any, name: str, value: Any) -> None:
        from speedtune.integrate.patching import start

        if DataLoader.__setattr__ is set_attribute:
            DataLoader.__setattr__ = original  # type: ignore[method-assign]
            if settings:
                start(settings)
        original(loader, name, value)

    DataLoader.__setattr__ = set_attribute  # type: ignore[method-assign,assignment]
