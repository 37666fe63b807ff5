"""Whether the user has changed a loader's dataset in a way that its own iterator would treat differently from ours.

Its own workers keep the dataset as it was when they started, and with no workers every change shows at once.
"""

from typing import Any

from speedtune.reuse.inputs import Inputs, Slots, Surveyor
from speedtune.system.spot_checks import SpotCheck

QUICK, PATIENT = 0.25, 3.0
"""The seconds that a look may take: before anything is known of the job, and once it is known to wait."""


class Changes:
    def __init__(self, arguments: Any) -> None:
        self._code = arguments.dataset, arguments.collate_fn
        self._surveyor = Surveyor({})
        self.digest: object = None
        """Of the dataset as this pass is to show it."""
        self.was_too_slow = False
        self._slots: Slots | None = None
        self._check = SpotCheck()
        self._has_changed = False

    def note(self, seconds: float) -> None:
        with self._check.running():
            self.digest, inputs = self._look(seconds)
        self.was_too_slow, self._slots = self.digest is None, inputs.slots()

    def _look(self, seconds: float) -> tuple[object, Inputs]:
        inputs = self._surveyor.survey(self._code, seconds)
        # Where the walk broke off at an object that it cannot read, it may not have reached the rest.
        attributes = list(map(id, getattr(self._code[0], "__dict__", {}).values())) if inputs.doubt else None
        return None if inputs.is_cut_short else (inputs.digest, attributes), inputs

    def is_as_noted(self) -> bool:
        if self.digest is None or self._has_changed:
            return False
        with self._check.running():
            return self._look(PATIENT)[0] == self.digest

    def has_just_changed(self) -> bool:
        """Cheap enough for every batch. It sees a new value at once, and a change inside one a little later."""
        is_set = self._slots is not None and self._slots.changed() is not None
        if not self._has_changed and (is_set or self._check.is_due):
            self._has_changed = not self.is_as_noted()
        return self._has_changed
