"""Images with boxes, from a COCO annotation file or from torchvision's `CocoDetection`."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.identity.keys import key_of
from speedtune.sources.annotations import MOST_BYTES, USED_KEYS, Annotations, tabulate
from speedtune.sources.base import Survey
from speedtune.sources.files import FileSource
from speedtune.system.config_files import read_json
from speedtune.system.units import counted

_WORTH_KEEPING = 5_000_000
"""A file of more bytes takes long enough to parse that its tables are kept in the cache."""


class CocoSource(FileSource):
    """Libraries store the images. A sample's label is its row in the annotations, which stay in memory."""

    def __init__(self, root: Path, annotations: Annotations, *, scale_16_bit: bool) -> None:
        names = annotations.file_names.tolist()
        super().__init__(root, zip(map(os.fsdecode, names), range(len(names)), strict=True), scale_16_bit=scale_16_bit)
        self._image_ids, self._boxes, self._categories = annotations.image_ids, annotations.boxes, annotations.labels
        self._starts = np.searchsorted(annotations.owners, np.arange(len(names) + 1))
        self._declared = annotations.sizes
        self.classes = annotations.classes.tolist()
        self.notes = annotations.notes.tolist()

    def target(self, index: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Boxes as left, top, right and bottom; their category ids; and the image's id."""
        row = self.labels[index]
        own = slice(self._starts[row], self._starts[row + 1])
        return self._boxes[own].copy(), self._categories[own].copy(), int(self._image_ids[row])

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
        """The images that have a box of these classes, with only those boxes."""
        kept = np.isin(self._categories, labels)
        starts = np.concatenate([[0], np.cumsum(kept)])[self._starts]
        part = self.take(np.flatnonzero(np.diff(starts)[self.labels]))
        part._boxes, part._categories, part._starts = self._boxes[kept], self._categories[kept], starts
        return part

    def identity(self) -> dict[str, Any]:
        boxes = int(np.diff(self._starts)[self.labels].sum())
        return super().identity() | {"kind": "coco", "classes": sum(map(bool, self.classes)), "boxes": boxes}


def open_coco(path: Path, images: Path | None, cache: Cache) -> CocoSource:
    status = path.stat()
    name = f"coco-{key_of([str(path), status.st_size, status.st_mtime_ns])[:24]}.npz"
    if status.st_size > _WORTH_KEEPING and (saved := cache.recall_arrays(name)):
        annotations = Annotations(**saved)
    else:
        annotations = tabulate(read_json(path, MOST_BYTES, USED_KEYS.__contains__), str(path))
        if status.st_size > _WORTH_KEEPING:
            cache.keep_arrays(name, **annotations._asdict())
    return CocoSource(_image_folder(path, images, annotations), annotations, scale_16_bit=True)


def unpack_coco(dataset: Any, rows: np.ndarray) -> CocoSource:
    """The object's own `ids` and index say what the samples are, whatever its file holds now."""
    coco, ids = dataset.coco, list(dict.fromkeys(dataset.ids))
    content = {
        "images": [coco.imgs[each] for each in ids],
        "annotations": [annotation for each in ids for annotation in coco.imgToAnns.get(each, ())],
        "categories": list(coco.cats.values()),
    }
    annotations = tabulate(content, type(dataset).__name__)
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
