"""Random bodies of array work, with side effects, aliases, rare branches and rare draws, against torch's own loader."""

import random
import runpy

import numpy as np
import pytest
from helpers import further
from observing import epochs, plainly
from oracle import assert_same, settled
from torch.utils.data import DataLoader

TEMPLATE = """
import random
import numpy as np
import torch
from scipy import ndimage

SCALE = [1.0]

def helper(x, gain):
    y = np.tanh(x) * gain
    return y - y.mean()

class Made:
    def __init__(self, paths):
        self.paths, self.calls, self.kept, self.gain = paths, 0, [], 2.0
        self.rows, self.rng = np.linspace(0, 1, 6 * 64).reshape(6, 8, 8), np.random.default_rng(1)
        self.total = np.zeros((8, 8))

    @property
    def counted(self):
        self.calls += 1
        return self.calls // 9

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        a = np.load(self.paths[index])
        b, n = np.sqrt(self.rows[index]), 1
{body}
"""
PURE = [
    "{x} = np.abs({y}) + n",
    "{x} = ndimage.gaussian_filter({y}, 1)",
    "{x} = np.clip({y} * self.gain * SCALE[0], -9, 9)",
    "{x} = torch.from_numpy({y}.copy()).cumsum(0).numpy()",
    "{x} = helper({y}, self.gain)",
    "{x} = {y}.astype(np.float32)",
    "{x} = np.load(self.paths[index - 1]) - {y}.mean()",
    "n = int(np.argmax({x})) % 5",
    "n += int({x}.sum() > 20)",
]
ALIASING = [
    "{x} = {y}",
    "{x} = np.asarray({y})",
    "{x} = np.transpose({y})",
    "{x} = np.flip({y}, 0)",
    "{x} = self.rows[index]",
    "{x} = np.squeeze(self.rows[index % 2])",
    "{x} = np.asarray(self.total)",
    "{x} *= 0.5",
    "{x}[n % 8] = np.max({y})",
    "np.clip({x}, 0, 0.5, out={y})",
    "{x}, {y} = np.sort({y}), {x}",
]
EFFECTS = [
    "self.total += np.tanh({x})",
    "self.kept = [*self.kept[-2:], {x}]",
    "{x} = np.cos(self.kept[-1]) if self.kept else {y}",
    "{x} = np.sin({y}) * self.counted",
    "SCALE[0] = 1.0 + index % 2",
    "{x} = np.roll({y}, random.randrange(2))",
    "{x} = np.abs({y}) + np.random.randint(2)",
    "{x} = np.square({y}) * (self.rng.random() < 0.1)",
    "{x} = np.exp({y} / 99) + torch.rand(1).item() if index == 4 else {y}",
    "n = int(np.sum({x}) > 0) // (index % 5)",
    "c = np.negative({x})",
    "{x} = np.abs(c)",
    "c = np.abs({x}); del c",
    "if index == 3: return np.abs({x})",
]
BLOCKS = [
    ["if index % 3:", "else:"],
    ["if random.random() < 0.1:"],
    ["if np.mean(a) > 0.5:"],
    ["for _ in range(n % 3):"],
]
BLOCKS += [["try:", "except (ZeroDivisionError, NameError):"], ["with torch.no_grad():"]]
ENDS = ["return a", "return a, b, n", "return np.stack([a, b]), n", "return {'a': a * 2, 'same': a is b}"]


def block(rng, depth, count):
    lines = []
    for _ in range(count):
        if depth < 2 and rng.random() < 0.2:
            for opening in rng.choice(BLOCKS):
                lines += [opening, *("    " + line for line in block(rng, depth + 1, rng.randint(1, 3)))]
        else:
            statement = rng.choice(rng.choice([PURE, PURE, ALIASING, EFFECTS]))
            lines.append(statement.format(x=rng.choice("ab"), y=rng.choice("ab")))
    return lines


def write(path, seed):
    np.save(path, np.random.default_rng(seed).random((8, 8)))
    return str(settled(path))


@pytest.mark.slow
@pytest.mark.usefixtures("every_result_is_worth_storing")
@pytest.mark.parametrize("first", [0, 40, *map(further, range(80, 1600, 40))])
def test_each_gives_what_torchs_own_loader_gives(first, tmp_path):
    cached = 0
    for seed in range(first, first + 40):
        rng = random.Random(seed)
        body = "\n".join(8 * " " + line for line in [*block(rng, 0, rng.randint(2, 9)), rng.choice(ENDS)])
        (source := tmp_path / f"made{seed}.py").write_text(TEMPLATE.format(body=body))
        print(f"Seed {seed}:\n{body}")

        def job(source=source, workers=2 * (seed % 8 == 0)):
            paths = [write(tmp_path / f"{number}.npy", number) for number in range(6)]
            dataset = runpy.run_path(str(source))["Made"](paths)

            def edit(epoch):
                dataset.gain += epoch == 3
                dataset.rows[2, 1] += epoch == 4
                write(tmp_path / "1.npy", 1 + (epoch > 4))

            batches = epochs(DataLoader(dataset, 2, True, num_workers=workers, collate_fn=list), 7, edit)
            return batches, plainly([dataset.rows, dataset.total, dataset.kept]), dataset.calls, dataset.rng.random()

        cached += bool(assert_same(job)["regions"])
    assert cached >= 30
