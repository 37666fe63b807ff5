"""Detection and segmentation on the fast path: tv_tensors, samples of many sizes, padding, and COCO's masks."""

import numpy as np
import pytest
import torch
from observing import attempt, epochs
from oracle import assert_same, assert_same_calls, scene
from PIL import Image
from pycocotools import mask as coco_masks
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

pytestmark = pytest.mark.usefixtures("kernels")
GREY = {tv_tensors.Mask: 0, "others": (123, 117, 104)}
AS_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
PRESETS = {
    "ssd": [v2.RandomPhotometricDistort(), v2.RandomZoomOut(GREY), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()],
    "multiscale": [v2.RandomShortestSize([40, 56], 90), v2.RandomHorizontalFlip()],
    "jitter": [v2.ScaleJitter((48, 48)), v2.RandomCrop(48, pad_if_needed=True, fill=GREY), v2.RandomVerticalFlip()],
}


def target_of(image, count):
    corners = torch.rand(count, 2, 2).sort(1).values.flatten(1) * torch.tensor(image.size * 2)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
    masks = tv_tensors.Mask(torch.randint(2, (count, *image.size[::-1]), dtype=torch.uint8))
    return {"boxes": boxes, "labels": torch.arange(count), "masks": masks}


class Scenes:
    def __init__(self, photos, steps):
        self.paths, self.transform = sorted(photos.glob("*/*"))[:18], v2.Compose(steps)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image, target_of(image, 1 + index % 4))


def padded(samples):
    images, targets = zip(*samples, strict=True)
    batch = torch.zeros(len(images), 3, *(max(image.shape[axis] for image in images) for axis in (1, 2)))
    for place, image in zip(batch, images, strict=True):
        place[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch, targets


@pytest.mark.slow
@pytest.mark.parametrize("collate, ending", [(list, []), (padded, [v2.SanitizeBoundingBoxes(), v2.ToPureTensor()])])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_detection_preset(preset, collate, ending, photos):
    def job():
        dataset = Scenes(photos, PRESETS[preset] + AS_FLOATS + ending)
        loader = DataLoader(dataset, 3, True, num_workers=2, collate_fn=collate)
        return epochs(loader), [vars(target["boxes"]) for _, target in next(iter(loader))] if not ending else None

    assert_same(job, "decode", "to_tensor", "handover", *["iou_crop", "permute"] * (preset == "ssd"))


@pytest.mark.parametrize("options", [{}, {"min_scale": 0.05, "sampler_options": [0.1, 0.9, 1.0], "trials": 5}])
def test_the_iou_crop_takes_torchvisions_draws(options):
    def calls():
        image, crop = scene(np.random.default_rng(0), 61, 43), v2.RandomIoUCrop(**options)
        return [attempt(crop.make_params, [image, target_of(image, number % 5)["boxes"]]) for number in range(300)]

    assert_same_calls(calls, "iou_crop", rounds=1)


def test_run_length_masks_decode_to_the_same_arrays():
    rng = np.random.default_rng(0)
    polygons = [rng.uniform(-20, 320, 2 * corners).tolist() for corners in (3, 3, 4, 6)]
    codes = coco_masks.frPyObjects(polygons, 300, 200)
    codes += coco_masks.encode(np.asfortranarray(np.zeros((300, 200, 2), np.uint8) + np.uint8([0, 1])))
    as_text = {**codes[0], "counts": codes[0]["counts"].decode()}
    given = [codes, *codes, coco_masks.merge(codes[:2]), as_text, [as_text], {"size": [3, 3]}]
    assert_same_calls(lambda: [attempt(coco_masks.decode, each) for each in given], "masks", rounds=1)
