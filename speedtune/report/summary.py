"""Build the sections of a result's summary, and format them as plain text."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from speedtune.report.breakdown_rows import show_time, stage_rows, total
from speedtune.report.reuse import reuse_rows
from speedtune.report.text_table import table
from speedtune.report.verdict import verdict_rows, winner_rows
from speedtune.store.record import Record, Score
from speedtune.system.log import printable
from speedtune.system.units import counted, show_bytes, show_rate, show_seconds

_OWN_ARGUMENTS = "# Add your own shuffle, sampler, drop_last and collate_fn."
_STAGES, _LEAST_SHOWN = 6, 0.005
_MOST_LINES, _LEAST_NOTES, _LONGEST_NOTE = 25, 3, 300
STAND_IN = (
    "STAND-IN DATA: these figures are for generated pixels of the same shape and count, not for the real dataset."
)


@dataclass(frozen=True)
class Section:
    title: str = ""
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    right: Sequence[int] = ()
    """These columns hold numbers, and are aligned right."""
    is_code: bool = False


def summary(record: Record) -> str:
    return as_text(sections(record))


def short_summary(record: Record) -> str:
    """Return what a user needs first, in at most 25 lines."""
    marked = [Section(lines=[f"{STAND_IN} {record.stand_in}"])] * bool(record.stand_in)
    rows = [*_job(record).rows[:1], *winner_rows(record), *verdict_rows(record)]
    rows = [row for row in rows if row[0] not in ("Pixels", "Start")]
    notes = [("Note", textwrap.shorten(note, _LONGEST_NOTE)) for note in record.notes]
    ending = [Section(lines=["--verbose and `speedtune report` show the stages and every library."]), _usage(record)]
    room = _MOST_LINES - as_text([*marked, Section(lines=["."]), *ending]).count("\n")
    shown = notes[: max(_LEAST_NOTES, room - len(rows))]
    if len(shown) < len(notes):
        shown[-1] = "Note", f"and {len(notes) - len(shown) + 1} more"
    return as_text([*marked, Section(rows=[*rows[: room - len(shown)], *shown]), *ending])


def as_text(parts: Sequence[Section]) -> str:
    blocks = []
    for section in parts:
        indent = "  " if section.title else ""
        lines = [indent + line for text in section.lines for line in text.split("\n")]
        blocks.append("\n".join(filter(None, [section.title, *table(section.rows, section.right, indent), *lines])))
    return printable("\n\n".join(blocks))


def sections(record: Record) -> list[Section]:
    every = [
        Section(lines=[STAND_IN, record.stand_in] if record.stand_in else []),
        _job(record),
        Section(rows=winner_rows(record)),
        Section("Verdict", verdict_rows(record)),
        *_stages(record),
        Section("Your Dataset", reuse_rows(record)),
        _libraries(record),
        Section("Best at each batch size tried (in one trial)", list(map(_score, record.by_batch_size)), right=[0]),
        Section("Left out", list(record.left_out.items())),
        Section("Notes", lines=record.notes),
        _without_speedtune(record),
        _usage(record),
    ]
    return [section for section in every if section.rows or section.lines]


def _job(record: Record) -> Section:
    workload, count = record.workload, record.workload.data["count"]
    step = f"{workload.step_time:g} s simulated" if workload.step_time else workload.model or "none, the loader alone"
    ends = ", ".join(f"{count} {state}" for state, count in sorted(record.trials.items()))
    ending = ", ended by the timeout" if record.timed_out else ""
    cores = counted(workload.machine["cores"], "core")
    ranks = f", {workload.ranks} ranks (rates are for all, settings for each)" if workload.ranks > 1 else ""
    rows = [
        ("Data", f"{record.dataset}, {'of unknown length' if count is None else counted(count, 'sample')}"),
        ("Pipeline", record.pipeline),
        ("Step", step),
        ("Machine", f"{workload.machine['cpu']}, {cores}{ranks}; batches on {workload.device}"),
        ("Study", f"{record.study}: {counted(sum(record.trials.values()), 'trial')} ({ends}){ending}"),
    ]
    return Section(rows=rows)


def _stages(record: Record) -> list[Section]:
    parts = []
    for side, stages in record.stages.items():
        legend = " (fixed: the same in every epoch)" * (side == "baseline" and any(each["fixed"] for each in stages))
        title = f"With the {side}, a sample takes {show_time(total(stages))} on one core{legend}"
        shown = [each for each in stages if each["seconds"] >= _LEAST_SHOWN * total(stages)]
        parts.append(Section(title, stage_rows(shown if len(shown) <= _STAGES else stages, _STAGES), right=[0, 1]))
    return parts


def _without_speedtune(record: Record) -> Section:
    if not (plain := record.best_plain) or not (kwargs := record.dataloader_kwargs):
        return Section()
    arguments = ", ".join(f"{name}={value}" for name, value in kwargs.items())
    title = f"With no dependency, the best plain DataLoader that was measured gives {show_rate(plain.rate)} samples/s:"
    return Section(title, lines=[f"DataLoader(dataset, {arguments})", _OWN_ARGUMENTS], is_code=True)


def _score(score: Score) -> tuple[str, str]:
    return show_rate(score.rate), str(score.config)


def _libraries(record: Record) -> Section:
    """List each library's best setting. With a bucket, say which stream and which copy, so the comparison is fair."""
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
    if not record.arguments:
        return Section("To use it", lines=["Go on running the script with `speedtune run`."])
    arguments = ", ".join(f"{name}={value}" if name else value for name, value in record.arguments.items())
    title = "With the real dataset in place, run this command again. Then" if record.stand_in else "To use it"
    lines = ["import speedtune", f"best = speedtune.load_best({arguments})", "loader = best.loader()"]
    return Section(f"{title}, in your training script:", lines=lines, is_code=True)
