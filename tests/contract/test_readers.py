"""Readers that are answered from the call cache: the library's arrays, for the bytes that the file holds now."""

import io
import os
import pickle
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import soundfile
import torch
from observing import attempt, epochs, plainly
from oracle import assert_same, assert_same_calls, assert_same_script, scene, settled
from torch.utils.data import DataLoader
from torchvision import io as vision

from speedtune.adapters import fast_path, opencv
from speedtune.cache.calls import CallCache
from speedtune.fastpath.patches import ClassPatch
from speedtune.fastpath.scope import Scope

pytestmark = pytest.mark.usefixtures("kernels", "every_result_is_worth_storing")


def image(kind):
    return lambda rng, file: scene(rng, 120, 90).save(file, kind)


def archive(rng, file):
    np.savez_compressed(file, x=np.asfortranarray(rng.integers(9, size=(60, 70))), y=rng.random(99).astype(">f4"))


def sound(rng, file):
    soundfile.write(file, rng.uniform(-1, 1, (4000, 2)), 8000, format="FLAC")


def members(path):
    with np.load(path) as file:
        return [file["x"], file["y.npy"]]


def encoded(path):
    return torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)


READERS = {
    "imread": (image("JPEG"), lambda path: [cv2.imread(path), cv2.imread(path, cv2.IMREAD_GRAYSCALE)]),
    "imdecode": (image("PNG"), lambda path: [cv2.imdecode(np.fromfile(path, np.uint8), flags) for flags in (1, -1, 0)]),
    "decode_image": (
        image("JPEG"),
        lambda path: [vision.read_image(path), vision.decode_image(path, "GRAY"), vision.decode_jpeg(encoded(path))],
    ),
    "npz": (archive, members),
    "loadtxt": (
        lambda rng, file: np.savetxt(file, rng.random((50, 4))),
        lambda path: [np.loadtxt(path), np.loadtxt(path, np.float32, usecols=(0, 2), unpack=True)],
    ),
    "soundfile": (sound, lambda path: [*soundfile.read(path), *soundfile.read(path, dtype="int16", start=9)]),
}


@pytest.fixture(autouse=True)
def other_tests_references_do_not_count(monkeypatch):
    """`tune()` keeps OpenCV's readers once it has run in this process, and a reader that is kept is not replaced."""
    for patch in (each for each in opencv.PATCHES if not isinstance(each, ClassPatch)):
        assert patch.resolve()
        monkeypatch.setattr(
            patch, "_own_references", sys.getrefcount(patch.original) - sys.getrefcount(patch._peer) + 1
        )


def write(name, path, seed):
    READERS[name][0](np.random.default_rng(seed), file := io.BytesIO())
    path.write_bytes(file.getvalue())
    return str(settled(path))


@pytest.mark.parametrize("name", READERS)
def test_a_reader_gives_the_librarys_result_after_edits_to_it_and_to_the_file(name, tmp_path):
    def calls():
        seen = []
        for seed in (0, 0, 1, 0):
            results = READERS[name][1](write(name, tmp_path / "file", seed))
            seen.append(plainly(results))
            results[0][...] = 0
        return seen

    assert_same_calls(calls, name, "hits")


@pytest.mark.parametrize("name", READERS)
def test_a_missing_or_damaged_file_gives_the_librarys_error(name, tmp_path):
    whole = Path(write(name, tmp_path / "whole", 0)).read_bytes()
    for number, content in enumerate([b"", b"nonsense", whole[: len(whole) // 2 + 1]]):
        (tmp_path / str(number)).write_bytes(content)

    paths = [str(tmp_path / each) for each in ("whole", "0", "1", "2", "missing", "")]
    assert_same_calls(lambda: [attempt(READERS[name][1], path) for path in paths], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_workers_share_what_they_have_read(name, tmp_path):
    paths = [write(name, tmp_path / str(seed), seed) for seed in range(8)]
    assert_same(lambda: epochs(DataLoader(paths, None, True, num_workers=2, collate_fn=READERS[name][1])), name, "hits")


def test_a_readers_deprecation_warning_is_repeated_where_it_shows(tmp_path):
    path = write("decode_image", tmp_path / "photo", 0)

    def calls():
        with warnings.catch_warnings(record=True, action="always") as warned:
            return plainly([vision.read_image(path) for _ in range(3)]), [str(each.message) for each in warned]

    assert_same_calls(calls)


def test_a_pipe_is_left_to_its_reader():
    def calls():
        reading, writing = os.pipe()
        os.write(writing, b"1 2 3\n")
        os.close(writing)
        with open(reading):
            return plainly(np.loadtxt(f"/dev/fd/{reading}"))

    assert not assert_same_calls(calls)


def test_a_result_can_be_resized_only_if_the_librarys_can(tmp_path):
    photo, arrays = write("decode_image", tmp_path / "photo", 0), write("npz", tmp_path / "arrays", 0)

    def calls():
        return vision.read_image(photo, "GRAY").resize_(1, 200, 200).shape, [a.flags.owndata for a in members(arrays)]

    assert_same_calls(calls, "decode_image", "npz")


def test_a_reader_that_the_script_has_kept_stays_identical_to_the_librarys(tmp_path):
    path, kept = write("imread", tmp_path / "photo", 0), cv2.imread
    assert not assert_same_calls(lambda: (plainly(cv2.imread(path)), kept is cv2.imread))


def test_a_warning_of_numpy_names_the_line_that_called_it(tmp_path):
    def calls():
        with pytest.warns(UserWarning, match="no data") as warned:
            np.loadtxt(tmp_path / "empty")
        return warned[0].filename, plainly(np.loadtxt(table))

    table = write("loadtxt", tmp_path / "table", 0)
    (tmp_path / "empty").write_text("# nothing\n")
    assert_same_calls(calls, "loadtxt")


def test_a_reader_that_is_taken_during_a_batch_can_be_put_in_a_class_and_pickled(tmp_path):
    def calls():
        reader = type("Reader", (), {"load": cv2.imread})()
        seen = plainly([reader.load(path), pickle.loads(pickle.dumps(reader.load))(path)])
        del type(reader).load
        return seen

    path = write("imread", tmp_path / "photo", 0)
    assert_same_calls(calls, "imread")


@pytest.mark.slow
def test_opencvs_readers_are_replaced_in_a_script_that_only_calls_them(tmp_path):
    script = """
import sys, albumentations, cv2, torch
from observing import epochs, save, seed_all
seed_all()
save(epochs(torch.utils.data.DataLoader(sys.argv[1:] * 4, None, collate_fn=lambda path: cv2.imread(path))))
"""
    scene(np.random.default_rng(0), 600, 600).save(path := tmp_path / "photo.png")
    assert_same_script(tmp_path, script, settled(path), features={"imread", "hits"})


def test_a_reader_that_has_differed_is_left_to_its_library(tmp_path):
    path, cache, hits = write("loadtxt", tmp_path / "table", 0), CallCache(tmp_path, None), []
    for off in (set(), set(), {"loadtxt"}):
        with fast_path(scope := Scope(cache, off=off)):
            np.loadtxt(path)
        hits.append(scope.counts["hits"])
    cache.close()
    assert hits == [0, 1, 0]
