import shutil

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import InputError
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.testing.pictures import write_awkward


def source(data, **options):
    return open_source(data, Cache(), **options)


def picture(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4)).save(path, "PNG")


def test_a_folder_has_the_samples_labels_and_pixels_of_image_folder(tmp_path):
    picture(tmp_path / "two" / "nested" / "x.png")
    ours, theirs = source(write_awkward(tmp_path)), ImageFolder(tmp_path)
    assert [(ours.path(index), ours.labels[index]) for index in range(len(ours))] == theirs.samples
    for index, pixels in enumerate(ours.pixels(np.arange(len(ours)))):
        assert np.array_equal(pixels, ours.load(index))
        assert "deep" in ours.path(index) or np.array_equal(pixels, theirs[index][0])


def test_16_bits_from_a_path_are_scaled_and_a_dataset_keeps_its_own_rule(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)).save(tmp_path / "a" / "deep.png")
    dataset = ImageFolder(tmp_path)
    assert source(tmp_path).pixels(np.array([0]))[0].max() == 128
    assert np.array_equal(source(dataset).pixels(np.array([0]))[0], dataset[0][0])


@pytest.mark.parametrize(("dtype", "copies"), [(np.uint8, 1), (np.uint16, 2)])
def test_a_folder_and_its_dataset_share_a_copy_unless_their_pixels_differ(tmp_path, dtype, copies):
    (tmp_path / "data" / "a").mkdir(parents=True)
    Image.fromarray(np.full((4, 4), 200, dtype)).save(tmp_path / "data" / "a" / "gray.png")
    config = speedtune.Config(library="torch", layout="decoded", batch_size=1)
    dataset = ImageFolder(tmp_path / "data", T.ToTensor())
    speedtune.make_loader(tmp_path / "data", config).close()
    with speedtune.make_loader(dataset, config, prepare=copies > 1) as loader:
        assert np.allclose(next(iter(loader))[0][0], dataset[0][0], atol=1e-6)
    assert len(Cache().entries()) == copies


def test_junk_is_ignored_and_counted_and_an_empty_class_keeps_its_number(tmp_path):
    for name in ["a/1.jpg", "c/B.JPG", "a/._1.jpg", "a/.DS_Store", "__MACOSX/a/1.jpg", "c/.ipynb_checkpoints/1.jpg"]:
        picture(tmp_path / "data" / name)
    (tmp_path / "data" / "b").mkdir()
    (tmp_path / "data" / "a" / "loop").symlink_to(tmp_path / "data")
    found = source(tmp_path / "data")
    assert (found.classes, found.labels.tolist()) == (["a", "b", "c"], [0, 2])
    assert "5 items" in found.notes[0]


def test_splits_share_the_class_map_of_train(tmp_path):
    for name in ["train/a/1.png", "train/b/1.png", "train/b/2.png", "val/b/1.png"]:
        picture(tmp_path / name)
    assert source(tmp_path).labels.tolist() == [0, 1, 1]
    assert source(tmp_path, split="val").labels.tolist() == source(tmp_path / "val").labels.tolist() == [1]
    with pytest.raises(InputError, match=r"'test'.*train, val"):
        source(tmp_path, split="test")


def test_a_class_may_be_called_train(tmp_path):
    for name in ["bus/1.png", "train/1.png"]:
        picture(tmp_path / name)
    assert source(tmp_path).classes == ["bus", "train"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    picture(tmp_path / "my données" / "a" / "1.png")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert len(source("~/my données")) == 1


def test_files_that_are_not_images_are_all_named(tmp_path):
    picture(tmp_path / "a" / "good.png")
    (tmp_path / "a" / "empty.jpg").touch()
    (tmp_path / "a" / "text.png").write_text("hello")
    with pytest.raises(InputError, match=r"(?s)2 files.*empty\.jpg.*text\.png"):
        source(tmp_path).survey(Cache())


def test_a_results_key_survives_copying_and_a_copys_key_notices_one_file(numbered, tmp_path):
    copied = shutil.copytree(numbered, tmp_path / "copy", copy_function=shutil.copy)
    before = source(copied)
    assert before.identity() == source(numbered).identity()
    assert before.digest() == source(copied).digest()
    (copied / "class0" / "000.jpg").write_bytes((copied / "class0" / "000.jpg").read_bytes())
    assert source(copied).digest() != before.digest()


def test_random_is_seeded_noise_of_the_asked_count_and_size(tmp_path):
    one = source("random:count=45,size=24")
    other = open_source("random:size=24,count=45", Cache(tmp_path / "elsewhere"))
    assert (len(one), len(one.classes), one.load(0).size) == (45, 20, (24, 24))
    assert Image.open(one.path(0)).format == "JPEG"
    assert one.read(np.arange(45)) == other.read(np.arange(45))
    assert len(set(one.read(np.arange(45)))) == 45
    assert source("random:count=1").load(0).size == (256, 256)


def test_a_bare_random_is_the_dataset_and_dot_slash_random_a_folder(tmp_path, monkeypatch):
    picture(tmp_path / "random" / "a" / "1.png")
    monkeypatch.chdir(tmp_path)
    assert len(source("./random")) == 1
    assert len(source("random:count=3,size=8")) == 3
