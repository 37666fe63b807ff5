"""A folder of class folders, or one with `train/` above them."""

import os
from collections.abc import Iterator
from functools import cache
from itertools import repeat
from pathlib import Path

from PIL import Image

from speedtune.errors import InputError, unknown
from speedtune.sources.files import FileSource
from speedtune.system.units import counted

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
"""Pillow only recognises these, or needs another program for them."""


def open_folder(path: Path, split: str | None) -> FileSource:
    try:
        root = _split_folder(path, split)
        classes = _class_map(root)
        scan = _Scan(root, classes)
        source = FileSource(root, scan, scale_16_bit=True)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not len(source):
        tables = sorted(path for path in root.iterdir() if path.suffix.lower() in (".csv", ".tsv", ".jsonl"))
        hint = f"If {tables[0]} has the labels, give that." if tables else f"Expected files such as {root}/cat/001.jpg."
        raise InputError(f"No images in class folders under {root}. {hint}")
    source.classes, source.classes_from_folders = classes, True
    if scan.ignored:
        source.notes = [f"Ignored {counted(scan.ignored, 'item')} in the folder: hidden, or not an image in a class."]
    return source


def subfolders(path: Path) -> list[str]:
    with os.scandir(path) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not is_junk(entry.name))


def is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS) and name[0] != "."


def is_any_image(name: str) -> bool:
    """Return whether Pillow decodes files with this ending. A class folder holds only those that torchvision takes."""
    return is_image(name) or (os.path.splitext(name)[1].lower() in _pillows_endings() and name[0] != ".")


@cache
def _pillows_endings() -> set[str]:
    formats = Image.registered_extensions().items()
    return {ending for ending, name in formats if name in Image.OPEN and name not in _NOT_DECODED}


def _has_splits(path: Path) -> bool:
    """Return whether the folder has splits. A `train` folder that directly holds images is a class of that name."""
    train = path / "train"
    return train.is_dir() and bool(subfolders(train)) and not any(map(is_image, os.listdir(train)))


def _split_folder(path: Path, split: str | None) -> Path:
    if _has_splits(path):
        if split is not None and split not in subfolders(path):
            raise unknown(f"split of {path}:", split, subfolders(path))
        return path / (split or "train")
    if split is not None and split != path.name:
        raise InputError(f"split={split!r} needs a folder with train/ above its class folders, and {path} has none.")
    return path


def _class_map(root: Path) -> list[str]:
    """Return the class names, from a sibling `train` if it has them all, so that a missing class shifts no labels."""
    own = subfolders(root)
    if root.name != "train" and os.access(root.parent / "train", os.R_OK) and _has_splits(root.parent):
        train = subfolders(root.parent / "train")
        if set(own) <= set(train):
            return train
    return own


class _Scan:
    """An iterable of each image's relative path and label, in the order of torchvision's ImageFolder."""

    def __init__(self, root: Path, classes: list[str]) -> None:
        self._root = root
        self._classes = classes
        self.ignored = len(set(os.listdir(root)) - set(classes))

    def __iter__(self) -> Iterator[tuple[str, int]]:
        for label, name in enumerate(self._classes):
            if (self._root / name).is_dir():
                for folder, files in sorted(self._walk(name, frozenset([os.path.realpath(self._root)]))):
                    yield from zip(map(f"{folder}/".__add__, files), repeat(label))

    def _walk(self, folder: str, above: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
        real = os.path.realpath(self._root / folder)
        if real in above:  # A symbolic link leads back up the tree.
            self.ignored += 1
            return
        files, folders = [], []
        with os.scandir(real) as entries:
            for entry in entries:
                if entry.is_dir() and not is_junk(entry.name):
                    folders.append(entry.name)
                elif is_image(entry.name):
                    files.append(entry.name)
                else:
                    self.ignored += 1
        yield folder, sorted(files)
        for name in folders:
            yield from self._walk(f"{folder}/{name}", above | {real})
