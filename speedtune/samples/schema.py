"""What a source's samples hold: a tree, and a field for each of its leaves."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from speedtune.samples.tree import Path, Tree, unflatten

Kind = Literal["image", "mask", "boxes", "array", "tensor", "text", "bytes", "number", "value", "tree"]
"""'tree' is a part whose structure or kind differs between samples, such as a list of annotations."""


@dataclass(frozen=True)
class Field:
    """One leaf of a sample. Its dtype (the codec's name for it), shape or a side is None if it varies or is unknown."""

    path: Path
    kind: Kind
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    rows_of: Path | None = None
    """For values with one row per box, this is the path of the boxes. A row is dropped with its box."""
    stacks: bool = True
    """A field that does not stack appears in a batch as a list of its values."""

    @property
    def is_fixed(self) -> bool:
        return self.dtype is not None and self.shape is not None and None not in self.shape


Columns = Mapping[Field, Any]
"""`Columns` maps some fields of a batch to sequences with one value per sample. Numbers may be one array."""


@dataclass(frozen=True)
class Schema:
    """The structure of a sample: its tree, and its fields in the order of the tree's leaves."""

    tree: Tree | None
    fields: tuple[Field, ...]

    @cached_property
    def has_boxes(self) -> bool:
        return bool(self.of_kind("boxes"))

    def of_kind(self, kind: Kind) -> list[Field]:
        return [field for field in self.fields if field.kind == kind]

    @cached_property
    def image(self) -> Field:
        """The first image field is the one that a pipeline applies to."""
        return self.of_kind("image")[0]

    @cached_property
    def is_fixed(self) -> bool:
        """A schema is fixed if all samples have the same structure, dtypes and shapes."""
        return all(field.is_fixed for field in self.fields)

    def samples(self, columns: Columns) -> Iterator[Any]:
        """Yield samples from a column for every field. A column may be an iterator, which is consumed lazily."""
        values: list[Iterable[Any]] = [columns[field] for field in self.fields]
        plain = [each.tolist() if isinstance(each, np.ndarray) and each.ndim == 1 else each for each in values]
        return (unflatten(self.tree, iter(row)) for row in zip(*plain, strict=True))


def pair(first: Tree | None = None, second: Tree | None = None) -> Tree:
    return Tree("tuple", (0, 1), (first, second))


VARYING = Schema(None, (Field((), "tree"),))
"""This schema fits any samples, and so describes those that differ from each other."""
LABEL = Field((1,), "number", "int", ())
LABELLED = Schema(pair(), (Field((0,), "image"), LABEL))
