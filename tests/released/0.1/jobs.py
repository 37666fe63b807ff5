"""The jobs whose keys and batches this release recorded. The code itself is part of those keys: never edit it."""

import json
import random

import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

COUNT = 14
BICUBIC = v1.InterpolationMode.BICUBIC


def picture(number):
    rows, columns = np.mgrid[: 14 + number % 5, : 21 - number % 7]
    channels = [12 * columns + number, 13 * rows + 2 * number, 255 - 5 * rows - 7 * columns]
    return Image.fromarray(np.stack(channels, axis=2).astype(np.uint8))


def write_data(root):
    """As bitmaps, whose bytes no encoder's version can change."""
    images, boxes = [], []
    for number in range(COUNT):
        name, image = f"{number % 3}/{number:02}.bmp", picture(number)
        (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / "images" / name)
        images.append({"id": 50 - number, "file_name": name, "width": image.width, "height": image.height})
        for place in range(number % 3):
            boxes.append({"image_id": 50 - number, "category_id": 1 + 4 * place, "bbox": [1 + 6 * place, 2, 5, 9]})
    categories = [{"id": 1, "name": "cat"}, {"id": 5, "name": "dog"}]
    boxes = [{"id": number, "iscrowd": 0, **box} for number, box in enumerate(boxes)]
    (root / "coco.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return root


def to_float(T):
    return [T.ToTensor()] if T is v1 else [T.ToImage(), T.ToDtype(torch.float32, scale=True)]


def normalize(T):
    return T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


STEPS = {
    "Resize": lambda T: [T.Resize((8, 6)), *to_float(T)],
    "Resize, shorter side": lambda T: [T.Resize(9, BICUBIC, max_size=11), T.CenterCrop(6), *to_float(T)],
    "CenterCrop": lambda T: [T.CenterCrop((16, 5)), *to_float(T)],
    "Pad": lambda T: [T.CenterCrop(4), T.Pad((1, 2), fill=(9, 99, 199)), *to_float(T)],
    "Pad, edge": lambda T: [T.CenterCrop(4), T.Pad(1, padding_mode="edge"), *to_float(T)],
    "RandomCrop": lambda T: [T.RandomCrop(6), *to_float(T)],
    "RandomCrop, padded": lambda T: [T.RandomCrop((6, 7), (1, 2, 3, 4), fill=7), *to_float(T)],
    "RandomCrop, if needed": lambda T: [T.RandomCrop((17, 3), pad_if_needed=True), *to_float(T)],
    "RandomCrop, reflected": lambda T: [T.RandomCrop(6, 5, padding_mode="reflect"), *to_float(T)],
    "RandomResizedCrop": lambda T: [T.RandomResizedCrop(6), *to_float(T)],
    "RandomResizedCrop, bicubic": lambda T: [T.RandomResizedCrop(6, (0.5, 1), (1, 2), BICUBIC), *to_float(T)],
    "flips": lambda T: [T.CenterCrop(6), T.RandomHorizontalFlip(), T.RandomVerticalFlip(0.3), *to_float(T)],
    "Normalize": lambda T: [T.CenterCrop(6), *to_float(T), normalize(T), T.RandomHorizontalFlip()],
    "uint8": lambda T: [T.PILToTensor(), T.RandomCrop(6)],
    "conversions": lambda T: [T.PILToTensor(), T.ToPILImage(), T.CenterCrop(6), *to_float(T), torch.nn.Identity()],
    "ConvertImageDtype": lambda T: [T.CenterCrop(6), T.PILToTensor(), T.ConvertImageDtype(torch.float32)],
    "ColorJitter": lambda T: [T.RandomCrop(6), T.ColorJitter(0.4, 0.4), T.RandomHorizontalFlip(), *to_float(T)],
    "RandAugment": lambda T: [T.RandomResizedCrop(6), T.RandAugment(), *to_float(T), normalize(T)],
    "RandomErasing": lambda T: [T.RandomCrop(6), *to_float(T), T.RandomErasing(1), normalize(T)],
    "RandomRotation": lambda T: [T.Resize((6, 6)), T.RandomRotation(30), T.RandomVerticalFlip(), *to_float(T)],
    "RandomApply": lambda T: [T.CenterCrop(6), T.RandomApply([T.Grayscale(3)]), *to_float(T)],
    "Resize, nearest": lambda T: [T.Resize((6, 6), T.InterpolationMode.NEAREST), *to_float(T)],
    "Lambda": lambda T: [T.Lambda(lambda image: image.rotate(90)), T.RandomCrop(6), *to_float(T)],
    "lambda": lambda T: [T.RandomCrop(6), *to_float(T), lambda image: image + random.random()],
}


class Own(data.Dataset):
    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = picture(index)
        return self.transform(image) if self.transform else image, index % 3


class Waves(data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return {"wave": torch.arange(4.0) * index + noise, "id": index}


class Lines(data.IterableDataset):
    def __iter__(self):
        return (number + random.random() for number in range(COUNT))


def reversed_batch(samples):
    return data.default_collate(samples[::-1])


def augment(T=v1):
    return T.Compose([T.RandomCrop(8, 2), T.RandomHorizontalFlip(), *to_float(T), normalize(T)])


def jobs(root):
    """By name: the data, and the keywords that `tune` and `make_loader` share."""
    folder, coco = str(root / "images"), str(root / "coco.json")
    resized = v1.Compose([v1.RandomResizedCrop(8), v1.RandomHorizontalFlip(), v1.ToTensor()])
    own_order = {"sampler": data.WeightedRandomSampler([1.0] * COUNT, 12), "collate_fn": reversed_batch}
    pixels = torch.stack([v1.PILToTensor()(picture(number).crop((0, 0, 9, 9))) for number in range(COUNT)])
    return {
        **{
            f"{version} {name}": (folder, {"transform": T.Compose(steps(T))})
            for version, T in (("v1", v1), ("v2", v2))
            for name, steps in STEPS.items()
        },
        "default pipeline": (folder, {}),
        "crop": (folder, {"transform": augment()}),
        "resized crop": (folder, {"transform": resized}),
        "classes": (folder, {"transform": augment(), "classes": "0,2"}),
        "ImageFolder": (datasets.ImageFolder(folder, augment(v2), lambda label: label + 1), {}),
        "DataLoader": (data.DataLoader(datasets.ImageFolder(folder, augment()), 3, **own_order), {}),
        "uint8 tensors": (data.TensorDataset(pixels, torch.arange(COUNT)), {"transform": v2.RandomCrop(6)}),
        "other tensors": (data.TensorDataset(pixels.float(), torch.arange(COUNT)), {}),
        "own Dataset": (Own(augment()), {}),
        "own Dataset, converted": (Own(), {"transform": augment(), "convert": True, "data_version": 2}),
        "own samples": (Waves(), {}),
        "IterableDataset": (Lines(), {}),
        "COCO": (coco, {}),
        "COCO, resized crop": (coco, {"transform": resized}),
        "COCO, ColorJitter": (coco, {"transform": v2.Compose(STEPS["ColorJitter"](v2))}),
        "CocoDetection": (datasets.CocoDetection(folder, coco, transforms=augment(v2)), {}),
    }


def values_in(batch):
    """Every number in a batch, in order."""
    if isinstance(batch, dict | list | tuple):
        return np.concatenate([values_in(part) for part in (batch.values() if isinstance(batch, dict) else batch)])
    return np.asarray(batch, np.float32).reshape(-1)
