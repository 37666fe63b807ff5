"""What every source offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from speedtune.cache.store import Cache
from speedtune.sources.options import LoaderOptions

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
    has_16_bit: bool = False


@dataclass(frozen=True)
class SampleBound:
    """How much of a dataset trials may convert."""

    samples: int
    size: int
    least: int

    def count_for(self, total: int, bytes_each: float) -> int:
        """All of it, unless that is so much more that it is worth converting twice."""
        count = max(self.least, min(self.samples, int(self.size // max(1.0, bytes_each))))
        return total if total <= 1.5 * count else count


class Source(ABC):
    label: str = ""
    """What the user called it."""
    location: Path | None = None
    remote: str | None = None
    """Its URL, if it is in a bucket."""
    classes: Sequence[str] = ()
    class_to_idx: Mapping[str, int] | None = None
    """Where a class's label is not simply its place in `classes`."""
    classes_from_folders: bool = False
    """Whether speedtune gave the classes their numbers, and so may give others."""
    loader_options: LoaderOptions = LoaderOptions()
    key_options: Mapping[str, Any] = {}
    """The keywords that shaped it, as part of a result's key."""
    thread_safe: bool = True
    opened_in: float = 0.0
    """Seconds that indexing and filtering took."""
    made_in: float = 0.0
    """For a frozen dataset, the seconds that reading it took."""
    transform: Transform | None = None
    """The transform that a recognised Dataset came with."""
    target_transform: Transform | None = None
    default_pipeline: str | None = None
    """For a named dataset, which training pipeline it gets by default."""
    stand_in: str | None = None
    """Set for generated data that stands in for a named dataset: why, and how to get the real one."""
    notes: Sequence[str] = ()
    unpacked_from: Any = None
    """The Dataset behind this source. It stays in the user's process, unless a `worker_init_fn` may look for it."""
    own_loader: Any = None
    """The user's `DataLoader`, which stays there too."""

    def __getstate__(self) -> dict[str, Any]:
        stay = {"own_loader", "_original", *(() if self.loader_options.worker_init else ("unpacked_from",))}
        return {name: value for name, value in vars(self).items() if name not in stay}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._original = self  # type: ignore[attr-defined]  # which may hold files for as long as it lives
        return twin

    @property
    def class_numbers(self) -> Mapping[str, int]:
        return self.class_to_idx or {name: label for label, name in enumerate(self.classes) if name}

    def forget(self) -> None:  # noqa: B027
        """Drop whatever reading it has left in this process's memory."""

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

    def problems(self, cache: Cache) -> dict[int, str]:
        """The images that cannot be read, by index: where each is, and what is wrong."""
        return {}

    @property
    def is_large(self) -> bool:
        """Whether reading all of it takes too long to do in passing."""
        return False

    def sample(self, count: int) -> Self:
        """About this many samples, the same each time."""
        return self.take(np.sort(np.random.default_rng(0).choice(len(self), count, replace=False)))

    def has_class(self, label: int) -> bool:
        return label in self.class_numbers.values() or label in self.labels

    def only(self, labels: Sequence[int]) -> Self:
        return self.take(np.flatnonzero(np.isin(self.labels, labels)))
