"""`speedtune profile`, with steps that sleep, and so take a known time on any machine."""

import json
import random
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import profiling
from speedtune.measure.drift import Round, slowdowns

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS", 0.6)


def stages_of(data, **keywords):
    return {name: (seconds, fixed) for name, seconds, fixed in speedtune.profile(data, **keywords).stages}


class Planted:
    def __call__(self, image):
        time.sleep(0.008)
        return image


def before_the_crop(image):
    time.sleep(0.004)
    return image


def test_each_step_is_named_and_only_reading_and_decoding_are_fixed(numbered):
    steps = [before_the_crop, T.Resize(300), T.RandomCrop(256), T.RandomApply([Planted()], 1), T.ToTensor()]
    stages = stages_of(ImageFolder(numbered, T.Compose(steps)))
    assert stages["Planted"][0] >= 0.007 and stages["before_the_crop"][0] >= 0.003
    assert {"Resize", "ToTensor", "collation", "hand-over"} < stages.keys()
    assert {name for name, (_, is_fixed) in stages.items() if is_fixed} == {"reading", "decoding"}


class Mine(Dataset):
    def __init__(self, folder):
        self.paths, self.transform = sorted(folder.glob("*/*")), T.Compose([Planted(), T.ToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        time.sleep(len("a password that stays here") * 0.0002)
        noise = np.random.default_rng().random()
        time.sleep(0.003)
        return self.transform(image) + noise


def test_the_lines_and_steps_inside_an_own_dataset_and_its_collate_fn(numbered):
    def collate(samples):
        time.sleep(0.002 * len(samples))
        return default_collate(samples)

    found = speedtune.profile(DataLoader(Mine(numbered), 4, collate_fn=collate))
    lines = {name.partition(" ")[2]: (seconds, fixed) for name, seconds, fixed in found.stages if ".py:" in name}
    assert [lines[text][1] for text in ('time.sleep(len("...") * 0.0002)', "time.sleep(0.003)")] == [False, False]
    assert lines["time.sleep(0.003)"][0] >= 0.002 and lines["time.sleep(0.002 * len(samples))"][0] >= 0.0015
    assert "not fixed is Planted" in str(found) and "password" not in str(found)


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(5):
            yield Planted()(torch.tensor(random.random()))


def test_a_stream_and_a_dataset_that_fails(numbered):
    assert next(iter(stages_of(Stream()))) == "Planted"
    with pytest.raises(speedtune.SpeedtuneError, match=r"Cannot profile.*ZeroDivisionError"):
        speedtune.profile(numbered, transform=lambda image: 1 / 0)


JOB = """
import time, torch
{above}
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 50
    def __getitem__(self, index):
        time.sleep(0.02)
        {line}
        return index
data = Data()
"""


def test_a_change_that_makes_loading_slower_fails_and_its_stage_is_named(tmp_path, run):
    def profile(name, *flags, above="", line="pass"):
        (tmp_path / name).write_text(JOB.format(above=above, line=line))
        return run("profile", "--dataset", f"{tmp_path / name}:data", *flags)

    saved = tmp_path / "profile.json"
    status, _, said = profile("a.py", "--save", saved)
    assert status == 0, said
    status, said, _ = profile("a.py", "--against", saved, "--max-slowdown", "50%", "--json")
    assert (status, json.loads(said)["too_slow"]) == (0, False)
    status, said, _ = profile("b.py", "--against", saved, "--max-slowdown", "50 %", line="time.sleep(0.04)")
    assert (status, "time.sleep(0.04) grew most" in said) == (1, True), said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--against", "loader.json"], "not a saved profile"),
        (["--max-slowdown", "10%"], "needs --against"),
        (["--against", "loader.json", "--max-slowdown", "0.1"], "percentage such as 10%"),
    ],
)
def test_bad_flags(numbered, tmp_path, run, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loader.json").write_text('{"format_version": 1, "library": "torch", "batch_size": 8}')
    status, _, said = run("profile", "--dataset", numbered, *flags)
    assert (status, message in said) == (2, True), said


def test_a_slower_machine_is_no_slowdown_and_hides_none():
    then = [Round(10, 1.0, 1.0, 0.01)]
    assert slowdowns([Round(10, 2.0, 1.0, 0.02)], then) == [1.0]
    assert slowdowns([Round(10, 0.75, 1.0, 0.005)], then) == [1.25]


def test_a_profile_from_a_newer_release_is_named_as_that(numbered, tmp_path, run):
    (saved := tmp_path / "profile.json").write_text('{"format_version": 2}')
    status, _, said = run("profile", "--dataset", numbered, "--against", saved)
    assert (status, "newer speedtune" in said) == (2, True), said
