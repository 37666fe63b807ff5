"""The data of the recipes, made from a folder of photos."""

import csv
import io
import itertools
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile
import webdataset
from PIL import Image, ImageOps
from tokenizers import BertWordPieceTokenizer

IMAGES, CLASSES, SHARDS = 1000, 10, 8
TEXTS, CLIPS, VOLUMES, PATCHES = 20_000, 600, 48, 4000
SAMPLE_RATE = 16_000


def write_all(root: Path, photo_folder: Path) -> None:
    """Unless that has been done."""
    if (root / "done").exists():
        return
    photos = sorted(path for path in photo_folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for name in ("images", "masks", "shards", "parquet", "audio", "volumes", *(f"folder/{n}" for n in range(CLASSES))):
        (root / name).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    write_images(root, list(itertools.islice(itertools.cycle(photos), IMAGES)))
    write_texts(root, rng)
    write_signals(root, rng)
    small = np.stack([Image.open(path).convert("RGB").resize((96, 96)) for path in photos[:100]])
    with h5py.File(root / "patches.h5", "w") as file:
        file.create_dataset(
            "x", data=np.resize(small, (PATCHES, 96, 96, 3)), chunks=(16, 96, 96, 3), compression="gzip"
        )
        file["y"] = np.arange(PATCHES) % 2
    (root / "done").touch()


def write_images(root: Path, photos: Sequence[Path]) -> None:
    """The same photos as class folders, as a table with masks, as tar shards and as Parquet."""
    rows = [(f"{number:04}", number % CLASSES, f"a picture called {path.stem}") for number, path in enumerate(photos)]
    for (key, label, _), path in zip(rows, photos, strict=True):
        for folder in ("images", f"folder/{label}"):
            # The call cache goes by content, so copies of one photo are made distinct, after the end of the picture.
            (root / folder / f"{key}.jpg").write_bytes(path.read_bytes() + key.encode())
        upright = ImageOps.exif_transpose(Image.open(path)).convert("L")  # as OpenCV reads it
        regions = upright.resize((12, 12)).point(lambda level: level // 52)
        regions.resize(upright.size, Image.Resampling.NEAREST).save(root / "masks" / f"{key}.png", icc_profile=None)
    with (root / "labels.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("file", "label", "caption"), *((f"{key}.jpg", *rest) for key, *rest in rows)])
    for shard in range(SHARDS):
        keys, labels, captions = zip(*rows[shard::SHARDS], strict=True)
        files = [(root / "images" / f"{key}.jpg").read_bytes() for key in keys]
        with webdataset.TarWriter(content := io.BytesIO()) as tar:
            for key, file, caption in zip(keys, files, captions, strict=True):
                tar.write({"__key__": key, "jpg": file, "txt": caption})
        (root / "shards" / f"{shard}.tar").write_bytes(content.getvalue())
        columns = {"image": [{"bytes": file, "path": None} for file in files], "label": labels, "caption": captions}
        pyarrow.parquet.write_table(pyarrow.table(columns), root / "parquet" / f"{shard}.parquet")


def write_texts(root: Path, rng: np.random.Generator) -> None:
    """Runs of 10 to 90 words from Python's own library, and a tokeniser trained on them."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for file in files for word in file.read_text(errors="ignore").split()]
    starts, lengths = rng.integers(len(words) - 90, size=TEXTS), rng.integers(10, 90, TEXTS)
    texts = [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
    (root / "texts.txt").write_text("\n".join(texts))
    (tokeniser := BertWordPieceTokenizer()).train_from_iterator(texts, vocab_size=8000, show_progress=False)
    tokeniser.save(str(root / "tokenizer.json"))


def write_signals(root: Path, rng: np.random.Generator) -> None:
    """Noisy tones of two to five seconds, and volumes of noise with sparse masks."""
    for number in range(CLIPS):
        phase = np.arange(SAMPLE_RATE * rng.integers(2, 6)) * rng.uniform(500, 9000) / SAMPLE_RATE
        soundfile.write(root / "audio" / f"{number}.flac", rng.normal(0.3 * np.sin(phase), 0.02), SAMPLE_RATE)
    for number in range(VOLUMES):
        image, mask = rng.normal(300, 40, [96] * 3).astype(np.int16), (rng.random([96] * 3) < 0.02).astype(np.uint8)
        np.savez_compressed(root / "volumes" / f"{number}.npz", image=image, mask=mask)
