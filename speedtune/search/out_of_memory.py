"""What a trial that ran out of memory says about the settings not yet tried."""

from collections.abc import Sequence

from speedtune.config import Config
from speedtune.measure.process.client import OUT_OF_MEMORY
from speedtune.search.study_log import Trial

OVER_BUDGET = "over max_memory"


def too_large_a_batch(trials: Sequence[Trial]) -> int | None:
    """The smallest batch size that ran out of memory, and that no trial has managed."""
    managed = max((trial.config.batch_size for trial in trials if trial.rate), default=0)
    failed = [trial.config.batch_size for trial in trials if (trial.reason or "").startswith(OUT_OF_MEMORY)]
    return min((size for size in failed if size > managed), default=None)


def is_ruled_out(config: Config, trials: Sequence[Trial]) -> bool:
    """By its batch size, or because the same loader with no more of anything did not fit."""
    limit = too_large_a_batch(trials)
    return (limit is not None and config.batch_size >= limit) or any(
        (trial.reason or "").startswith((OUT_OF_MEMORY, OVER_BUDGET)) and _needs_as_much(config, trial.config)
        for trial in trials
    )


def _needs_as_much(config: Config, other: Config) -> bool:
    same = (config.library, config.layout, config.options) == (other.library, other.layout, other.options)
    return same and all(
        getattr(config, name) >= getattr(other, name) for name in ("batch_size", "num_workers", "prefetch")
    )
