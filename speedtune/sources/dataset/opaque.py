"""Datasets that only their own code can read."""

from typing import Any

import numpy as np
import torch

from speedtune.identity.fingerprint import fingerprint
from speedtune.sources.base import Source, Transform


def transform_first(sample: Any, transform: Transform | None) -> Any:
    """Apply a transform to a sample's first part, or to the sample if it has no parts."""
    if transform is None:
        return sample
    if isinstance(sample, tuple | list):
        return (transform(sample[0]), *sample[1:])
    return transform(sample)


class OpaqueSource(Source):
    detection: bool = False
    """Whether it is a `CocoDetection`, whose samples are batched as lists."""

    def __init__(self, dataset: Any, why: str) -> None:
        self.dataset = dataset
        self.why = why
        """Why speedtune cannot read it by itself."""

    def __len__(self) -> int:
        return self.count or 0

    @property
    def count(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def identity(self) -> dict[str, Any]:
        return {"kind": type(self.dataset).__name__, "count": self.count, "code": fingerprint(self.dataset, "data")}

    def samples(self, indices: np.ndarray) -> Any:
        """Fetched as `DataLoader` would."""
        if self.loader_options.batched and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices.tolist())
        return [self.dataset[index] for index in indices.tolist()]


class StreamSource(OpaqueSource):
    """An `IterableDataset`."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, "an IterableDataset gives its samples in its own order")


class TensorSource(OpaqueSource):
    """A `TensorDataset` of anything but uint8 images. A batch is one indexing operation a tensor."""

    def __init__(self, dataset: Any, tensors: tuple[torch.Tensor, ...], rows: np.ndarray) -> None:
        super().__init__(dataset, "its tensors are not uint8 images with int64 labels")
        self._tensors = tensors
        self._rows = rows

    def identity(self) -> dict[str, Any]:
        shapes = [f"{tensor.dtype}{list(tensor.shape[1:])}" for tensor in self._tensors]
        return {"kind": "tensors", "count": len(self), "shape": shapes}

    def batch(self, indices: np.ndarray) -> list[torch.Tensor]:
        rows = torch.from_numpy(self._rows[indices])
        return [tensor.index_select(0, rows) for tensor in self._tensors]
