"""The datasets and the training step of gpu_check.py. They know nothing of speedtune."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate
from torchvision import models
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

CLASSES = 10
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def imagenet_basic(root: Path, side: int) -> tuple[Dataset[Any], Any]:
    steps = [T.RandomResizedCrop(side), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    return ImageFolder(root, T.Compose(steps)), None


def trivial_augment_mixup(root: Path, side: int) -> tuple[Dataset[Any], Any]:
    on_pictures = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide(), v2.PILToTensor()]
    on_tensors = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(0.1)]
    mixing = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
    return ImageFolder(root, v2.Compose(on_pictures + on_tensors)), lambda samples: mixing(*default_collate(samples))


class Listed(Dataset[Any]):
    def __init__(self, root: Path, transform: Any) -> None:
        self.rows, self.transform = [(path, int(path.parent.name)) for path in sorted(root.glob("*/*.jpg"))], transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        path, label = self.rows[index]
        return self.transform(Image.open(path).convert("RGB")), label


def own_dataset(root: Path, side: int) -> tuple[Dataset[Any], Any]:
    steps = [T.Resize((side, side)), T.RandomHorizontalFlip(), T.RandomRotation(15), T.ColorJitter(0.2, 0.2, 0.2)]
    return Listed(root, T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])), None


def training_step(name: str, device: str) -> Callable[[Any], None]:
    model = models.get_model(name, num_classes=CLASSES).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


RECIPES = {each.__name__: each for each in (imagenet_basic, trivial_augment_mixup, own_dataset)}
