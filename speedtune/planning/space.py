"""Load the search space. Keywords override the user's TOML file, which overrides the preset."""

import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from speedtune.config import LAYOUTS, Config, as_dict
from speedtune.errors import InputError, unknown
from speedtune.libraries.registry import canonical_name
from speedtune.system.config_files import SMALL, plain_key, read_text
from speedtune.system.paths import PathLike, shipped, user_path
from speedtune.system.units import whole

PRESETS = ("default", "quick", "thorough", "paper")
MOST_COMBINATIONS = 2000
"""This limits the product of batch sizes, worker counts and prefetch depths. The thorough preset has up to 300."""

_RANGES = {"batch_size": (1, 1 << 24), "num_workers": (0, 4096), "prefetch": (1, 1024)}
_KEYS = ("libraries", "layouts", *_RANGES)
_CORES = re.compile(r"(?:(\d+)\*)?cores(?:\*(\d+))?(?:/([1-9]\d*))?")


@dataclass(frozen=True)
class Space:
    """The values that a search may try. `libraries=None` means all libraries, including those installed later."""

    batch_size: tuple[int, ...]
    num_workers: tuple[int, ...]
    prefetch: tuple[int, ...]
    libraries: tuple[str, ...] | None = None
    layouts: tuple[str, ...] = LAYOUTS
    chosen: tuple[str, ...] = ()
    """These keys were set by the user rather than by a preset."""

    def key(self) -> dict[str, Any]:
        """Return the space's part of a study's key."""
        ranges = {"batch_size": self.batch_size, "num_workers": self.num_workers, "prefetch": self.prefetch}
        return ranges | {"libraries": self.libraries, "layouts": self.layouts, "chosen": self.chosen}

    def honours(self, config: Config) -> bool:
        """Return whether a setting is within the values that the user chose. The baseline may win only if it is."""
        values = {**as_dict(config), "libraries": config.library, "layouts": config.layout}
        return all(values[key] in getattr(self, key) for key in self.chosen if key != "prefetch" or config.num_workers)


def load_space(space: PathLike | None, keywords: Mapping[str, Any], cores: int) -> Space:
    name = "default" if space is None else space
    is_preset = isinstance(name, str) and name.lower() in PRESETS
    preset = shipped("search_spaces") / f"{str(name).lower() if is_preset else 'default'}.toml"
    chosen = {} if is_preset else _read(name, cores)
    chosen |= {key: _values(key, key, value, cores) for key, value in keywords.items() if value is not None}
    values = parse_space(preset.read_text(), "the preset", cores) | chosen
    combinations = math.prod(len(values[key]) for key in _RANGES)
    if combinations > MOST_COMBINATIONS:
        raise InputError(
            f"batch_size, num_workers and prefetch make {combinations:,} combinations, over {MOST_COMBINATIONS:,}."
        )
    return Space(**values, chosen=tuple(sorted(chosen)))


def _read(name: PathLike, cores: int) -> dict[str, Any]:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"space must be a preset's name or a TOML file's path, not a {type(name).__name__}.")
    path = user_path(name)
    if not path.is_file():
        raise InputError(f"{unknown('search space', os.fspath(name), PRESETS)} Or give the path of a TOML file.")
    text = read_text(path, SMALL)
    # Accept CR line ends and the no-break spaces of text pasted from a web page, since neither is ambiguous.
    return parse_space(re.sub(r"\r\n?", "\n", text).replace("\xa0", " "), str(path), cores)


def parse_space(text: str, origin: str, cores: int) -> dict[str, Any]:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"line (\d+)", str(error))
        shown = f": {text.split(chr(10))[int(line[1]) - 1].strip()[:80]}" if line else ""
        raise InputError(f"{origin} is not valid TOML. {error}{shown}") from None
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = plain_key(written)
        if key not in _KEYS:
            raise InputError(f"In {origin}: {unknown('key', written, _KEYS)}")
        if key in values:
            raise InputError(f"In {origin}: {key} is given twice.")
        values[key] = _values(key, f"In {origin}: {written}", value, cores)
    return values


def _values(key: str, where: str, value: Any, cores: int) -> tuple[Any, ...]:
    """Parse one key's values, sorted and deduplicated so that the same choices in any order give the same study."""
    if isinstance(value, str):
        value = value.split(",")
    several = isinstance(value, Iterable) and not isinstance(value, Mapping)
    given = list(islice(value, MOST_COMBINATIONS + 1)) if several else [value]
    if len(given) > MOST_COMBINATIONS:
        raise InputError(f"{where} has too many values: a search can have {MOST_COMBINATIONS:,} combinations.")
    if not given:
        raise InputError(f"{where} needs at least one value.")
    if key in _RANGES:
        return tuple(sorted({_number(where, each, cores, *_RANGES[key]) for each in given}))
    try:
        return tuple(sorted(set(map(canonical_name if key == "libraries" else _layout, given))))
    except InputError as error:
        raise InputError(f"{where}: {error}" if where != key else str(error)) from None


def _layout(name: object) -> str:
    if str(name).strip().lower() not in LAYOUTS:
        raise unknown("layout", name, LAYOUTS)
    return str(name).strip().lower()


def _number(where: str, value: Any, cores: int, least: int, most: int) -> int:
    if isinstance(value, str) and (match := _CORES.fullmatch(value.lower().replace(" ", ""))):
        before, after, divisor = (int(part or 1) for part in match.groups())
        value = max(1, cores * before * after // divisor)
    number = whole(where, value, least)
    if number > most:
        raise InputError(f"{where} can be at most {most:,}, not {number:,}.")
    return number
