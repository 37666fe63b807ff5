"""Data in S3: class folders, WebDataset shards or a Deep Lake dataset."""

import fnmatch
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.sources.base import Source
from speedtune.sources.deeplake import LOG, DeepLakeSource
from speedtune.sources.files import NamedSource, stamp_of
from speedtune.sources.folder import is_image, is_junk
from speedtune.sources.tar import Shard, TarSource, expand, is_shard
from speedtune.system.s3 import Listed, S3Path, concurrently, deeplake_credentials
from speedtune.system.units import counted


class BucketSource(NamedSource):
    """One object an image."""

    def __init__(self, root: S3Path, classes: list[str]) -> None:
        """`classes` are those of the training split, if this is another."""
        self._root, self._ignored = root, 0
        found: dict[str, int] = {}
        self._build_index(self._samples(found))
        if not len(self):
            raise InputError(f"No images in class folders under {root}. Expected objects such as {root}/cat/001.jpg.")
        own = _class_folders(root)  # as on a disk, a class with no images keeps its number
        self.classes = classes if set(own) <= set(classes) else own
        self.classes_from_folders = True
        numbers = {name: label for label, name in enumerate(self.classes)}
        labels = np.array([numbers[name] for name in found])[self.labels]
        order = np.argsort(labels, kind="stable")  # a listing puts "cat-big/" before "cat/"
        self._index, self.labels = self._index[order], labels[order]
        if self._ignored:
            self.notes = [f"Ignored {counted(self._ignored, 'object')}: hidden, or not an image in a class."]

    def _samples(self, found: dict[str, int]) -> Iterator[tuple[bytes, int, int, int]]:
        for listed in self._root.walk():
            if parts := _image_in_a_class(self._root, listed):
                yield (
                    "/".join(parts).encode(),
                    listed.size,
                    stamp_of(listed.etag),
                    found.setdefault(parts[0], len(found)),
                )
            elif not listed.key.endswith("/"):
                self._ignored += 1

    def path(self, index: int) -> str:
        return str(self._root / self._name(index).decode())

    def read(self, indices: np.ndarray) -> list[bytes]:
        return concurrently(lambda index: (self._root / self._name(index).decode()).read_bytes(), indices.tolist())


class _RemoteShard(Shard):
    def __init__(self, bucket: str, listed: Listed) -> None:
        self._object = S3Path(bucket, listed.key)
        self.path, self.size, self.version = str(self._object), listed.size, listed.etag

    def open(self) -> IO[bytes]:
        return self._object.open()

    def read(self, offset: int, size: int) -> bytes:
        return self._object.read_bytes(offset, size)


def open_bucket(url: str, split: str | None, cache: Cache) -> Source:
    root = S3Path.reach(url)
    source: Source
    if is_shard(root.key):
        source = TarSource(_matching(root), cache, remote=True)
    elif next((root / LOG).walk(), None):
        source = DeepLakeSource(str(root), cache, deeplake_credentials)
    else:
        start = list(islice(root.walk(), 100))
        if any(is_shard(each.key) for each in start) and not any(is_image(each.key) for each in start):
            source = TarSource(_matching(root / "*"), cache, remote=True)
        else:
            source = _folder(root, split)
            split = None
    if split is not None:
        raise InputError(f"split applies to named datasets and image folders, and {root} is neither.")
    source.remote = str(root)
    return source


def _matching(pattern: S3Path) -> list[Shard]:
    stem = re.split(r"[{*]", pattern.key)[0]
    listed = {each.key: each for each in S3Path(pattern.bucket, stem).walk("") if is_shard(each.key)}
    keys = []
    for name in expand(pattern.key):
        matches = fnmatch.filter(listed, name) if "*" in name else [name] * (name in listed)
        if not (matches := [key for key in matches if key.count("/") == name.count("/")]):
            raise InputError(f"There is no shard {S3Path(pattern.bucket, name)}.")
        keys += matches
    return [_RemoteShard(pattern.bucket, listed[key]) for key in keys]


def _class_folders(root: S3Path) -> list[str]:
    return sorted(name for name in root.folders() if not is_junk(name))


def _image_in_a_class(root: S3Path, listed: Listed) -> list[str] | None:
    parts = listed.key[len(root.key) :].lstrip("/").split("/")
    return parts if len(parts) > 1 and is_image(parts[-1]) and not any(map(is_junk, parts)) else None


def _folder(root: S3Path, split: str | None) -> BucketSource:
    def holds_classes(place: S3Path) -> bool:
        return any(_image_in_a_class(place, each) for each in islice(place.walk(), 100))

    above, _, name = root.key.rpartition("/")
    if holds_classes(root / "train"):
        parent, name = root, split or "train"
        if not holds_classes(parent / name):
            raise unknown(f"split of {root}:", name, ["train"])
    elif split not in (None, name):
        raise InputError(f"split={split!r} needs train/ above the class folders, and {root} has none.")
    elif not name:
        return BucketSource(root, [])
    else:
        parent = S3Path(root.bucket, above)
    try:
        known = [] if name == "train" else _class_folders(parent / "train")
    except InputError:  # the credentials may reach no further than the prefix
        known = []
    return BucketSource(parent / name, known)
