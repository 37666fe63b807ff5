"""A result as plain text."""

from collections.abc import Sequence

from speedtune.progress import printable
from speedtune.store.record import Record, Score
from speedtune.units import counted, show_bytes, show_rate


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
    sections = [
        _stand_in(record),
        _job(record),
        _verdict(record),
        _scores("Best of each library (samples/s in one trial)", record.by_library),
        _scores("Best at each batch size", record.by_batch_size),
        ["Left out", *table(list(record.left_out.items()))] if record.left_out else [],
        ["Notes", *(f"  {note}" for note in record.notes)] if record.notes else [],
        _usage(record),
    ]
    return printable("\n\n".join("\n".join(lines) for lines in sections if lines))


def _stand_in(record: Record) -> list[str]:
    if not record.stand_in:
        return []
    return [
        "STAND-IN DATA: these figures are for generated pixels of the same shape and count, not for the real dataset.",
        record.stand_in,
    ]


def _job(record: Record) -> list[str]:
    workload = record.workload
    step = f"{workload.step_time:g} s simulated" if workload.step_time else workload.model or "none, the loader alone"
    ends = ", ".join(f"{count} {state}" for state, count in sorted(record.trials.items()))
    rows = [
        ("Data", f"{record.dataset}, {counted(workload.data['count'], 'sample')}"),
        ("Pipeline", record.pipeline),
        ("Step", step),
        (
            "Machine",
            f"{workload.machine['cpu']}, {counted(workload.machine['cores'], 'core')}; batches on {workload.device}",
        ),
        ("Study", f"{record.study}: {counted(sum(record.trials.values()), 'trial')} ({ends})"),
    ]
    return table(rows, indent="")


def _rate(score: Score) -> str:
    return f"{show_rate(score.rate)} samples/s (±{score.spread:.0%} over {len(score.rates)} rounds)"


def _verdict(record: Record) -> list[str]:
    winner, baseline = record.winner, record.baseline
    rows = [("Winner", str(winner.config)), ("", _rate(winner))]
    if baseline is None:
        rows.append(("Gain", "unknown: the plain DataLoader could not be measured"))
    elif baseline.config == winner.config:
        rows.append(("Gain", "none: nothing beat the plain DataLoader by more than the noise. Your loader is fine."))
    else:
        ratios = winner.ratios(baseline)
        gain = (
            f"{winner.rate / baseline.rate:.2f}x the baseline ({min(ratios):.2f}x to {max(ratios):.2f}x between rounds)"
        )
        rows += [
            (
                "Gain",
                gain + ("" if winner.rate > baseline.rate else "; the baseline is outside the settings that you chose"),
            ),
            ("Baseline", f"a plain DataLoader with {counted(baseline.config.num_workers, 'worker')}, same batch size"),
            ("", _rate(baseline)),
            ("Pixels", f"differ from your pipeline's by {record.pixel_difference:.2f} of 255 on average"),
        ]
    if record.copy:
        rows.append(("Disk", f"{show_bytes(record.copy_bytes)} for the {winner.config.layout} copy"))
    lines = table(rows, indent="")
    if not (record.workload.model or record.workload.step_time):
        lines.append("This is the loader's speed. Training gains only as far as it waits for data: see --model.")
    return lines


def _scores(title: str, scores: list[Score]) -> list[str]:
    return (
        [title, *table([(show_rate(score.rate), str(score.config)) for score in scores], right=[0])] if scores else []
    )


def _usage(record: Record) -> list[str]:
    arguments = ", ".join(f"{name}={value}" if name else value for name, value in record.arguments.items())
    title = "With the real dataset in place, run this command again. Then" if record.stand_in else "To use it"
    return [
        f"{title}, in your training script:",
        "  import speedtune",
        f"  best = speedtune.load_best({arguments})",
        "  loader = best.loader()",
    ]
