"""Find the stored result that applies to a workload."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from speedtune.cache.store import Cache
from speedtune.errors import NotTunedError
from speedtune.identity.differences import explained
from speedtune.identity.workload import Likeness
from speedtune.sources.base import Source
from speedtune.store.database import Store
from speedtune.store.record import Record
from speedtune.system.machine import machine_identity, storage_kind

_KEYWORDS = {"transform": "transform= (--transform)", "machine copies": "cache_dir= (--cache-dir)"}
"""This maps each difference that an omitted keyword can cause to that keyword."""


def where_and_what(source: Source, cache: Cache) -> dict[str, Any]:
    """Return the parts of a workload that can be found without torch."""
    machine = {**machine_identity(), "storage": "s3" if source.remote else storage_kind(source.location)}
    machine |= {"copies": "s3"} if cache.bucket else {}
    return {"data": {**source.identity(), **source.key_options}, "machine": machine}


def find(
    store: Store,
    wanted: Mapping[str, Any],
    *,
    batch_size: int | None,
    name: str | None,
    reuse: bool = True,
    likeness: Callable[[], Likeness] = Likeness,
) -> Record:
    """Return the newest result that has the `wanted` workload fields. Fields that are left out match anything."""

    def other_choices(record: Record) -> list[str]:
        pairs = {"batch size": (record.winner.config.batch_size, batch_size), "name": (record.name, name)}
        return [
            f"{what}: {own} there, {asked} here" for what, (own, asked) in pairs.items() if asked not in (None, own)
        ]

    def newest(records: Iterable[Record]) -> Record | None:
        with_reuse = []
        for record in (each for each in records if not other_choices(each)):
            if reuse or record.without_reuse() is record:
                return record
            with_reuse.append(record)
        return next(filter(None, map(Record.without_reuse, with_reuse)), None)

    if found := newest(each for each in store.each_result(data=wanted.get("data")) if each.workload.has(wanted)):
        return found
    everything, own = store.results(), likeness()
    if found := newest(each for each in everything if each.has_the_essentials(wanted, own)):
        return found

    def differences(record: Record) -> list[str]:
        stored, asked = record.essentials_against(wanted, own)
        return explained(stored, asked, record.likeness.get("settings", {}), own.settings) + other_choices(record)

    def distance(record: Record) -> tuple[bool, int, bool]:
        lines = differences(record)
        is_elsewhere = any(line.startswith("machine storage:") for line in lines)
        return any(line.startswith("data") for line in lines), len(lines), is_elsewhere

    if (nearest := min(everything, key=distance, default=None)) is None:
        raise NotTunedError(f"{store.name} holds no results. Run `speedtune optimize` or speedtune.tune() first.")
    lines = differences(nearest) or ["reuse: its winner needs it"]
    listed = "".join(f"\n  {line}" for line in lines)
    keywords = dict.fromkeys(_KEYWORDS.get(line.partition(":")[0], "") for line in lines)
    advice = f"To use it, give {' and '.join(keywords)} as when it was tuned. Or run" if all(keywords) else "Run"
    raise NotTunedError(
        f"No stored result applies. The nearest is {nearest.study!r}, for {nearest.dataset}. It differs in:"
        f"{listed}\n{advice} `speedtune optimize` or speedtune.tune() for this job."
    )
