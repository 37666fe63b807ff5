"""Datasets that only their own code can read."""

from typing import Any

import numpy as np
import torch

from speedtune.identity.fingerprint import fingerprint
from speedtune.sources.base import Source


class OpaqueSource(Source):
    """A source that gets its samples by indexing the user's `Dataset`."""

    is_opaque = True

    def __init__(self, dataset: Any, why: str) -> None:
        self.dataset, self.why = dataset, why

    @property
    def own_dataset(self) -> Any:
        return self.dataset

    @property
    def stock_dataset(self) -> Any:
        return self.dataset if self.reads_batches else None

    def sample_at(self, index: Any) -> Any:
        return self.dataset[index]

    @property
    def why_no_copy(self) -> str | None:
        reason = f"it needs a copy, and the Dataset can only be read in place: {self.why}"
        if self.is_stream or self.count is None or not self.loader_options.batched:
            return reason
        if not self.key_options.get("convert"):
            return f"{reason}. convert=True copies it, and freezes any augmentation inside it"
        return None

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
        """Fetch the samples as a `DataLoader` would."""
        if self.loader_options.batched and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices.tolist())
        return [self.dataset[index] for index in indices.tolist()]


class StreamSource(OpaqueSource):
    format = "stream"
    is_stream = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, "an IterableDataset gives its samples in its own order")

    @property
    def stream_key(self) -> str:
        return str(self.identity()["code"])


class TensorSource(OpaqueSource):
    """A source for a `TensorDataset` of anything but uint8 images. A batch takes one indexing operation per tensor."""

    reads_batches = True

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
