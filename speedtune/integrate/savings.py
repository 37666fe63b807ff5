"""The time that tuning has saved a job, or cost it."""

from speedtune.integrate.windows import Step, Window

_MOST_FOR_A_LONE_STEP = 3.0
"""Seconds. A search takes cores from the step, but one long step by itself may be a checkpoint or a validation."""


class Savings:
    """Against `before`, a window of the loader's own setting."""

    def __init__(self) -> None:
        self.tuned_samples = 0
        self._seconds, self._settled_samples, self._last_delay = 0.0, 0, 0.0

    def add(self, step: Step, before: Window, *, is_tuned: bool, is_searching: bool) -> None:
        self.tuned_samples += step.samples * is_tuned
        self._settled_samples += step.samples * (is_tuned and not is_searching)
        if is_tuned or is_searching:
            self._seconds += step.samples * before.waited_a_sample - step.waited
        delay = max(0.0, step.away - step.samples * before.worked_a_sample) * is_searching
        self._seconds -= min(delay, max(self._last_delay, _MOST_FOR_A_LONE_STEP))
        self._last_delay = delay

    def seconds(self, before: Window, after: Window | None) -> float:
        """`after` is the winner's window, whose workers may take cores from the step too."""
        slower = max(0.0, after.worked_a_sample - before.worked_a_sample) if after else 0.0
        return self._seconds - slower * self._settled_samples
