"""Images that are already pixels in memory."""

import hashlib
from typing import Any, Self

import numpy as np
from PIL import Image
from xxhash import xxh3_64_intdigest

from speedtune.cache.store import Cache
from speedtune.sources.base import Form, ImageSource, Survey


def as_form(pixels: np.ndarray, form: Form) -> Any:
    """Return a copy of one height x width x channels image, as the type that a transform expects."""
    if form == "pil":
        return Image.fromarray(np.array(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels, order="C"))
    import torch
    from torchvision import tv_tensors

    tensor = torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))
    return tv_tensors.Image(tensor) if form == "image" else tensor


def as_pixels(image: Any) -> np.ndarray:
    """Return a PIL image or a uint8 tensor as height x width x channels."""
    return np.atleast_3d(np.asarray(image)) if isinstance(image, Image.Image) else image.numpy().transpose(1, 2, 0)


class ArraySource(ImageSource):
    """Labelled images in one uint8 array of count x height x width x channels, which is read in place."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, form: Form = "pil") -> None:
        self._images = images
        self._rows = np.arange(len(labels))
        self.labels = np.asarray(labels, np.int64)
        self.channels = images.shape[3]
        self.form = form

    def load(self, index: int) -> Any:
        return as_form(self._images[self._rows[index]], self.form)

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        return self._images[self._rows[indices]]

    def survey(self, cache: Cache) -> Survey:
        return Survey(sizes=np.tile(self._images.shape[1:3], (len(self), 1)), plain=np.zeros(len(self), bool))

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "stand-in" if self.stand_in else "pixels",
            "count": len(self),
            "classes": len(np.unique(self.labels)),
            "shape": list(self._images.shape[1:]),
        }

    def digest(self) -> str:
        digest = hashlib.sha256(np.array(self._images.shape[1:], np.int64).tobytes() + self.labels.tobytes())
        for start in range(0, len(self), 256):
            digest.update(np.ascontiguousarray(self._images[self._rows[start : start + 256]]).data)
        return digest.hexdigest()

    def sample_keys(self) -> np.ndarray:
        seed = xxh3_64_intdigest(np.array(self._images.shape[1:], np.int64).data)
        rows = (np.ascontiguousarray(self._images[row]).data for row in self._rows.tolist())
        return np.fromiter((xxh3_64_intdigest(row, seed) for row in rows), np.uint64)

    def sample(self, count: int) -> Self:
        """Return a subset with its own copy of the pixels, so that trials are not sent the rest."""
        part = super().sample(count)
        part._images, part._rows = self._images[part._rows], np.arange(count)
        return part

    def take(self, indices: np.ndarray) -> Self:
        return self.updated(_rows=self._rows[indices], labels=self.labels[indices])
