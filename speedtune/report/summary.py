"""A result as people read it: its sections, and those as plain text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from speedtune.progress import printable
from speedtune.store.record import Record, Score
from speedtune.units import counted, show_bytes, show_rate, show_seconds

_CONDITIONS = {
    "warm": "warm: the data fits in memory",
    "cold": "cold: the data does not fit in memory, so it was evicted from the page cache",
    "remote": "streaming from the bucket",
}


@dataclass(frozen=True)
class Section:
    title: str = ""
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    right: Sequence[int] = ()
    """The columns that are numbers."""
    is_code: bool = False


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), indent: str = "  ") -> list[str]:
    """Columns lined up. Those in `right` are numbers."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        indent
        + "  ".join(
            (cell.rjust if place in right else cell.ljust)(widths[place]) for place, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def summary(record: Record) -> str:
    blocks = []
    for section in sections(record):
        indent = "  " if section.title else ""
        lines = [indent + line for text in section.lines for line in text.split("\n")]
        blocks.append("\n".join(filter(None, [section.title, *table(section.rows, section.right, indent), *lines])))
    return printable("\n\n".join(blocks))


def sections(record: Record) -> list[Section]:
    stand_in = (
        "STAND-IN DATA: these figures are for generated pixels of the same shape and count, not for the real dataset."
    )
    every = [
        Section(lines=[stand_in, record.stand_in] if record.stand_in else []),
        _job(record),
        _verdict(record),
        _libraries(record),
        Section("Best at each batch size", list(map(_score, record.by_batch_size)), right=[0]),
        Section("Left out", list(record.left_out.items())),
        Section("Notes", lines=record.notes),
        _usage(record),
    ]
    return [section for section in every if section.rows or section.lines]


def _job(record: Record) -> Section:
    workload, count = record.workload, record.workload.data["count"]
    step = f"{workload.step_time:g} s simulated" if workload.step_time else workload.model or "none, the loader alone"
    ends = ", ".join(f"{count} {state}" for state, count in sorted(record.trials.items()))
    cores = counted(workload.machine["cores"], "core")
    ranks = f", {workload.ranks} ranks (rates are for all, settings for each)" if workload.ranks > 1 else ""
    rows = [
        ("Data", f"{record.dataset}, {'of unknown length' if count is None else counted(count, 'sample')}"),
        ("Pipeline", record.pipeline),
        ("Step", step),
        ("Machine", f"{workload.machine['cpu']}, {cores}{ranks}; batches on {workload.device}"),
        ("Study", f"{record.study}: {counted(sum(record.trials.values()), 'trial')} ({ends})"),
    ]
    return Section(rows=rows)


def _rate(score: Score) -> str:
    return f"{show_rate(score.rate)} samples/s (±{score.spread:.0%} over {len(score.rates)} rounds)"


def _verdict(record: Record) -> Section:
    winner, baseline = record.winner, record.baseline
    whose = "your DataLoader" if record.own_baseline else "a plain DataLoader"
    rows = [("Winner", str(winner.config)), ("", _rate(winner))]
    if baseline is None:
        rows.append(("Gain", f"unknown: {whose} could not be measured"))
    elif baseline.config == winner.config:
        rows.append(("Gain", f"none: nothing beat {whose} by more than the noise. Your loader is fine."))
    else:
        ratios = winner.ratios(baseline)
        gain = f"{record.speedup:.2f}x the baseline ({min(ratios):.2f}x to {max(ratios):.2f}x between rounds)"
        outside = "" if winner.rate > baseline.rate else "; the baseline is outside the settings that you chose"
        rows += [
            ("Gain", gain + outside),
            ("Baseline", f"{whose} with {counted(baseline.config.num_workers, 'worker')}, same batch size"),
            ("", _rate(baseline)),
        ]
        if record.pixel_difference is not None:
            rows.append(("Pixels", f"differ from your pipeline's by {record.pixel_difference:.2f} of 255 on average"))
    rows.append(
        ("Start", f"{record.opened_in:.2f} s to index and filter, {record.first_batch:.2f} s to the first batch")
    )
    if record.scaling:
        spread = f"{min(record.scaling):.2f}x to {max(record.scaling):.2f}x between rounds"
        gain = f"{statistics.median(record.scaling):.2f}x the rate of one rank with this setting ({spread})"
        rows.append(("Ranks", f"{record.workload.ranks} together give {gain}"))
    if record.condition:
        on_sample = f", on a sample of {record.sample:,}" if record.sample else ""
        rows.append(("Measured", _CONDITIONS[record.condition] + on_sample))
    if record.copy:
        size = f"{show_bytes(record.copy_bytes)} for the {winner.config.layout} copy"
        later = f"about {size}, which `speedtune prepare` or the first loader makes in about"
        text = f"{later if record.sample else f'{size}, made in'} {show_seconds(record.copy_seconds)}"
        rows.append(("Bucket" if record.condition == "remote" else "Disk", text))
    caveat = "This is the loader's speed. Training gains only as far as it waits for data: see --model."
    return Section(rows=rows, lines=[] if record.workload.model or record.workload.step_time else [caveat])


def _score(score: Score) -> tuple[str, str]:
    return show_rate(score.rate), str(score.config)


def _libraries(record: Record) -> Section:
    """Where a bucket is involved, a library that streams is not to be compared with one that copies, unawares."""
    machine = record.workload.machine
    remote = machine["storage"] == "s3" or "copies" in machine

    def way(library: str) -> str:
        if (cost := record.costs.get(library)) is None:
            return "streams in place" if machine["storage"] == "s3" else "reads in place"
        price = f"{show_bytes(cost['bytes'])}, {show_seconds(cost['seconds'])}"
        return f"streams a copy in the bucket ({price})" if cost["remote"] else f"copies to local disk first ({price})"

    rows = [(*_score(score), way(score.config.library) if remote else "") for score in record.by_library]
    return Section("Best of each library (samples/s in one trial)", rows, right=[0])


def _usage(record: Record) -> Section:
    arguments = ", ".join(f"{name}={value}" if name else value for name, value in record.arguments.items())
    title = "With the real dataset in place, run this command again. Then" if record.stand_in else "To use it"
    lines = ["import speedtune", f"best = speedtune.load_best({arguments})", "loader = best.loader()"]
    return Section(f"{title}, in your training script:", lines=lines, is_code=True)
