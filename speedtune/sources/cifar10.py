"""The `cifar10` dataset: an existing copy, else a download, else a stand-in that is good for timing only."""

import pickle
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from speedtune.errors import InputError
from speedtune.sources.arrays import ArraySource
from speedtune.sources.base import ImageSource
from speedtune.sources.folder import open_folder, subfolders
from speedtune.sources.splits import chosen_split
from speedtune.system.download import DownloadError, download, has_checksum
from speedtune.system.paths import replace_whole

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
MD5 = "c58f30108f718f92721af3b95e74349a"
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_ARCHIVE = "cifar-10-python.tar.gz"
_FOLDER = "cifar-10-batches-py"
_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}


def open_cifar10(data_dir: Path, split: str | None, *, may_download: bool) -> ImageSource:
    split = chosen_split("cifar10", split, _BATCHES)
    if data_dir.exists() and not data_dir.is_dir():
        raise InputError(f"data_dir must be a folder, and {data_dir} is a file.")
    source = _existing(data_dir, split)
    if source is None:
        try:
            if not may_download:
                raise DownloadError("it has not been downloaded")
            download(URL, MD5, data_dir / _ARCHIVE)
            _extract(data_dir)
            source = _read_batches(data_dir / _FOLDER, split)
        except DownloadError as error:
            source = _stand_in(split)
            source.stand_in = (
                f"CIFAR-10 is not in {data_dir}, and {error}. Put {_ARCHIVE} there, or point --data-dir "
                "(data_dir=) at a copy, as torchvision keeps it or as class folders."
            )
    source.classes = CLASSES
    source.default_pipeline = "cifar10"
    return source


def _existing(data_dir: Path, split: str) -> ImageSource | None:
    if not data_dir.is_dir():
        return None
    places = [data_dir, *(data_dir / name for name in subfolders(data_dir) if "cifar" in name.lower())]
    for place in places:
        if all((place / name).is_file() for name in _BATCHES[split]):
            return _read_batches(place, split)
    for place in places:
        for folder in [place / split, place] if split == "train" else [place / split]:
            if folder.is_dir() and folder.name not in _BATCHES.keys() - {split} and subfolders(folder) == CLASSES:
                return open_folder(folder, None)
    if (data_dir / _ARCHIVE).is_file():
        if not has_checksum(data_dir / _ARCHIVE, MD5):
            raise InputError(f"{data_dir / _ARCHIVE} has the wrong checksum. Replace it, or remove it.")
        # The folder may be read-only, or someone else's.
        with tarfile.open(data_dir / _ARCHIVE) as archive:
            return _parse(archive.extractfile(f"{_FOLDER}/{name}") for name in _BATCHES[split])
    return None


def _extract(data_dir: Path) -> None:
    """Unpack as torchvision does, so that it finds this copy too."""
    (data_dir / _FOLDER).mkdir(exist_ok=True)
    with tarfile.open(data_dir / _ARCHIVE) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                replace_whole(data_dir / _FOLDER / Path(member.name).name, content.read())


def _read_batches(folder: Path, split: str) -> ArraySource:
    try:
        return _parse((folder / name).open("rb") for name in _BATCHES[split])
    except (OSError, EOFError, pickle.UnpicklingError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"The copy of CIFAR-10 in {folder} is damaged ({error}). Replace it, or remove it.") from None


def _parse(files: Iterable[IO[bytes] | None]) -> ArraySource:
    images, labels = [], []
    for file in filter(None, files):
        with file:
            batch = _ArraysOnly(file, encoding="latin1").load()
        images.append(np.asarray(batch["data"], np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        labels += batch["labels"]
    return ArraySource(np.ascontiguousarray(np.concatenate(images)), np.array(labels))


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that loads only arrays. CIFAR-10 ships as pickles, and an unchecked pickle can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        array = module.startswith("numpy") and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if array or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _stand_in(split: str) -> ArraySource:
    count = 10_000 * len(_BATCHES[split])
    words = np.random.default_rng(0).bit_generator.random_raw(count * 32 * 32 * 3 // 8)
    return ArraySource(words.view(np.uint8).reshape(count, 32, 32, 3), np.arange(count) % len(CLASSES))
