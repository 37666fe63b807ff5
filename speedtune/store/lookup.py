"""Find the stored result that applies to a workload."""

from collections.abc import Mapping
from typing import Any

from speedtune.cache.store import Cache
from speedtune.errors import NotTunedError
from speedtune.sources.base import Source
from speedtune.store.database import Store
from speedtune.store.record import Record
from speedtune.system.machine import machine_identity, storage_kind

_KEYWORDS = {"transform": "transform= (--transform)", "machine copies": "cache_dir= (--cache-dir)"}
"""For the differences that come of leaving a keyword out."""


def where_and_what(source: Source, cache: Cache) -> dict[str, Any]:
    """The parts of a workload that can be told without torch."""
    machine = {**machine_identity(), "storage": "s3" if source.remote else storage_kind(source.location)}
    machine |= {"copies": "s3"} if cache.bucket else {}
    return {"data": {**source.identity(), **source.key_options}, "machine": machine}


def find(
    store: Store, wanted: Mapping[str, Any], *, batch_size: int | None, name: str | None, reuse: bool = True
) -> Record:
    """The newest result that has the `wanted` fields of a workload. Fields that are left out match anything."""

    def differences(record: Record) -> list[str]:
        found = record.workload.differences(wanted)
        for what, stored, asked in [
            ("batch size", record.winner.config.batch_size, batch_size),
            ("name", record.name, name),
        ]:
            if asked is not None and asked != stored:
                found.append(f"{what}: {stored} there, {asked} here")
        return found

    same_data = []
    for record in store.each_result(data=wanted.get("data")):
        if not differences(record) and (reuse or record.without_reuse() is record):
            return record
        same_data.append(record)
    for record in same_data:
        if not differences(record) and (plain := record.without_reuse()):
            return plain

    def distance(record: Record) -> tuple[int, bool]:
        found = differences(record)
        return len(found), any(line.startswith("machine storage:") for line in found)

    nearest = min(same_data or store.results(), key=distance, default=None)
    if nearest is None:
        raise NotTunedError(f"{store.name} holds no results. Run `speedtune optimize` or speedtune.tune() first.")
    lines = differences(nearest) or ["reuse: its winner needs it"]
    listed = "".join(f"\n  {line}" for line in lines)
    keywords = [_KEYWORDS.get(line.partition(":")[0], "") for line in lines]
    advice = f"To use it, give {' and '.join(keywords)} as when it was tuned. Or run" if all(keywords) else "Run"
    raise NotTunedError(
        f"No stored result applies. The nearest is {nearest.study!r}, for {nearest.dataset}. It differs in:"
        f"{listed}\n{advice} `speedtune optimize` or speedtune.tune() for this job."
    )
