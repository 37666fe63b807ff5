"""Carry out noted calls on the engine. Now and then, each call is compared with the library's own code."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from speedtune.engines.batchwise import BatchEngine
from speedtune.engines.deferred.calls import PLAIN_MODES, Calls, Pixels, redone
from speedtune.engines.deferred.comparison import MAGNIFYING, Differs, compare, program_of
from speedtune.engines.deferred.tensors import Owed
from speedtune.pipeline.opcodes import NAMES
from speedtune.pipeline.program import Program
from speedtune.system.spot_checks import Alarm, SpotCheck


class Renderer:
    def __init__(self, engine: BatchEngine | None) -> None:
        """With no engine, the libraries' own code does the work, which shows whether deferring it changes anything."""
        self.engine, self.alarm = engine, Alarm()
        self.check, self.mixing = SpotCheck(), SpotCheck()
        self.seen: dict[str, None] = {}
        """The kinds of work that were left to it, in the samples that were checked."""
        self.differences: deque[float] = deque(maxlen=256)
        """What the latest spot checks have found, of 255."""

    @property
    def magnifies(self) -> bool:
        """Whether it has seen work that can make much of a rounding, as equalising a flat picture does."""
        return any(NAMES[opcode] in self.seen for opcode in MAGNIFYING)

    def program(self, started: Sequence[tuple[Pixels, Calls]]) -> tuple[list[np.ndarray], Program]:
        arrays, chains = [], []
        for pixels, calls in started:
            if not isinstance(pixels, np.ndarray):
                if pixels.mode not in PLAIN_MODES:
                    pixels, calls = redone(pixels, calls[:1]), calls[1:]
                pixels = np.asarray(pixels)
            arrays.append(pixels if pixels.ndim == 3 else pixels[:, :, None])
            chains.append(calls)
            if self.check.is_due:
                with self.check.running():
                    self._compare(arrays[-1], calls)
        return arrays, program_of(chains)

    def _note(self, calls: Calls) -> None:
        self.seen |= dict.fromkeys(NAMES[int(row[0])] for call in calls for row in call.rows)
        self.seen |= {"conversion to float": None} if calls and calls[-1].to_float else {}

    def _compare(self, pixels: np.ndarray, calls: Calls) -> None:
        assert self.engine is not None
        self._note(calls)
        try:
            self.differences.append(compare(self.engine, pixels, calls))
        except Differs as reason:
            self.alarm.ring(str(reason))

    def pixels(self, pixels: Pixels, calls: Calls) -> Any:
        """An array, or with no engine an image."""
        if self.engine is None:
            self._note(calls)
            return redone(pixels, calls)
        program = self.program([(pixels, calls)])
        return redone(pixels, calls) if self.alarm else self.engine.apply(*program)[0]

    def tensors(self, owed: Sequence[Owed], *, finish: bool) -> torch.Tensor:
        """Stacked. Without `finish` they are uint8."""
        started = [each.origin.start(each.calls) for each in owed]
        if self.engine is not None:
            program = self.program(started)
            if not (self.alarm and finish):  # a stream cannot make its batch again
                return self.engine.render(*program, owed[0].to_float if finish else None, stack=True)
        for _, calls in started:
            self._note(calls)
        return torch.stack([redone(*each).as_subclass(torch.Tensor) for each in started])
