"""The search's logic, with made-up rates in place of trials."""

import math
from dataclasses import replace

import optuna
import pytest
from torchvision import transforms as T

from speedtune import Config
from speedtune.cache.store import Cache
from speedtune.measure.meter import Reading
from speedtune.measure.process.client import Fault
from speedtune.measure.process.family import Usage
from speedtune.planning.candidates import candidates_for
from speedtune.planning.footprint import known_sample_bytes, why_too_big
from speedtune.planning.plans import build_plan
from speedtune.planning.preparing import make_job, surveyed
from speedtune.planning.space import load_space
from speedtune.search.goal import Goal
from speedtune.search.proposer import choices_in
from speedtune.search.study_log import StudyLog, quiet_optuna
from speedtune.search.trials import Search
from speedtune.sources.resolve import open_source
from speedtune.system import machine


def job_for(folder, transform=None):
    return surveyed(make_job(open_source(folder, Cache()), transform, None, Cache()))


def candidates_of(job, **keywords):
    return candidates_for(job, load_space(None, {"libraries": "torch,torchdata,webdataset", **keywords}, 8), 8)


class MadeUpRunner:
    def __init__(self, rate):
        self.rate = rate

    def why_too_big(self, config):
        return None

    def admit(self, config):
        return 0.0

    def job_setup(self, config, rate):
        return 0.0

    def best_possible(self, config):
        return math.inf if config.layout == "decoded" else self.decoding_limit

    checked_difference, decoding_limit, cores = admit, math.inf, 0

    def measure(self, config, floor, part, brief):
        rate = self.rate(config)
        return Reading(rate, 0, 0, pruned=rate < floor), Usage(cores=self.cores)


def search(job, candidates, rate, trials):
    with quiet_optuna():
        choices = choices_in([candidates.baseline, *candidates.settings])
        log = StudyLog(optuna.storages.InMemoryStorage(), "key", "title", choices, fresh=False, about={})
        Search(candidates, MadeUpRunner(rate), log, 0, Goal()).run(trials, [])
    return log.trials


def test_a_study_is_resumed_unless_it_began_without_one_of_the_options():
    storage = optuna.storages.InMemoryStorage()

    def name(**choices):
        with quiet_optuna():
            return StudyLog(storage, "key", "title", choices, fresh=False, about={}).name

    assert name(library=["torchdata"]) == name(library=["torchdata"]) == "title #1"
    assert name(library=["torchdata"], reads=["blocks"]) == name(library=["torchdata"]) == "title #2"


def test_settings_that_mean_the_same_count_once(numbered):
    job = job_for(numbered)
    settings = candidates_of(job).settings
    assert len(set(settings)) == len(settings)
    assert all(normalized(job, config) == config for config in settings)
    idle = Config(library="torch", batch_size=8, num_workers=0, prefetch=8, options={"persistent": True})
    assert normalized(job, idle) == normalized(job, Config(library="torch", batch_size=8))
    assert {name for config in settings for name in config.options} == {"persistent", "method", "transform", "engine"}


def test_pinned_memory_is_searched_only_for_a_gpu(numbered):
    job = replace(job_for(numbered), device="cuda")
    assert {config.options.get("pin_memory") for config in candidates_of(job, libraries="torch").settings} == {
        True,
        False,
    }


def test_the_baseline_comes_first_then_every_library_layout_and_batch_size_and_nothing_twice(numbered):
    job = job_for(numbered)
    candidates = candidates_of(job)
    configs = [trial.config for trial in search(job, candidates, lambda config: 100 + config.num_workers, 50)]
    assert configs[0] == candidates.baseline
    assert (candidates.baseline.num_workers, candidates.baseline.options["transform"]) == (4, "sample")
    assert [config.library for config in configs[1:4]] == ["torch", "torchdata", "webdataset"]
    assert len({(config.library, config.layout) for config in configs[:10]}) == 8
    assert {config.batch_size for config in configs[:13]} == {32, 64, 128, 256}
    assert len(set(configs)) == len(configs) == 50


def test_a_small_space_is_covered_and_the_search_ends(numbered):
    job = job_for(numbered)
    candidates = candidates_of(job, libraries="webdataset", batch_size=8, num_workers=[0, 1], prefetch=[1, 2])
    assert len(search(job, candidates, lambda config: 1, 50)) == 2 * 3 + 1  # layouts and queues


@pytest.mark.parametrize(("rate", "probes"), [(50, "complete"), (10, "pruned")])
def test_a_clear_loser_is_stopped_early_and_a_probe_only_if_it_is_far_behind(numbered, rate, probes):
    job = job_for(numbered)
    candidates = candidates_of(job)
    trials = search(job, candidates, lambda config: 100 if config == candidates.probes[0] else rate, 60)
    later = [trial for trial in trials[2:] if trial.config.batch_size == candidates.baseline.batch_size]
    assert {trial.state for trial in later if trial.config in candidates.probes} == {probes}
    others = {trial.config for trial in later if trial.state == "complete" and trial.config not in candidates.probes}
    assert {(each.options["transform"], each.options["persistent"], each.num_workers) for each in others} == {
        ("sample", True, 4),
        ("sample", True, 8),
    }


@pytest.mark.parametrize(("limit", "is_skipped"), [(99, True), (101, False)])
def test_settings_that_decoding_alone_keeps_from_winning_are_skipped(numbered, monkeypatch, limit, is_skipped):
    monkeypatch.setattr(MadeUpRunner, "decoding_limit", limit)
    job = job_for(numbered)
    candidates = candidates_of(job)
    trials = search(job, candidates, lambda config: 100 if config.layout == "decoded" else 20, 30)
    others = {trial.config.layout for trial in trials if trial.config.options.get("transform") != "sample"}
    assert (len(trials), others == {"decoded"}) == (30, is_skipped)
    assert ("limits them to 99 samples/s" in str(candidates.reasons())) == is_skipped


@pytest.mark.parametrize(("busy", "rate", "is_skipped"), [(1, 45, True), (1, 55, False), (0.5, 45, False)])
def test_one_trial_that_decodes_on_all_cores_speaks_for_the_other_libraries(
    numbered, monkeypatch, busy, rate, is_skipped
):
    monkeypatch.setattr(MadeUpRunner, "cores", busy * machine.node_cores())
    job = job_for(numbered)
    candidates = candidates_of(job)
    trials = search(job, candidates, lambda config: 100 if config.layout == "decoded" else rate, 30)
    decoding = [each for each in trials if each.config.layout != "decoded" and "engine" in each.config.options]
    assert (len(trials), len(decoding) == 1) == (30, is_skipped)
    assert ("limits them to 90 samples/s" in str(candidates.reasons())) == is_skipped


@pytest.mark.parametrize(("busy", "workers"), [(1, {4}), (0.5, {4, 8})])
def test_a_plain_loader_that_uses_all_cores_is_not_tried_with_more_workers(numbered, monkeypatch, busy, workers):
    monkeypatch.setattr(MadeUpRunner, "cores", busy * machine.node_cores())
    job = job_for(numbered)
    trials = search(job, candidates_of(job), lambda config: 100 if config.layout == "decoded" else 20, 20)
    assert {each.config.num_workers for each in trials if each.config.options.get("transform") == "sample"} == workers


def test_the_sampler_keeps_away_from_what_fails(numbered):
    def rate(config):
        if config.library == "torch":
            raise Fault("it crashed")
        return 100 + config.batch_size

    job = job_for(numbered)
    candidates = candidates_of(job)
    sampled = search(job, candidates, rate, 60)[13:]
    share_of_space = sum(config.library == "torch" for config in candidates.settings) / len(candidates.settings)
    assert sum(trial.state == "failed" for trial in sampled) / len(sampled) < share_of_space / 2


def test_a_queue_that_overflows_shared_memory_is_not_started(numbered, monkeypatch):
    monkeypatch.setattr(machine, "shared_memory", lambda: (0, 32_000_000))
    job = job_for(numbered, T.Compose([T.Resize(224), T.ToTensor()]))
    candidates = candidates_of(job, libraries="torch", batch_size=16)
    assert "67 MB of shared memory" in why_too_big(job, candidates.baseline, known_sample_bytes(job))
    monkeypatch.setattr(
        MadeUpRunner, "why_too_big", lambda _, config: why_too_big(job, config, known_sample_bytes(job))
    )
    first, second = search(job, candidates, lambda config: 1, 2)
    assert (first.state, first.rate, second.state) == ("pruned", None, "complete")


def normalized(job, config):
    return build_plan(job, config).config
