"""Cut a source down to some classes or to its good images, or renumber its classes. Every library gets the result."""

import numbers
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.samples.schema import LABELLED
from speedtune.sources.base import ImageSource, Source
from speedtune.sources.inspection import list_problems
from speedtune.system.log import logger


def only_classes(source: Source, classes: Any) -> ImageSource:
    images = _selectable(source, "classes")
    if images.schema != LABELLED and not images.has_boxes:
        raise InputError(f"classes needs samples that are an image and its class, and those of {source.label} are not.")
    labels = _labels_for(classes, images)
    part = images.only(labels)
    if not len(part):
        raise InputError(f"No sample of {source.label} is in the classes {classes!r}.")
    names = {label: f"{name} ({label})" for name, label in images.class_numbers.items()}
    shown = ", ".join(names.get(label, str(label)) for label in labels)
    part.key_options = {**source.key_options, "only": labels}
    part.notes = [*source.notes, f"Kept {len(part):,} of {len(source):,} samples, for the classes {shown}."]
    return _apart_from_its_dataset(part)


def without_bad(source: Source, cache: Cache) -> Source:
    if isinstance(source, ImageSource) and not (problems := source.problems(cache)):
        return source
    images = _selectable(source, "skip_bad")
    if len(problems) == len(source):
        raise InputError(list_problems(problems, "cannot be read as an image, which leaves none"))
    part = images.take(np.setdiff1d(np.arange(len(source)), list(problems)))
    logger.info(note := list_problems(problems, "left out as bad"))
    part.notes = [*source.notes, note]
    return _apart_from_its_dataset(part)


def _apart_from_its_dataset(part: ImageSource) -> ImageSource:
    if part.unpacked_from is not None:
        part.filtered_from, part.unpacked_from = part.unpacked_from, None
    return part


def renumbered(source: ImageSource, like: Source) -> ImageSource:
    """Give the source's classes the labels that they had in the training data, `like`."""
    numbers = {_composed(name): label for name, label in like.class_numbers.items()}
    table = np.array([numbers.get(_composed(name), -1) for name in source.classes])
    if strangers := [source.classes[label] for label in np.unique(source.labels).tolist() if table[label] < 0]:
        raise InputError(
            f"{source.label} has classes that the tuned data lacks, and so no numbers for them: "
            f"{', '.join(strangers[:10])}. For its own numbering, use make_loader(data, best.config)."
        )
    source.labels, source.classes, source.class_to_idx = table[source.labels], like.classes, like.class_to_idx
    source.target_transform = like.target_transform
    return source


def _selectable(source: Source, keyword: str) -> ImageSource:
    if not isinstance(source, ImageSource):
        raise InputError(f"{keyword} needs data that speedtune reads itself, and {source.why}. Use a Subset instead.")
    if source.loader_options.order is not None:
        raise InputError(f"{keyword} would renumber the samples that your sampler refers to. Use a Subset instead.")
    return source


def _composed(name: str) -> str:
    """Normalise a name to NFC, since macOS writes an accent in a file name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _labels_for(classes: Any, source: ImageSource) -> list[int]:
    if isinstance(classes, str):
        classes = [classes] if classes in source.classes else list(filter(None, map(str.strip, classes.split(","))))
    wanted = list(classes) if isinstance(classes, Iterable) else [classes]
    if not wanted:
        raise InputError("classes needs at least one class.")
    return sorted({label for each in wanted for label in _labels_of(each, source)})


def _labels_of(wanted: Any, source: ImageSource) -> list[int]:
    """Return the labels of one wanted class. A string is tried as a name first, and then as a number."""
    if isinstance(wanted, str):
        for form in (str, lambda name: _composed(name).strip().casefold()):
            found = [name for name in source.class_numbers if form(name) == form(wanted)]
            if len(found) > 1:
                raise InputError(f"The class {wanted!r} could be any of {found}.")
            if found:
                places = [place for place, name in enumerate(source.classes) if name == found[0]]
                return [source.class_to_idx[found[0]]] if source.class_to_idx else places
        wanted = int(wanted) if wanted.strip().isdecimal() else wanted
    if isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool) and source.has_class(int(wanted)):
        return [int(wanted)]
    raise unknown("class", wanted, filter(None, source.classes))
