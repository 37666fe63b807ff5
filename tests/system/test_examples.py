import json
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import command, further, versions_of
from PIL import Image
from samples import write_coco, write_lake, write_shards

from speedtune.sources.cifar10 import CLASSES

pytestmark = pytest.mark.slow


def run(script, *arguments):
    return subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """In this process, which saves importing torch twice."""

    def run_here(script, *arguments, search=("--trials", "2", "--cutoff", "0.05")):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script.name, *map(str, arguments), *search])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run_here


@versions_of("tune_cifar10.py", "train_cifar10.py")
def test_one_script_tunes_and_another_trains_from_the_result(examples, tmp_path, run_here):
    rng = np.random.default_rng(0)
    colours = rng.integers(40, 216, (10, 3))
    for split, count in [("train", 100), ("test", 5)]:
        for name, colour in zip(CLASSES, colours, strict=True):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = colour + rng.integers(-40, 40, (32, 32, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / split / name / f"{number}.jpg")
    with pytest.raises(SystemExit, match="tune"):
        run_here(examples / "train_cifar10.py", "--data-dir", tmp_path, search=[])
    assert "Winner" in run_here(examples / "tune_cifar10.py", "--data-dir", tmp_path)
    trained = run(examples / "train_cifar10.py", "--data-dir", tmp_path, "--epochs", 5)
    accuracies = [float(each) for each in re.findall(r"accuracy ([\d.]+)%", trained.stdout)]
    assert len(accuracies) == 6, trained.stderr
    assert accuracies[0] < 40 < 70 < accuracies[-1]


@versions_of("own_dataloader.py")
def test_own_dataloader(examples, run_here):
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", run_here(examples / "own_dataloader.py"))]
    assert losses[2] < losses[0]


@versions_of("iterable_dataset.py")
def test_iterable_dataset(examples, run_here):
    output = run_here(examples / "iterable_dataset.py")
    assert output.count("100 lines, 100 different") == 2
    assert "2 workers" not in output.splitlines()[1]


@versions_of("coco_detection.py")
def test_coco_detection(examples, run_here, tmp_path):
    output = run_here(examples / "coco_detection.py", write_coco(tmp_path / "coco"), "--classes", "dog,person")
    assert re.search(r"(\d) images, \1 boxes: loss \d", output)


@pytest.mark.parametrize(
    "write", [lambda to, folder: shutil.copytree(folder, to), further(write_shards), further(write_lake)]
)
@versions_of("folder_to_training.py")
def test_folder_to_training(examples, run_here, numbered, tmp_path, write):
    output = run_here(
        examples / "folder_to_training.py", write(tmp_path / "data", numbered), numbered, "--classes", "1,3"
    )
    assert output.endswith("Resumed: 2 of 3 batches were left\nValidation labels: [1, 3]\n")


@pytest.mark.parametrize("script", ["with_lightning.py", "with_accelerate.py"])
@versions_of("with_lightning.py", "with_accelerate.py")
def test_a_framework_trains(examples, run_here, numbered, script):
    steps, accuracy = re.search(r"(\d+) steps, accuracy .* (\d+)%", run_here(examples / script, numbered)).groups()
    assert int(steps) == 5 * 7
    assert int(accuracy) > 35


@versions_of("job.py")
def test_the_script_finds_what_the_shell_tuned_from_its_objects(examples, lent_hosts):
    (line,) = re.findall(r"speedtune (optimize .*)", (examples / "job.py").read_text())
    quick = ["--libraries", "webdataset", "--batch-size", 64, "--trials", 2, "--cutoff", 0.05, "--json"]
    tuned = command(*line.split(), *quick, cwd=examples)
    assert json.loads(tuned.stdout)["library"] == "webdataset", tuned.stderr
    trained = run(examples / "job.py")
    assert re.search(r"Epoch 2: loss 0\.[0-3].* with webdataset \(decoded\)", trained.stdout), trained.stderr
