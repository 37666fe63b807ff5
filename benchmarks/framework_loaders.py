"""Loaders that are built on frameworks' own datasets, transforms and collators. None of them knows of speedtune."""

import os
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import cv2
import datasets
import numpy as np
import pandas as pd
import soundfile
import timm.data
import torch
import torchvision
import transformers
from framework_data import CLASSES, SQUARE_SIDE
from recipe_loaders import Data, shuffled, then_normalised
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.transforms import v2

PATCH = 128


def yolo(data: Data) -> DataLoader:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=str(data.root))
    import ultralytics.data
    from ultralytics.cfg import get_cfg

    ultralytics.settings.update(sync=False)
    classes = {"names": dict(enumerate(map(str, range(CLASSES)))), "nc": CLASSES, "channels": 3}
    dataset = ultralytics.data.build_yolo_dataset(get_cfg(), str(data.root / "yolo/images"), 16, classes)
    return ultralytics.data.build_dataloader(dataset, 16, 2, device="cpu")


def timm_mixup(data: Data) -> DataLoader:
    dataset = timm.data.create_dataset("", str(data.root / "folder"), is_training=True)
    mixing = timm.data.FastCollateMixup(0.8, 1.0, num_classes=10)
    policy = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "random"}
    cpu = torch.device("cpu")
    return timm.data.create_loader(
        dataset, (3, 224, 224), 64, num_workers=2, collate_fn=mixing, device=cpu, **policy
    ).loader


def detection_v2(data: Data) -> DataLoader:
    grey = defaultdict(lambda: (123.0, 117.0, 104.0), {torchvision.tv_tensors.Mask: 0})
    augmenting = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(grey), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
    ending = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]
    with redirect_stdout(None):
        coco = torchvision.datasets.CocoDetection(
            data.root / "yolo/images", data.root / "coco.json", transforms=v2.Compose(augmenting + ending)
        )
    dataset = torchvision.datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels"])
    return shuffled(dataset, batch_size=8, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))


def captioned_photos(data: Data, *, streaming: bool = False) -> Any:
    files, cache = str(data.root / "parquet/*.parquet"), str(data.root / "datasets")
    table = datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=cache, streaming=streaming)
    return table.cast_column("image", datasets.Image())


def vit_processor(data: Data) -> DataLoader:
    processor = transformers.ViTImageProcessor()

    def preprocess(rows: dict[str, Any]) -> dict[str, Any]:
        inputs = processor([image.convert("RGB") for image in rows["image"]], return_tensors="pt")
        return {**inputs, "labels": rows["label"]}

    return shuffled(captioned_photos(data).with_transform(preprocess))


def llava_collator(data: Data) -> DataLoader:
    tokeniser = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(data.root / "tokenizer.json"),
        pad_token="[PAD]",
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    processor = transformers.LlavaProcessor(images, tokeniser, patch_size=14)

    def collate(rows: list[dict[str, Any]]) -> Any:
        prompts, photos = [f"<image> {row['caption']}" for row in rows], [row["image"].convert("RGB") for row in rows]
        return processor(images=photos, text=prompts, padding=True, return_tensors="pt")

    return shuffled(captioned_photos(data), batch_size=16, collate_fn=collate)


def hugging_face_stream(data: Data) -> DataLoader:
    transform = then_normalised(T.RandomResizedCrop(224), T.RandomHorizontalFlip())
    rows = captioned_photos(data, streaming=True).shuffle(seed=0, buffer_size=100)
    stream = rows.map(lambda row: {"pixels": transform(row["image"].convert("RGB"))}, remove_columns=["image"])
    return shuffled(stream, shuffle=None)


class Folder(Dataset):
    def __init__(self, folder: Path, load: Callable[[str], Any]) -> None:
        self.paths, self.load = [str(path) for path in sorted(folder.iterdir())], load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.paths[index])


def whisper_collator(data: Data) -> DataLoader:
    extractor = transformers.WhisperFeatureExtractor()
    clips = Folder(data.root / "audio", lambda path: soundfile.read(path, dtype="float32")[0])
    return shuffled(
        clips, batch_size=16, collate_fn=lambda waves: extractor(waves, sampling_rate=16_000, return_tensors="pt")
    )


def random_patch(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        whole = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_COLOR).astype(np.float32) / 255
    y, x = random.randrange(SQUARE_SIDE - PATCH), random.randrange(SQUARE_SIDE - PATCH)
    patch = cv2.cvtColor(whole[y : y + PATCH, x : x + PATCH], cv2.COLOR_BGR2RGB)
    return {"gt": torch.from_numpy(patch.transpose(2, 0, 1)), "options": {}}


def paired_patches(data: Data) -> DataLoader:
    return shuffled(Folder(data.root / "squares", random_patch), batch_size=16)


class Table(Dataset):
    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame, self.features = frame, [name for name in frame.columns if name != "target"]

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = self.frame.iloc[index]
        features = torch.tensor(row[self.features].values, dtype=torch.float32)
        return features, torch.tensor(row["target"], dtype=torch.long)


def pandas_rows(data: Data) -> DataLoader:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(50_000, 40))).add_prefix("feature ")
    return shuffled(Table(frame.assign(target=rng.integers(2, size=len(frame)))), batch_size=1024)


FRAMEWORKS = {
    build.__name__: build
    for build in (
        *(yolo, timm_mixup, detection_v2, vit_processor, llava_collator, whisper_collator),
        *(hugging_face_stream, paired_patches, pandas_rows),
    )
}
