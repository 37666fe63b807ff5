"""Small datasets of the user's own, and loaders of them with and without the fast path."""

import os

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import speedtune

COUNT = 12


class Own(Dataset):
    def __len__(self):
        return COUNT


def picture(number, height=40, width=48):
    coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_pictures(folder, suffix="png"):
    paths = [folder / f"{number}.{suffix}" for number in range(COUNT)]
    for number, path in enumerate(paths):
        picture(number, 40 + number, 60 - number).save(path)
        os.utime(path, (0, 0))  # A file that was just written is cached only when it is read again.
    return paths


def loader_for(dataset, reuse="reads", workers=0, keywords=None, **options):
    given = DataLoader(dataset, **{"batch_size": 4, **options})
    chosen = {"reuse": reuse} if reuse else {}
    config = speedtune.Config(library="torch", batch_size=given.batch_size or 1, num_workers=workers, options=chosen)
    return speedtune.make_loader(given, config, seed=0, **keywords or {})


def assert_equal(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor | np.ndarray):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif hasattr(ours, "keys"):
        assert list(ours) == list(theirs)
        assert_equal(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair)
    else:
        assert ours == theirs
