"""A result as people read it: its sections, and those as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

from speedtune.progress import printable
from speedtune.store.record import Record, Score
from speedtune.units import counted, show_bytes, show_rate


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
        _scores("Best of each library (samples/s in one trial)", record.by_library),
        _scores("Best at each batch size", record.by_batch_size),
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
    rows = [
        ("Data", f"{record.dataset}, {'of unknown length' if count is None else counted(count, 'sample')}"),
        ("Pipeline", record.pipeline),
        ("Step", step),
        ("Machine", f"{workload.machine['cpu']}, {cores}; batches on {workload.device}"),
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
    if record.copy:
        rows.append(("Disk", f"{show_bytes(record.copy_bytes)} for the {winner.config.layout} copy"))
    caveat = "This is the loader's speed. Training gains only as far as it waits for data: see --model."
    return Section(rows=rows, lines=[] if record.workload.model or record.workload.step_time else [caveat])


def _scores(title: str, scores: list[Score]) -> Section:
    return Section(title, [(show_rate(score.rate), str(score.config)) for score in scores], right=[0])


def _usage(record: Record) -> Section:
    arguments = ", ".join(f"{name}={value}" if name else value for name, value in record.arguments.items())
    title = "With the real dataset in place, run this command again. Then" if record.stand_in else "To use it"
    lines = ["import speedtune", f"best = speedtune.load_best({arguments})", "loader = best.loader()"]
    return Section(f"{title}, in your training script:", lines=lines, is_code=True)
