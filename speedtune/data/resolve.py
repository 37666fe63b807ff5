"""From the user's `data` argument to a source."""

import os
from typing import Any

from speedtune.data.cache import Cache
from speedtune.data.cifar10 import open_cifar10
from speedtune.data.folder import open_folder
from speedtune.data.noise import open_random
from speedtune.data.source import Source
from speedtune.errors import InputError, unknown
from speedtune.places import PathLike, default_data_dir, user_path

NAMES = ("cifar10", "random")


def is_named(data: object) -> bool:
    """A bare name is a named dataset even beside a folder of that name, which is `./name`."""
    return isinstance(data, str) and (data.lower() in ("cifar10", "cifar-10") or data.partition(":")[0] == "random")


def anchored(data: Any) -> Any:
    """`data` in a form that means the same from any working directory."""
    is_folder = isinstance(data, str | os.PathLike) and data and not is_named(data) and os.path.isdir(user_path(data))
    return str(user_path(data)) if is_folder else data


def open_source(
    data: Any, cache: Cache, *, split: str | None = None, data_dir: PathLike | None = None, may_download: bool = True
) -> Source:
    if not isinstance(data, str | os.PathLike):
        from speedtune.data.unpack import unpack

        if split is not None:
            raise InputError("split applies to named datasets and folders. A Dataset object is already one split.")
        return unpack(data)
    source: Source
    if not is_named(data):
        source = _open_path(data, split)
    elif str(data).startswith("random"):
        source = open_random(str(data).partition(":")[2], split, cache)
    else:
        source = open_cifar10(user_path(data_dir or default_data_dir()), split, may_download=may_download)
    source.label = anchored(data)
    return source


def _open_path(data: PathLike, split: str | None) -> Source:
    text, path = os.fspath(data), user_path(data)
    if "://" in text:
        raise InputError("Only data on this machine's disks can be read, not a URL. Copy it to a folder first.")
    if text and path.is_dir():
        return open_folder(path, split)
    if text and path.exists():
        raise InputError(f"{path} is a file. Give the folder that holds the class folders.")
    if os.sep in text:
        raise InputError(f"There is no folder {path}.")
    raise InputError(f"{unknown('dataset', text, NAMES)} Or give the path of an image folder.")
