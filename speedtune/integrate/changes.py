"""Whether the user has changed a loader's dataset in a way that its own iterator would treat differently from ours.

Its own workers keep the dataset as it was when they started, and with no workers every change shows at once.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from speedtune.reuse.inputs import Inputs, Slots, Surveyor
from speedtune.system.spot_checks import SpotCheck

QUICK, PATIENT = 0.25, 3.0
"""The seconds that a look may take: before anything is known of the job, and once it is known to wait."""
_MOST_ITEMS, _MOST_BYTES = 1 << 21, 16 << 20
"""Of the containers and arrays that are compared at every batch, which takes a millisecond or two."""
_LOOKS = 0.05
"""The share of the time for whole looks, which find what lies deeper."""


class _Touches:
    """A quick look at whether an attribute or global has been set, or a list, dict or array has been written to."""

    def __init__(self, inputs: Inputs) -> None:
        new_attributes = [({"attributes": each}, "attributes") for each in inputs.instances]
        self._slots = Slots([*inputs.places.values(), *new_attributes])
        self._are_same = list(self._comparisons([holder.get(name) for holder, name in inputs.places.values()]))

    @staticmethod
    def _comparisons(values: list[Any]) -> Iterator[Callable[[], bool]]:
        items, size = _MOST_ITEMS, _MOST_BYTES
        for value in {id(each): each for each in values}.values():
            if type(value) in (list, dict, set) and len(value) <= items:
                items -= len(value)
                yield partial(operator.eq, value, value.copy())
            elif type(value) is torch.Tensor and not value.is_inference():
                yield partial(_gives, partial(getattr, value, "_version"), value._version)
            elif type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes <= size:
                size -= value.nbytes
                yield partial(_gives, partial(_digest, value), _digest(value))

    def are_any(self) -> bool:
        with suppress(ValueError, RuntimeError):  # from comparing an array with the one that has replaced it
            return self._slots.changed() is not None or not all(is_same() for is_same in self._are_same)
        return True


def _digest(array: np.ndarray) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _gives(look: Callable[[], object], before: object) -> bool:
    return look() == before


class Changes:
    def __init__(self, arguments: Any) -> None:
        self._code = arguments.dataset, arguments.collate_fn
        self._surveyor = Surveyor({})
        self.digest: object = None
        """Of the dataset as this pass is to show it."""
        self.was_too_slow = False
        self._touches: _Touches | None = None
        self._check, self._is_live = SpotCheck(_LOOKS), not arguments.num_workers
        self._has_changed = False

    def note(self, seconds: float) -> None:
        with self._check.running():
            self.digest, inputs = self._look(seconds)
        self.was_too_slow, self._touches = self.digest is None, _Touches(inputs) if self._is_live else None

    def _look(self, seconds: float) -> tuple[object, Inputs]:
        inputs = self._surveyor.survey(self._code, seconds)
        # Where the walk broke off at an object that it cannot read, it may not have reached the rest.
        attributes = list(map(id, getattr(self._code[0], "__dict__", {}).values())) if inputs.doubt else None
        return None if inputs.is_cut_short else (inputs.digest, attributes), inputs

    def is_as_noted(self) -> bool:
        if self.digest is None or self._has_changed:
            return False
        with self._check.running():
            digest, inputs = self._look(PATIENT)
        if digest == self.digest and self._is_live:
            self._touches = _Touches(inputs)
        return digest == self.digest

    def has_just_changed(self) -> bool:
        """For a loader with no workers, and cheap enough for every batch."""
        if not self._has_changed and (self._check.is_due or (self._touches and self._touches.are_any())):
            self._has_changed = not self.is_as_noted()
        return self._has_changed
