"""The user's model or step in trials, and running out of memory."""

import copy
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from helpers import SMALL, Numbers, studies
from torch import nn
from torch.utils.data import get_worker_info

import speedtune
from speedtune.measure.process.client import Host
from speedtune.measure.training import Training


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3)

    def forward(self, ids, mask, labels=None):
        scores = self.table(ids) * mask[..., None]
        return scores if labels is None else {"loss": scores.square().mean(), "unused": None}


IDS, MASK = torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (nn.Linear(4, 3), [torch.ones(2, 4), torch.tensor([0, 7])]),
        (nn.Linear(4, 1), [torch.ones(2, 4), torch.ones(2)]),
        (nn.Linear(4, 4), torch.ones(2, 4)),
        (nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).eval(), [torch.ones(1, 4), torch.tensor([0])]),
        (nn.Linear(4, 3), {"name": ["a", "b"], "x": torch.ones(2, 4), "y": torch.tensor([0, 1])}),
        (Text(), {"text": ["a", "b"], "mask": MASK, "ids": IDS, "labels": IDS}),
        (Text(), [IDS, MASK, torch.ones(2)]),
    ],
)
def test_a_model_gets_a_gradient_from_batches_of_many_shapes(model, batch):
    Training(model).build(None, "cpu")(batch)
    assert list(model.parameters())[-1].grad.abs().sum() > 0


@pytest.mark.slow
def test_a_step_runs_on_a_copy_and_its_outside_effects_happen(tmp_path):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        torch.set_num_threads(7)
        torch.manual_seed(random.getrandbits(20) + np.random.randint(9))
        model(batch[0]).sum().backward()
        optimizer.step()
        (tmp_path / "log").write_text("stepped")

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return copy.deepcopy((repr(model.state_dict()), optimizer.state_dict(), generators, torch.get_num_threads()))

    before = state()
    best = speedtune.tune(Numbers(), step=step, **SMALL)
    assert (state(), model.weight.grad, (tmp_path / "log").read_text()) == (before, None, "stepped")
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert speedtune.load_best(Numbers(), step=step).config == best.config  # also once it has trained
    with pytest.raises(speedtune.NotTunedError, match="model"):
        speedtune.load_best(Numbers(), step=lambda batch: None)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["allocation", "kill"])
def test_a_batch_size_that_runs_out_of_memory_costs_one_trial_and_rules_out_larger_ones(how):
    def step(batch):
        if len(batch[0]) >= 16:
            torch.empty(2**60, dtype=torch.uint8) if how == "allocation" else os.kill(os.getpid(), signal.SIGKILL)

    best = speedtune.tune(Numbers(), step=step, **{**SMALL, "batch_size": [4, 8, 16, 32], "trials": 6})
    first, *others = studies()[0].trials
    assert (first.params["batch_size"], first.user_attrs["reason"][:13]) == (16, "out of memory")
    assert {(trial.params["batch_size"], bool(trial.value)) for trial in others} == {(4, True), (8, True)}
    assert best.speedup is not None
    assert "batch 16 and up" in str(best)


class Greedy(Numbers):
    """Each worker holds 150 MB."""

    def __getitem__(self, index):
        if get_worker_info() and not hasattr(self, "ballast"):
            self.ballast = np.ones(150_000_000, np.uint8)
        return super().__getitem__(index)


@pytest.mark.slow
def test_max_memory_bounds_the_workers_together():
    search = {**SMALL, "num_workers": [1, 4, 5], "trials": 9, "cutoff": 0.5}
    best = speedtune.tune(Greedy(count=10**6), max_memory="550MB", **search)
    assert best.num_workers == 1
    for trial in studies()[0].trials:
        if trial.params["num_workers"] < 4 and trial.value:
            assert 150 < trial.user_attrs["memory_mb"] <= 550
        else:
            assert (trial.state.name, trial.user_attrs["reason"][:15]) == ("PRUNED", "over max_memory")
    assert "over max_memory" in str(best)


def test_a_long_step_shows_that_it_is_alive_on_the_way_forward_and_back():
    beats, model = [], nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    Training(model).build(None, "cpu", lambda: beats.append(model[1].bias.grad is not None))(torch.ones(2, 4))
    assert (beats[0], beats[-1]) == (False, True)


class Pause(nn.Module):
    def forward(self, values):
        time.sleep(0.3)
        return values


@pytest.mark.slow
def test_a_backbone_that_outlasts_the_hang_timeout_is_no_hang():
    def train(beat):
        model = nn.Sequential(nn.Sequential(*(Pause() for _ in range(14))), nn.Linear(4, 3))
        Training(model).build(None, "cpu", beat)(torch.ones(2, 4))
        return model[1].bias.grad is not None

    with Host.start() as host:
        host.call(lambda beat: callable(Training(Text()).build(None, "cpu")), timeout=120)  # the slow imports
        assert host.call(train, timeout=3)


@pytest.mark.parametrize(("pauses", "hooked"), [(0, False), (2, True)])
def test_only_a_slow_step_keeps_its_hooks(monkeypatch, pauses, hooked):
    now, beats = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    model = nn.Sequential(nn.Linear(4, 2), *(Pause() for _ in range(pauses)))
    step = Training(model).build(None, "cpu", lambda: beats.append(1))
    step(torch.ones(2, 4))
    beats.clear()
    step(torch.ones(2, 4))
    assert bool(beats) == hooked


class Wrapper(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, values):
        return self.layers(values)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_a_compiled_model_is_compiled_once_and_whole(how):
    graphs, model = [], nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 2)))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = Wrapper(model)
    if how == "wrapped":
        model = torch.compile(model, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    step = Training(model).build(None, "cpu")
    for _ in range(4):
        step(torch.ones(2, 4))
    assert len(graphs) == 1
