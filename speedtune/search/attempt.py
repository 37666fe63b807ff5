"""Admit a setting and run its trial, for a search or a comparison."""

import time
from dataclasses import replace

from speedtune.config import Config
from speedtune.errors import SpeedtuneError, UnsupportedError
from speedtune.measure.hosts import EngineRefused
from speedtune.measure.process.client import Fault
from speedtune.measure.process.entry import Part
from speedtune.measure.runner import OverBudget, TrialRunner
from speedtune.planning.candidates import Candidates
from speedtune.search.out_of_memory import OVER_BUDGET
from speedtune.search.study_log import StudyLog, Trial
from speedtune.system.units import show_rate


def admit(config: Config, candidates: Candidates, runner: TrialRunner) -> bool:
    """Return whether this setting's library and layout can compete. If not, leave them out from here on."""
    try:
        runner.admit(config)
        return True
    except UnsupportedError as error:
        candidates.leave_out(config, str(error), on_any_engine=not isinstance(error, EngineRefused))
        return False


def attempt(
    runner: TrialRunner,
    log: StudyLog,
    config: Config,
    origin: str,
    *,
    floor: float = 0.0,
    run: str | None = None,
    part: Part = "both",
    brief: bool = False,
) -> Trial:
    """Run one trial of a setting that has already been admitted, and record it in the study."""
    began, too_big = time.monotonic(), runner.why_too_big(config)
    number = log.begin(config, origin, run)
    details: dict[str, object] = {}
    try:
        if too_big:
            trial = Trial(config, "pruned", reason=f"not started: {too_big}")
        else:
            trial, details = _measure(runner, config, floor, part, brief)
    except OverBudget as fault:
        trial = Trial(config, "pruned", reason=f"{OVER_BUDGET}: {fault}")
    except Fault as fault:
        trial = Trial(config, "failed", reason=str(fault))
    except (KeyboardInterrupt, SpeedtuneError):
        log.interrupt(number)
        raise
    trial = replace(trial, seconds=time.monotonic() - began, run=run)
    log.end(number, trial, details)
    return trial


def outcome(trial: Trial) -> str:
    """Describe a trial's outcome for the progress line."""
    if trial.rate:
        return f"{trial.config}: {show_rate(trial.rate)} samples/s{' (stopped early)' if trial.reason else ''}"
    return f"{trial.config}: {trial.state}: {trial.reason}"


def _measure(
    runner: TrialRunner, config: Config, floor: float, part: Part, brief: bool
) -> tuple[Trial, dict[str, object]]:
    reading, usage = runner.measure(config, floor, part=part, brief=brief)
    details: dict[str, object] = {
        "waiting_percent": round(100 * reading.waiting, 1),
        "memory_mb": round(usage.memory / 1e6),
        "shared_memory_mb": round(usage.shared_memory / 1e6),
        "cores_used": round(usage.cores, 2),
        "pixel_difference": round(runner.checked_difference(config) or 0.0, 3),
    }
    if reading.pause is not None:
        details["epoch_pause_s"] = round(reading.pause, 3)
    if reading.flag:
        details["flag"] = reading.flag
    state, reason = ("pruned", "stopped early: behind the best") if reading.pruned else ("complete", None)
    rate = float(f"{reading.rate:.6g}")  # The dashboard shows every digit.
    setup = runner.job_setup(config, rate) + reading.startup
    return Trial(config, state, rate, reason, reading.startup, setup, cores=usage.cores), details
