"""Images with boxes, from a COCO annotation file or from torchvision's `CocoDetection`."""

import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.identity.keys import key_of
from speedtune.samples.schema import Columns, Field, Schema, pair
from speedtune.samples.tree import Tree
from speedtune.sources.base import Survey
from speedtune.sources.dataset.stock import NotStock, opens_as_pillow, reads_as
from speedtune.sources.files import FileSource
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.options import LoaderOptions
from speedtune.system.config_files import read_json
from speedtune.system.paths import file_version
from speedtune.system.units import counted

_MOST_BYTES = 4_000_000_000
"""For comparison, COCO's own largest file has 470 MB."""
_MOST_CATEGORY_ID = 1_000_000
_USED_KEYS = frozenset(
    {"images", "annotations", "categories", "id", "file_name", "width", "height", "name"}
    | {"image_id", "category_id", "bbox", "iscrowd"}
)
_WORDS = {"true": 1, "false": 0}
_WORTH_KEEPING = 5_000_000
"""A larger file takes long enough to parse that its tables are cached."""

_BOXES = Field((1, "boxes"), "boxes", "float32", (None, 4))
"""A box holds its left, top, right and bottom edges."""
_CATEGORIES = Field((1, "labels"), "tensor", "int64", (None,), rows_of=_BOXES.path)
_IMAGE_ID = Field((1, "image_id"), "number", "int", ())
_TARGET = Tree("dict", ("boxes", "labels", "image_id"), (None, None, None))

T = TypeVar("T")


class Annotations(NamedTuple):
    image_ids: np.ndarray
    """The ids ascend, which is the order of torchvision's `CocoDetection`."""
    file_names: np.ndarray
    sizes: np.ndarray
    """Each row holds an image's declared width and height, or infinity where none is declared."""
    owners: np.ndarray
    """Each box's owner is its image's row in the arrays above. The owners ascend."""
    boxes: np.ndarray
    labels: np.ndarray
    classes: np.ndarray
    """The names are indexed by category id, with '' in the gaps."""
    notes: np.ndarray


class CocoSource(FileSource):
    """Images with boxes. Libraries store the images, and a label is a row of the annotations, which stay in memory."""

    schema = Schema(pair(None, _TARGET), (Field((0,), "image"), _BOXES, _CATEGORIES, _IMAGE_ID))
    stacks = False

    def __init__(self, root: Path, annotations: Annotations, *, scale_16_bit: bool) -> None:
        names = annotations.file_names.tolist()
        super().__init__(root, zip(map(os.fsdecode, names), range(len(names)), strict=True), scale_16_bit=scale_16_bit)
        self._image_ids, self._boxes, self._categories = annotations.image_ids, annotations.boxes, annotations.labels
        self._starts = np.searchsorted(annotations.owners, np.arange(len(names) + 1))
        self._declared = annotations.sizes
        self.classes = annotations.classes.tolist()
        self.notes = annotations.notes.tolist()

    def targets(self, labels: np.ndarray) -> Columns:
        import torch

        spans = list(map(slice, self._starts[labels].tolist(), self._starts[labels + 1].tolist()))
        return {
            _BOXES: [torch.from_numpy(self._boxes[span].copy()) for span in spans],
            _CATEGORIES: [torch.from_numpy(self._categories[span].copy()) for span in spans],
            _IMAGE_ID: self._image_ids[labels],
        }

    def survey(self, cache: Cache) -> Survey:
        survey, declared = super().survey(cache), self._declared[self.labels, ::-1]
        if len(odd := np.flatnonzero((np.isfinite(declared) & (declared != survey.sizes)).any(axis=1))):
            note = (
                f"The annotations give another size than the file has for {counted(len(odd), 'image')}, such as "
                f"{self.path(odd[0])}. If those were resized or are rotated by EXIF, their boxes are misplaced."
            )
            self.notes = list(dict.fromkeys([*self.notes, note]))
            warnings.warn(note, stacklevel=1)
        return survey

    def has_class(self, label: int) -> bool:
        return 0 <= label < len(self.classes) and bool(self.classes[label])

    def only(self, labels: Sequence[int]) -> Self:
        """Return the images that have a box of these classes, with only those boxes."""
        kept = np.isin(self._categories, labels)
        starts = np.concatenate([[0], np.cumsum(kept)])[self._starts]
        part = self.take(np.flatnonzero(np.diff(starts)[self.labels]))
        part._boxes, part._categories, part._starts = self._boxes[kept], self._categories[kept], starts
        return part

    def identity(self) -> dict[str, Any]:
        boxes = int(np.diff(self._starts)[self.labels].sum())
        return super().identity() | {"kind": "coco", "classes": sum(map(bool, self.classes)), "boxes": boxes}


class Coco(DataFormat):
    file, stacks, has_images_apart = "COCO's .json", False, True

    def takes_path(self, path: Path) -> bool:
        return path.name.lower().endswith(".json") and os.path.exists(path) and not os.path.isdir(path)

    def open(self, path: Path, wanted: Wanted, cache: Cache) -> CocoSource:
        if not isinstance(wanted.data_dir, Path | None):
            raise InputError("COCO's images must be on a disk.")
        return _open_annotations(path, wanted.data_dir, cache)

    def takes_dataset(self, dataset: Any) -> bool:
        if "torchvision" not in sys.modules:  # Importing it takes seconds.
            return False
        from torchvision.datasets import CocoDetection

        return isinstance(dataset, CocoDetection)

    def unpack(self, dataset: Any, rows: np.ndarray, loader_options: LoaderOptions) -> CocoSource:
        """Unpack a `CocoDetection` into images and boxes, unless the user's code expects its raw annotations."""
        from torchvision.datasets import CocoDetection
        from torchvision.datasets.vision import StandardTransform
        from torchvision.transforms import v2

        if not reads_as(dataset, CocoDetection, "_load_image", "_load_target") or not opens_as_pillow():
            raise NotStock(f"{type(dataset).__name__} reads its samples with its own code")
        joint = None if type(dataset.transforms) is StandardTransform else dataset.transforms
        is_awaited = loader_options.given or loader_options.collate or dataset.target_transform
        if is_awaited or not (joint is None or type(joint) is v2.Compose):
            raise NotStock("your DataLoader or transforms take its annotations as they are")
        return _source_of(dataset, rows).updated(transform=joint or getattr(dataset.transforms, "transform", None))


def _open_annotations(path: Path, images: Path | None, cache: Cache) -> CocoSource:
    status = path.stat()
    name = f"coco-{key_of([str(path), status.st_size, file_version(status)])[:24]}.npz"
    if status.st_size > _WORTH_KEEPING and (saved := cache.notes.recall(name)):
        annotations = Annotations(**saved)
    else:
        annotations = _tabulate(read_json(path, _MOST_BYTES, _USED_KEYS.__contains__), str(path))
        if status.st_size > _WORTH_KEEPING:
            cache.notes.keep(name, **annotations._asdict())
    return CocoSource(_image_folder(path, images, annotations), annotations, scale_16_bit=True)


def _source_of(dataset: Any, rows: np.ndarray) -> CocoSource:
    """Build a source from the dataset's own `ids` and index, whatever its annotation file holds now."""
    coco, ids = dataset.coco, list(dict.fromkeys(dataset.ids))
    content = {
        "images": [coco.imgs[each] for each in ids],
        "annotations": [annotation for each in ids for annotation in coco.imgToAnns.get(each, ())],
        "categories": list(coco.cats.values()),
    }
    annotations = _tabulate(content, type(dataset).__name__)
    source = CocoSource(Path(os.path.abspath(dataset.root)), annotations, scale_16_bit=False)
    return source.take(np.searchsorted(annotations.image_ids, np.asarray(dataset.ids)[rows]))


def _image_folder(path: Path, given: Path | None, annotations: Annotations) -> Path:
    names = [os.fsdecode(name) for name in annotations.file_names[:: len(annotations.file_names) // 20 + 1]]
    split = re.sub(r"^(instances|annotations)[_.-]?", "", path.stem, flags=re.IGNORECASE) or "images"
    near = [base / below for base in (path.parent, path.parent.parent) for below in ("", "images")]
    places = [given, given / split] if given else [place / below for place in near for below in (split, "")]
    found = {
        place.resolve(): place for place in places if any(os.path.isfile(os.path.join(place, name)) for name in names)
    }
    if not found:
        where = f"in {given}" if given else f"beside {path}"
        raise InputError(
            f"The images, such as {names[0]}, are not {where}. Name their folder with --images (data_dir=)."
        )
    if len(found) > 1 and not given and not os.path.isabs(names[0]):
        listed = " and ".join(map(str, found.values()))
        raise InputError(f"Images of these names are in {listed}. Choose one folder with --images (data_dir=).")
    return next(iter(found.values()))


def _tabulate(content: Mapping[str, Any], origin: str) -> Annotations:
    """Validate the lists of images, annotations and categories, and return them as flat arrays."""

    def each(part: str, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
        if not isinstance(content.get(part), list):
            raise InputError(f"{origin} is not a COCO detection file: it has no list of {part}.")
        for place, entry in enumerate(content[part]):
            try:
                if not isinstance(entry, Mapping):
                    raise ValueError(f"it is {entry!r:.40}, not an object")
                yield read(entry)
            except (KeyError, ValueError) as error:
                why = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
                raise InputError(f"In {origin}, {part}[{place}]: {why}.") from None

    images = _by_id(each("images", _image), "images", origin)
    names = _by_id(each("categories", _category), "categories", origin)
    if not images:
        raise InputError(f"{origin} lists no images.")
    rows = {image_id: row for row, image_id in enumerate(images)}

    def box(entry: Mapping[str, Any]) -> tuple[float, ...]:
        image_id, category = _whole(entry, "image_id"), _whole(entry, "category_id")
        if category not in names:
            raise ValueError(f"its category_id, {category}, is not among the categories")
        if not isinstance(bbox := entry["bbox"], list | tuple) or len(bbox) not in (0, 4):
            raise ValueError(f"its bbox must be [left, top, width, height], not {bbox!r:.60}")
        crowd = _whole(entry, "iscrowd") if entry.get("iscrowd") else 0
        return rows.get(image_id, -1), category, crowd, *(_number(side, "bbox") for side in bbox or [0] * 4)

    table: np.ndarray = np.fromiter(each("annotations", box), np.dtype((np.float64, 7)))
    table = table[np.argsort(table[:, 0], kind="stable")]
    owners = table[:, 0].astype(np.int64)
    corners = np.hstack([table[:, 3:5], table[:, 3:5] + table[:, 5:]])
    sizes = np.array([size for _, size in images.values()])
    limits = sizes[owners]
    boxes = corners.clip(0, np.hstack([limits, limits])).astype(np.float32)
    orphan = owners < 0
    crowd = ~orphan & (table[:, 2] != 0)
    kept = ~orphan & ~crowd & (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & np.isfinite(corners).all(axis=1)
    counts = {
        "left out as crowds": crowd,
        "left out as having no area inside the image": ~(kept | orphan | crowd),
        "left out as belonging to no listed image": orphan,
        "clipped to the image": kept & (np.abs(boxes - corners) > 0.5).any(axis=1),
    }
    said = [f"{which.sum():,} {verdict}" for verdict, which in counts.items() if which.any()]
    return Annotations(
        image_ids=np.array(list(images), np.int64),
        file_names=np.array([os.fsencode(name) for name, _ in images.values()]),
        sizes=sizes,
        owners=owners[kept],
        boxes=boxes[kept],
        labels=table[kept, 1].astype(np.int64),
        classes=np.array([names.get(label, "") for label in range(max(names, default=-1) + 1)], str),
        notes=np.array([f"Of {counted(len(table), 'annotation')}: {', '.join(said)}."] if said else [], str),
    )


def _by_id(entries: Iterator[tuple[int, T]], part: str, origin: str) -> dict[int, T]:
    found: dict[int, T] = {}
    for key, value in entries:
        if found.setdefault(key, value) != value:
            raise InputError(f"In {origin}, two {part} have the id {key}: {found[key]!r:.60} and {value!r:.60}.")
    return dict(sorted(found.items()))


def _image(entry: Mapping[str, Any]) -> tuple[int, tuple[str, tuple[float, ...]]]:
    if not isinstance(name := entry["file_name"], str) or not name.strip():
        raise ValueError(f"its file_name is {name!r:.40}")
    size = tuple(_number(entry.get(side) or 0, side) or math.inf for side in ("width", "height"))
    return _whole(entry, "id"), (name.strip().replace("\\", "/"), size)


def _category(entry: Mapping[str, Any]) -> tuple[int, str]:
    if not 0 <= (label := _whole(entry, "id")) <= _MOST_CATEGORY_ID:
        raise ValueError(f"its id must be from 0 to {_MOST_CATEGORY_ID:,}, not {label}")
    return label, str(entry.get("name") or label).strip()


def _number(value: Any, key: str) -> float:
    try:
        return float(_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its {key} holds {value!r:.40}, which is not a number") from None


def _whole(entry: Mapping[str, Any], key: str) -> int:
    value = entry[key]
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) is not int and (number := _number(value, key)).is_integer():
        value = int(number)
    if type(value) is not int or abs(value) >= 2**63:
        raise ValueError(f"its {key} must be a whole number, not {value!r:.40}")
    return value
