"""What a result means for the job: what it waits on, where the time goes, and whether tuning paid."""

import math
import statistics

from speedtune.config import REUSE
from speedtune.report.breakdown_rows import advice, total
from speedtune.report.reuse import Row, kept_on_disk
from speedtune.search.winner import beats, gains_of
from speedtune.store.record import Record, Score
from speedtune.system.units import counted, show_bytes, show_rate, show_seconds

_NEGLIGIBLE = 0.15
"""A smaller gap to the step's ceiling cannot be told from noise in so few rounds."""
_SEEN_WAITING = 1 / 3
"""If the rounds are too noisy to show a larger gap, the loop's measured wait must explain this share of it."""
_CONDITIONS = {
    "warm": "warm: the data fits in memory",
    "cold": "cold: the data does not fit in memory, so it was evicted from the page cache",
    "remote": "streaming from the bucket",
}


def winner_rows(record: Record) -> list[Row]:
    winner, baseline = record.winner, record.baseline
    rate = _rate(winner) + ", unconfirmed, since the search did not finish" * (not record.confirmed)
    first_epoch: list[Row] = []
    if record.reuse and record.reuse["means"] and (first := record.reuse["first_epoch_rate"]):
        rate += " from the second epoch on"
        first_epoch = [("First epoch", f"fills the cache, at about {show_rate(first)} samples/s")]
    rows = [("Winner", str(winner.config)), ("", rate), *first_epoch]
    if baseline is None:
        rows.append(("Gain", f"unknown: {_whose(record)} could not be measured at this batch size"))
    elif baseline.config == winner.config and not record.confirmed:
        rows.append(("Gain", f"none found before the timeout, over {_whose(record)}"))
    elif baseline.config == winner.config:
        how = f"finishes {counted(record.epochs, 'epoch')} sooner than" if record.epochs else "beat"
        text = f"none: nothing {how} {_whose(record)} by more than the noise."
        if record.is_noisy:
            text = f"inconclusive: the rate varied by {record.spread:.0%} between rounds, which could hide a gain"
            text += f" over {_whose(record)}."
        elif bottleneck(record)["winner"] != "data":
            text += " Your loader is fine."
        rows.append(("Gain", text))
    else:
        ratios = winner.ratios(baseline)
        gain = f"{record.speedup:.2f}x the baseline"
        if len(ratios) > 1:
            gain += f" ({min(ratios):.2f}x to {max(ratios):.2f}x between rounds)"
        why = "it starts sooner" if record.baseline_may_win else "the baseline is outside the settings that you chose"
        if _is_noise(record):
            gain += f", which is {'inconclusive and ' * record.is_noisy}within the noise; {why}"
        elif winner.rate <= baseline.rate:
            gain += f"; {why}"
        rows += [
            ("Gain", gain),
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
        *_next_thing(record),
        *_epoch(record),
        *([] if record.in_a_job else [("Start", start + library)]),
        *_copy(record),
        *_worth(record),
    ]


def bottleneck(record: Record) -> dict[str, str | None]:
    """Return what the job waits on with the baseline and with the winner: 'data', 'model', or None if unknown."""

    return {
        name: None if not (score and record.ceiling) else "data" if _lost(record, name, score) else "model"
        for name, score in (("baseline", record.baseline), ("winner", record.winner))
    }


def epoch_seconds(record: Record) -> dict[str, float | None]:
    count = record.epoch_samples
    scores = {"baseline": record.baseline, "winner": record.winner}
    return {name: count / score.rate if count and score else None for name, score in scores.items()}


def seconds_saved(record: Record) -> float | None:
    """Return the time saved over `epochs`, net of tuning, conversion and start-up, or None if it is unknown."""
    before, after = epoch_seconds(record).values()
    if not (record.epochs and before and after):
        return None
    return record.epochs * (before - after) * _has_gain(record) - sum(_costs(record).values())


def _whose(record: Record) -> str:
    return "your DataLoader" if record.own_baseline else "a plain DataLoader"


def _differs(record: Record) -> bool:
    return record.baseline is not None and record.baseline.config != record.winner.config


def _is_noise(record: Record) -> bool:
    """Return whether the winner is within noise of an ineligible baseline, which loses the duel without a test."""
    if record.baseline_may_win or record.baseline is None:
        return False
    ratios = record.winner.ratios(record.baseline)
    level = [1.0] * len(ratios)
    return not beats(gains_of(ratios, level)) and not beats(gains_of(level, ratios))


def _has_gain(record: Record) -> bool:
    return _differs(record) and not _is_noise(record)


def _has_step(record: Record) -> bool:
    return bool(record.workload.model or record.workload.step_time)


def _rate(score: Score) -> str:
    rounds = f"±{score.spread:.0%} over {len(score.rates)} rounds" if len(score.rates) > 1 else "measured once"
    return f"{show_rate(score.rate)} samples/s ({rounds})"


def _lost(record: Record, name: str, score: Score) -> float:
    """Return the share of time lost to loading, or 0 if the gap to the ceiling is small or may be the step's noise."""
    gap = 1 - score.rate / statistics.fmean(record.ceiling)
    is_real = record.waiting.get(name, 1.0) >= _SEEN_WAITING * gap or max(score.rates) < min(record.ceiling)
    return gap if gap > _NEGLIGIBLE and is_real else 0.0


def _waits_on(record: Record) -> list[Row]:
    if not _has_step(record):
        return [("Waits on", "unknown: this is the loader alone. Training gains only as far as it waits: see --model")]
    if not record.ceiling:
        return [("Waits on", "unknown: the step could not be timed alone" + " in the timeout" * (not record.confirmed))]

    def state(name: str, score: Score) -> str:
        lost = _lost(record, name, score)
        return f"data, for {lost:.0%} of the time" if lost else "the model"

    text = state("winner", record.winner)
    if record.baseline and _differs(record) and (before := state("baseline", record.baseline)) != text:
        text = f"{before}, with the baseline; {text}, with the winner"
    alone = f"the step alone runs at {show_rate(statistics.fmean(record.ceiling))} samples/s"
    return [("Waits on", text), ("", alone + ("" if record.in_a_job else ", on one batch replayed"))]


def _next_thing(record: Record) -> list[Row]:
    """Suggest what to try next, if the winner still waits for data or there is no step to tell whether it does."""
    stages = record.stages.get("winner") or (record.stages.get("baseline") if _runs_their_pipeline(record) else None)
    if not stages or not total(stages) or (_has_step(record) and bottleneck(record)["winner"] != "data"):
        return []
    slowest, cores = stages[0], record.workload.machine["cores"]
    text = f"{slowest['name']} takes {slowest['seconds'] / total(stages):.0%} of the winner's time for a sample"
    rows = [("Slowest", text), ("Try next", advice(slowest))]
    if record.ceiling and (needed := math.ceil(total(stages) * statistics.fmean(record.ceiling))) > cores:
        rows.append(("", f"Or use about {needed} workers, on as many cores unless they mostly wait; here are {cores}"))
    return rows


def _runs_their_pipeline(record: Record) -> bool:
    return record.pixel_difference is None and REUSE not in record.winner.config.options


def _epoch(record: Record) -> list[Row]:
    before, after = epoch_seconds(record).values()
    if after is None:
        return []
    text = f"{_seconds(before)} before, {_seconds(after)} after" if before and _has_gain(record) else _seconds(after)
    return [("An epoch", text + ("" if _has_step(record) else ", of loading alone"))]


def _seconds(seconds: float) -> str:
    """Format a duration precisely enough to tell before from after."""
    return show_seconds(seconds) if seconds >= 1000 else f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _copy(record: Record) -> list[Row]:
    if not record.copy:
        return [("Disk", kept_on_disk(record) or "none: it reads the data in place")]
    size = f"{show_bytes(record.copy_bytes)} for the {record.winner.config.layout} copy"
    later = f"about {size}, which `speedtune prepare` or the first loader makes in about"
    text = f"{later if record.sample else f'{size}, made in'} {show_seconds(record.copy_seconds)}"
    return [("Bucket" if record.condition == "remote" else "Disk", text)]


def _costs(record: Record) -> dict[str, float]:
    start = record.library_seconds + record.first_batch - record.baseline_first_batch if _differs(record) else 0.0
    costs = {"tuning": record.timing.get("tuning", 0.0), "conversion": record.copy_seconds, "start-up": max(0.0, start)}
    if record.reuse and (rate := record.reuse["first_epoch_rate"]) and record.epoch_samples:
        costs["the first epoch"] = max(0.0, record.epoch_samples * (1 / rate - 1 / record.winner.rate))
    return costs


def _worth(record: Record) -> list[Row]:
    before, after = epoch_seconds(record).values()
    if record.in_a_job or not (before and after):
        return []
    costs = _costs(record)
    paid = ", ".join(f"{name} ({show_seconds(seconds)})" for name, seconds in costs.items() if seconds >= 0.05)
    paid += "" if _has_step(record) or not _has_gain(record) else ", if training only waits for data"
    if record.epochs and (saved := seconds_saved(record)) is not None:
        outcome = f"{'saves' if saved > 0 else 'loses'} {show_seconds(abs(saved))}"
        return [("Worth it", f"over {counted(record.epochs, 'epoch')} it {outcome}, after paying for {paid}")]
    if after < before and _has_gain(record):
        epochs = math.ceil(sum(costs.values()) / (before - after))
        return [("Worth it", f"{counted(epochs, 'epoch')} will pay for {paid}")]
    return []
