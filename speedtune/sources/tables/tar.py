"""WebDataset shards: tar files in which a sample is the files of one name, and a column is an ending."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.sources.base import Source
from speedtune.sources.data_files import DataFile, Place, has_ending
from speedtune.sources.folder import is_any_image
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.splits import files_of_split, has_split_files
from speedtune.sources.tables.cells import from_bytes, numeric, whole
from speedtune.sources.tables.columns import CAPTIONS, Column, Kind
from speedtune.sources.tables.table import Member, Row, Table, TableChunk, damage, parsed

_COMPRESSED: dict[str, Callable[..., Any]] = {"gz": gzip.open, "tgz": gzip.open, "xz": lzma.open, "bz2": bz2.open}
_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_LABELS = ("class", "cls", "cls2", "label", "cls.gz")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*_LABELS, "index", "inx"), "integer"),
    **dict.fromkeys((*CAPTIONS, "transcript"), "text"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("wav", "flac", "ogg", "mp3", "opus"), "audio"),
    "npy": "array",
}
_ANY_IMAGE, _GZIP = "image", ".gz"
_LOOKED_AT = 50
_NOT_A_SAMPLE = re.compile(r"__[^/]*__($|/)|(.*/)?(__MACOSX/|\.[^/]*$)")
"""The pattern matches WebDataset's own metadata, and what macOS adds to an archive."""


class _File(NamedTuple):
    key: str
    ending: str
    stored: bytes | Member | None

    @property
    def content(self) -> Any:
        is_packed = isinstance(self.stored, bytes) and self.ending.endswith(_GZIP)
        return gzip.decompress(self.stored) if is_packed else self.stored  # type: ignore[arg-type]


class _Strict(tarfile.TarInfo):
    """A header that raises if it is truncated or damaged, which tarfile would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def _is_shard(name: str) -> bool:
    return has_ending(name, _ENDINGS)


def _split(member: str) -> tuple[str, str] | None:
    """Return a member's sample key and extension, or None if it is not part of a sample."""
    folder, slash, name = member.rpartition("/")
    key, dot, ending = name.partition(".")
    return (folder + slash + key, ending.lower()) if dot and not _NOT_A_SAMPLE.match(member) else None


def _kind(ending: str) -> Kind:
    ending = ending.removesuffix(_GZIP)
    return "image" if is_any_image(f"a.{ending}") else _KINDS.get(ending.rpartition(".")[2], "bytes")


def _takes(column: Column, columns: Sequence[Column], ending: str) -> bool:
    if column.name != _ANY_IMAGE or column.kind != "image":
        return ending in column.keys
    return _kind(ending) == "image" and not any(ending in each.keys for each in columns if each is not column)


def image_picker(columns: Sequence[Column]) -> Callable[[str], bool]:
    """Return a function that tells, from a member's name, whether it counts towards a `Member`'s place."""
    image = next(column for column in columns if column.is_an_image)
    return lambda member: bool((parts := _split(member)) and _takes(image, columns, parts[1]))


class ShardTable(Table):
    """A table of WebDataset shards, in which each shard is one chunk."""

    kind = "shards"
    format: str | None = "webdataset"

    def __init__(self, origin: object, files: Sequence[DataFile]) -> None:
        super().__init__(origin, files)
        self.has_offsets = all(str(file).lower().endswith(".tar") for file in files)
        self._endings: list[str] = []

    def columns(self) -> list[Column]:
        samples = self._first_samples()
        self._endings = endings = list(dict.fromkeys(ending for sample in samples for ending in sample))
        if any(ending.endswith(_GZIP) and _kind(ending) == "image" for ending in endings):
            self.has_offsets, self.format = False, None  # Only `rows` unpacks them.
        columns = [Column(ending, _kind(ending), (ending,)) for ending in endings]
        images = tuple(column.name for column in columns if column.is_an_image)
        if images and 2 * sum(len(sample.keys() & images) > 1 for sample in samples) < len(samples):
            columns = [Column(_ANY_IMAGE, "image", images), *(each for each in columns if not each.is_an_image)]
        keys = tuple(
            ending for ending in (*_LABELS, "json") if any(_label(each.get(ending)) is not None for each in samples)
        )
        if images and keys:
            label = Column("label", "integer", keys[: max(1, len(keys) - ("json" in keys))])
            columns = [label, *(column for column in columns if column.name not in _LABELS)]
        return columns

    def _first_samples(self) -> list[dict[str, Any]]:
        problem = ""
        for file in self.files[:_LOOKED_AT]:
            samples = []
            try:
                with closing(
                    _members(file, lambda ending: "read" if ending in (*_LABELS, "json") else None)
                ) as members:
                    for _, parts in islice(groupby(members, lambda member: member.key), _LOOKED_AT):
                        samples.append({part.ending: part.content for part in parts})
            except Exception as error:
                problem = problem or f"Cannot read the shard {file}: it is damaged ({damage(error)})."
            if samples:
                return samples
        raise InputError(problem or f"There are no samples in {self.origin}.")

    def column(self, available: Sequence[Column], name: str) -> Column:
        """Return the column of this name. WebDataset's 'jpg;png' selects whichever of them a sample has."""
        endings = tuple(each.strip().lower().removeprefix(".") for each in name.split(";"))
        if any(ending in self._endings for ending in endings):
            return Column(";".join(endings), _kind(endings[0]), endings)
        if name.lower() == _ANY_IMAGE and (images := [each for each in self._endings if _kind(each) == "image"]):
            return Column(_ANY_IMAGE, "image", tuple(images))
        hidden = [
            Column(each, _kind(each), (each,)) for each in self._endings if each not in {c.name for c in available}
        ]
        return super().column([*available, *hidden], name)

    def where(self, file: int, row: int) -> str:
        return f"{self.files[file]}, sample {row + 1}"

    def rows(self, chunk: TableChunk, columns: Sequence[Column], *, skim: bool = False) -> Generator[Row, None, None]:
        columns = [replace(each, keys=(*_LABELS, "json")) if _is_the_label(each) else each for each in columns]
        image = next((place for place, column in enumerate(columns) if column.is_an_image), None)
        takers: dict[str, list[int]] = {}

        def way(ending: str) -> str | None:
            if ending not in takers:
                takers[ending] = [place for place, column in enumerate(columns) if _takes(column, columns, ending)]
            return "skim" if skim and self.format and takers[ending] == [image] else "read" if takers[ending] else None

        file = self.files[chunk.file]
        with closing(_members(file, way)) as members:
            try:
                for key, parts in groupby(members, lambda member: member.key):
                    cells: list[Any] = [None] * len(columns)
                    for part in parts:
                        for place in takers[part.ending]:
                            cells[place] = [*(cells[place] or ()), part]
                    row = parsed(columns, cells, _cell)
                    yield f"{row} (its key is {key!r})" if isinstance(row, str) else row
            except (tarfile.TarError, EOFError) as error:
                if not (isinstance(error, EOFError) or str(file).lower().endswith(".tar")):
                    raise
                yield f"the shard is cut or damaged here ({error}), and the rest of it is lost"


def _is_the_label(column: Column) -> bool:
    return column.name == "label" and column.kind == "integer"


def _cell(column: Column, parts: list[Any]) -> Any:
    if _is_the_label(column):
        labels = (_label(part.content) for part in sorted(parts, key=lambda part: (part.ending == "json", part.ending)))
        return next((label for label in labels if label is not None), None)
    if len(parts) > 1:
        raise ValueError(f"it could be {' or '.join('.' + part.ending for part in parts)}")
    if type(content := parts[0].content) is Member:
        return content
    if column.kind == "array":
        return numeric(np.load(io.BytesIO(content), allow_pickle=False))
    if column.kind in ("integer", "json"):
        return whole(int(content)) if column.kind == "integer" else json.loads(content)
    return from_bytes(column.kind, content)


def _label(content: bytes | None) -> int | None:
    value = None
    with suppress(ValueError):
        value = content and (int(content) if content.strip().isdigit() else json.loads(content))
    if isinstance(value, dict):
        value = next((value[key] for key in ("cls", "cls2", "class", "label") if key in value), None)
    return value if type(value) is int and abs(value) < 2**63 else None


def _members(file: DataFile, way: Callable[[str], str | None]) -> Generator[_File, None, None]:
    """Yield a shard's files. `way` says for each extension whether to 'read' its files, 'skim' them, or neither."""
    with ExitStack() as opened:
        stream = opened.enter_context(file.open())
        can_seek = stream.seekable()
        if unpack := _COMPRESSED.get(str(file).rpartition(".")[2].lower()):
            stream, can_seek = opened.enter_context(unpack(stream)), False
        mode: Any = "r:" if can_seek else "r|"
        archive = opened.enter_context(tarfile.open(fileobj=stream, mode=mode, tarinfo=_Strict))
        yield from _files_in(archive, way)
        while unpack and stream.read(1 << 20):  # The stream's checksum comes last.
            pass


def _files_in(archive: Any, way: Callable[[str], str | None]) -> Iterator[_File]:
    place = 0
    while member := archive.next():
        archive.members.clear()
        if member.isreg() and (parts := _split(member.name)):
            if (how := way(parts[1])) == "skim":
                yield _File(*parts, Member(member.size, member.offset_data, place))
                place += 1
            else:
                yield _File(*parts, archive.extractfile(member).read() if how else None)


class Shards(DataFormat):
    file, has_columns, has_splits = "a .tar shard", True, True

    def takes_path(self, path: Place) -> bool:
        return has_split_files(path, _is_shard)

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        from speedtune.sources.tables.source import open_table  # This imports torch.

        return open_table(ShardTable(path, files_of_split(path, wanted.split, _is_shard, "shard")), wanted, cache)
