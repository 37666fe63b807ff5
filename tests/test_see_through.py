"""A dataset that only reads images and transforms them is served like a stock one."""

import io
import os
import random
import select
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from reusing import COUNT, Own, assert_equal, let_files_settle, picture, write_pictures
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset
from torchvision import transforms as T

import speedtune
from speedtune.errors import UnsupportedError

pytestmark = pytest.mark.slow

DECODED = speedtune.Config(library="torch", layout="decoded", batch_size=4, options={"engine": "numpy"})
CLOSE = 1.01 / 255


def fixed(side=16):
    return T.Compose([T.Resize((32, 32)), T.CenterCrop(side), T.ToTensor()])


class Listed(Own):
    def __init__(self, paths, transform, more=lambda image, index: image):
        self.table, self.transform = pd.DataFrame({"file": map(str, paths), "label": range(COUNT)}), transform
        self.more = more

    def __getitem__(self, index):
        row = self.table.iloc[index]
        image = Image.open(row["file"])
        if image.mode != "RGB":
            image = image.convert("RGB")
        return self.transform(self.more(image, index)), torch.tensor(row["label"])


class Applying(Own):
    def __init__(self, inner, transform):
        self.inner, self.transform = inner, transform

    def __getitem__(self, index):
        image, label = self.inner[index]
        return self.transform(image), label % 3


def stock(kind, **attributes):
    dataset = object.__new__(kind)
    vars(dataset).update(transform=fixed(), target_transform=None, **attributes)
    return dataset


def channels_first():
    return np.stack([np.asarray(picture(number)) for number in range(COUNT)]).transpose(0, 3, 1, 2).copy()


def folder(paths):
    return torchvision.datasets.ImageFolder(paths[0].parent.parent)


class Described(Listed):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return {"name": f"no. {index}", "views": [image], "target": {"soft": np.full(3, index / 2), "hard": label}}


class OnlyImages(Listed):
    def __getitem__(self, index):
        return super().__getitem__(index)[0]


class Zipped(Own):
    def __init__(self, paths):
        with zipfile.ZipFile(name := paths[0].parent / "all.zip", "w") as archive:
            for number, path in enumerate(paths):
                archive.write(path, str(number))
        let_files_settle()
        self.archive, self.transform = zipfile.ZipFile(name), fixed()

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.archive.read(str(index)))).convert("RGB")), index / 2


def hugging_face(images):
    table = datasets.Dataset.from_dict({"image": list(images), "label": list(range(COUNT))})
    return table.cast_column("image", datasets.Image())


def preprocessing(transform, more=lambda rows: rows["label"]):
    return lambda rows: {"pixels": [transform(each.convert("RGB")) for each in rows["image"]], "y": more(rows)}


def annotate(root, number, name):
    text = f"<annotation><object><name>{name}</name><bndbox><xmin>{number}</xmin></bndbox></object></annotation>"
    (root / "VOCdevkit" / "VOC2012" / "Annotations" / f"{number}.xml").write_text(text)


def voc(paths):
    year = (root := paths[0].parent) / "VOCdevkit" / "VOC2012"
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (year / name).mkdir(parents=True)
    (year / "ImageSets/Main/train.txt").write_text("\n".join(map(str, range(COUNT))))
    for number in range(COUNT):
        picture(number).save(year / "JPEGImages" / f"{number}.jpg")
        annotate(root, number, "cat")
    let_files_settle()
    return torchvision.datasets.VOCDetection(root, transform=fixed())


PLAIN = {
    "dict": lambda paths: Described(paths, fixed()),
    "image alone": lambda paths: OnlyImages(paths, fixed()),
    "StackDataset": lambda paths: StackDataset(image=OnlyImages(paths, fixed()), weight=torch.rand(COUNT, 2)),
    "zip": Zipped,
    "VOC": voc,
    "with_transform": lambda paths: hugging_face(map(picture, range(COUNT))).with_transform(preprocessing(fixed())),
    "with_transform, by path": lambda paths: hugging_face(map(str, paths)).with_transform(preprocessing(fixed())),
    "with_format": lambda paths: hugging_face(map(picture, range(COUNT))).with_format("torch"),
    "table": lambda paths: Subset(Listed(paths, fixed()), [7, 2, 2, 9, 0]),
    "wrapper": lambda paths: Applying(Subset(folder(paths), range(COUNT)[::-1]), fixed()),
    "ConcatDataset": lambda paths: ConcatDataset([Listed(paths, shared := fixed()), Applying(folder(paths), shared)]),
    "equal transforms": lambda paths: ConcatDataset([Listed(paths, fixed()), Listed(paths[::-1], fixed())]),
    "STL10": lambda paths: stock(
        torchvision.datasets.STL10, data=channels_first(), labels=np.arange(COUNT, dtype="u1")
    ),
    "SVHN": lambda paths: stock(torchvision.datasets.SVHN, data=channels_first(), labels=np.arange(COUNT)),
    "USPS": lambda paths: stock(torchvision.datasets.USPS, data=channels_first()[:, 0], targets=list(range(COUNT))),
    "Food101": lambda paths: stock(
        torchvision.datasets.Food101,
        _image_files=paths,
        _labels=[1] * COUNT,
        loader=torchvision.datasets.folder.default_loader,
    ),
}


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "root" / "class").mkdir(parents=True)
    return write_pictures(tmp_path / "root" / "class")


def assert_follows(loader):
    assert_equal(list(loader), list(DataLoader(loader.dataset, 4)), CLOSE)


@pytest.mark.parametrize("make", PLAIN.values(), ids=PLAIN)
def test_its_images_are_copied_and_its_batches_stay(make, paths):
    with speedtune.make_loader(DataLoader(dataset := make(paths), 4), DECODED) as loader:
        assert loader.dataset is dataset
        assert_follows(loader)
        assert loader.config.layout == "decoded"


def test_other_libraries_serve_it_and_its_augmentation_stays_random(paths):
    dataset = Listed(paths, T.Compose([T.RandomCrop(16), T.ToTensor()]))
    with speedtune.make_loader(
        DataLoader(dataset, 12), speedtune.Config(library="webdataset", batch_size=12)
    ) as loader:
        ((first, labels),), ((second, _),) = loader, loader
    assert labels.tolist() == list(range(COUNT)) and not torch.equal(first, second)


GRAY = T.Grayscale(3)
MORE = {
    "one index flips": lambda image, index: image.transpose(0) if index == 4 else image,
    "one index draws": lambda image, index: (
        [image][random.randrange(1)] if index == 4 and random.random() < 2 else image
    ),
    "asks for its class": lambda image, index: image if isinstance(image, Image.Image) else None,
    "reads the size": lambda image, index: image if image.size else None,
    "one index has another step": lambda image, index: GRAY(image) if index == 4 else image,
}


@pytest.mark.parametrize("more", MORE.values(), ids=MORE)
def test_one_that_does_more_is_not_copied(more, paths):
    with pytest.raises(UnsupportedError, match="convert=True"):
        speedtune.make_loader(Listed(paths, fixed(), more), DECODED)


def test_fields_that_depend_on_their_batch_are_not_copied():
    padded = preprocessing(fixed(), lambda rows: [torch.zeros(1 + max(rows["label"]))] * len(rows["label"]))
    with pytest.raises(UnsupportedError, match="convert=True"):
        speedtune.make_loader(hugging_face(map(picture, range(COUNT))).with_transform(padded), DECODED)


def test_an_image_that_hugging_face_turns_by_its_exif_is_not_copied(paths):
    (exif := Image.Exif())[0x0112] = 6
    picture(0).save(paths[7], "JPEG", exif=exif)
    with pytest.raises(UnsupportedError, match="convert=True"):
        speedtune.make_loader(hugging_face(map(str, paths)).with_transform(preprocessing(fixed())), DECODED)


def test_an_edited_annotation_and_a_new_hugging_face_transform_are_followed(paths):
    with speedtune.make_loader(DataLoader(voc(paths), 4), DECODED) as loader:
        assert_follows(loader)
        annotate(paths[0].parent, 5, "dog")
        assert_follows(loader)
    with speedtune.make_loader(DataLoader(PLAIN["with_transform"](paths), 4), DECODED) as loader:
        assert_follows(loader)
        loader.dataset.set_transform(preprocessing(fixed(24)))
        assert_follows(loader)


def test_nothing_is_copied_without_reuse(paths):
    with pytest.raises(UnsupportedError, match="convert=True"):
        speedtune.make_loader(Listed(paths, fixed()), DECODED, reuse=False)


def relabel(dataset, paths):
    dataset.table.loc[3, "label"] = 11


CHANGES = {
    "a transform": lambda dataset, paths: setattr(dataset, "transform", fixed(24)),
    "a step": lambda dataset, paths: setattr(dataset.transform.transforms[0], "size", (20, 20)),
    "a label": relabel,
    "a file": lambda dataset, paths: picture(99).save(paths[5]),
    "its code": lambda dataset, paths: setattr(dataset, "more", MORE["one index flips"]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_epochs_is_followed(change, paths):
    with speedtune.make_loader(DataLoader(Listed(paths, fixed()), 4), DECODED) as loader:
        assert_follows(loader)
        change(loader.dataset, paths)
        assert_follows(loader)
        assert_follows(loader)


def test_labels_that_change_out_of_sight_are_found_by_a_spot_check(paths):
    reading, writing = os.pipe()

    class Relabelled(Listed):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], len(select.select([reading], [], [], 0)[0])

    with speedtune.make_loader(DataLoader(Relabelled(paths, fixed()), 4), DECODED) as loader:
        assert_follows(loader)
        os.write(writing, b".")
        assert_follows(loader)
