"""Small `__getitem__` bodies, put together at random from fixed and random statements."""

import importlib.util
import random

import pytest
from helpers import further
from reusing import Pair

TEMPLATE = """
import random
import numpy as np
import torch
from reusing import Own, slow

OFFSET = 1.0


def helper(values, amount):
    values = slow(values) + amount
    return values * random.choice([1, 2])


class Made(Own):
    def __init__(self):
        self.scale, self.calls, self.rng = 2.0, 0, np.random.default_rng(0)
        self.rows = np.arange(12 * 8.0).reshape(12, 8)

    def fixed(self, values):
        return slow(values * self.scale)

    def __getitem__(self, index):
        a, b, n, parts = slow(np.arange(8.0) + index), np.ones(8), 1, []
{body}
        return a.copy(), b.copy(), n, len(parts)
"""
FIXED = [
    "{x} = slow({y} + n)",
    "{x} = self.fixed({y})",
    "{x} = {y} * OFFSET",
    "{x} = {y}",
    "{x} = {y}[::-1]",
    "{x} += 1",
    "{x}[index % 8] = n",
    "{x}.sort()",
    "{x} = self.rows[index]",
    "{x} = torch.from_numpy({y}.copy()).flip(0).numpy()",
    "{x} = np.array([each + n for each in {y}])",
    "a, b = b, a",
    "n += index",
    "n = (m := n + 1) * m % 7",
    "parts.append({x})",
    "{x} = parts[-1] if parts else {y}",
    "later = lambda: n; n += 1; {x} = {y} + later()",
    "self.calls += 1",
    "n += self.calls % 3",
]
RANDOM = [
    "{x} = {y} + random.random()",
    "{x} = slow({y} * 2) + np.random.rand(8)",
    "{x}[random.randrange(8)] = 0",
    "{x} += torch.rand(8).numpy()",
    "np.random.shuffle({x})",
    "n += int(self.rng.integers(5))",
    "{x} = helper({y}, n)",
    "{x} = self.rows[random.randrange(12)].copy()",
]
BLOCKS = [
    ["if index % 3:", "else:"],
    ["if index == 7:"],
    ["if random.random() < 0.5:"],
    ["for _ in range(index % 3):"],
    ["with torch.no_grad():"],
    ["try:", "except ZeroDivisionError:"],
]
LEAVING = ["n += 1 // (index % 2)", "if index == 4: return b.copy(), a.copy(), 0, 0"]


def block(rng, depth, count, may_fail=False):
    lines = []
    for _ in range(count):
        if depth < 2 and rng.random() < 0.25:
            for opening in rng.choice(BLOCKS):
                lines += [
                    opening,
                    *("    " + line for line in block(rng, depth + 1, rng.randint(1, 3), opening == "try:")),
                ]
        else:
            choices = rng.choices([FIXED, RANDOM, LEAVING[not may_fail :]], [10, 2, 1 + 3 * may_fail])[0]
            lines.append(rng.choice(choices).format(x=rng.choice("ab"), y=rng.choice("ab")))
    return lines


def made(seed, folder):
    rng = random.Random(seed)
    path = folder / f"made{seed}.py"
    path.write_text(TEMPLATE.format(body="\n".join(8 * " " + line for line in block(rng, 0, rng.randint(2, 7)))))
    print(path.read_text())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, *map(further, range(15, 600, 15))])
def test_each_gives_what_its_own_code_gives(first, tmp_path):
    kept = 0
    for seed in range(first, first + 15):
        module = made(seed, tmp_path)
        pair = Pair(module.Made)
        pair.epochs(2)
        kept += bool(pair.findings.cuts)
        pair.each_dataset(lambda dataset: setattr(dataset, "scale", 3.0))
        pair.epochs(2)
        module.OFFSET = 0.5
        pair.epochs(2)
        assert pair.ours.dataset.calls == pair.plain.dataset.calls
        assert (pair.ours.dataset.rows == pair.plain.dataset.rows).all()
        pair.ours.close()
    assert kept >= 8
