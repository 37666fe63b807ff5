"""Images in S3: one object each, or a Deep Lake dataset."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Self

import numpy as np

from speedtune.cache.kept import KeptDownloads
from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.sources.base import Source
from speedtune.sources.deeplake import LOG, DeepLakeSource
from speedtune.sources.files import NamedSource, stamp_of
from speedtune.sources.folder import is_image, is_junk
from speedtune.system.s3 import Listed, S3Path, concurrently, connection_settings
from speedtune.system.units import counted


class ObjectSource(NamedSource):
    _root: S3Path

    @classmethod
    def of(cls, root: S3Path, samples: Sequence[tuple[str, int]]) -> Self:
        """Build a source from each image's name below the root, and its label."""
        source, listed = cls(), {each.key: each for each in root.walk()}
        source._root, found = root, ((name, listed[(root / name).key], label) for name, label in samples)
        source._build_index((name.encode(), each.size, stamp_of(each.etag), label) for name, each, label in found)
        return source

    def keeping(self, downloads: KeptDownloads) -> Self:
        return self.updated(_root=downloads.path(self._root))

    def path(self, index: int) -> str:
        return str(self._root / self._name(index).decode())

    def _stored(self, indices: np.ndarray) -> list[bytes]:
        return concurrently(lambda index: (self._root / self._name(index).decode()).read_bytes(), indices.tolist())


class BucketSource(ObjectSource):
    """Class folders in a bucket. For a split other than training, `classes` are those of the training split."""

    def __init__(self, root: S3Path, classes: list[str]) -> None:
        self._root, self._ignored = root, 0
        own = _class_folders(root)  # As on a disk, a class with no images keeps its number.
        self.classes = classes if set(own) <= set(classes) else own
        self.classes_from_folders = True
        self._build_index(self._samples())
        if not len(self):
            raise InputError(f"No images in class folders under {root}. Expected objects such as {root}/cat/001.jpg.")
        order = np.argsort(self.labels, kind="stable")  # A listing puts "cat-big/" before "cat/".
        self._index, self.labels = self._index[order], self.labels[order]
        if self._ignored:
            self.notes = [f"Ignored {counted(self._ignored, 'object')}: hidden, or not an image in a class."]

    def _samples(self) -> Iterator[tuple[bytes, int, int, int]]:
        numbers = {name: label for label, name in enumerate(self.classes)}
        for listed in self._root.walk():
            if (parts := _image_in_a_class(self._root, listed)) and parts[0] in numbers:
                yield "/".join(parts).encode(), listed.size, stamp_of(listed.etag), numbers[parts[0]]
            elif not listed.key.endswith("/"):
                self._ignored += 1


def open_bucket(root: S3Path, split: str | None, cache: Cache) -> Source:
    source: Source
    if not next((root / LOG).walk(), None):
        source = _folder(root, split)
    elif split is None:
        source = DeepLakeSource(str(root), cache, connection_settings)
    else:
        raise InputError(f"split does not apply to {root}, which is a Deep Lake dataset.")
    source.remote = str(root)
    return source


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
    except InputError:  # The credentials may reach no further than the prefix.
        known = []
    return BucketSource(parent / name, known)
