import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from speedtune.data.cifar10 import CLASSES

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / script, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.slow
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
