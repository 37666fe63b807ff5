"""Rule out untried settings from the trials that ran out of memory."""

from collections.abc import Sequence

from speedtune.config import Config
from speedtune.measure.process.client import OUT_OF_MEMORY
from speedtune.search.study_log import Trial

OVER_BUDGET = "over max_memory"


def too_large_a_batch(trials: Sequence[Trial]) -> int | None:
    """Return the smallest batch size that ran out of memory and is above any that succeeded, or None."""
    managed = max((trial.config.batch_size for trial in trials if trial.rate), default=0)
    failed = [trial.config.batch_size for trial in trials if (trial.reason or "").startswith(OUT_OF_MEMORY)]
    return min((size for size in failed if size > managed), default=None)


def is_ruled_out(config: Config, trials: Sequence[Trial]) -> bool:
    """Return whether the batch size is too large, or the same loader with no more of anything ran out of memory."""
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
