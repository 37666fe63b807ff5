"""One loader setting."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from speedtune.errors import InputError, unknown
from speedtune.units import counted, whole

LAYOUTS = ("source", "encoded", "decoded")

Option = str | int | bool


class Options(Mapping[str, Option]):
    """A mapping that can be hashed and pickled, but not changed."""

    def __init__(self, values: Mapping[str, Option]) -> None:
        self._values = dict(sorted(values.items()))

    def __getitem__(self, name: str) -> Option:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to load: `prefetch` is batches held ready per worker, and `layout=None` is the library's usual one."""

    library: str
    batch_size: int
    num_workers: int = 0
    prefetch: int = 2
    layout: str | None = None
    options: Mapping[str, Option] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.library, str):
            raise InputError(f"library must be a name such as 'torch', not {self.library!r}.")
        if self.layout is not None and self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)
        if not isinstance(self.options, Mapping):
            raise InputError(f"options must be a dict, not {self.options!r}.")
        workers = whole("num_workers", self.num_workers, 0)
        prefetch = whole("prefetch", self.prefetch, 1 if workers else 0)
        object.__setattr__(self, "batch_size", whole("batch_size", self.batch_size, 1))
        object.__setattr__(self, "num_workers", workers)
        object.__setattr__(self, "prefetch", prefetch if workers else 0)
        object.__setattr__(self, "options", Options(self.options))

    def __str__(self) -> str:
        parts = [self.library + (f" ({self.layout})" if self.layout else ""), f"batch {self.batch_size}"]
        parts.append(counted(self.num_workers, "worker"))
        if self.num_workers:
            parts.append(f"prefetch {self.prefetch}")
        return ", ".join(parts + [f"{name}={value}" for name, value in self.options.items()])


def as_dict(config: Config) -> dict[str, Any]:
    """The JSON form, which `Config(**...)` reads back."""
    return {
        "library": config.library,
        "batch_size": config.batch_size,
        "num_workers": config.num_workers,
        "prefetch": config.prefetch,
        "layout": config.layout,
        "options": dict(config.options),
    }
