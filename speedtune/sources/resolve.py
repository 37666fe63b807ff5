"""Resolve the user's `data` argument to a source."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.sources.base import ImageSource, Source
from speedtune.sources.bucket import open_bucket
from speedtune.sources.cifar10 import open_cifar10
from speedtune.sources.folder import open_folder
from speedtune.sources.format import Wanted
from speedtune.sources.formats import FORMATS, format_of_path
from speedtune.sources.options import LoaderOptions
from speedtune.sources.selection import only_classes, renumbered, without_bad
from speedtune.sources.splits import training_data
from speedtune.sources.synthetic import open_random
from speedtune.sources.tables.columns import names_in
from speedtune.system.log import logger
from speedtune.system.paths import PathLike, default_data_dir, user_path
from speedtune.system.s3 import S3Path, is_s3
from speedtune.system.user_code import absolute_spec, is_spec, load_object

NAMES = ("cifar10", "random")


def is_named(data: object) -> bool:
    """Return whether `data` is a named dataset. A bare name wins over a folder of that name, which is `./name`."""
    return isinstance(data, str) and (data.lower() in ("cifar10", "cifar-10") or data.partition(":")[0] == "random")


def anchored(data: Any) -> Any:
    """Return `data` in a form that means the same from any working directory."""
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
    columns: tuple[str, ...] | None = None
    collate_fn: Any = None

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
        columns: Any = None,
        collate_fn: Any = None,
    ) -> "Opener":
        data, folder = anchored(data), None if data_dir is None else str(_place(os.fspath(data_dir)))
        if isinstance(classes, Iterable) and not isinstance(classes, str):
            classes = [each.item() if hasattr(each, "item") else each for each in classes]
        label, version = data if isinstance(data, str) else None, None if data_version is None else str(data_version)
        if not ((collate_fn := load_object(collate_fn)) is None or callable(collate_fn)):
            raise InputError(f"collate_fn must be a callable or file.py:name, not {collate_fn!r:.60}.")
        chosen = bool(skip_bad), bool(convert), version, bool(reuse), names_in(columns), collate_fn
        return cls(load_object(data), cache, label, classes, split, folder, *chosen)

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that were given and are plain values."""
        names = ("classes", "split", "data_dir", "skip_bad", "convert", "data_version", "columns")
        given = {name: value for name in names if (value := getattr(self, name)) is not None and value is not False}
        return given | ({} if self.reuse else {"reuse": False})

    @property
    def _wanted(self) -> Wanted:
        return Wanted(self.split, None if self.data_dir is None else _place(self.data_dir), self.columns, self.skip_bad)

    def open(self, *, may_download: bool = True, like: Source | None = None) -> Source:
        """Open the data as a source. It takes over the class numbers and collation of `like`, the tuned data."""
        began = time.perf_counter()
        loader_options = (
            LoaderOptions(collate=self.collate_fn) if like is None else like.loader_options.for_other_data()
        )
        source: Source
        if isinstance(self.data, str | os.PathLike):
            source = _open_named(self.data, self._wanted, self.cache, may_download)
            if like is None and source.classes_from_folders and not is_named(self.data):
                _number_as_in_training(source, _place(os.fspath(self.data)), self._wanted, self.cache)
            source.loader_options = loader_options
            if self.classes is None and not is_named(self.data):
                source.origin = " ".join(map(str, filter(None, [self.data, self.split, self.columns, self.data_dir])))
        elif isinstance(self.data, Source):
            source = self.data.updated(loader_options=loader_options)
        else:
            from speedtune.sources.dataset.recognise import unpack

            if self.split is not None:
                raise InputError("split applies to named datasets and folders. A Dataset object is already one split.")
            _refuse_columns(self.columns, "a Dataset object")
            source = unpack(self.data, loader_options)
            if self.collate_fn and source.loader_options.given:
                raise InputError("Give collate_fn to your DataLoader, and not beside it.")
        source.label = self.label or source.label
        if like is not None and like.classes and source.classes_from_folders and isinstance(source, ImageSource):
            source = renumbered(source, like)
        if self.classes is not None:
            source = only_classes(source, self.classes)
        if self.skip_bad and not source.records and (like is None or isinstance(source, ImageSource)):
            source = without_bad(source, self.cache)
        if self.convert and not isinstance(source, ImageSource):
            source.key_options = {**source.key_options, "convert": True}
        if self.data_version is not None:
            source.key_options = {**source.key_options, "data_version": self.data_version}
        if self.columns is not None:
            source.key_options = {**source.key_options, "columns": list(self.columns)}
        source.allows_reuse = self.reuse
        source.opened_in = time.perf_counter() - began
        return source

    def for_other_data(self, data: Any) -> "Opener":
        """Return an opener for other data. Classes, columns, `skip_bad` and `reuse` carry over; `convert` does not."""
        folder, columns = self.data_dir if is_named(data) else None, None
        is_a_path = isinstance(data, str | os.PathLike) and not (is_named(data) or is_spec(data))
        if (self.data_dir or self.columns) and is_a_path and (found := format_of_path(path := _place(os.fspath(data)))):
            columns = self.columns if found.has_columns else None
            folder = found.data_dir_like(path, replace(self._wanted, columns=columns), self.cache)
        other = Opener.of(data, self.cache, self.classes, data_dir=folder, columns=columns)
        return replace(other, skip_bad=self.skip_bad, reuse=self.reuse)


def open_source(data: Any, cache: Cache, *, may_download: bool = True, **keywords: Any) -> Source:
    return Opener.of(data, cache, **keywords).open(may_download=may_download)


def _open_named(data: PathLike, wanted: Wanted, cache: Cache, may_download: bool) -> Source:
    if not is_named(data):
        return _open_path(os.fspath(data), wanted, cache)
    _refuse_columns(wanted.columns, data)
    if str(data).startswith("random"):
        return open_random(str(data).partition(":")[2], wanted.split, cache)
    if isinstance(folder := wanted.data_dir or user_path(default_data_dir()), S3Path):
        raise InputError("CIFAR-10's data_dir must be on a disk.")
    return open_cifar10(folder, wanted.split, may_download=may_download)


def _number_as_in_training(source: Source, path: Path | S3Path, wanted: Wanted, cache: Cache) -> None:
    """Give a table's class names the numbers of its training split, so that a missing class shifts no labels."""
    found = format_of_path(path)
    if not (found and isinstance(source, ImageSource)):
        return
    if (place := training_data(path, wanted.split, has_splits=found.has_splits)) is None:
        return
    wanted = replace(wanted, split=place[1], skip_bad=True)
    with suppress(InputError, OSError):  # There may be no such split.
        folder = found.data_dir_like(place[0], wanted, cache)
        training = found.open(place[0], replace(wanted, data_dir=_place(folder) if folder else None), cache)
        if set(source.classes) <= set(training.classes):
            renumbered(source, training)
            source.notes = [*source.notes, "The classes have the numbers of the training split."]
        elif not set(source.classes).isdisjoint(training.classes):
            logger.warning(f"{path} has classes that its training split lacks, so the two are numbered differently.")


def _place(text: str) -> Path | S3Path:
    if "://" in text and not is_s3(text):
        raise InputError("Of URLs, only s3://bucket/prefix can be read. Copy other data to a folder first.")
    return S3Path.reach(text) if is_s3(text) else user_path(text)


def _refuse_columns(columns: object, data: object) -> None:
    if columns is not None:
        raise InputError(
            f"columns applies to shards, Parquet, Arrow, Zarr, N5 and tables of labels, and not to {data}."
        )


def _open_path(text: str, wanted: Wanted, cache: Cache) -> Source:
    path = _place(text)
    found = format_of_path(path) if text else None
    if not (found and found.has_columns) and (isinstance(path, S3Path) or os.path.exists(path)):
        _refuse_columns(wanted.columns, path)
    if found:
        if wanted.split is not None and not found.has_splits:
            raise InputError(f"split applies to named datasets and folders of splits, and {path} is neither.")
        return found.open(path, wanted, cache)
    if isinstance(path, S3Path):
        return open_bucket(path, wanted.split, cache)
    if text and os.path.isdir(path):
        return open_folder(path, wanted.split)
    if text and os.path.exists(path):
        hint = f"Name the dataset in it, as {text}:NAME" if path.suffix == ".py" else "Give a folder of class folders"
        files = " nor ".join(each.file for each in FORMATS if each.file)
        raise InputError(f"{path} is a file, and neither {files}. {hint}.")
    if os.sep in text or path.suffix:
        raise InputError(f"There is no {'file' if path.suffix else 'folder'} {path}.")
    raise InputError(f"{unknown('dataset', text, NAMES)} Or give the path of an image folder.")
