"""`tune` and `load_best`, with real trials."""

import copy
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import FULL_MATRIX, SMALL, Numbers, snapshot, studies
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune.cache.store import Cache
from speedtune.libraries import registry
from speedtune.search import tuning
from speedtune.system import machine
from speedtune.testing.contract import require
from speedtune.testing.pictures import COUNT, numbers_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tuned(numbered, tmp_path_factory):
    """The keywords of one finished search, which the tests only read."""
    folder = tmp_path_factory.mktemp("tuned")
    places = {"storage": folder / "s.db", "cache_dir": folder / "cache"}
    search = {**SMALL, "libraries": "torch,webdataset", "trials": 4, "step_time": 0.0001, **places}
    before = snapshot(numbered)
    best = speedtune.tune(numbered, **search)
    assert snapshot(numbered) == before
    return best, search, places


def test_the_result_is_stored_and_becomes_a_loader(tuned, numbered):
    best, _, places = tuned
    found = speedtune.load_best(numbered, **places)
    assert (found.config, found.samples_per_second, found.speedup) == (
        best.config,
        best.samples_per_second,
        best.speedup,
    )
    assert best.speedup >= 1
    with found.loader() as loader:
        assert loader.config == best.config
        assert sorted(number for images, _ in loader for number in numbers_in(images)) == list(range(COUNT))
    with found.loader(transform=T.Compose([T.Resize(8), T.ToTensor()]), shuffle=False) as loader:
        assert next(iter(loader))[0].shape == (8, 3, 8, 8)


def test_each_trial_has_its_parameters_rate_and_costs(tuned):
    (study,) = studies(tuned[2]["storage"])
    assert len(study.trials) == 4
    for trial in study.trials:
        assert {"library", "layout", "batch_size", "num_workers", "prefetch"} <= trial.params.keys()
        assert trial.value > 0
        assert trial.user_attrs["memory_mb"] > 0
        assert {"shared_memory_mb", "cores_used", "waiting_percent", "startup_s"} <= trial.user_attrs.keys()


def test_the_summary_has_every_part_and_its_lines_run(tuned):
    text = str(tuned[0])
    for part in (
        "Winner",
        "Gain",
        "rounds)",
        "Verdict",
        "Best of each library",
        "webdataset",
        "Best at each batch size",
    ):
        assert part in text
    pasted = {}
    exec("\n".join(line.strip() for line in text.splitlines()[-3:]), pasted)
    assert len(pasted["loader"]) == 13


def test_the_same_call_measures_nothing_also_on_a_copy_of_the_data(tuned, numbered, tmp_path, monkeypatch):
    best, search, _ = tuned
    monkeypatch.setattr(tuning, "TrialRunner", None)
    moved = shutil.copytree(numbered, tmp_path / "moved", copy_function=shutil.copy)
    assert speedtune.tune(moved, **search).samples_per_second == best.samples_per_second
    assert speedtune.tune(ImageFolder(moved, T.ToTensor()), **search).config == best.config


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"transform": T.Compose([T.Resize(8), T.ToTensor()])}, r"(?s)transform: .*To use it, give transform="),
        ({"model": "resnet18"}, "model: none there, resnet18 here"),
        ({"step_time": 0.5}, "step_time: 0.0001 there"),
        ({"batch_size": 99}, "batch size: 8 there, 99 here"),
        ({"name": "other"}, "name: "),
    ],
)
def test_a_result_is_not_used_for_another_job(tuned, numbered, change, named):
    with pytest.raises(speedtune.NotTunedError, match=named):
        speedtune.load_best(numbered, **tuned[2], **change)


def test_a_result_is_not_used_for_other_data_or_on_another_machine(tuned, numbered, monkeypatch):
    with pytest.raises(speedtune.NotTunedError, match="data count: 103 there, 4 here"):
        speedtune.load_best("random:count=4,size=8", **tuned[2])
    monkeypatch.setattr(machine, "cpu_model", lambda: "Another CPU")
    with pytest.raises(speedtune.NotTunedError, match="machine cpu"):
        speedtune.load_best(numbered, **tuned[2])


def test_a_changed_library_version_is_a_warning(tuned, numbered, monkeypatch):
    real = registry.installed_version
    monkeypatch.setattr(registry, "installed_version", lambda library: real(library).partition("+")[0] + ".1")
    with pytest.warns(UserWarning, match="stale"):
        speedtune.load_best(numbered, **tuned[2])


@pytest.mark.usefixtures("no_trials")
def test_more_trials_go_on_and_other_arguments_or_fresh_start_anew(numbered, capsys):
    search = {**SMALL, "libraries": "torchdata", "num_workers": 0, "trials": 2}
    speedtune.tune(numbered, **search)
    assert speedtune.tune(numbered, **{**search, "trials": 3}).library == "torchdata"
    assert [len(study.trials) for study in studies()] == [3]
    speedtune.tune(numbered, **{**search, "batch_size": [8, 4]})
    assert "from the winners of" in capsys.readouterr().err
    newest = speedtune.tune(numbered, **search, fresh=True)
    assert [len(study.trials) for study in studies()] == [3, 2, 2]
    assert speedtune.load_best(numbered).samples_per_second == newest.samples_per_second


def test_a_model_trains_on_a_copy(tmp_path):
    class Marking(torch.nn.Linear):
        def forward(self, inputs):
            (tmp_path / "stepped").touch()
            return super().forward(inputs)

    model = Marking(4, 3)
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    best = speedtune.tune(Numbers(), model=model, **{**SMALL, "libraries": None, "trials": 2, "cutoff_batches": 3})
    assert (tmp_path / "stepped").exists()
    torch.testing.assert_close(model.state_dict(), weights)
    assert model.weight.grad is None
    assert torch.equal(torch.get_rng_state(), state)
    assert "can only be read in place" in best._record.left_out["webdataset"]


@pytest.mark.usefixtures("real_clock")
def test_when_the_step_is_the_bottleneck_no_more_than_its_rate_is_promised(numbered):
    best = speedtune.tune(numbered, **{**SMALL, "batch_size": 52, "step_time": 0.05, "trials": 2})
    assert best.samples_per_second <= 52 / 0.05


@pytest.mark.usefixtures("no_trials")
def test_the_disk_budget_and_an_unknown_step_leave_libraries_out_with_the_reason(numbered):
    require("dali")
    transform = T.Compose([T.ColorJitter(0.3), T.ToTensor()])
    search = {**SMALL, "libraries": "torch,dali", "num_workers": 1, "max_disk": "200kB"}
    text = str(speedtune.tune(numbered, transform=transform, **search))
    left_out = dict(line.strip().split("  ", 1) for line in text.split("Left out\n")[1].split("\n\n")[0].splitlines())
    assert "ColorJitter" in left_out["dali"]
    assert "max_disk" in left_out["torch (decoded)"]
    assert {trial.params["layout"] for trial in studies()[0].trials} == {"source", "encoded"}
    assert sum(entry.size for entry in Cache().entries()) <= 200_000


@pytest.mark.parametrize("method", ["forkserver", *["spawn"] * FULL_MATRIX])
def test_a_script_needs_no_main_guard_and_may_use_lambdas_under_any_start_method(tmp_path, method):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, torch, speedtune\n"
        f"multiprocessing.set_start_method({method!r})\n"
        "print('top of the script')\n"
        "class Data(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 20\n"
        "    def __getitem__(self, i): print('noise'); return torch.ones(2), i\n"
        f"best = speedtune.tune(Data(), transform=lambda x: x * 3, **{ {**SMALL, 'num_workers': 1, 'trials': 2} })\n"
        "print(best.num_workers, sum(x.sum().item() for x, _ in best.loader()))\n"
    )
    run = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("top of the script") == 1
    assert run.stdout.splitlines()[-1].endswith("1 120.0")


@pytest.mark.usefixtures("no_trials")
def test_other_opaque_data_gets_the_tuned_transform():
    best = speedtune.tune(Numbers(), transform=lambda values: values + 100, **{**SMALL, "num_workers": 0, "trials": 1})
    loader = best.loader(data=Numbers(count=1))
    assert next(iter(loader))[0].tolist() == [[100] * 4] == [loader.dataset[0][0].tolist()]


def test_pillows_settings_reach_trials_and_data_that_the_winner_cannot_serve_falls_back(
    numbered, tmp_path, monkeypatch
):
    damaged = shutil.copytree(numbered, tmp_path / "data") / "class0" / "001.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    search = {**SMALL, "libraries": "webdataset", "num_workers": 0, "trials": 2}
    with pytest.raises(speedtune.InputError, match=r"001\.jpg"):
        speedtune.tune(tmp_path / "data", **search)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    best = speedtune.tune(tmp_path / "data", **search)
    assert sum(len(labels) for _, labels in best.loader()) == COUNT
    with pytest.warns(UserWarning, match="read in place.*Falling back"):
        assert len(list(best.loader(data=Numbers()))) == 5


@pytest.mark.usefixtures("no_trials")
def test_with_no_tolerance_the_kernels_still_compete():
    best = speedtune.tune("random:count=30,size=64", **{**SMALL, "num_workers": 0, "tolerance": 0, "trials": 5})
    assert "pixels differ" not in str(best)
    assert any(trial.value and trial.params.get("engine") == "compiled" for trial in studies()[0].trials)
