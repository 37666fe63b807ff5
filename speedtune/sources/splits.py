"""Tell the splits of a folder of data files apart, by the names that the Hugging Face Hub and `datasets` use."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from speedtune.errors import unknown
from speedtune.sources.data_files import DataFile, Place, contents, files_at, holds_only
from speedtune.sources.folder import is_image, is_junk
from speedtune.system.units import counted

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})")
_KEYWORD = re.compile(r"(?:^|[-._ \d])(train(?:ing)?|test(?:ing)?|valid(?:ation)?|val|dev|eval(?:uation)?)[-._ \d]")
_MOST_SPLITS = 32
_MOST_NAMED = 5


def split_of(name: str) -> str | None:
    found = _SHARD.match(name.lower()) or _KEYWORD.search(name.lower())
    return found[1] if found else None


def chosen_split(place: object, split: str | None, available: Collection[str]) -> str:
    """Return the wanted split, or by default `train`. Raise `InputError` if the place has no such split."""
    if (split := split or "train") not in available:
        raise unknown(f"split of {place}:", split, available)
    return split


def training_data(path: Place, split: str | None, *, has_splits: bool) -> tuple[Place, str | None] | None:
    """Return where the training data would be, as a path and a split, if this path and split name another one."""
    if split is not None:
        return None if split.lower() == "train" else (path, "train")
    for named in (path, path.parent):
        if (name := split_of(named.name + ".")) and (named is path or name == named.name.lower()):
            if name.startswith("train"):
                break
            if has_splits:
                return named.parent, "train"
            beside = named.parent / re.sub(re.escape(name), "train", named.name, count=1, flags=re.IGNORECASE)
            return (beside if named is path else beside / path.name), None
    return None


def has_split_files(path: Place, is_ours: Callable[[str], bool]) -> bool:
    """Return whether a path names such files, or is a folder with them in `data` or in a folder for each split."""
    if holds_only(path, is_ours):
        return True
    folders = [name for name in contents(path)[1] if not is_junk(name)] if isinstance(path, Path) else []
    folders = ["data"] if "data" in folders else folders
    return 0 < len(folders) <= _MOST_SPLITS and all(_is_a_split(path / name, is_ours) for name in folders)


def _is_a_split(folder: Place, is_ours: Callable[[str], bool]) -> bool:
    return holds_only(folder, is_ours) and not any(map(is_image, contents(folder)[0]))


def files_of_split(path: Place, split: str | None, is_ours: Callable[[str], bool], noun: str) -> list[DataFile]:
    """Return one split's files: by default `train`, or the only one. A file or a pattern needs no split."""
    names, folders = contents(path)
    if not any(map(is_ours, names)) and (folders := [name for name in folders if not is_junk(name)]):
        if "data" in folders or (len(folders) == 1 and split not in folders):
            return files_of_split(path / ("data" if "data" in folders else folders[0]), split, is_ours, noun)
        return files_of_split(path / chosen_split(path, split, folders), None, is_ours, noun)
    files = files_at(path, is_ours, noun)
    splits = [split_of(file.place.name) for file in files]
    if split is not None or (len(set(splits)) > 1 and not is_ours(path.name)):
        split = chosen_split(path, split and split.lower(), sorted(filter(None, set(splits))))
        files = [file for file, name in zip(files, splits, strict=True) if name == split]
    if missing := _missing_shards(files, "*" if names else path.name):
        more = f" and {len(missing) - _MOST_NAMED:,} more" if len(missing) > _MOST_NAMED else ""
        warnings.warn(
            f"{path} lacks {counted(len(missing), 'numbered shard')}: {', '.join(missing[:_MOST_NAMED])}{more}. "
            f"Going on with the {counted(len(files), 'file')} there. If you mean to use only some shards, name them, "
            "with a range such as {00000..00003} for several.",
            stacklevel=1,
        )
    return files


def _missing_shards(files: list[DataFile], pattern: str) -> list[str]:
    """Return the shards, named as NAME-00001-of-00004, that the pattern would have matched if they were there."""
    series: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for file in files:
        if found := _SHARD.match(file.place.name):
            series[found[1], int(found[3])][int(found[2])] = file.place.name[found.end() :]
    missing = []
    for (stem, total), endings in series.items():
        first = 1 if total in endings and 0 not in endings else 0  # Some writers count from 1.
        names = (f"{stem}-{number:05}-of-{total:05}" for number in range(first, first + total) if number not in endings)
        missing += [name for name in names if fnmatchcase(name + endings[min(endings)], pattern)]
    return missing
