"""Jobs whose results and states were stored by commit 605edc2. Each sample's label is its index."""

import random
import time

import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T

COUNT = 48


def write_data(root):
    """Write bitmaps, whose bytes no encoder's version can change."""
    for number in range(COUNT):
        (root / f"{number:02}").mkdir(parents=True)
        pixels = (np.indices((120, 160, 3)).sum(axis=0) * (number + 1) % 256).astype(np.uint8)
        Image.fromarray(pixels).save(root / f"{number:02}" / "image.bmp")
    return root


def augment(*first):
    return T.Compose([*first, T.RandomResizedCrop(32), T.ColorJitter(0.4), T.ToTensor()])


class Photos(data.Dataset):
    """It only reads an image and transforms it."""

    def __init__(self, root):
        self.paths, self.transform = sorted(map(str, root.glob("*/*.bmp"))), augment()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


class Features(data.Dataset):
    """Slow work comes before its first draw."""

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        wave = np.sort(np.sin(np.arange(200_000.0) * index))[:64]
        return torch.from_numpy(wave + random.random()), index


class Stream(data.IterableDataset):
    def __init__(self, root):
        self.photos = Photos(root)

    def __iter__(self):
        worker = data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        yield from map(self.photos.__getitem__, range(first, COUNT, step))


def halved(image):
    return image.reduce(2)


def jobs(root):
    return {
        "photos": data.DataLoader(Photos(root), 4, shuffle=True, num_workers=1),
        "features": data.DataLoader(Features(), 4, shuffle=True, num_workers=1),
        "stream": data.DataLoader(Stream(root), 4, num_workers=1),
        "own step": data.DataLoader(datasets.ImageFolder(root, augment(halved)), 4, shuffle=True, num_workers=1),
        "fold": data.Subset(datasets.ImageFolder(root, augment()), range(8, COUNT)),
    }


def train(root, seconds):
    loader, until = jobs(root)["features"], time.monotonic() + seconds
    while time.monotonic() < until:
        for _ in loader:
            time.sleep(0.001)
