"""What a result means for the job: what it waits on, where the time goes, and whether tuning paid."""

import math
import statistics

from speedtune.store.record import Record, Score
from speedtune.units import counted, show_bytes, show_rate, show_seconds

Row = tuple[str, str]

_NEGLIGIBLE = 0.15
"""A smaller gap to the step's ceiling cannot be told from noise in so few rounds."""
_CONDITIONS = {
    "warm": "warm: the data fits in memory",
    "cold": "cold: the data does not fit in memory, so it was evicted from the page cache",
    "remote": "streaming from the bucket",
}


def winner_rows(record: Record) -> list[Row]:
    winner, baseline = record.winner, record.baseline
    rows = [("Winner", str(winner.config)), ("", _rate(winner))]
    if baseline is None:
        rows.append(("Gain", f"unknown: {_whose(record)} could not be measured at this batch size"))
    elif baseline.config == winner.config and not record.confirmed:
        rows.append(("Gain", f"none found before the timeout, over {_whose(record)}"))
    elif baseline.config == winner.config:
        how = f"finishes {counted(record.epochs, 'epoch')} sooner than" if record.epochs else "beat"
        rows.append(("Gain", f"none: nothing {how} {_whose(record)} by more than the noise. Your loader is fine."))
    else:
        ratios = winner.ratios(baseline)
        gain = f"{record.speedup:.2f}x the baseline ({min(ratios):.2f}x to {max(ratios):.2f}x between rounds)"
        why = "it starts sooner" if record.baseline_may_win else "the baseline is outside the settings that you chose"
        rows += [
            ("Gain", gain if winner.rate > baseline.rate else f"{gain}; {why}"),
            ("Baseline", f"{_whose(record)} with {counted(baseline.config.num_workers, 'worker')}, same batch size"),
            ("", _rate(baseline)),
        ]
        if record.pixel_difference is not None:
            rows.append(("Pixels", f"differ from your pipeline's by {record.pixel_difference:.2f} of 255 on average"))
    if record.scaling:
        spread = f"{min(record.scaling):.2f}x to {max(record.scaling):.2f}x between rounds"
        gain = f"{statistics.median(record.scaling):.2f}x the rate of one rank with this setting ({spread})"
        rows.append(("Ranks", f"{record.workload.ranks} together give {gain}"))
    if record.condition:
        on_sample = f", on a sample of {record.sample:,}" if record.sample else ""
        rows.append(("Measured", _CONDITIONS[record.condition] + on_sample))
    return rows


def verdict_rows(record: Record) -> list[Row]:
    start = f"{record.opened_in:.2f} s to index and filter, {record.first_batch:.2f} s to the first batch"
    library = f", {show_seconds(record.library_seconds)} to import and compile" if record.library_seconds >= 1 else ""
    return [
        *_waits_on(record),
        *_sample(record),
        *_epoch(record),
        ("Start", start + library),
        *_copy(record),
        *_worth(record),
    ]


def bottleneck(record: Record) -> dict[str, str | None]:
    """What the job waits on with the baseline and with the winner: 'data', 'model', or None where that is unknown."""

    def of(score: Score | None) -> str | None:
        return None if not (score and record.ceiling) else "data" if _lost(record, score) > _NEGLIGIBLE else "model"

    return {"baseline": of(record.baseline), "winner": of(record.winner)}


def epoch_seconds(record: Record) -> dict[str, float | None]:
    count = record.epoch_samples
    scores = {"baseline": record.baseline, "winner": record.winner}
    return {name: count / score.rate if count and score else None for name, score in scores.items()}


def seconds_saved(record: Record) -> float | None:
    """Over `epochs`, once tuning, conversion and start-up are paid."""
    before, after = epoch_seconds(record).values()
    return (
        record.epochs * (before - after) - sum(_costs(record).values()) if record.epochs and before and after else None
    )


def _whose(record: Record) -> str:
    return "your DataLoader" if record.own_baseline else "a plain DataLoader"


def _has_gain(record: Record) -> bool:
    return record.baseline is not None and record.baseline.config != record.winner.config


def _has_step(record: Record) -> bool:
    return bool(record.workload.model or record.workload.step_time)


def _rate(score: Score) -> str:
    rounds = f"±{score.spread:.0%} over {len(score.rates)} rounds" if len(score.rates) > 1 else "measured once"
    return f"{show_rate(score.rate)} samples/s ({rounds})"


def _lost(record: Record, score: Score) -> float:
    return max(0.0, 1 - score.rate / statistics.fmean(record.ceiling))


def _waits_on(record: Record) -> list[Row]:
    if not _has_step(record):
        return [("Waits on", "unknown: this is the loader alone. Training gains only as far as it waits: see --model")]
    if not record.ceiling:
        return [("Waits on", "unknown: the step could not be timed alone")]

    def state(score: Score) -> str:
        lost = _lost(record, score)
        return f"data, for {lost:.0%} of the time" if lost > _NEGLIGIBLE else "the model"

    text = state(record.winner)
    if record.baseline and _has_gain(record):
        text = f"{state(record.baseline)}, with the baseline; {text}, with the winner"
    alone = f"the step alone runs at {show_rate(statistics.fmean(record.ceiling))} samples/s, on one batch replayed"
    return [("Waits on", text), ("", alone)]


def _sample(record: Record) -> list[Row]:
    if not (total := sum(record.breakdown.values())):
        return []
    names = {"dataset": "your Dataset (read, decode and its own transform)"}
    parts = ", ".join(f"{names.get(part, part)} {seconds / total:.0%}" for part, seconds in record.breakdown.items())
    return [("A sample", f"takes {1000 * total:.3g} ms on one core in the baseline's pipeline:"), ("", parts)]


def _epoch(record: Record) -> list[Row]:
    before, after = epoch_seconds(record).values()
    if after is None:
        return []
    text = f"{_seconds(before)} before, {_seconds(after)} after" if before and _has_gain(record) else _seconds(after)
    return [("An epoch", text + ("" if _has_step(record) else ", of loading alone"))]


def _seconds(seconds: float) -> str:
    """Fine enough to tell before from after."""
    return show_seconds(seconds) if seconds >= 1000 else f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _copy(record: Record) -> list[Row]:
    if not record.copy:
        return [("Disk", "none: it reads the data in place")]
    size = f"{show_bytes(record.copy_bytes)} for the {record.winner.config.layout} copy"
    later = f"about {size}, which `speedtune prepare` or the first loader makes in about"
    text = f"{later if record.sample else f'{size}, made in'} {show_seconds(record.copy_seconds)}"
    return [("Bucket" if record.condition == "remote" else "Disk", text)]


def _costs(record: Record) -> dict[str, float]:
    start = record.library_seconds + record.first_batch - record.baseline_first_batch if _has_gain(record) else 0.0
    return {"tuning": record.timing.get("tuning", 0.0), "conversion": record.copy_seconds, "start-up": max(0.0, start)}


def _worth(record: Record) -> list[Row]:
    before, after = epoch_seconds(record).values()
    if not (before and after):
        return []
    costs = _costs(record)
    paid = ", ".join(f"{name} ({show_seconds(seconds)})" for name, seconds in costs.items() if seconds >= 0.05)
    paid += "" if _has_step(record) or not _has_gain(record) else ", if training only waits for data"
    if record.epochs and (saved := seconds_saved(record)) is not None:
        outcome = f"{'saves' if saved > 0 else 'loses'} {show_seconds(abs(saved))}"
        return [("Worth it", f"over {counted(record.epochs, 'epoch')} it {outcome}, after paying for {paid}")]
    if after < before:
        epochs = math.ceil(sum(costs.values()) / (before - after))
        return [("Worth it", f"{counted(epochs, 'epoch')} will pay for {paid}")]
    return []
