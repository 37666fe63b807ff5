"""Apply the user's transform and `collate_fn` to whole samples, as their `DataLoader` would."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import default_collate, default_convert

from speedtune.pipeline.boxes import transform_pairs
from speedtune.samples.collate import as_lists, collate_fields
from speedtune.samples.schema import Schema
from speedtune.samples.tree import part_at, with_part
from speedtune.sources.base import Source, Transform


def transformed(schema: Schema | None, transform: Transform | None, samples: Any) -> Any:
    """Transform each sample's image, together with any boxes. Without an image, transform its first part."""
    if schema and schema.has_boxes:
        return transform_pairs(schema, samples, transform)
    if transform is None:
        return samples
    if schema:
        path = schema.image.path
        return [with_part(each, path, transform(part_at(each, path))) for each in samples]
    return [_first_transformed(each, transform) for each in samples]


def _first_transformed(sample: Any, transform: Transform) -> Any:
    if not isinstance(sample, tuple | list):
        return transform(sample)
    parts = transform(sample[0]), *sample[1:]
    return sample._make(parts) if hasattr(sample, "_make") else parts


def collation_of(source: Source) -> Callable[[Any], Any]:
    """Return the function that collates a list of samples into a batch. It is torch's own wherever possible."""
    options, schema = source.loader_options, source.schema
    if not options.batched:
        return partial(_alone, options.collate or default_convert)
    if options.collate or not source.stacks:
        return options.collate or as_lists
    is_ragged = schema and not all(field.stacks for field in schema.fields)
    return partial(collate_fields, schema) if is_ragged else default_collate


def _alone(convert: Callable[[Any], Any], samples: Any) -> Any:
    return convert(samples[0])
