"""Detect damage to a copy with a checksum of each sample and its label."""

import errno
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from speedtune.errors import DamagedCopy, SpeedtuneError, one_line
from speedtune.system.s3 import Missing
from speedtune.system.signals import is_from_a_handler

DTYPE = np.dtype("<u8")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def checksums_for(items: Iterable[Any], labels: np.ndarray) -> np.ndarray:
    """Return one checksum per sample, covering its item (bytes or a contiguous array) and its label."""
    return np.fromiter(map(xxh3_64_intdigest, items), DTYPE) ^ labels.astype(DTYPE)


class Checksums:
    """A copy's expected checksums, and which samples have passed. Workers forked later share that record."""

    def __init__(self, expected: np.ndarray) -> None:
        self._expected = expected
        self._has_passed = np.frombuffer(mmap.mmap(-1, len(expected)), bool)

    def anew(self) -> "Checksums":
        return Checksums(self._expected)

    def unchecked(self, indices: np.ndarray) -> np.ndarray:
        return indices[~self._has_passed[indices]]

    def check(self, indices: np.ndarray, items: Iterable[Any], labels: np.ndarray) -> None:
        if (fails := checksums_for(items, labels) != self._expected[indices]).any():
            raise DamagedCopy(f"sample {indices[fails][0]} fails its checksum")
        self._has_passed[indices] = True


@contextmanager
def errors_as_damage(applies: bool = True) -> Iterator[None]:
    """Turn errors from reading a copy into `DamagedCopy`. Libraries raise all kinds of errors for corrupt bytes."""
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, SpeedtuneError) and not isinstance(error, Missing)
        if not applies or is_ours or getattr(error, "errno", None) in _SHORTAGES or is_from_a_handler(error):
            raise
        raise DamagedCopy(f"it cannot be read ({one_line(error)})") from None
