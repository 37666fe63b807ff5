"""The user's limits on each trial's time, pixel tolerance, disk and memory."""

from dataclasses import dataclass

from speedtune.measure.meter import Bound
from speedtune.system.units import parse_bytes, positive, whole


@dataclass(frozen=True)
class Limits:
    bound: Bound
    hang_timeout: float
    tolerance: float
    max_disk: int | None
    max_memory: int | None = None

    def key(self) -> dict[str, object]:
        """Return the fields that these limits add to a study's key."""
        return {
            "bound": {"seconds": self.bound.seconds, "batches": self.bound.batches},
            "hang_timeout": self.hang_timeout,
            "tolerance": self.tolerance,
            "max_disk": self.max_disk,
            "max_memory": self.max_memory,
        }

    @classmethod
    def of(
        cls,
        cutoff: object,
        cutoff_batches: object,
        hang_timeout: object,
        tolerance: object,
        max_disk: object,
        max_memory: object,
    ) -> "Limits":
        batches = None if cutoff_batches is None else whole("cutoff_batches", cutoff_batches, 1)
        return cls(
            Bound(positive("cutoff", cutoff), batches),
            positive("hang_timeout", hang_timeout),
            positive("tolerance", tolerance, or_zero=True),
            None if max_disk is None else parse_bytes("max_disk", max_disk),
            None if max_memory is None else parse_bytes("max_memory", max_memory),
        )
