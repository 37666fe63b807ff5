"""Thirteen loaders of the kinds that training scripts have. None of them knows of speedtune."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import datasets
import h5py
import numpy as np
import pandas as pd
import soundfile
import timm.data
import torch
import webdataset
from albumentations.pytorch import ToTensorV2
from common import MEAN, STD
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate, random_split
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import PreTrainedTokenizerFast

shuffled = partial(DataLoader, batch_size=32, shuffle=True, num_workers=2)


@dataclass(frozen=True)
class Data:
    root: Path
    """As `recipe_data` writes it."""
    cifar10: Path


def then_normalised(*steps: Any, after: tuple[Any, ...] = ()) -> T.Compose:
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD), *after])


def imagenet_basic(data: Data) -> DataLoader:
    transform = then_normalised(T.RandomResizedCrop(224), T.RandomHorizontalFlip())
    return shuffled(ImageFolder(data.root / "folder", transform))


def trivial_augment_mixup(data: Data) -> DataLoader:
    on_pictures = [v2.RandomResizedCrop(176, antialias=True), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    on_tensors = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(0.1)]
    mixing = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=10), v2.CutMix(num_classes=10)])
    dataset = ImageFolder(data.root / "folder", v2.Compose([*on_pictures, v2.PILToTensor(), *on_tensors]))
    return shuffled(dataset, collate_fn=lambda samples: mixing(*default_collate(samples)))


def timm_rand_augment(data: Data) -> DataLoader:
    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    transform = timm.data.create_transform(224, is_training=True, **policy)
    return shuffled(ImageFolder(data.root / "folder", transform), drop_last=True)


@dataclass
class Twice:
    transform: Callable[[Any], Any]

    def __call__(self, image: Any) -> list[Any]:
        return [self.transform(image), self.transform(image)]


def two_views(data: Data) -> DataLoader:
    view = then_normalised(
        T.RandomResizedCrop(160, scale=(0.2, 1)),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([T.GaussianBlur(15)], 0.5),
    )
    return shuffled(ImageFolder(data.root / "folder", Twice(view)), drop_last=True)


def cifar_auto_augment(data: Data) -> DataLoader:
    steps = T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.AutoAugment(T.AutoAugmentPolicy.CIFAR10)
    return shuffled(ImageFolder(data.cifar10, then_normalised(*steps, after=(T.RandomErasing(),))), batch_size=128)


class FromTable(Dataset):
    def __init__(self, root: Path, transform: Any) -> None:
        self.rows, self.folder, self.transform = pd.read_csv(root / "labels.csv"), root / "images", transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        record = self.rows.iloc[index]
        picture = Image.open(self.folder / record["file"]).convert("RGB")
        return self.transform(picture), int(record["label"])


def csv_pillow(data: Data) -> DataLoader:
    steps = T.Resize((224, 224)), T.RandomHorizontalFlip(), T.RandomRotation(15), T.ColorJitter(0.2, 0.2, 0.2)
    dataset = FromTable(data.root, then_normalised(*steps))
    return shuffled(random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))[0])


class Segmentation(Dataset):
    def __init__(self, root: Path, augment: Any) -> None:
        self.root, self.keys, self.augment = root, sorted(path.stem for path in (root / "images").iterdir()), augment

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        key = self.keys[index]
        image = cv2.imread(str(self.root / "images" / f"{key}.jpg"))
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        mask = cv2.imread(str(self.root / "masks" / f"{key}.png"), cv2.IMREAD_GRAYSCALE)
        augmented = self.augment(image=image, mask=mask)
        return {"image": augmented["image"], "mask": augmented["mask"].long()}


def albumentations_masks(data: Data) -> DataLoader:
    moves = [A.Resize(256, 256), A.HorizontalFlip(), A.Affine(scale=(0.9, 1.1), rotate=(-15, 15), p=0.5)]
    augment = A.Compose([*moves, A.RandomBrightnessContrast(), A.Normalize(), ToTensorV2()], seed=0)
    return shuffled(Segmentation(data.root, augment), batch_size=16)


def hugging_face_images(data: Data) -> DataLoader:
    table = datasets.Dataset.from_parquet(str(data.root / "parquet/*.parquet"), cache_dir=str(data.root / "arrow"))
    moves = [T.Resize(256), T.RandomCrop(224), T.RandomHorizontalFlip()]
    transform = T.Compose([*moves, T.ToTensor(), T.Normalize([0.5], [0.5])])

    def preprocess(batch: dict[str, Any]) -> dict[str, Any]:
        pixels = [transform(picture.convert("RGB")) for picture in batch["image"]]
        return {"pixel_values": pixels, "labels": batch["label"]}

    return shuffled(table.cast_column("image", datasets.Image()).with_transform(preprocess))


def caption_transform() -> T.Compose:
    return then_normalised(T.RandomResizedCrop(224, scale=(0.9, 1), interpolation=T.InterpolationMode.BICUBIC))


def caption_shards(data: Data) -> DataLoader:
    paths = sorted(map(str, (data.root / "shards").iterdir()))
    shards = webdataset.WebDataset(paths, shardshuffle=8, detshuffle=True, seed=0)
    pairs = shards.shuffle(100, seed=0).decode("pilrgb").to_tuple("jpg", "txt").map_tuple(caption_transform(), str)
    return DataLoader(pairs, 32, num_workers=2)


class Texts(Dataset):
    def __init__(self, root: Path) -> None:
        self.lines = (root / "texts.txt").read_text().split("\n")
        self.tokenise = PreTrainedTokenizerFast(tokenizer_file=str(root / "tokenizer.json"), pad_token="[PAD]")

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        line = self.lines[index]
        encoded = self.tokenise(line, truncation=True, padding="max_length", max_length=128, return_tensors="pt")
        ids, mask = encoded["input_ids"][0], encoded["attention_mask"][0]
        return {"input_ids": ids, "attention_mask": mask, "labels": index % 2}


def tokenised_text(data: Data) -> DataLoader:
    return shuffled(Texts(data.root), batch_size=64)


class Spectrograms(Dataset):
    def __init__(self, root: Path) -> None:
        self.clips = sorted((root / "audio").iterdir())
        self.filters = torch.rand(80, 201, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Any:
        signal = torch.from_numpy(soundfile.read(self.clips[index], dtype="float32")[0])
        spectrum = torch.stft(signal, 400, 160, window=torch.hann_window(400), return_complex=True)
        frames = (self.filters @ spectrum.abs() ** 2).clamp(min=1e-6).log().T
        band = random.randrange(70)
        frames[:, band : band + 10] = 0
        return frames, index % 10


def audio_features(data: Data) -> DataLoader:
    def padded(samples: list[Any]) -> Any:
        frames = pad_sequence([each for each, _ in samples], batch_first=True)
        return frames, torch.tensor([label for _, label in samples])

    return shuffled(Spectrograms(data.root), collate_fn=padded)


class Scans(Dataset):
    """Ten patches of each an epoch."""

    def __init__(self, root: Path) -> None:
        self.cases = sorted((root / "volumes").iterdir())

    def __len__(self) -> int:
        return 10 * len(self.cases)

    def __getitem__(self, index: int) -> Any:
        archive = np.load(self.cases[index % len(self.cases)])
        scan, labels = archive["image"].astype(np.float32), archive["mask"]
        scan = (scan - scan.mean()) / scan.std()
        region = tuple(slice(start, start + 48) for start in np.random.randint(0, 48, 3))
        return scan[region][None].copy(), labels[region].astype(np.int64)


def volume_patches(data: Data) -> DataLoader:
    return shuffled(Scans(data.root), batch_size=4)


class Tiles(Dataset):
    def __init__(self, root: Path, transform: Any) -> None:
        self.store, self.transform = h5py.File(root / "patches.h5"), transform

    def __len__(self) -> int:
        return len(self.store["y"])

    def __getitem__(self, index: int) -> Any:
        tile = Image.fromarray(self.store["x"][index])
        return self.transform(tile), self.store["y"][index]


def open_hdf5(data: Data) -> DataLoader:
    transform = T.Compose([T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.ToTensor()])
    return shuffled(Tiles(data.root, transform), batch_size=64)


RECIPES = {
    recipe.__name__: recipe
    for recipe in (
        *(hugging_face_images, tokenised_text, audio_features, volume_patches, open_hdf5, csv_pillow),
        *(albumentations_masks, imagenet_basic, trivial_augment_mixup, timm_rand_augment, two_views),
        *(cifar_auto_augment, caption_shards),
    )
}
