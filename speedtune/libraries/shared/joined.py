"""A job's samples in packs that were written for other jobs: other folds, or the data before a change.

A local pack lists its samples' keys. One that adds to earlier packs holds hard links to their files, as its parts.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speedtune.cache.manifest import checksums_of
from speedtune.errors import DamagedCopy
from speedtune.libraries.checksums import DTYPE, errors_as_damage
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder
from speedtune.libraries.shared.pack import Pack, index_of
from speedtune.system.mapping import survive_cuts

KEYS, PARTS = "keys.bin", "parts"


class Places(NamedTuple):
    parts: np.ndarray
    """For each sample, the number of its part, or -1."""
    rows: np.ndarray


def parts_of(folder: Path) -> list[Path]:
    return [folder, *sorted(folder.glob(f"{PARTS}/*/data"))]


def keys_in(part: Path) -> np.ndarray:
    return np.fromfile(part / KEYS, DTYPE)


def link_part(part: Path, into: Path) -> None:
    into.mkdir(parents=True)
    os.link(checksums_of(part), checksums_of(into))
    for file in filter(Path.is_file, part.iterdir()):
        os.link(file, into / file.name)


def locate(keys: np.ndarray, parts: Sequence[Path]) -> Places:
    places = Places(np.full(len(keys), -1), np.zeros(len(keys), np.int64))
    for number, part in reversed(list(enumerate(parts))):
        order = np.argsort(stored := keys_in(part))
        rows = order[np.searchsorted(stored[order], keys).clip(max=len(stored) - 1)]
        is_there = stored[rows] == keys
        places.parts[is_there], places.rows[is_there] = number, rows[is_there]
    return places


def places_in(folder: Folder, job: Job) -> Places | None:
    """None where it is a pack of just this job's samples and labels."""
    if not (isinstance(folder, Path) and (folder / KEYS).exists()) or (keys := job.sample_keys) is None:
        return None
    if np.array_equal(keys, keys_in(folder)) and np.array_equal(job.readable.labels, index_of(folder)[2]):
        return None
    if ((places := locate(keys, parts_of(folder))).parts < 0).any():
        raise DamagedCopy("it lacks some of the samples")
    return places


def checksums_in(folder: Path, places: Places, labels: np.ndarray) -> np.ndarray:
    """With these labels in place of the stored ones."""
    expected = labels.astype(DTYPE)
    for number, part in enumerate(parts_of(folder)):
        of_the_items = np.fromfile(checksums_of(part), DTYPE) ^ index_of(part)[2].astype(DTYPE)
        expected[places.parts == number] ^= of_the_items[places.rows[places.parts == number]]
    return expected


class JoinedPack:
    def __init__(self, folder: Path, places: Places, job: Job) -> None:
        self._packs, self._places = [Pack(part, None) for part in parts_of(folder)], places
        self._checksums, self.labels = job.checksums, job.readable.labels

    def items(self, indices: np.ndarray) -> Any:
        """As `Pack.items`."""
        survive_cuts()
        if self._checksums and len(unchecked := self._checksums.unchecked(indices)):
            self._checksums.check(unchecked, self._gather(unchecked), self.labels[unchecked])
        return self._gather(indices)

    def _gather(self, indices: np.ndarray) -> Any:
        parts, rows = self._places.parts[indices], self._places.rows[indices]
        found = [self._packs[number].items(rows[parts == number]) for number in np.unique(parts).tolist()]
        if len(found) == 1:
            return found[0]
        back = np.argsort(np.argsort(parts, kind="stable"))
        if all(isinstance(each, np.ndarray) and each.shape[1:] == found[0].shape[1:] for each in found):
            return np.concatenate(found)[back]
        items = [item for each in found for item in each]
        return [items[place] for place in back.tolist()]


def open_pack(folder: Folder, job: Job) -> Pack | JoinedPack:
    with errors_as_damage():
        places = places_in(folder, job)
    return JoinedPack(folder, places, job) if places and isinstance(folder, Path) else Pack(folder, job.checksums)
