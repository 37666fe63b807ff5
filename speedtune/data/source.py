"""What every source offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from speedtune.data.cache import Cache

Transform = Callable[[Any], Any]

Pixels = np.ndarray | Sequence[np.ndarray]
"""uint8 images, height x width x channels: one array if they share a size, else one array each."""

Form = Literal["pil", "tensor", "image"]
"""How a uint8 image reaches a transform: as a PIL image, a tensor, or torchvision's `tv_tensors.Image`."""


@dataclass(frozen=True)
class Survey:
    """What the images' headers say."""

    sizes: np.ndarray
    """Height and width, a row an image."""
    plain: np.ndarray
    """True for the RGB and gray JPEGs, which every decoder reads alike."""


class Source(ABC):
    label: str = ""
    """What the user called it."""
    location: Path | None = None
    classes: Sequence[str] = ()
    transform: Transform | None = None
    """The transform that a recognised Dataset came with."""
    target_transform: Transform | None = None
    usual_pipeline: str | None = None
    """For a named dataset, which training pipeline it gets by default."""
    stand_in: str | None = None
    """Set for generated data that stands in for a named dataset: why, and how to get the real one."""
    notes: Sequence[str] = ()
    unpacked_from: Any = None
    """The recognised Dataset behind this source. It stays in the user's process."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "unpacked_from"}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """This source's part of a result's key, which survives copying the data elsewhere."""


class ImageSource(Source):
    """Labelled images that speedtune can read, and so copy, by itself."""

    labels: np.ndarray
    channels: int = 3
    form: Form = "pil"

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def load(self, index: int) -> Any:
        """One image, as the user's transform would be given it."""

    @abstractmethod
    def pixels(self, indices: np.ndarray) -> Pixels: ...

    @abstractmethod
    def survey(self, cache: Cache) -> Survey: ...

    @abstractmethod
    def digest(self) -> str:
        """This source's part of a copy's key, which notices one changed image or label."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> Self:
        """The same source, cut down to these samples in this order."""
