"""Find a job's samples in copies that were written for other jobs, such as other folds or the data before a change.

Such a copy lists its samples' keys. A copy that extends earlier ones has hard links to their files, called its parts.
"""

import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speedtune.batches.checksums import DTYPE
from speedtune.batches.contents import Contents
from speedtune.cache.manifest import checksums_of
from speedtune.errors import DamagedCopy
from speedtune.libraries.protocol import Folder, Format

KEYS, PARTS = "keys.bin", "parts"


class Joinable(Format):
    """A format whose reader can also take samples from the hard-linked parts of a local copy."""

    @abstractmethod
    def labels_in(self, part: Path, contents: Contents) -> np.ndarray: ...

    def places_in(self, folder: Folder, contents: Contents) -> "Places | None":
        """Return where each of the job's samples is, or None if the copy has exactly its samples and labels."""
        if not (isinstance(folder, Path) and (folder / KEYS).exists()) or (keys := contents.sample_keys) is None:
            return None
        if np.array_equal(keys, keys_in(folder)) and np.array_equal(contents.labels, self.labels_in(folder, contents)):
            return None
        if ((places := locate(keys, parts_of(folder))).parts < 0).any():
            raise DamagedCopy("it lacks some of the samples")
        return places

    def checksums_in(self, folder: Path, places: "Places", contents: Contents) -> np.ndarray:
        """Return each sample's expected checksum, with the job's label in place of the stored one."""
        expected = contents.labels.astype(DTYPE)
        for number, part in enumerate(parts_of(folder)):
            of_the_items = np.fromfile(checksums_of(part), DTYPE) ^ self.labels_in(part, contents).astype(DTYPE)
            expected[places.parts == number] ^= of_the_items[places.rows[places.parts == number]]
        return expected


class Places(NamedTuple):
    parts: np.ndarray  # This is each sample's part number, or -1 if no part has it.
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
