"""From the user's `data` argument to a source."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.sources.base import ImageSource, Source
from speedtune.sources.bucket import open_bucket
from speedtune.sources.cifar10 import open_cifar10
from speedtune.sources.folder import open_folder
from speedtune.sources.options import LoaderOptions
from speedtune.sources.registry import FORMATS, format_of_path
from speedtune.sources.selection import only_classes, renumbered, without_bad
from speedtune.sources.synthetic import open_random
from speedtune.system.paths import PathLike, default_data_dir, user_path
from speedtune.system.s3 import is_s3
from speedtune.system.user_code import absolute_spec, is_spec, load_object

NAMES = ("cifar10", "random")


def is_named(data: object) -> bool:
    """A bare name is a named dataset even beside a folder of that name, which is `./name`."""
    return isinstance(data, str) and (data.lower() in ("cifar10", "cifar-10") or data.partition(":")[0] == "random")


def anchored(data: Any) -> Any:
    """`data` in a form that means the same from any working directory."""
    if is_spec(data):
        return absolute_spec(data)
    if not isinstance(data, str | os.PathLike) or is_named(data) or not data or "://" in os.fspath(data):
        return data
    path = user_path(data)
    return str(path) if os.path.exists(path) or format_of_path(path) else data


@dataclass(frozen=True)
class Opener:
    """The data and its keywords. Each loader opens them anew, so that a changed file is never served from a copy."""

    data: Any
    cache: Cache
    label: str | None = None
    classes: Any = None
    split: str | None = None
    data_dir: str | None = None
    skip_bad: bool = False
    convert: bool = False
    data_version: str | None = None
    reuse: bool = True

    @classmethod
    def of(
        cls,
        data: Any,
        cache: Cache,
        classes: Any = None,
        split: str | None = None,
        data_dir: PathLike | None = None,
        skip_bad: bool = False,
        convert: bool = False,
        data_version: object = None,
        reuse: bool = True,
    ) -> "Opener":
        data, folder = anchored(data), None if data_dir is None else str(user_path(data_dir))
        if isinstance(classes, Iterable) and not isinstance(classes, str):
            classes = [each.item() if hasattr(each, "item") else each for each in classes]
        label, version = data if isinstance(data, str) else None, None if data_version is None else str(data_version)
        return cls(
            load_object(data), cache, label, classes, split, folder, bool(skip_bad), bool(convert), version, bool(reuse)
        )

    def keywords(self) -> dict[str, Any]:
        """Those that were given."""
        names = ("classes", "split", "data_dir", "skip_bad", "convert", "data_version")
        given = {name: value for name in names if (value := getattr(self, name)) is not None and value is not False}
        return given | ({} if self.reuse else {"reuse": False})

    def open(self, *, may_download: bool = True, like: Source | None = None) -> Source:
        """`like` is the tuned data, whose class numbers and collation other data takes over."""
        began = time.perf_counter()
        loader_options = LoaderOptions() if like is None else like.loader_options.for_other_data()
        source: Source
        if isinstance(self.data, str | os.PathLike):
            source = _open_named(self.data, self.cache, self.split, self.data_dir, may_download)
            source.loader_options = loader_options
        elif isinstance(self.data, Source):
            source = self.data.updated(loader_options=loader_options)
        else:
            from speedtune.sources.dataset.recognise import unpack

            if self.split is not None:
                raise InputError("split applies to named datasets and folders. A Dataset object is already one split.")
            source = unpack(self.data, loader_options)
        source.label = self.label or source.label
        if like is not None and like.classes and source.classes_from_folders and isinstance(source, ImageSource):
            source = renumbered(source, like)
        if self.classes is not None:
            source = only_classes(source, self.classes)
        if self.skip_bad and (like is None or isinstance(source, ImageSource)):
            source = without_bad(source, self.cache)
        if self.convert and not isinstance(source, ImageSource):
            source.key_options = {**source.key_options, "convert": True}
        if self.data_version is not None:
            source.key_options = {**source.key_options, "data_version": self.data_version}
        source.allows_reuse = self.reuse
        source.opened_in = time.perf_counter() - began
        return source

    def for_other_data(self, data: Any) -> "Opener":
        """The choice of classes, `skip_bad` and `reuse` carry over. Freezing other data is never implied."""
        folder = self.data_dir if is_named(data) else None
        if self.data_dir and isinstance(data, str | os.PathLike) and (found := format_of_path(user_path(data))):
            folder = found.data_dir_like(user_path(data), Path(self.data_dir), self.cache)
        other = Opener.of(data, self.cache, self.classes, data_dir=folder)
        return replace(other, skip_bad=self.skip_bad, reuse=self.reuse)


def open_source(data: Any, cache: Cache, *, may_download: bool = True, **keywords: Any) -> Source:
    return Opener.of(data, cache, **keywords).open(may_download=may_download)


def _open_named(data: PathLike, cache: Cache, split: str | None, data_dir: PathLike | None, download: bool) -> Source:
    if not is_named(data):
        return _open_path(data, cache, split, None if data_dir is None else user_path(data_dir))
    if str(data).startswith("random"):
        return open_random(str(data).partition(":")[2], split, cache)
    return open_cifar10(user_path(data_dir or default_data_dir()), split, may_download=download)


def _open_path(data: PathLike, cache: Cache, split: str | None, data_dir: Path | None) -> Source:
    text, path = os.fspath(data), user_path(data)
    if is_s3(text):
        return open_bucket(text, split, cache)
    if "://" in text:
        raise InputError("Of URLs, only s3://bucket/prefix can be read. Copy other data to a folder first.")
    found = format_of_path(path) if text else None
    if text and not found and os.path.isdir(path):
        return open_folder(path, split)
    if split is not None:
        raise InputError(f"split applies to named datasets and image folders, and {path} is neither.")
    if found:
        return found.open(path, data_dir, cache)
    if text and os.path.exists(path):
        hint = f"Name the dataset in it, as {text}:NAME" if path.suffix == ".py" else "Give a folder of class folders"
        files = " nor ".join(each.file for each in FORMATS if each.file)
        raise InputError(f"{path} is a file, and neither {files}. {hint}.")
    if os.sep in text or path.suffix:
        raise InputError(f"There is no {'file' if path.suffix else 'folder'} {path}.")
    raise InputError(f"{unknown('dataset', text, NAMES)} Or give the path of an image folder.")
