"""Datasets with samples of every type and structure, and a strict comparison of two samples."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import tv_tensors

from speedtune.samples.schema import Columns, Field, Schema
from speedtune.samples.tree import Tree, children
from speedtune.sources.arrays import ArraySource

COUNT = 19


class Clip(NamedTuple):
    wave: Any
    rate: int


@dataclass(frozen=True)
class Caption:
    text: str
    tokens: list[int]


class Assorted(Dataset[Any]):
    """A dataset with every kind of leaf in every kind of container, and with shapes that vary."""

    def __len__(self) -> int:
        return COUNT

    def __getitem__(self, index: int) -> Any:
        rng, size = np.random.default_rng(index), (5 + index, 9)
        mask = Image.fromarray(rng.integers(0, 4, size, np.uint8))
        mask.putpalette(bytes(range(12)))
        boxes = torch.from_numpy(rng.random((index % 3, 4), np.float32))
        return {
            "views": [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)), tv_tensors.Image(torch.ones(size))],
            "masks": (mask, tv_tensors.Mask(torch.full(size, index))),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=size),
            "clip": Clip(rng.random(index * 10).astype(np.float16), 16_000),
            "caption": Caption("é" * index, list(range(index))),
            "notes": [{"id": each} for each in range(index % 2 + 1)],
            7: OrderedDict(raw=bytes(range(index)), weight=index / 3, seen=index > 4, parent=index or None),
        }


class Uniform(Dataset[Any]):
    """A dataset of fixed-shape numbers, which torch's `default_collate` can stack."""

    def __len__(self) -> int:
        return COUNT

    def __getitem__(self, index: int) -> Any:
        rest = {"volume": np.full((2, 3, 4), index, np.int16), "weight": index / 3, "seen": index > 4}
        return Clip(torch.full((6,), index, dtype=torch.bfloat16), index), rest


_TEXT, _ROW = Field(("text",), "text"), Field(("row",), "number", "int", ())


class Captioned(ArraySource):
    """A source whose samples are dicts, in which the image is not the first field and there is no class label."""

    schema = Schema(Tree("dict", ("text", "image", "row"), (None,) * 3), (_TEXT, Field(("image",), "image"), _ROW))

    def __init__(self) -> None:
        super().__init__(np.random.default_rng(0).integers(0, 256, (COUNT, 12, 20, 3), np.uint8), np.arange(COUNT))

    def targets(self, labels: np.ndarray) -> Columns:
        return {_TEXT: [f"picture {row}" for row in labels.tolist()], _ROW: labels.copy()}


def assert_same(given: Any, expected: Any, atol: float = 0.0) -> None:
    """Assert that two values have the same classes, keys, dtypes, shapes and values, at every level of nesting."""
    assert type(given) is type(expected) or isinstance(expected, Image.Image)
    if (parts := children(expected)) is not None:
        ours = children(given) or {}
        assert list(ours) == list(parts)
        for key, part in parts.items():
            assert_same(ours[key], part, atol)
    elif isinstance(expected, torch.Tensor):
        assert vars(given) == vars(expected)
        torch.testing.assert_close(given.data, expected.data, rtol=0, atol=atol, equal_nan=True)
    elif isinstance(expected, Image.Image):
        assert (given.mode, given.size, given.getpalette()) == (expected.mode, expected.size, expected.getpalette())
        assert given.tobytes() == expected.tobytes()
    else:
        np.testing.assert_array_equal(given, expected, strict=True)
