"""Random datasets with state, errors, private generators and edits in place, against torch's own loader."""

import random

import pytest
from helpers import further
from observing import epochs, plainly
from oracle import assert_same
from torch.utils.data import DataLoader

TEMPLATE = """
import copy, pickle, random
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

ENDS = [
    T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.3])]),
    T.Compose([T.Resize((20, 20)), T.RandomCrop(24, 3), T.AutoAugment(), T.ToTensor(), T.RandomErasing()]),
    v2.Compose([v2.Resize((26, 26)), v2.RandomCrop(24), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
]

class Made:
    def __init__(self, paths):
        self.paths, self.calls, self.buffer, self.kept = paths, 0, [], {{}}
        self.rng, self.generator = np.random.default_rng(1), torch.Generator().manual_seed(2)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        a, b, n = Image.open(self.paths[index]).convert("RGB"), pil_loader(self.paths[index - 1]), 1
{body}
{end}
"""
STATEMENTS = [
    "{x} = {y}",
    "{x} = {y}.copy()",
    "{x} = {y}.resize((random.randint(9, 90), 41), random.randrange(6))",
    "{x} = {y}.resize((48, 48))",
    "{x} = {y}.crop((n % 7 - 3, 2, 40, 30 + index))",
    "{x} = {y}.rotate(self.rng.uniform(0, 360), random.choice([0, 2, 3]), expand=index % 2)",
    "{x} = {y}.transpose(int(torch.randint(7, (), generator=self.generator)))",
    "{x} = {y}.convert('L').convert('RGB')",
    "{x} = ImageEnhance.Contrast({y}).enhance(np.random.rand() * 2)",
    "{x} = ImageOps.equalize({y})",
    "{x} = {y}.filter(ImageFilter.GaussianBlur(random.random() * 2))",
    "{x} = T.ColorJitter(0.3, 0.3, 0.3, 0.2)({y})",
    "{x} = T.Compose([T.RandomVerticalFlip(), T.RandomGrayscale()])({y})",
    "{x} = pickle.loads(pickle.dumps({y}))",
    "{x} = copy.copy({y})",
    "{x}.paste({y}.resize((8, 8)), (n % 9, 1))",
    "{x}.putpixel((1, 1), (n % 256, 2, 3))",
    "{x}.load()[2, 2] = (9, 9, 9)",
    "{x}.thumbnail((40, 40))",
    "ImageDraw.Draw({x}).ellipse((0, 0, 10 + index, 20), 'blue')",
    "{x}.info['n'] = n; n += len({y}.info)",
    "self.buffer = [*self.buffer[-3:], {x}]",
    "{x} = random.choice([{y}, *self.buffer])",
    "{x} = self.kept.setdefault(index % 4, {y})",
    "self.calls += 1; n += self.calls",
    "n += int(np.asarray({x}).sum())",
    "n += int(ENDS[0]({x}).sum())",
    "n += 1 // (index % 7)",
    "{x} = {y}.resize((index % 11, 20))",
    "if index % 9 == 8: {x}.close()",
]
BLOCKS = [["if index % 3:", "else:"], ["if torch.rand(1) < 0.5:"], ["for _ in range(index % 3):"]]
BLOCKS += [["try:", "except (ZeroDivisionError, ValueError):"], ["with torch.no_grad():"]]
ENDS = [
    ["return ENDS[{end}](a), n"],
    ["return {{'views': [ENDS[{end}](a), ENDS[{end}](b)], 'n': n}}"],
    ["x = ENDS[{end}](a)", "a.paste(0, (0, 0, 9, 9))", "return x, ENDS[0](a), n"],
    ["x = ENDS[{end}](a)", "x[0] += n", "return x, x[1], np.array(b.resize((8, 8)))"],
    ["self.last, last = ENDS[{end}](a), getattr(self, 'last', torch.zeros(3, 24, 24))", "return self.last, last"],
]


def block(rng, depth, count):
    lines = []
    for _ in range(count):
        if depth < 2 and rng.random() < 0.2:
            for opening in rng.choice(BLOCKS):
                lines += [opening, *("    " + line for line in block(rng, depth + 1, rng.randint(1, 3)))]
        else:
            lines.append(rng.choice(STATEMENTS).format(x=rng.choice("ab"), y=rng.choice("ab")))
    return lines


def made(rng):
    body, end = block(rng, 0, rng.randint(2, 8)), [line.format(end=rng.randrange(3)) for line in rng.choice(ENDS)]
    source = TEMPLATE.format(
        body="\n".join(8 * " " + line for line in body), end="\n".join(8 * " " + line for line in end)
    )
    print(source[source.index("def __getitem__") :])
    exec(source, module := {"__name__": "made"})
    return module["Made"]


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 20, *map(further, range(40, 600, 20))])
def test_each_gives_what_torchs_own_loader_gives(first, photos):
    paths, stacked = sorted(photos.glob("*/*"))[:20], 0
    for seed in range(first, first + 20):
        kind, workers = made(rng := random.Random(seed)), rng.choice([0, 0, 2])

        def job(kind=kind, workers=workers, seed=seed):
            dataset = kind(paths)
            loader = DataLoader(dataset, 3, True, num_workers=workers, persistent_workers=workers and seed % 2)
            return epochs(loader), dataset.calls, dataset.rng.random(), plainly(dataset.generator.get_state())

        stacked += bool(assert_same(job)["stack"])
    assert stacked >= 4
