"""Represent a loader's position, and validate a saved state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from speedtune.config import Config
from speedtune.errors import InputError
from speedtune.system.units import whole

STATE_VERSION = 1
PARENTS_SHARDS = "parents_shards"
"""A state has this key only if a `Subset` reads the shards of its whole dataset."""
_NOT_A_STATE = "This is not the state of a speedtune loader, or it is from a newer speedtune."


@dataclass
class Position:
    epoch: int
    batch: int = 0
    sampler: list[dict[str, Any]] | None = None  # This is the state of the user's sampler when the epoch began.
    order: str | None = None  # This is a digest of the order that the sampler gave.
    ended: bool = False


def read_state(state: Any, keys: Collection[str]) -> tuple[Position, Config, int]:
    """Return a state's position, setting and seed, or raise `InputError` if it is invalid or lacks one of `keys`."""
    if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION or set(keys) - {PARENTS_SHARDS, *state}:
        raise InputError(_NOT_A_STATE)
    epoch, batch, seed = (whole(f"The state's {name}", state[name], 0) for name in ("epoch", "batch", "seed"))
    try:
        config = Config(**state["config"])
        sampler = [{name: each[name] for name in ("epoch", "generator")} for each in state["sampler"]]
    except (TypeError, LookupError):
        raise InputError(_NOT_A_STATE) from None
    return Position(epoch, batch, sampler, state["order"]), config, seed
