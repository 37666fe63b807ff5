"""What a `__getitem__` does before its first draw is done once, however it is written."""

import collections
import copy
import functools
import inspect
import linecache
import random

import albumentations as A
import cv2
import datasets
import numpy as np
import pytest
import tokenizers
import torch
import torchvision
import transformers
from cv2 import imread
from reusing import COUNT, Own, Pair, assert_equal, differ, let_files_settle, of, picture, slow, write_pictures
from torch.utils.data import ConcatDataset, StackDataset, Subset
from torchvision import transforms as T
from torchvision.transforms import v2

pytestmark = pytest.mark.slow


def ramp(index):
    return slow(np.arange(64, dtype=np.float32) + index)


class Inline(Own):
    def __getitem__(self, index):
        values = ramp(index) * 2
        start = random.randrange(32)
        return values[start : start + 8], index


class OneExpression(Own):
    def __getitem__(self, index):
        return {"values": torch.from_numpy(ramp(index)) + torch.rand(1), "name": f"sample {index}"}


class InAHelper(Own):
    def __getitem__(self, index):
        return self.__make(index), index

    def __make(self, index, scale=3):
        values = ramp(index) * scale
        return values + np.random.rand()


class InTheBase(Inline):
    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values + 1, label


class InBranches(Own):
    def __getitem__(self, index):
        if index % 2:
            values = ramp(index)
            values = values + random.random()
        else:
            values = ramp(-index)[::-1].copy()
        return values * random.random()


class Guarded(Own):
    def __getitem__(self, index):
        try:
            with torch.no_grad():
                values = ramp(index)
                return values + random.random()
        except ValueError:
            return None


def passing(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


class Decorated(Own):
    @passing
    def __getitem__(self, index):
        return ramp(index) + random.random()


class Applying(Own):
    def __init__(self, inner, transform):
        self.inner, self.transform = inner, transform

    def __getitem__(self, index):
        return self.transform(self.inner[index])


def in_a_closure():
    offset = 5

    def sample(index):
        return ramp(index + offset) + random.random()

    return of(sample)


def in_a_notebook_cell():
    text = "class Cell(Own):\n    def __getitem__(self, index):\n        return ramp(index) + random.random()\n"
    linecache.cache["<cell 3>"] = len(text), None, text.splitlines(True), "<cell 3>"
    exec(compile(text, "<cell 3>", "exec"), namespace := dict(globals()))
    return namespace["Cell"]()


def steps(module):
    last = [T.ToTensor()] if module is T else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return module.Compose([module.Lambda(slow), module.Resize(24), module.RandomCrop(16), *last])


RANDOM = {
    **{kind.__name__: kind for kind in (Inline, OneExpression, InAHelper, InTheBase, InBranches, Guarded, Decorated)},
    "closure": in_a_closure,
    "cell": in_a_notebook_cell,
    "wrapper": lambda: Applying(of(ramp), lambda values: values + random.random()),
    "Compose": lambda: Applying(of(picture), steps(T)),
    "v2.Compose": lambda: Applying(of(picture), steps(v2)),
    "Subset": lambda: Subset(Subset(Inline(), range(COUNT)[::-1]), [0, 3, 3, 7, 8]),
    "ConcatDataset": lambda: ConcatDataset([Inline(), InTheBase()]),
    "StackDataset": lambda: StackDataset(one=Inline(), other=OneExpression()),
}


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_the_work_before_the_first_draw_is_done_once_and_the_rest_stays_random(make):
    pair = Pair(make)
    pair.assert_keeps()
    assert differ(*pair.epochs(2))


def test_workers_share_what_the_first_epoch_has_kept():
    pair = Pair(Inline, workers=2, shuffle=True)
    pair.epoch()
    assert pair.work == COUNT
    pair.assert_keeps(most=4)


def test_the_cut_is_named_by_its_file_and_line():
    (cut,) = Pair(Inline).findings.cuts.values()
    assert cut.where == f"{__file__}, line {inspect.getsourcelines(Inline)[1] + 3}"


Named = collections.namedtuple("Named", "values text")


class Encoding(collections.UserDict):
    pass


WHOLE = {
    "dict": lambda index: {"ids": torch.from_numpy(ramp(index)).long(), "label": index, "weight": 0.5},
    "namedtuple": lambda index: Named(ramp(index).reshape(8, 8).T, str(index)),
    "UserDict": lambda index: Encoding(ids=ramp(index)),
    "lists": lambda index: slow([index, index + 1, [1.5, True]]),
}


@pytest.mark.parametrize("sample", WHOLE.values(), ids=WHOLE)
@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"batch_size": None}], ids=["stacked", "own", "single"])
def test_a_sample_with_no_draw_is_kept_whole(sample, options):
    Pair(lambda: of(sample), **options).assert_keeps()


def test_a_dataset_with_no_source_is_still_kept_whole():
    Pair(lambda: of(eval("lambda index: ramp(index)"))).assert_keeps()


def test_the_line_that_prevents_a_cut_is_named():
    def sample(index):
        shift = random.random()
        return ramp(index + shift)

    pair = Pair(lambda: of(sample))
    pair.epochs()
    assert f"{__file__}, line {sample.__code__.co_firstlineno + 1}: it draws" in pair.findings.why_no_cut


def hugging_face():
    return datasets.Dataset.from_dict({"image": list(map(picture, range(COUNT))), "label": list(range(COUNT))})


def test_a_hugging_face_dataset_with_a_format_is_kept():
    pair = Pair(lambda: hugging_face().with_format("torch"))
    pair.epochs()
    assert pair.findings.cuts, pair.findings.why_no_cut


def test_a_hugging_face_transform_stays_random_and_may_be_replaced(monkeypatch):
    def cropping(side):
        transform = T.Compose([T.Resize(32), T.RandomCrop(side), T.ToTensor()])
        return lambda rows: {"pixels": [transform(each.convert("RGB")) for each in rows["image"]], "y": rows["label"]}

    pair = Pair(lambda: hugging_face().with_transform(cropping(16)), "reads", engine="numpy", atol=1e-6)
    assert differ(*pair.epochs(2))
    assert pair.findings.reads == ("Pillow",)
    pair.each_dataset(lambda dataset: dataset.set_transform(cropping(24)))
    assert pair.epoch()[0]["pixels"].shape == (4, 3, 24, 24)


@pytest.mark.parametrize("collate", [None, lambda samples: Named(torch.stack([each[0] for each in samples]), ""), list])
def test_large_batches_from_workers_are_the_callers_to_keep(collate):
    def sample(index):
        values = slow(np.arange(10_000.0) + index)
        return torch.from_numpy(values + random.random()), values.astype(np.int32)

    pair = Pair(lambda: Subset(of(sample), [*range(COUNT)] * 8), workers=2, collate_fn=collate)
    for _ in range(2):
        kept = [batch[0][1:] if number % 5 == 0 else None for number, batch in enumerate(pair.ours)]
        assert_equal(kept[::5], [batch[0][1:] for batch in pair.plain][::5])
    pair.epoch()


def test_a_reader_that_is_held_as_an_attribute_or_imported_by_name(tmp_path):
    class Reading(Own):
        def __init__(self):
            self.read = cv2.imread

        def __getitem__(self, index):
            return slow(self.read(paths[index])[:8, :8] + imread(paths[0])[:8, :8])

    paths = list(map(str, write_pictures(tmp_path)))
    pair = Pair(Reading)
    pair.assert_keeps()
    assert pair.ours.dataset.read is imread is cv2.imread
    cv2.imwrite(paths[9], np.zeros((8, 8, 3), np.uint8))
    pair.epoch()


def test_another_use_of_its_tokeniser_drops_nothing_and_a_new_token_does():
    class Texts(Own):
        def __init__(self):
            words = tokenizers.models.WordLevel({"?": 0, "1": 1, "2": 2}, "?")
            self.tokenise = transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words), pad_token="?"
            )

        def __getitem__(self, index):
            return self.tokenise(slow(str(index)), padding="max_length", max_length=4, return_tensors="pt")

    pair = Pair(Texts)
    pair.assert_keeps()
    pair.each_dataset(lambda dataset: dataset.tokenise("1", truncation=True, max_length=9))
    pair.epoch()
    assert pair.work <= 3
    pair.each_dataset(lambda dataset: dataset.tokenise.add_tokens("7"))
    assert pair.epoch()[1]["input_ids"][3, 0, 0] == 3


@pytest.mark.parametrize("first", [A.Resize(16, 20), A.SmallestMaxSize(17), A.LongestMaxSize([16, 17])], ids=type)
def test_a_resize_at_the_start_of_an_albumentations_compose_is_kept(first):
    class Masked(Own):
        def __init__(self):
            self.augment = A.Compose([copy.deepcopy(first), A.RandomCrop(9, 9), A.HorizontalFlip()], seed=0)

        def __getitem__(self, index):
            image = slow(np.array(picture(index, 400, 500)))
            return self.augment(image=image, mask=image[..., 0] // 64)

    pair = Pair(Masked, workers=1)
    pair.assert_keeps()
    is_fixed = type(first) is not A.LongestMaxSize
    assert (pair.ours.readers.job.reuse.reuser.table.size < 50_000) == is_fixed
    pair.each_dataset(lambda dataset: setattr(dataset.augment.transforms[0], "interpolation", 0))
    pair.epoch()


def test_voc_segmentation_keeps_its_images_and_masks(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for name in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / name).mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("\n".join(map(str, range(COUNT))))
    for number in range(COUNT):
        picture(number, 300, 400).save(root / "JPEGImages" / f"{number}.jpg")
        picture(number, 300, 400).quantize(5).save(root / "SegmentationClass" / f"{number}.png")
    let_files_settle()
    steps = v2.Compose([v2.RandomCrop(200), v2.RandomHorizontalFlip(), v2.RandomRotation(20), v2.PILToTensor()])
    pair = Pair(lambda: torchvision.datasets.VOCSegmentation(tmp_path, transforms=steps), "reads", engine="compiled")
    pair.epochs()
    assert pair.ours.readers.job.reuse.reuser.table.puts == 2 * COUNT and "warp" in pair.findings.swaps
