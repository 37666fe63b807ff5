"""Collate columns into a batch, with the structure that torch's `default_collate` would give."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from speedtune.samples.schema import Columns, Schema
from speedtune.samples.tree import BUILT_IN, Tree, part_at, unflatten, with_part


def as_lists(samples: Iterable[Any]) -> list[list[Any]]:
    """Collate into a list for each part, for samples whose parts differ in size and so cannot be stacked."""
    return [list(part) for part in zip(*samples, strict=True)]


def stack_columns(tree: Tree | None, stacked: Iterable[Any], classes: Mapping[str, type] = BUILT_IN) -> Any:
    """Assemble a batch from fields that are each collated already."""
    return unflatten(tree, iter(stacked), {**classes, "tuple": list})


def collate_with_images(schema: Schema, images: Any, others: Columns, *, stack: bool) -> Any:
    """Build a batch from `images`, which are collated already, and the remaining fields in `others`."""
    if not stack:
        return as_lists(schema.samples({**others, schema.image: images}))
    if all(isinstance(column, np.ndarray) for column in others.values()):
        columns = (images if field is schema.image else torch.from_numpy(others[field]) for field in schema.fields)
        return stack_columns(schema.tree, columns)
    blanks = [0] * len(next(iter(others.values())))
    return with_part(
        collate_fields(schema, list(schema.samples({**others, schema.image: blanks}))), schema.image.path, images
    )


def collate_fields(schema: Schema | None, samples: Any) -> Any:
    """Collate as `default_collate` does, but put each field that does not stack in a list."""
    fields = [field for field in schema.fields if not field.stacks] if schema else []
    listed = {field.path: [part_at(sample, field.path) for sample in samples] for field in fields}
    for path in listed:
        samples = [with_part(sample, path, 0) for sample in samples]
    batch = default_collate(samples)
    for path, values in listed.items():
        batch = with_part(batch, path, values)
    return batch
