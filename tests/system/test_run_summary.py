"""What `speedtune run` and `speedtune profile` say about a job: its costs, the reasons, and what to try."""

import re
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command
from oracle import settled, switching
from PIL import Image
from torch.utils.data import DataLoader

import speedtune
from speedtune.adapters.pillow import moving
from speedtune.fastpath import cached_calls
from speedtune.fastpath.reasons import HINTS
from speedtune.run import account, session
from speedtune.store.runs import saved_runs


class Samples:
    def __init__(self, make, count=24):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def reasons_of(make, **keywords):
    with switching([{}], **keywords):
        list(DataLoader(Samples(make), 4, num_workers=1))
    found = Counter()
    for name, _, where, count in saved_runs(None)[0]["loaders"][0]["reasons"]:
        found[name, where] += count
    return found


def line_of(function):
    return f"{Path(__file__).name}:{function.__code__.co_firstlineno + 1}"


def test_every_reason_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/reasons.md").read_text()
    assert re.findall(r"^\| `([\w-]+)` ", manual, re.MULTILINE) == list(HINTS)


@pytest.mark.parametrize(
    ("suffix", "keywords", "name"), [("bmp", {}, "image-format"), ("png", {"max_disk": 9}, "no-room")]
)
def test_a_reason_has_a_name_a_count_a_line_and_a_hint(suffix, keywords, name, tmp_path, kernels, capsys):
    for number in range(24):
        Image.new("RGB", (40, 40), number).save(tmp_path / f"{number}.{suffix}")
        settled(tmp_path / f"{number}.{suffix}")

    def make(index):
        return Image.open(tmp_path / f"{index}.{suffix}").getpixel((0, 0))

    found = reasons_of(make, **keywords)
    assert found[name, line_of(make)] == 24, found
    assert f"24 calls of decode ({line_of(make)}): {name}" in (said := capsys.readouterr().err)
    assert HINTS[name] in said


def test_an_internal_error_is_called_ours_and_the_users_is_not(photos, monkeypatch):
    def make(index):
        return np.array(Image.open(photos / "class0/00.jpg").convert("RGB").resize((8, 8)))

    def wrong(index):
        with pytest.raises(ValueError, match="resampling"):
            Image.open(photos / "class0/00.jpg").convert("RGB").resize((8, 8), 99)
        return 0

    assert "our-error" not in {name for name, _ in reasons_of(wrong)}
    monkeypatch.setattr(moving, "pixels_of", lambda *_: 1 / 0)
    assert reasons_of(make)["our-error", line_of(make)] == 24


class Scaled:
    """A dataset whose region has one input that is the user's own object."""

    class Scale(float):
        pass

    def __init__(self):
        self.rows, self.scale = np.ones((24, 4)), self.Scale(2)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return np.sqrt(self.rows[index]) * self.scale


def test_an_unknown_input_is_named(capsys):
    with switching([{}]):
        list(DataLoader(Scaled(), 4, num_workers=1))
    said = capsys.readouterr().err
    assert f"24 calls of regions that read self.scale ({line_of(Scaled.__getitem__)}): unknown-input" in said


def test_a_plainer_result_is_asked_for_only_where_it_would_gain(monkeypatch):
    def augment():
        return {"image": torch.rand(3, 512, 512), "mask": torch.randint(9, (64, 64), dtype=torch.uint8)}

    def after_augmenting(index):
        augmented = augment()
        return {"image": augmented["image"], "mask": augmented["mask"].long()}

    def costly(index):
        ordered = np.sort(np.sin(np.arange(1_000_000) + index))
        return ordered, ordered.ravel()

    monkeypatch.setattr(cached_calls, "_WORTH_MENDING", 0)
    monkeypatch.setattr(cached_calls, "perf_counter", time.thread_time)  # Other processes must not make a call slow.
    assert {name for name, _ in reasons_of(after_augmenting)} == {"too-cheap"}
    assert {name for name, _ in reasons_of(costly)} == {"unknown-result"}


def sleep(index):
    time.sleep(0.01)
    return index


@pytest.mark.parametrize("idle", [0, 1.5])
def test_the_largest_cost_is_named_and_idle_cores_bring_a_worker_count(idle, monkeypatch, capsys):
    clock = iter(range(100))
    for module in (
        account,
        session,
    ):
        monkeypatch.setattr(module, "idle_core_seconds", lambda: ((now := next(clock)), idle * now))
    with speedtune.enable():
        list(DataLoader(Samples(sleep, 72), 2, num_workers=1))
    said = capsys.readouterr().err
    assert re.search(rf"Slowest +time.sleep.* \({line_of(sleep)}\), \d+% of a sample", said), said
    assert bool(re.search(r"Try +num_workers=\d+, or --tune-workers, for about [\d.]+x", said)) == bool(idle)
    assert "Faster   no library call" in said


def test_many_loaders_fit_in_ten_lines_and_none_is_said_too(capsys):
    with speedtune.enable():
        pass
    assert re.fullmatch(r"speedtune: active.*\nspeedtune: .*no DataLoader.*\n", capsys.readouterr().err)
    with speedtune.enable():
        for size in range(1, 12):
            list(DataLoader(Samples(int), size))
    assert 3 < len(capsys.readouterr().err.splitlines()[1:]) <= 10


SCRIPT = """
import random, sys, time
import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

class Pairs:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        photo = np.array(Image.open(sys.argv[1]).convert("RGB"))
        other = np.array(Image.open(random.choice(sys.argv[2:3])).convert("RGB"))  # With a draw, it is no region.
        time.sleep(0.003)
        return photo[:4, :4] + other[:4, :4]

def main():
    try:
        for batch in DataLoader(Pairs(), 4, num_workers=int(sys.argv[4])):
            pass
    finally:
        open("checkpoint", "w").close()

main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_profile_finds_a_scripts_own_loader_and_ends_it(workers, tmp_path, kernels, home):
    (tmp_path / "train.py").write_text(SCRIPT)
    for name in ("a.png", "a.webp"):
        Image.fromarray(np.random.randint(0, 256, (200, 200, 3), np.uint8)).save(tmp_path / name)
        settled(tmp_path / name)
    done = command("profile", "train.py", "a.png", "a.webp", "--workers", workers, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"cacheable .*\((train\.py:\d+)\)", done.stdout)) == {"train.py:12"}, done.stdout
    assert all(text in done.stdout for text in ("time.sleep(0.003) (train.py:14)", "train.py:13  image-format"))
    assert not (tmp_path / "checkpoint").exists() and not list(home.rglob("*.values"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Give a script"), (["--save", "a", __file__], "only --cache-dir"), (["--sav"], "no option")],
)
def test_a_mistake_in_profiles_command_is_named(run, arguments, message):
    status, _, said = run("profile", *arguments)
    assert (status, message in said) == (2, True), said
