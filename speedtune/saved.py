"""The file that `best.save` writes: one setting, with no path, address or data in it."""

import json
from typing import Any

from speedtune.config import Config, as_dict
from speedtune.errors import InputError, unknown
from speedtune.places import PathLike, user_path, write_whole
from speedtune.typed_files import SMALL, read_json
from speedtune.units import whole

FORMAT_VERSION = 1

_KEYS = ("format_version", "library", "layout", "batch_size", "num_workers", "prefetch", "options", "device", "stream")
_WORDS = {"true": True, "false": False}


def save_config(target: PathLike, config: Config, device: str, stream: str | None = None) -> None:
    """`stream` is the fingerprint of the `IterableDataset` that was found to split itself among these workers."""
    content = {"format_version": FORMAT_VERSION, **as_dict(config), "device": device}
    write_whole(target, json.dumps(content | ({"stream": stream} if stream else {}), indent=2) + "\n")


def load_config(source: PathLike) -> tuple[Config, str | None, str | None]:
    """The setting, and the device and stream that it is for. The output of `speedtune best --json` is read too."""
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
        return Config(**values), device, stream
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, str):
        return _WORDS.get(word := value.strip().lower(), word)
    return int(value) if isinstance(value, float) and value.is_integer() else value
