"""The interfaces that every source implements."""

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
"""`Pixels` are uint8 images of height x width x channels: one array if they share a size, else one array each."""

Form = Literal["pil", "tensor", "image"]
"""A uint8 image reaches a transform as a PIL image, a tensor, or torchvision's `tv_tensors.Image`."""

SORTED = (
    "The data is sorted by class, so reading it in place, a shard or chunk at a time, gives batches of few classes, "
    'which harms training. Write it again shuffled, or search only copies: layouts = ["encoded", "decoded"].'
)


class Chunks(NamedTuple):
    """A source's sample indices by chunk, in the only fast read order. A process can hold `buffer` to shuffle."""

    samples: Sequence[np.ndarray]
    buffer: int


class Fields(Protocol):
    """A reader of the samples' fields other than the image."""

    schema: Schema

    def columns(self, labels: np.ndarray, /) -> Columns: ...


@dataclass(frozen=True)
class Survey:
    """The facts read from each image: its height and width in `sizes`, and a uint64 of its content in `checksums`."""

    sizes: np.ndarray
    plain: np.ndarray
    """The mask is true for RGB and gray JPEGs, which every decoder reads alike."""
    has_16_bit: bool = False
    checksums: np.ndarray | None = None

    def take(self, indices: np.ndarray) -> "Survey":
        checksums = None if self.checksums is None else self.checksums[indices]
        return Survey(self.sizes[indices], self.plain[indices], self.has_16_bit, checksums)


@dataclass(frozen=True)
class SampleBound:
    """A limit on how much of a dataset the trials may convert."""

    samples: int
    size: int
    least: int

    def count_for(self, total: int, bytes_each: float) -> int:
        """Return how many samples to convert: all, unless a subset is so much smaller that converting twice pays."""
        count = max(self.least, min(self.samples, int(self.size // max(1.0, bytes_each))))
        return total if total <= 1.5 * count else count


class Source(ABC):
    """A dataset that never changes once open. The rest of speedtune asks what it offers, never for its class."""

    format: str | None = None
    """Libraries that read in place go by this storage format: 'files', 'webdataset', 'deeplake' or 'stream'."""
    is_opaque: ClassVar[bool] = False
    """Only the user's code can read an opaque source."""
    is_stream: ClassVar[bool] = False
    reads_batches: ClassVar[bool] = False
    """This is true if `batch` is quicker than collating the samples."""
    schema: Schema | None = None
    """The schema is None if only running the user's code would reveal it."""
    stacks: bool = True
    """Without stacking, a batch has a list for each part of a sample, as detection models expect."""
    why: str = ""
    """This explains why the source offers no `images`."""
    label: str = ""
    location: Path | None = None
    origin: str = ""
    """The origin gives the path and keywords that opened the source, if it holds all the data there."""
    remote: str | None = None
    """A source in a bucket has its URL here."""
    classes: Sequence[str] = ()
    class_to_idx: Mapping[str, int] | None = None
    """This mapping is set where a class's label is not simply its position in `classes`."""
    classes_from_folders: bool = False
    """This is true if speedtune numbered the classes, and so may renumber them."""
    loader_options: LoaderOptions = LoaderOptions()
    key_options: Mapping[str, Any] = {}
    """These keywords shaped the source, and are part of a result's key."""
    allows_reuse: bool = True
    thread_safe: bool = True
    has_local_files: bool = False
    """This is true if each image is a file on a disk, which `path` names."""
    opened_in: float = 0.0
    made_in: float = 0.0
    """Indexing and filtering took `opened_in` seconds, and reading a dataset to freeze it took `made_in`."""
    transform: Transform | None = None
    """A recognised Dataset came with this transform."""
    target_transform: Transform | None = None
    default_pipeline: str | None = None
    """A named dataset gets this training pipeline by default."""
    stand_in: str | None = None
    """If generated data stands in for a named dataset, this says why, and how to get the real one."""
    notes: Sequence[str] = ()
    unpacked_from: Any = None
    """The Dataset behind this source stays in the user's process, unless a `worker_init_fn` may look for it."""
    filtered_from: Any = None
    """The Dataset moves here once `classes` or `skip_bad` has left out some of its samples."""
    own_loader: Any = None
    wrapper: Any = None
    """The user's `DataLoader` and a framework's `Wrapper` around it also stay in the user's process."""

    def __getstate__(self) -> dict[str, Any]:
        stay = {"own_loader", "wrapper", "filtered_from", "live_labels", "_original"}
        stay |= set() if self.loader_options.worker_init else {"unpacked_from"}
        return {name: value for name, value in vars(self).items() if name not in stay}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._original = self  # type: ignore[attr-defined]  # The original may hold files while it lives.
        return twin

    def updated(self, **changes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    @property
    def images(self) -> "ImageSource | None":
        """This is the source itself if a pipeline can run on its images, and otherwise None."""
        return None

    @property
    def files(self) -> Any:
        """This is the source itself, as an `EncodedSource`, if its images are image files, and otherwise None."""
        return None

    @property
    def records(self) -> Any:
        """This is the source itself, as a `RecordSource`, if it gives whole samples as bytes, and otherwise None."""
        return None

    @property
    def image_schema(self) -> Schema | None:
        """The schema is given only if a transform applies to the image in it."""
        return self.schema if self.images else None

    @property
    def has_boxes(self) -> bool:
        """This is true if boxes must follow the images through a pipeline."""
        return False

    @property
    def own_dataset(self) -> Any:
        """This is the user's object that gives these samples, if there is one."""
        return self.unpacked_from

    @property
    def stock_dataset(self) -> Any:
        """This is the user's object if speedtune has unpacked it, and so has to follow changes to it."""
        return self.unpacked_from

    @property
    def stream_key(self) -> str | None:
        """The key identifies an `IterableDataset`, whose worker counts are checked once. Other data has None."""
        return None

    def sample_at(self, index: Any) -> Any:
        return self.samples(np.array([index]))[0]

    @property
    def why_no_copy(self) -> str | None:
        return None

    @property
    def label_count(self) -> int | None:
        """The count is one more than the highest label, or None unless the labels are known to be classes."""
        images = None if self.target_transform else self.images
        return int(images.labels.max()) + 1 if images and not images.other_fields else None

    @property
    def class_numbers(self) -> Mapping[str, int]:
        return self.class_to_idx or {name: label for label, name in enumerate(self.classes) if name}

    def local_files(self) -> list[str]:
        """Return the local files that reading the source touches."""
        return [str(path) for path in self.location.rglob("*") if path.is_file()] if self.location else []

    def has_changed(self) -> bool:
        """Return whether one of the files is known to have changed since the source was opened."""
        return False

    def chunks(self) -> Chunks | None:
        return None

    @property
    def keeps_downloads(self) -> bool:
        """This is true if `keeping` has an effect. Deep Lake does its own downloading."""
        return self.remote is not None and self.format != "deeplake"

    def keeping(self, downloads: KeptDownloads) -> Self:
        """Return the same source, with its reads from a bucket cached in `downloads`."""
        return self

    def forget(self) -> None:  # noqa: B027
        """Drop whatever reading the source has left in this process's memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def samples(self, indices: np.ndarray) -> Any:
        """Return a list of the samples at these indices, before speedtune's transform."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return this source's part of a result's key, which survives copying the data elsewhere."""


class ReadableSource(Source):
    """A source that speedtune can read, and so copy, without the user's code."""

    schema: Schema
    labels: np.ndarray
    """Each sample has an int64 label, which libraries store beside it."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def digest(self) -> str:
        """Return this source's part of a copy's key, which changes if even one sample or label does."""

    def content_digest(self, cache: Cache) -> str:
        """Return a digest that also stays the same when the data is copied or touched."""
        return self.digest()

    def sample_keys(self) -> np.ndarray | None:
        """Return a uint64 key per sample, or None. Among sources of one location, equal keys mean equal images."""
        return None

    def whole_of(self) -> str:
        """Return the data's path if this source holds all the samples there, and otherwise ''."""
        return self.origin

    @abstractmethod
    def take(self, indices: np.ndarray) -> Self:
        """Return the same source, cut down to these samples in this order."""

    @property
    def is_large(self) -> bool:
        """A large source takes too long to read in full as a side task."""
        return False

    def sample(self, count: int) -> Self:
        """Return a deterministic subset of about `count` samples."""
        return self.take(self.some(count))

    def some(self, count: int) -> np.ndarray:
        """Return the indices of the subset that `sample` takes."""
        return np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))

    def shuffled(self) -> np.ndarray:
        """Return all indices in a deterministic order, as random as the source can be read in."""
        chance = np.random.default_rng(0)
        if (chunks := self.chunks()) is None:
            return chance.permutation(len(self))
        order = np.concatenate([chunks.samples[number] for number in chance.permutation(len(chunks.samples))])
        return order[np.argsort(np.arange(len(self)) + chunks.buffer * chance.random(len(self)))]


class ImageSource(ReadableSource):
    """A source with one image per sample. With fields other than a class, a label is their row for `targets`."""

    schema = LABELLED
    channels: int = 3
    form: Form = "pil"
    other_fields: Fields | None = None

    live_labels: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """A stock dataset sets this function, which maps indices and their stored labels to the current labels."""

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
        """Return every field except the image, in newly allocated memory."""
        if self.other_fields:
            return self.other_fields.columns(labels)
        return {LABEL: list(map(self.target_transform, labels.tolist())) if self.target_transform else labels}

    def join(self, images: Iterable[Any], labels: np.ndarray) -> Iterator[Any]:
        """Yield whole samples from images and labels, consuming the images lazily."""
        return self.schema.samples({self.schema.image: images, **self.targets(labels)})

    def samples(self, indices: np.ndarray) -> list[Any]:
        return list(self.join(map(self.load, indices.tolist()), self.labels[indices]))

    @abstractmethod
    def load(self, index: int) -> Any:
        """Return one image, as the user's transform would receive it."""

    @abstractmethod
    def pixels(self, indices: np.ndarray) -> Pixels: ...

    @abstractmethod
    def survey(self, cache: Cache) -> Survey: ...

    def problems(self, cache: Cache) -> dict[int, str]:
        """Return the location and fault of each unreadable image, by index."""
        return {}

    def has_class(self, label: int) -> bool:
        return label in self.class_numbers.values() or label in self.labels

    def only(self, labels: Sequence[int]) -> Self:
        return self.take(np.flatnonzero(np.isin(self.labels, labels)))
