"""The tables that a search's trials of reuse read: one for each means, filled once."""

import time
import uuid
from contextlib import ExitStack

from speedtune.config import REUSE, Config
from speedtune.libraries.job import Job
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.measure.filling import Filled
from speedtune.measure.limits import Limits
from speedtune.measure.process import entry
from speedtune.measure.process.client import Host
from speedtune.reuse.findings import READS, TRANSFORMS, TrialTable
from speedtune.system import deadline

_CUTOFFS_TO_FILL, _CUTOFFS_FOR_A_STREAM = 10, 20
_LEAST_SECONDS = 1.0


class TrialTables:
    def __init__(self, job: Job, limits: Limits) -> None:
        self._job, self._limits, self._budget = job, limits, job.disk_budget()
        self._held, self._filled = ExitStack(), dict[object, Filled]()
        self.seconds = 0.0
        """Spent on filling them."""

    def release(self) -> None:
        self._held.close()

    def filled(self, config: Config) -> Filled | None:
        return self._filled.get(config.options.get(REUSE))

    def table_for(self, config: Config, host: Host) -> TrialTable | None:
        """Raises `Fault` if filling it fails."""
        if (means := config.options.get(REUSE)) is None or (self._job.source.is_stream and means != READS):
            return None
        if means not in self._filled:
            job, began = self._job, time.monotonic()
            held = self._held.enter_context(job.cache.scratch(f"trial-{uuid.uuid4().hex}", "kept work, for trials"))
            limit = self._budget // max(1, len({*job.ways_to_reuse} - {TRANSFORMS}))
            empty = TrialTable(held.path, min(limit, 2 * job.sample_bound.size) if job.sample_bound else limit)
            cutoffs = _CUTOFFS_FOR_A_STREAM if job.source.is_stream else _CUTOFFS_TO_FILL
            seconds = min(max(_LEAST_SECONDS, cutoffs * self._limits.bound.seconds), deadline.left() / 8)
            with host.fork() as trial:
                arguments = config, empty, self._budget, seconds
                self._filled[means] = trial.call(entry.fill, *arguments, timeout=self._limits.hang_timeout)
            self.seconds += time.monotonic() - began
        return self._filled[means].table

    def first_epoch_cost(self, config: Config, rate: float) -> float:
        """By how many seconds the job's first epoch, with the probe before it, outlasts one at this rate."""
        if (filled := self.filled(config)) is None or self._job.findings is None:
            return 0.0
        samples = samples_in_an_epoch(self._job.source) or 0
        return self._job.findings.seconds + bool(filled.size) * max(0.0, samples / filled.rate - samples / rate)
