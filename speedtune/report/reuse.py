"""What is kept of the user's own dataset, in plain words."""

from speedtune.store.record import Record, Reused
from speedtune.system.units import show_bytes, show_rate

Row = tuple[str, str]


def reuse_rows(record: Record) -> list[Row]:
    if (reused := record.reuse) is None:
        return []
    means = reused["means"]
    if means == "view":
        return [("Kept", "a copy of the images, since your Dataset only reads and transforms them")]
    kept = _cuts(reused) if means == "fixed" else []
    if means in ("fixed", "reads") and reused["reads"] and not kept:
        kept.append(f"what {' and '.join(reused['reads'])} read from each file")
    if not kept:
        is_slower = reused["cuts"] or reused["reads"]
        kept.append("nothing, since that was no faster" if is_slower else "nothing")
    rows = [("" if number else "Kept", text) for number, text in enumerate(kept)]
    if reused["why_no_cut"]:
        rows.append(("Not kept", reused["why_no_cut"]))
    if means and reused["swaps"] and "engine" in record.winner.config.options:
        rows.append(("Swapped", f"the engine does its work on pixels: {', '.join(reused['swaps'])}"))
    if rate := reused["first_epoch_rate"]:
        rows.append(("First epoch", f"fills the cache, at about {show_rate(rate)} samples/s"))
    return rows


def _cuts(reused: Reused) -> list[str]:
    if not reused["cuts"]:  # a stock dataset
        return ["what your transform does before its first random step"]
    return [
        f"what {name} does before {where}; the rest runs every epoch"
        if where
        else f"each sample of {name}, which draws no random number"
        for name, where in reused["cuts"].items()
    ]


def kept_on_disk(record: Record) -> str | None:
    if not (record.reuse and record.reuse["bytes"]):
        return None
    text = f"about {show_bytes(record.reuse['bytes'])} for what is kept"
    share = record.reuse["share"]
    return text if share >= 1 else f"{text}, which is as much as max_disk allows: {share:.0%} of the samples"
