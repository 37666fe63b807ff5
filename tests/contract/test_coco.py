import json
import re

import pytest
import torch
import torchvision
from helpers import LIBRARIES, config_for, studies
from samples import coco_content, write_coco
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import speedtune
from speedtune import InputError, UnsupportedError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources import coco as coco_module
from speedtune.sources.resolve import Opener, open_source

FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "my données")


def samples_of(data, config=None, **keywords):
    with make_loader(data, config or config_for("torch", 2, 0), **{"shuffle": False, **keywords}) as loader:
        batches = list(loader)
    assert {type(part) for batch in batches for part in batch} == {list}
    return [sample for batch in batches for sample in zip(*batch, strict=True)]


def boxes_of(data, **keywords):
    samples = samples_of(data, transform=T.ToTensor(), **keywords)
    return [(target["image_id"], target["labels"].tolist(), target["boxes"].tolist()) for _, target in samples]


def assert_boxes_are_on_the_white(samples):
    for image, target in samples:
        assert (type(image), image.dtype, type(target["boxes"])) == (torch.Tensor, torch.float32, torch.Tensor)
        assert (target["boxes"].dtype, target["labels"].dtype) == (torch.float32, torch.int64)
        assert target["boxes"].shape == (len(target["labels"]), 4)
        rows, columns = torch.where(image[0] > 0.5 * image.max().clamp(min=0.5))
        if target["image_id"] != 894 and len(rows) > 60:
            white = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
            torch.testing.assert_close(target["boxes"], white[None], rtol=0, atol=1.5)
    assert any(len(target["boxes"]) for _, target in samples)


def test_bad_boxes_follow_the_rule_and_are_counted(tmp_path):
    content = coco_content()
    extra = [{"image_id": 899, "category_id": 90, "bbox": [n % 50 - 2, 1, 9, 9]} for n in range(150)]
    content["annotations"] += [*extra, {"image_id": 5, "category_id": 1, "bbox": [1, 1, 5, 5]}]
    path = write_coco(tmp_path, content)
    found = boxes_of(path)
    assert found[0] == (894, [], [])
    assert found[-1] == (900, [1], [[4, 8, 24, 24]])
    assert (len(found[-2][1]), found[-2][2][1]) == (151, [0, 1, 7, 10])
    (note,) = open_source(path, Cache()).notes
    assert re.search(r"160 annotations: 1 .* crowds, 2 .* no area .*, 1 .* no listed image, 6 clipped", note)


@pytest.mark.parametrize("library", LIBRARIES)
def test_boxes_follow_resize_and_flip_in_every_library(coco, library):
    steps = [T.Resize((64, 80)), T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.ToTensor()]
    samples = samples_of(coco, config_for(library, 4, layout="decoded"), transform=T.Compose(steps), shuffle=True)
    assert sorted(target["image_id"] for _, target in samples) == list(range(894, 901))
    assert_boxes_are_on_the_white(samples)
    if library == "dali":
        with pytest.raises(UnsupportedError, match="images of one size"):
            samples_of(coco, config_for(library))
    else:
        assert_boxes_are_on_the_white(samples_of(coco, config_for(library, layout="encoded")))


def mirror(image, target):
    return v2.functional.hflip(image), {**target, "boxes": v2.functional.hflip(target["boxes"])}


@pytest.mark.parametrize("config", [{"options": {"transform": "sample"}}, {"layout": "decoded"}])
@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(60, max_size=80), v2.RandomHorizontalFlip(), *FLOAT],
        [T.RandomCrop(44, (9, 1, 2, 7)), T.Pad((3, 5)), T.CenterCrop(50), T.ToTensor()],
        [T.RandomResizedCrop(64, (0.5, 1)), T.ToTensor()],
        [T.Resize(40), T.ColorJitter(0.1), T.RandomApply([T.RandomVerticalFlip(1), T.Grayscale(3)]), T.ToTensor()],
        [v2.ToImage(), v2.RandomZoomOut(side_range=(1, 2)), v2.SanitizeBoundingBoxes(), *FLOAT],
        [mirror, lambda image: image, T.ToTensor()],
    ],
)
def test_boxes_follow_v1_v2_and_the_users_own_steps(coco, steps, config):
    assert_boxes_are_on_the_white(
        samples_of(coco, config_for("torch", 2, 0, **config), transform=T.Compose(steps), seed=0)
    )


@pytest.mark.parametrize(("step", "message"), [(T.RandAugment(), "cannot follow"), (lambda x: x.reduce(2), "alone")])
def test_a_step_that_would_leave_boxes_behind_is_refused(coco, step, message):
    with pytest.raises(InputError, match=message):
        samples_of(coco, transform=T.Compose([step, T.ToTensor()]))


def test_classes_keep_their_numbers_and_only_their_boxes(tmp_path):
    content = coco_content()
    content["annotations"].append({"image_id": 899, "category_id": 1, "bbox": [1, 1, 5, 5]})
    found = boxes_of(write_coco(tmp_path, content), classes="Dog, tooth brush")
    assert [(image, labels) for image, labels, _ in found] == [(895, [90]), (896, [18]), (898, [90]), (899, [18])]


def test_torchvisions_coco_detection(coco):
    def dataset(**keywords):
        return CocoDetection(coco.parent / "images", coco, **keywords)

    edited = dataset()
    edited.ids = [900, 894, 897]
    assert boxes_of(Subset(edited, [2, 0])) == [boxes_of(coco)[place] for place in (3, 6)]
    flip = v2.Compose([v2.RandomHorizontalFlip(1), *FLOAT])
    for each in (dataset(transform=flip), dataset(transforms=flip)):
        assert_boxes_are_on_the_white(samples_of(each, config_for("webdataset")))
    # Where the user's own code takes the annotations, they stay as torchvision gives them.
    own = DataLoader(
        dataset(transform=T.ToTensor()), 2, collate_fn=lambda pairs: [list(p) for p in zip(*pairs, strict=True)]
    )
    assert samples_of(own)[1][1] == own.dataset[1][1]
    wrapped = Subset(wrap_dataset_for_transforms_v2(dataset(transforms=flip)), [1, 2])
    torch.testing.assert_close(samples_of(wrapped), list(wrapped))


def test_images_are_found_beside_the_file_or_named(tmp_path):
    path = write_coco(tmp_path, images="val2017", name="annotations/instances_val2017.json")
    assert len(boxes_of(path)) == 7
    write_coco(tmp_path)
    with pytest.raises(InputError, match=r"val2017 and .*images\. Choose one folder with --images"):
        boxes_of(path)
    (tmp_path / "images" / "3.png").unlink()
    with pytest.raises(InputError, match=r"3\.png: No such file"):
        boxes_of(path, data_dir=tmp_path / "images")
    assert boxes_of(path, data_dir=tmp_path / "images", skip_bad=True) == [
        e for e in boxes_of(path, data_dir=tmp_path / "val2017") if e[0] != 897
    ]
    with pytest.raises(InputError, match="are not in"):
        boxes_of(path, data_dir=tmp_path / "annotations")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(", ", ",\r\n").encode(),
        lambda text: re.sub(r'"\w+":', lambda key: key[0].upper(), text).encode(),
        lambda text: re.sub(r"(?<=[ \[])\d+", r'"\g<0>"', text).encode(),
        lambda text: re.sub(r"(?<=[ \[])\d+", r"\g<0>.0", text).encode(),
    ],
)
def test_a_file_as_people_save_it(coco, saved):
    clean = boxes_of(coco)
    coco.write_bytes(saved(coco.read_text()))
    assert boxes_of(coco) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"id": 899', '"id": 900', "two images have the id 900"),
        ('"width": 60', '"width": 60, "Width": 61', "width is given twice"),
        ("[4, 8, 20, 16]", '["4,5", 8, 20, 16]', r"annotations\[0\]: its bbox holds '4,5'"),
        ("[4, 8, 20, 16]", "[4, 8]", "left, top, width, height"),
        ('"category_id": 90', '"category_id": 91', "91, is not among the categories"),
        ('"file_name"', '"file"', r"images\[0\]: it has no file_name"),
        ('"categories"', '"licenses"', "no list of categories"),
        ("}]}", "},]}", "not valid JSON.* line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(coco, old, new, message):
    coco.write_text(coco.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        open_source(coco, Cache())


def test_a_huge_file_is_refused_unread_and_a_large_one_is_parsed_once(coco, monkeypatch):
    monkeypatch.setattr(coco_module, "_WORTH_KEEPING", 0)
    clean = boxes_of(coco)
    with monkeypatch.context() as patched:
        patched.setattr(json, "loads", None)
        assert open_source(coco, Cache()).identity()["boxes"] == sum(len(labels) for _, labels, _ in clean)
    with coco.open("ab") as file:
        file.truncate(5_000_000_000)
    with pytest.raises(InputError, match=r"holds 5\.0 GB, and the limit is 4\.0 GB"):
        open_source(coco, Cache())


@pytest.mark.slow
def test_tuning_searches_small_batches_and_checks_the_boxes(coco):
    transform = T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()])
    with pytest.raises(InputError, match="Try fasterrcnn"):
        speedtune.tune(coco, model="resnet18")
    best = speedtune.tune(coco, transform=transform, libraries="torch,webdataset", num_workers=0, trials=8, cutoff=0.05)
    assert {trial.params["batch_size"] for trial in studies()[0].trials if trial.value} == {1, 2, 4}
    assert best._record.left_out == {}
    assert "crowds" in str(best)


@pytest.mark.slow
def test_a_detector_trains_on_the_batches(coco):
    from speedtune.measure.training import Training

    batch = next(iter(make_loader(coco, config_for("torch", 2, 0), shuffle=False)))  # one image has no box
    assert Training.of("fasterrcnn", None).model == "fasterrcnn"
    model = torchvision.models.get_model(
        "fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None, min_size=64, rpn_post_nms_top_n_train=20
    )
    Training(model).build(open_source(coco, Cache()), "cpu")(batch)
    assert model.roi_heads.box_predictor.cls_score.weight.grad.abs().sum() > 0


def test_a_target_in_the_users_own_form_is_left_alone(coco):
    def centred(image, target):
        return image, {"boxes": torch.tensor([[0.5, 0.5, 0.5, 0.5]]), "class_labels": target["labels"]}

    samples = samples_of(coco, transform=T.Compose([T.ToTensor(), centred]))
    assert {len(target["boxes"]) for _, target in samples} == {1}


def test_an_image_of_another_size_than_declared_is_named(coco):
    coco.write_text(coco.read_text().replace('"width": 60', '"width": 120'))
    with pytest.warns(UserWarning, match=r"another size .* 1 image, such as .*0\.png"):
        boxes_of(coco)


def test_validation_images_are_found_beside_the_tuned_ones(tmp_path):
    train, val = (
        write_coco(tmp_path, images=f"far/{each}", name=f"a/instances_{each}.json") for each in ("train", "val")
    )
    other = Opener.of(train, Cache(), data_dir=tmp_path / "far" / "train").for_other_data(val).open()
    assert other.location == tmp_path / "far" / "val"
