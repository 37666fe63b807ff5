"""Print messages for the user to stderr. They bypass `logging`, which the script may have sent to stdout."""

import sys
from contextlib import suppress

from speedtune.system.log import printable

ACTIVE = "active, and watching for DataLoaders."


def say(text: str, *, on_any_rank: bool = False) -> None:
    from speedtune.system.launch import rank_and_world  # It imports torch, which may be what imports this.

    rank, world = rank_and_world()
    if sys.stderr and (on_any_rank or not rank):
        who = f"speedtune, rank {rank}" if world > 1 else "speedtune"
        with suppress(OSError, ValueError):  # The stream may be closed.
            print(printable(f"{who}: {text}"), file=sys.stderr, flush=True)
