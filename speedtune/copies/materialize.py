"""Open a copy, writing it first if it is missing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace

from speedtune.cache.budget import make_room
from speedtune.cache.description import Writer
from speedtune.cache.held import HeldCopy
from speedtune.cache.team import in_a_team
from speedtune.copies.addition import Addition
from speedtune.copies.copy import Copy
from speedtune.copies.snapshot import Snapshot
from speedtune.errors import DamagedCopy, UnsupportedError
from speedtune.system.progress import Watch, progress
from speedtune.system.units import show_bytes

_most_bytes: ContextVar[int | None] = ContextVar("most_bytes", default=None)


@contextmanager
def copies_within(limit: int | None) -> Iterator[None]:
    """Refuse, inside this block, to write a local copy of more than `limit` bytes."""
    token = _most_bytes.set(limit)
    try:
        yield
    finally:
        _most_bytes.reset(token)


def materialize(copy: Copy | Snapshot, watch: Watch = progress, *, may_write: bool = True) -> HeldCopy:
    """Open the copy, first writing it if it is missing or damaged and `may_write` is set. Nothing else writes one."""
    cache = copy.cache
    if isinstance(copy, Snapshot):
        about = f"{copy.source.label}, {copy.count:,} samples"
        return cache.hold(copy.name, Writer(copy.write, about, 0, read_back=copy.read_back) if may_write else None)
    if not may_write:
        return cache.hold(entry.name if (entry := copy.entry) else copy.name, None, remote=copy.remote)
    with ExitStack() as holding:
        if (entry := copy.entry) is None and copy.keys is not None and not in_a_team():
            holding.enter_context(cache.alone(f"family-{copy.family}"))  # Folds that start together take turns.
            entry = copy.entry
        if entry:
            with suppress(DamagedCopy):
                return cache.hold(entry.name, None, remote=copy.remote)
        addition = Addition.for_copy(copy, holding)
        is_beyond_budget = not copy.remote and _takes_more_than_the_budget(addition.new)
        if work := (shared := addition.new.shared()).work:
            work.help_until(lambda: cache.entry(copy.name, remote=copy.remote) is not None)
            holding.enter_context(work.leading())
        held = cache.hold(copy.name, replace(addition, new=shared).writer(watch), remote=copy.remote)
        if is_beyond_budget:
            cache.exempt(copy.name)
        return held


def _takes_more_than_the_budget(copy: Copy) -> bool:
    """Make room for a local copy. Return True if only the user's `max_disk` allows it, and raise if nothing does."""
    needed, limit = copy.expected_bytes, _most_bytes.get()
    if limit is not None and needed > limit:
        raise UnsupportedError(f"The copy needs about {show_bytes(needed)}, and max_disk is {show_bytes(limit)}.")
    try:
        make_room(copy.cache, needed, copy.name)
    except UnsupportedError:
        if limit is None and copy.max_disk is None:
            raise
        return True
    return False
