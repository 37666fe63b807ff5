"""A first pass, or a job with no cache: JPEG files are decoded directly, and files are read ahead on threads."""

import io
import os
import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import needs
from observing import epochs, plainly
from oracle import assert_same, assert_same_calls, scene, write_photos
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from speedtune.fetching.guessing import Guesser

pytestmark = pytest.mark.usefixtures("kernels", "files_settle_at_once")
CROP = T.Compose([T.Resize(60), T.RandomResizedCrop(24), T.ToTensor()])
THREADS = [{"threads": 3}]


@pytest.fixture
def slow_storage(monkeypatch):
    monkeypatch.setattr("speedtune.fetching.reading_ahead._SLOW_SECONDS", -1)


def test_any_jpeg_file_gives_pillows_pixels_position_and_error():
    rng, files = np.random.default_rng(0), []
    ways = [{"subsampling": way, "progressive": way == 1} for way in range(3)]
    for options in [*ways, {"keep_rgb": True}, {"restart_marker_rows": 1}, {"exif": b"Exif\0\0\xff\xd9"}]:
        for mode, size in (("RGB", (333, 501)), ("RGB", (3, 2)), ("L", (70, 41)), ("CMYK", (20, 20))):
            scene(rng, *size).convert(mode).save(file := io.BytesIO(), "JPEG", quality=98, **options)
            files.append(file.getvalue())
    whole = files[0]
    files += [whole + b"tail", whole + bytes(70_000), whole * 2, whole[:9000], whole[:9000] + b"\xff\xd9"]
    files += [
        whole[:at] + bytes([0xFF, byte]) + whole[at + 2 :] for at in (30, 200, 700, 5000) for byte in (0, 2, 0xD8)
    ]

    def read(data, size):
        try:
            image = Image.open(file := io.BytesIO(data))
            if size:
                image.draft(None, size)
            return plainly((image.convert("RGB"), file.tell()))
        except OSError as error:
            return type(error)

    assert_same_calls(lambda: [read(data, size) for data in files for size in (None, (9, 9))], "jpeg")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("reuse", [False, True])
def test_spare_threads_decode_the_files_of_a_stock_dataset(workers, reuse, tmp_path):
    dataset = Subset(ImageFolder(write_photos(tmp_path), CROP), range(35, 0, -1))
    (tmp_path / "class0/09.jpg").write_bytes(b"\xff\xd8\xff no photo")
    os.remove(tmp_path / "class1/10.jpg")

    def job():
        seen = epochs(DataLoader(dataset, 4, num_workers=workers), 2)
        return [(batch[0] if "Error" in batch[0] else batch, generators) for batch, generators in seen]

    assert_same(job, "jpeg", "ahead", settings=THREADS, reuse=reuse)


class Named:
    def __init__(self, root, before=lambda path: None):
        self.root, self.before = root, before
        self.rows = [{"size": 1, "name": path.relative_to(root).as_posix()} for path in sorted(root.glob("*/*"))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.before(path := self.root / self.rows[index]["name"])
        image = Image.open(str(path) if Image.__version__.startswith("11.") else path)  # 11 resolves a Path's links.
        return CROP(image.convert("RGB")), image.filename, image.fp is None


@pytest.mark.usefixtures("slow_storage")
def test_slow_files_of_the_users_dataset_are_read_ahead_and_nothing_is_left_open(tmp_path):
    dataset, threads = Named(write_photos(tmp_path)), threading.active_count()
    counts = assert_same(
        lambda: epochs(DataLoader(dataset, 6, True), 1), "ahead", settings=[{"threads": 1}], reuse=False
    )
    assert counts["ahead"] == 30
    assert not [each for each in psutil.Process().open_files() if each.path.startswith(str(tmp_path))]
    assert threading.active_count() <= threads


@pytest.mark.usefixtures("slow_storage")
def test_a_file_that_the_dataset_has_just_replaced_is_read_anew(tmp_path):
    def repaint(path):
        if path.stem.endswith("3"):
            Image.new("RGB", (30, 30), (np.random.randint(255), 0, 0)).save(new := tmp_path / f"new{path.suffix}")
            new.replace(path)

    assert_same(lambda: epochs(DataLoader(Named(write_photos(tmp_path), repaint), 6)), "ahead", settings=THREADS)


@pytest.mark.parametrize(
    "rows",
    [
        [f"{n}" for n in range(10, 19)],
        np.array([f"{n}" for n in range(10, 19)]),
        [(0, Path(f"/images/{n}.jpg")) for n in range(10, 19)],
        {"label": range(9), "file": [f"{n}.jpg" for n in range(10, 19)]},
    ],
)
def test_the_paths_of_coming_indices_are_guessed_from_what_a_dataset_holds(rows):
    if isinstance(rows, dict):
        needs(find_spec("pandas"), "pandas is needed")
        rows = import_module("pandas").DataFrame(rows)
    dataset = type("Own", (), {})()
    dataset.labels, dataset.rows = ["cat"] * 9, rows
    (guesser := Guesser(dataset)).learn([1, 4, 2], ["/images/11.jpg", "/images/14.jpg", "/images/12.jpg"])
    assert guesser.paths([8, 0]) == ["/images/18.jpg", "/images/10.jpg"]
    assert guesser.paths([99]) == []


def test_a_first_pass_stores_no_pixels_of_a_dataset_that_is_far_too_large_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr("speedtune.fastpath.admission.FIRST_SIGHT_BYTES", 10_000)
    dataset = ImageFolder(write_photos(tmp_path), CROP)
    hits = [assert_same(lambda n=n: epochs(DataLoader(dataset, 6), n), settings=THREADS)["hits"] for n in (2, 3)]
    assert hits[0] == 0 < hits[1]
