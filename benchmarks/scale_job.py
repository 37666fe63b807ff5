"""Make passes over distinct photos with ImageNet's basic transform. It knows nothing of speedtune.

It prints a line for each epoch, with the seconds and a hash of every eighth batch.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

HASHED, STEP = 8, 0.01
STEPS = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor()]
TRANSFORM = T.Compose([*STEPS, T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


class Annotated(Dataset):
    """A dataset of the user's own, which holds a dictionary for each of its annotations."""

    def __init__(self, root: Path, annotations: int) -> None:
        self.root, self.names = str(root), sorted(str(path.relative_to(root)) for path in root.glob("*/*"))
        self.boxes = {number: {"id": number, "bbox": [number / 7, 2.0, 3.0, 4.0]} for number in range(annotations)}

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return TRANSFORM(Image.open(os.path.join(self.root, self.names[index])).convert("RGB")), index


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", type=Path)
for name, default in {"files": 0, "rows": 0, "annotations": 0, "workers": 2, "epochs": 1, "seed": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
arguments = parser.parse_args()

torch.manual_seed(arguments.seed)
if arguments.annotations:
    dataset = Annotated(arguments.root, arguments.annotations)
else:
    dataset = ImageFolder(arguments.root, TRANSFORM)
    dataset.samples += [(f"{arguments.root}/unread/{row}.jpg", 0) for row in range(len(dataset), arguments.rows)]
loader = DataLoader(dataset, 32, sampler=SubsetRandomSampler(range(arguments.files)), num_workers=arguments.workers)
for _ in range(arguments.epochs):
    began, digest = time.perf_counter(), xxhash.xxh3_64()
    for number, (images, labels) in enumerate(loader):
        due = time.perf_counter() + STEP
        if number % HASHED == 0:
            digest.update(images.numpy().data)
            digest.update(labels.numpy().data)
        time.sleep(max(0, due - time.perf_counter()))
    print(f"{time.perf_counter() - began:.4f} {digest.hexdigest()}", flush=True)
