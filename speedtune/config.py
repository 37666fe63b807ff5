"""A loader setting, and the file that `best.save` writes it to. The file holds no path, address or data."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from speedtune.errors import InputError, unknown
from speedtune.system.config_files import SMALL, read_json
from speedtune.system.paths import PathLike, user_path, write_whole
from speedtune.system.units import counted, whole

LAYOUTS = ("source", "encoded", "decoded")
ENGINE, REUSE = "engine", "reuse"
"""These options belong to no library: `engine` is for images that speedtune reads, `reuse` for the user's Dataset."""
COMPILED, PYTHON = ENGINES = "compiled", "python"
READS, TRANSFORMS = REUSES = "reads", "transforms"

FORMAT_VERSION = 1

_KEYS = ("format_version", "library", "layout", "batch_size", "num_workers", "prefetch", "options", "device", "stream")
_WORDS = {"true": True, "false": False}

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
    """A loader setting, as `make_loader` takes it.

    Args:
        library: The loading library's name, such as "torch" or "ffcv".
        batch_size: The number of samples in a batch, for each rank.
        num_workers: The number of worker processes or threads, whichever the library has.
        prefetch: The number of batches that each worker loads ahead.
        layout: "source", "encoded" or "decoded". The default is the library's usual layout.
        options: The library's own options, and `engine`: "compiled" or "python". For your own `Dataset`, `reuse`
            turns the fast path on: "reads" with the call cache, or "transforms" without.

    Raises:
        InputError: A value is of the wrong type or out of range.

    Example:
        >>> Config(library="torch", batch_size=64, layout="decoded", options={"engine": "compiled"})
    """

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


def with_option(config: Config, name: str, value: Option | None) -> Config:
    """Return the setting with this option set, or with it removed if `value` is None."""
    others = {each: config.options[each] for each in config.options if each != name}
    return replace(config, options=others | ({} if value is None else {name: value}))


def as_dict(config: Config) -> dict[str, Any]:
    """Return the setting as a JSON object, which `Config(**...)` reads back."""
    return vars(config) | {"options": dict(config.options)}


def save_config(target: PathLike, config: Config, device: str, stream: str | None = None) -> None:
    """Write a setting to a file. `stream` fingerprints an `IterableDataset` known to split among these workers."""
    content = {"format_version": FORMAT_VERSION, **as_dict(config), "device": device}
    write_whole(target, json.dumps(content | ({"stream": stream} if stream else {}), indent=2) + "\n")


def load_config(source: PathLike) -> tuple[Config, str | None, str | None]:
    """Read a setting, its device and its stream from a saved file or the output of `speedtune best --json`."""
    path = user_path(source)
    content = read_json(path, SMALL)
    try:
        if whole("format_version", _plain(content.pop("format_version", 1)), 1) > FORMAT_VERSION:
            raise InputError("it was written by a newer speedtune. Upgrade to read it.")
        for key in content.keys() - _KEYS if "study" not in content else ():
            raise unknown("key", key, _KEYS)
        values = {key: _plain(content[key]) for key in _KEYS if content.get(key) is not None}
        for key in {"library", "batch_size"} - values.keys():
            raise InputError(f"{key} is missing. Write the file with best.save().")
        device, stream = values.pop("device", None), values.pop("stream", None)
        config = Config(**values)
        for name in (name for name, value in config.options.items() if isinstance(value, list | dict)):
            raise InputError(f"the option {name} must be one word or number.")
        return config, device, stream
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, str):
        return _WORDS.get(word := value.strip().lower(), word)
    return int(value) if isinstance(value, float) and value.is_integer() else value
