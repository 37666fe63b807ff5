"""Say what the fast path does for the user's own dataset."""

from speedtune.config import TRANSFORMS
from speedtune.store.record import Record
from speedtune.system.units import show_bytes

Row = tuple[str, str]


def reuse_rows(record: Record) -> list[Row]:
    if (reused := record.reuse) is None:
        return []
    if reused["means"] is None:
        return [("Fast path", "off, since it was no faster")]
    caches = reused["means"] != TRANSFORMS and bool(reused["bytes"])
    return [("Fast path", "known library calls are faster" + ", and what they decode is cached" * caches)]


def kept_on_disk(record: Record) -> str | None:
    if not (record.reuse and record.reuse["bytes"]):
        return None
    text, share = f"about {show_bytes(record.reuse['bytes'])} for the call cache", record.reuse["share"]
    return text if share >= 1 else f"{text}, which has room for {share:.0%} of the samples"
