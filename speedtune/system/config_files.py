"""Read the files that people write, in whatever encoding their editor saved them."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from speedtune.errors import InputError
from speedtune.system.units import show_bytes

SMALL = 1_000_000
"""A settings file may hold at most this many bytes."""

Pairs = list[tuple[str, Any]]


def read_text(path: Path, most_bytes: int) -> str:
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(f"{path} holds {show_bytes(size)}, and the limit is {show_bytes(most_bytes)}.")
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from None


def plain_key(written: str) -> str:
    return re.sub(r"[- ]", "_", written.strip().lower())


def parse_json(content: bytes, origin: object) -> Any:
    """Parse JSON that a program wrote, leaving its keys as they are."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {error}") from None


def read_json(path: Path, most_bytes: int, keep: Callable[[str], bool] = lambda key: True) -> dict[str, Any]:
    """Read one JSON object, with keys at every depth in lower case. Keys that `keep` rejects are dropped at once."""
    keys: dict[str, str | None] = {}

    def table(pairs: Pairs) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for written, value in pairs:
            if written not in keys:
                keys[written] = plain_key(written) if keep(plain_key(written)) else None
            key = keys[written]
            if key is not None and values.setdefault(key, value) is not value and values[key] != value:
                raise InputError(f"In {path}: {key} is given twice, as {values[key]!r:.40} and {value!r:.40}.")
        return values

    try:
        content = json.loads(read_text(path, most_bytes), object_pairs_hook=table)
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise InputError(f"{path} is not valid JSON. {error.msg} in line {error.lineno}, near {near!r}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to read.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object, not a {type(content).__name__}.")
    return content
