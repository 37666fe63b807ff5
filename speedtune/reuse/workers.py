"""Keep workers from one short epoch to the next, where new ones would be just like them.

A `DataLoader` forks its workers anew each epoch, and so shows them what has changed. In an epoch of a second or so,
that takes a third of the time.
"""

import time
from typing import Any

from speedtune.reuse.inputs import Slots, Surveyor
from speedtune.system.spot_checks import Alarm

SHORT_SECONDS = 5.0
"""Workers never stay after a longer epoch."""
LONGEST_SECONDS = 30.0
"""Older ones are always replaced, for about 1% of the time. A change inside a library comes late by at most this."""


class WorkerWatch:
    def __init__(self, code: Any) -> None:
        """Just before the workers are forked. `code` is all of the user's that they run."""
        self._code, self._surveyor, self._forked = code, Surveyor({}), time.monotonic()
        self._digest = (inputs := self._surveyor.survey(code)).digest
        new_attributes = [({"attributes": each}, "attributes") for each in inputs.instances]
        self._slots = Slots([*inputs.places.values(), *new_attributes])
        self._has_drifted = Alarm()

    def after_a_batch(self) -> None:
        """In a worker."""
        if name := self._slots.changed():
            self._has_drifted.ring(name)

    @property
    def is_over(self) -> bool:
        return bool(self._has_drifted) or time.monotonic() - self._forked > LONGEST_SECONDS

    def are_as_new(self) -> bool:
        if self.is_over:
            return False
        inputs = self._surveyor.survey(self._code)
        return inputs.digest == self._digest and not inputs.doubt
