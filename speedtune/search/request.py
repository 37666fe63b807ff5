"""One call of `tune`, checked and in its final form."""

from dataclasses import asdict, dataclass

from speedtune.libraries.job import Job
from speedtune.measure.lab import Limits
from speedtune.measure.steps import Training
from speedtune.search.space import Space
from speedtune.workload import Workload, key_of


@dataclass(frozen=True)
class Request:
    job: Job
    training: Training
    workload: Workload
    space: Space
    limits: Limits
    trials: int
    seed: int | None
    name: str | None
    fresh: bool
    arguments: dict[str, str]

    @property
    def cores(self) -> int:
        """For each rank."""
        return max(1, self.workload.machine["cores"] // self.workload.ranks)

    @property
    def study_key(self) -> str:
        """Without `trials`, so that asking for more goes on with the same study."""
        habits = self.job.habits
        baseline = [habits.num_workers, habits.prefetch, habits.persistent, habits.pin_memory]
        return key_of([self.workload.key, asdict(self.space), asdict(self.limits), self.seed, self.name, baseline])

    @property
    def key(self) -> str:
        return key_of([self.study_key, self.trials])
