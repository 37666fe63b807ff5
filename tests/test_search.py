"""The search's logic, with made-up rates in place of trials."""

import random
from dataclasses import replace

import optuna
import pytest
from torchvision import transforms as T

from speedtune import Config, machine
from speedtune.data.cache import Cache
from speedtune.data.resolve import open_source
from speedtune.libraries.registry import get_library, settle
from speedtune.loading.build import make_job
from speedtune.loading.footprint import known_sample_bytes, why_too_big
from speedtune.measure.meter import Reading
from speedtune.measure.process import Fault
from speedtune.measure.tree import Usage
from speedtune.search.field import draw_up
from speedtune.search.finals import ROUNDS, choose, run_finals
from speedtune.search.journal import Journal, quiet_optuna
from speedtune.search.proposer import choices_in
from speedtune.search.space import load_space
from speedtune.search.trials import Search


def job_for(folder, transform=None):
    return make_job(open_source(folder, Cache()), transform, None, Cache())


def field_for(job, **keywords):
    return draw_up(job, load_space(None, {"libraries": "torch,torchdata,webdataset", **keywords}, 8), 8)


class MadeUpLab:
    def __init__(self, rate):
        self.rate = rate

    def why_too_big(self, config):
        return None

    def admit(self, config):
        return 0.0

    def measure(self, config, floor):
        return Reading(self.rate(config), 0, 0), Usage()


def search(job, field, rate, trials):
    with quiet_optuna():
        choices = choices_in([field.baseline, *field.settings])
        journal = Journal(optuna.storages.InMemoryStorage(), "key", "title", choices, fresh=False, about={})
        Search(field, MadeUpLab(rate), journal, seed=0).run(trials, [])
    return journal.trials


def test_settings_that_mean_the_same_count_once(numbered):
    job = job_for(numbered)
    settings = field_for(job).settings
    assert len(set(settings)) == len(settings)
    assert all(settle(get_library(config.library), job, config) == config for config in settings)
    idle = Config(library="torch", batch_size=8, num_workers=0, prefetch=8, options={"persistent": True})
    assert settle(get_library("torch"), job, idle) == settle(
        get_library("torch"), job, Config(library="torch", batch_size=8)
    )
    assert {name for config in settings for name in config.options} == {"persistent", "method", "transform"}


def test_pinned_memory_is_searched_only_for_a_gpu(numbered):
    job = replace(job_for(numbered), device="cuda")
    assert {config.options.get("pin_memory") for config in field_for(job, libraries="torch").settings} == {True, False}


def test_the_baseline_comes_first_then_every_library_layout_and_batch_size_and_nothing_twice(numbered):
    job = job_for(numbered)
    field = field_for(job)
    configs = [trial.config for trial in search(job, field, lambda config: 100 + config.num_workers, 50)]
    assert configs[0] == field.baseline
    assert (field.baseline.num_workers, field.baseline.options["transform"]) == (4, "sample")
    assert [config.library for config in configs[1:4]] == ["torch", "torchdata", "webdataset"]
    assert len({(config.library, config.layout) for config in configs[:10]}) == 8
    assert {config.batch_size for config in configs[:13]} == {32, 64, 128, 256}
    assert len(set(configs)) == len(configs) == 50


def test_a_small_space_is_covered_and_the_search_ends(numbered):
    job = job_for(numbered)
    field = field_for(job, libraries="webdataset", batch_size=8, num_workers=[0, 1], prefetch=[1, 2])
    assert len(search(job, field, lambda config: 1, 50)) == 2 * 3 + 1


def test_the_sampler_keeps_away_from_what_fails(numbered):
    def rate(config):
        if config.library == "torch":
            raise Fault("it crashed")
        return 100 + config.batch_size

    job = job_for(numbered)
    field = field_for(job)
    sampled = search(job, field, rate, 60)[13:]
    share_of_space = sum(config.library == "torch" for config in field.settings) / len(field.settings)
    assert sum(trial.state == "failed" for trial in sampled) / len(sampled) < share_of_space / 2


def test_a_queue_that_overflows_shared_memory_is_not_started(numbered, monkeypatch):
    monkeypatch.setattr(machine, "shared_memory", lambda: (0, 32_000_000))
    job = job_for(numbered, T.Compose([T.Resize(224), T.ToTensor()]))
    field = field_for(job, libraries="torch", batch_size=16)
    assert "67 MB of shared memory" in why_too_big(job, field.baseline, known_sample_bytes(job))
    monkeypatch.setattr(MadeUpLab, "why_too_big", lambda _, config: why_too_big(job, config, known_sample_bytes(job)))
    first, second = search(job, field, lambda config: 1, 2)
    assert (first.state, first.rate, second.state) == ("pruned", None, "complete")


def baseline_at(size):
    return Config(library="torch", layout="source", batch_size=size, num_workers=4)


def setting(size=64, workers=2):
    return Config(library="other", layout="decoded", batch_size=size, num_workers=workers)


def winner(true_rates, noise=0.0, seed=0, may_win=lambda config: True):
    rng = random.Random(seed)

    def measure(config):
        return true_rates.get(config, 100) * rng.lognormvariate(0, noise)

    return choose(run_finals(list(true_rates), baseline_at, measure), baseline_at, may_win).config


def test_rounds_alternate_and_the_baseline_has_the_leaders_batch_size():
    order = []
    scores = run_finals([setting(32)], baseline_at, lambda config: order.append(config) or 1.0)
    assert order[:4] == [setting(32), baseline_at(32), baseline_at(32), setting(32)]
    assert [len(score.rates) for score in scores] == [ROUNDS, ROUNDS]


def test_ties_go_to_the_baseline_then_to_the_smaller_batch_then_to_fewer_workers():
    assert winner({setting(): 102}) == baseline_at(64)
    assert winner({setting(): 110}) == setting()
    assert winner({setting(128): 202, setting(32): 200}) == setting(32)
    assert winner({setting(workers=8): 202, setting(workers=1): 200}) == setting(workers=1)
    assert winner({setting(workers=8): 220, setting(workers=1): 200}) == setting(workers=8)
    assert winner({setting(): 50}, may_win=lambda config: config.library == "other") == setting()


@pytest.mark.parametrize(("gain", "least", "most"), [(1.0, 0, 0.07), (2.0, 0.98, 1)])
def test_noise_is_rarely_taken_for_a_gain_and_a_real_gain_is_found(gain, least, most):
    leaders = {setting(workers=workers): 100 * gain for workers in (1, 2, 3)}
    claims = [winner(leaders, 0.1, seed).library == "other" for seed in range(500)]
    assert least <= sum(claims) / len(claims) <= most
