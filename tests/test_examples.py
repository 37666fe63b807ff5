import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import command
from PIL import Image
from samples import write_coco, write_lake, write_shards

from speedtune.data.cifar10 import CLASSES

EXAMPLES = Path(__file__).parent.parent / "examples"

pytestmark = pytest.mark.slow


def run(script, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / script, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def run_here(quick_start, tmp_path, monkeypatch, capsys):
    """In this process, which saves importing torch twice."""

    def run_here(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--trials", "2", "--cutoff", "0.05"])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run_here


def test_one_script_tunes_and_another_trains_from_the_result(tmp_path):
    rng = np.random.default_rng(0)
    colours = rng.integers(40, 216, (10, 3))
    for split, count in [("train", 100), ("test", 5)]:
        for name, colour in zip(CLASSES, colours, strict=True):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = colour + rng.integers(-40, 40, (32, 32, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / split / name / f"{number}.jpg")
    untuned = run("train_cifar10.py", "--data-dir", tmp_path)
    assert (untuned.returncode, "Traceback" in untuned.stderr) == (1, False)
    tuned = run("tune_cifar10.py", "--data-dir", tmp_path, "--trials", 2, "--cutoff", 0.05)
    assert "Winner" in tuned.stdout, tuned.stderr
    trained = run("train_cifar10.py", "--data-dir", tmp_path, "--epochs", 5)
    accuracies = [float(each) for each in re.findall(r"accuracy ([\d.]+)%", trained.stdout)]
    assert len(accuracies) == 6, trained.stderr
    assert accuracies[0] < 40 < 70 < accuracies[-1]


def test_own_dataloader(run_here):
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", run_here("own_dataloader.py"))]
    assert losses[2] < losses[0]


def test_iterable_dataset(run_here):
    output = run_here("iterable_dataset.py")
    assert output.count("100 lines, 100 different") == 2
    assert "2 workers" not in output.splitlines()[1]


def test_coco_detection(run_here, tmp_path):
    output = run_here("coco_detection.py", write_coco(tmp_path / "coco"), "--classes", "dog,person")
    assert re.search(r"(\d) images, \1 boxes: loss \d", output)


@pytest.mark.parametrize("write", [lambda to, folder: shutil.copytree(folder, to), write_shards, write_lake])
def test_folder_to_training(run_here, numbered, tmp_path, write):
    output = run_here("folder_to_training.py", write(tmp_path / "data", numbered), numbered, "--classes", "1,3")
    assert output.endswith("Resumed: 2 of 3 batches were left\nValidation labels: [1, 3]\n")


@pytest.mark.parametrize("script", ["with_lightning.py", "with_accelerate.py"])
def test_a_framework_trains(run_here, numbered, script):
    steps, accuracy = re.search(r"(\d+) steps, accuracy .* (\d+)%", run_here(script, numbered)).groups()
    assert int(steps) == 5 * 7
    assert int(accuracy) > 35


def test_the_script_finds_what_the_shell_tuned_from_its_objects():
    (line,) = re.findall(r"speedtune (optimize .*)", (EXAMPLES / "job.py").read_text())
    quick = ["--libraries", "webdataset", "--batch-size", 64, "--trials", 2, "--cutoff", 0.05, "--json"]
    tuned = command(*line.split(), *quick, cwd=EXAMPLES)
    assert json.loads(tuned.stdout)["library"] == "webdataset", tuned.stderr
    trained = run("job.py")
    assert re.search(r"Epoch 2: loss 0\.[0-3].* with webdataset \(decoded\)", trained.stdout), trained.stderr
