"""The `random` dataset: seeded noise as JPEG files, named `random` or `random:count=500,size=64`."""

import weakref
from pathlib import Path

import numpy as np
from PIL import Image

from speedtune.cache.description import Send, Writer
from speedtune.cache.manifest import all_payload
from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.sources.files import FileSource
from speedtune.sources.folder import open_folder
from speedtune.system.progress import progress
from speedtune.system.units import whole

_CLASSES = 20
_DEFAULTS = {"count": 2000, "size": 256}
_SPLITS = ("train", "val", "test")
_LARGEST = 8192


def open_random(settings: str, split: str | None, cache: Cache) -> FileSource:
    count, size = _parse(settings)
    split = split or "train"
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)

    def write(folder: Path, send: Send) -> None:
        with progress("Generating noise images", count) as advance:
            for index in range(count):
                rng = np.random.default_rng([_SPLITS.index(split), index])
                path = folder / f"{index % _CLASSES:02}" / f"{index:08}.jpg"
                path.parent.mkdir(exist_ok=True)
                Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).save(path)
                advance(index + 1)

    name = f"random-{split}-{count}x{size}"
    held = cache.hold(name, Writer(write, f"random: {count:,} JPEGs", count * (size**2 + 4096), payload=all_payload))
    source = open_folder(held.path, None)
    weakref.finalize(source, held.release)  # Loaders read these files in place.
    source.default_pipeline = "random"
    return source


def _parse(settings: str) -> tuple[int, int]:
    values = dict(_DEFAULTS)
    for setting in filter(None, settings.split(",")):
        name, _, value = (part.strip() for part in setting.partition("="))
        if name not in values:
            raise unknown("setting of the random dataset", name, _DEFAULTS)
        values[name] = whole(f"The random dataset's {name}", value, 1)
    if values["size"] > _LARGEST:
        raise InputError(f"The random dataset's size can be at most {_LARGEST}, not {values['size']}.")
    return values["count"], values["size"]
