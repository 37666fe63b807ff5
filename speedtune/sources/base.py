"""What every source offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np

from speedtune.cache.kept import KeptDownloads
from speedtune.cache.store import Cache
from speedtune.samples.schema import LABEL, LABELLED, Columns, Schema
from speedtune.sources.options import LoaderOptions

Transform = Callable[[Any], Any]

Pixels = np.ndarray | Sequence[np.ndarray]
"""uint8 images, height x width x channels: one array if they share a size, else one array each."""

Form = Literal["pil", "tensor", "image"]
"""How a uint8 image reaches a transform: as a PIL image, a tensor, or torchvision's `tv_tensors.Image`."""

SORTED = (
    "The data is sorted by class, so reading it in place, a shard or chunk at a time, gives batches of few classes, "
    'which harms training. Write it again shuffled, or search only copies: layouts = ["encoded", "decoded"].'
)


class Chunks(NamedTuple):
    """Of a source that is slow to read in any other order."""

    samples: Sequence[np.ndarray]
    """Those in each chunk, in their order there."""
    buffer: int
    """How many samples a process can hold for shuffling."""


class Fields(Protocol):
    """Those of some samples apart from their image."""

    schema: Schema

    def columns(self, labels: np.ndarray, /) -> Columns: ...


@dataclass(frozen=True)
class Survey:
    """What the images' headers say."""

    sizes: np.ndarray
    """Height and width, a row an image."""
    plain: np.ndarray
    """True for the RGB and gray JPEGs, which every decoder reads alike."""
    has_16_bit: bool = False
    checksums: np.ndarray | None = None
    """It holds a uint64 of each file's content."""

    def take(self, indices: np.ndarray) -> "Survey":
        checksums = None if self.checksums is None else self.checksums[indices]
        return Survey(self.sizes[indices], self.plain[indices], self.has_16_bit, checksums)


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
    """Once it is open, nothing changes it. The rest of speedtune asks what it offers, and never for its class."""

    format: str | None = None
    """What it lies in, for the libraries that read that in place: 'files', 'webdataset', 'deeplake' or 'stream'."""
    is_opaque: ClassVar[bool] = False
    """Whether only the user's code can read it."""
    is_stream: ClassVar[bool] = False
    reads_batches: ClassVar[bool] = False
    """Whether `batch` is quicker than collating its samples."""
    schema: Schema | None = None
    """None where it takes the user's code to tell."""
    stacks: bool = True
    """If not, a batch is a list for each part of a sample, as detection models take it."""
    why: str = ""
    """Why it offers no `images`."""
    label: str = ""
    """What the user called it."""
    location: Path | None = None
    origin: str = ""
    """The path and keywords that it was opened with, if it holds all that is there."""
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
    allows_reuse: bool = True
    """False with `reuse=False`."""
    thread_safe: bool = True
    has_local_files: ClassVar[bool] = False
    """It says whether each image is a file on a disk, which `path` names."""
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
    filtered_from: Any = None
    """The same, once `classes` or `skip_bad` has left out some of its samples."""
    own_loader: Any = None
    """The user's `DataLoader`, which stays there too."""
    wrapper: Any = None
    """And so does a framework's `Wrapper` around that."""

    def __getstate__(self) -> dict[str, Any]:
        stay = {"own_loader", "wrapper", "filtered_from", "live_labels", "_original"}
        stay |= set() if self.loader_options.worker_init else {"unpacked_from"}
        return {name: value for name, value in vars(self).items() if name not in stay}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._original = self  # type: ignore[attr-defined]  # which may hold files for as long as it lives
        return twin

    def updated(self, **changes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    @property
    def images(self) -> "ImageSource | None":
        """Itself, if a pipeline can be run on its images."""
        return None

    @property
    def files(self) -> Any:
        """It is the source itself as an `EncodedSource` if those are image files, and else None."""
        return None

    @property
    def records(self) -> Any:
        """It is the source itself as a `RecordSource` if it gives whole samples as bytes, and else None."""
        return None

    @property
    def image_schema(self) -> Schema | None:
        """It is the schema, if a transform is applied to the image in it."""
        return self.schema if self.images else None

    @property
    def has_boxes(self) -> bool:
        """Whether boxes must follow its images through a pipeline."""
        return False

    @property
    def own_dataset(self) -> Any:
        """The user's object, if there is one that gives these samples."""
        return self.unpacked_from

    @property
    def stock_dataset(self) -> Any:
        """It is the user's object if speedtune has taken that apart, and so has to follow changes to it."""
        return self.unpacked_from

    @property
    def stream_key(self) -> str | None:
        """It identifies an `IterableDataset`, whose worker counts are checked once, and is None for other data."""
        return None

    def sample_at(self, index: Any) -> Any:
        return self.samples(np.array([index]))[0]

    @property
    def why_no_copy(self) -> str | None:
        return None

    @property
    def label_count(self) -> int | None:
        """It is one more than the highest label, where labels are known to be classes."""
        images = None if self.target_transform else self.images
        return int(images.labels.max()) + 1 if images and not images.other_fields else None

    @property
    def class_numbers(self) -> Mapping[str, int]:
        return self.class_to_idx or {name: label for label, name in enumerate(self.classes) if name}

    def local_files(self) -> list[str]:
        """Those on a disk that reading it touches."""
        return [str(path) for path in self.location.rglob("*") if path.is_file()] if self.location else []

    def has_changed(self) -> bool:
        """Whether one of its files is known to have, since it was opened."""
        return False

    def chunks(self) -> Chunks | None:
        return None

    @property
    def keeps_downloads(self) -> bool:
        """It says whether `keeping` has an effect. Deep Lake downloads by itself."""
        return self.remote is not None and self.format != "deeplake"

    def keeping(self, downloads: KeptDownloads) -> Self:
        """The same source, with what it reads from a bucket kept there."""
        return self

    def forget(self) -> None:  # noqa: B027
        """Drop whatever reading it has left in this process's memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def samples(self, indices: np.ndarray) -> Any:
        """A list of them, before speedtune's transform."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """This source's part of a result's key, which survives copying the data elsewhere."""


class ReadableSource(Source):
    """One that speedtune can read, and so copy, by itself."""

    schema: Schema
    labels: np.ndarray
    """An int64 a sample, which libraries store beside it."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def digest(self) -> str:
        """This source's part of a copy's key, which notices one changed sample or label."""

    def content_digest(self, cache: Cache) -> str:
        """Return a digest that also stays the same when the data is copied or touched."""
        return self.digest()

    def sample_keys(self) -> np.ndarray | None:
        """A uint64 a sample. Among sources of one location, equal keys mean equal images."""
        return None

    def whole_of(self) -> str:
        """The path of which it holds all samples, if there is one."""
        return self.origin

    @abstractmethod
    def take(self, indices: np.ndarray) -> Self:
        """The same source, cut down to these samples in this order."""

    @property
    def is_large(self) -> bool:
        """Whether reading all of it takes too long to do in passing."""
        return False

    def sample(self, count: int) -> Self:
        """About this many samples, the same each time."""
        return self.take(self.some(count))

    def some(self, count: int) -> np.ndarray:
        """Their indices."""
        return np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))

    def shuffled(self) -> np.ndarray:
        """All indices, the same each time, in as random an order as it can be read in."""
        chance = np.random.default_rng(0)
        if (chunks := self.chunks()) is None:
            return chance.permutation(len(self))
        order = np.concatenate([chunks.samples[number] for number in chance.permutation(len(chunks.samples))])
        return order[np.argsort(np.arange(len(self)) + chunks.buffer * chance.random(len(self)))]


class ImageSource(ReadableSource):
    """Samples with one image each. For other fields than a class, a label is the row where `targets` finds them."""

    schema = LABELLED
    channels: int = 3
    form: Form = "pil"
    other_fields: Fields | None = None

    live_labels: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """It is set for a stock dataset. Given some indices and their stored labels, it returns those that they have now."""

    def labels_now(self, indices: np.ndarray, stored: np.ndarray) -> np.ndarray:
        is_live = self.live_labels and self.unpacked_from is not None and len(self.unpacked_from) == len(self)
        return self.live_labels(indices, stored) if is_live and self.live_labels else stored

    @property
    def images(self) -> Self:
        return self

    @property
    def has_boxes(self) -> bool:
        return self.schema.has_boxes

    def targets(self, labels: np.ndarray) -> Columns:
        """Every field but the image, in new memory."""
        if self.other_fields:
            return self.other_fields.columns(labels)
        return {LABEL: list(map(self.target_transform, labels.tolist())) if self.target_transform else labels}

    def join(self, images: Iterable[Any], labels: np.ndarray) -> Iterator[Any]:
        """Whole samples. Each image is asked for only when its sample is."""
        return self.schema.samples({self.schema.image: images, **self.targets(labels)})

    def samples(self, indices: np.ndarray) -> list[Any]:
        return list(self.join(map(self.load, indices.tolist()), self.labels[indices]))

    @abstractmethod
    def load(self, index: int) -> Any:
        """One image, as the user's transform would be given it."""

    @abstractmethod
    def pixels(self, indices: np.ndarray) -> Pixels: ...

    @abstractmethod
    def survey(self, cache: Cache) -> Survey: ...

    def problems(self, cache: Cache) -> dict[int, str]:
        """The images that cannot be read, by index: where each is, and what is wrong."""
        return {}

    def has_class(self, label: int) -> bool:
        return label in self.class_numbers.values() or label in self.labels

    def only(self, labels: Sequence[int]) -> Self:
        return self.take(np.flatnonzero(np.isin(self.labels, labels)))
