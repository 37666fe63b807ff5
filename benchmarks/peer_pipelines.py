"""The recipes' augmentations, written for other engines. Each takes decoded pixels, and gives a normalised batch.

Albumentations has no policies, so those are choices among its own ops, with the same kinds and about the same strength.
"""

from collections.abc import Callable, Sequence
from typing import Any

import albumentations as A
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from common import MEAN, STD
from torchvision import tv_tensors
from torchvision.transforms import v2

Batcher = Callable[[Sequence[np.ndarray], Sequence[np.ndarray] | None], Any]
"""Is given images, and their masks if there are any."""


def _views(name: str) -> int:
    return 2 if name == "two_views" else 1


def torchvision_v2(name: str, batch_size: int) -> Batcher:
    flip, bicubic = v2.RandomHorizontalFlip(), v2.InterpolationMode.BICUBIC
    steps, erasing = {
        "imagenet_basic": ([v2.RandomResizedCrop(224), flip], None),
        "trivial_augment_mixup": ([v2.RandomResizedCrop(176), flip, v2.TrivialAugmentWide()], v2.RandomErasing(0.1)),
        "timm_rand_augment": (
            # timm applies each of its two ops half of the time.
            [v2.RandomResizedCrop(224, interpolation=bicubic), flip, v2.RandAugment(1, 27, interpolation="bilinear")],
            v2.RandomErasing(0.25, value="random", inplace=True),
        ),
        "two_views": (
            [
                v2.RandomResizedCrop(160, scale=(0.2, 1)),
                flip,
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(15)], 0.5),
            ],
            None,
        ),
        "cifar_auto_augment": (
            [v2.RandomCrop(32, padding=4), flip, v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)],
            v2.RandomErasing(inplace=True),
        ),
        "csv_pillow": ([flip, v2.RandomRotation(15), v2.ColorJitter(0.2, 0.2, 0.2)], None),
        "albumentations_masks": (
            [
                flip,
                v2.RandomApply([v2.RandomAffine(15, scale=(0.9, 1.1), interpolation="bilinear")]),
                v2.RandomApply([v2.ColorJitter(0.2, 0.2)]),
            ],
            None,
        ),
    }[name]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    transform = v2.Compose([*steps, *floats, *filter(None, [erasing])])

    def batch(images: Sequence[np.ndarray], masks: Sequence[np.ndarray] | None) -> Any:
        tensors = [torch.from_numpy(image).permute(2, 0, 1) for image in images]
        if masks is None:
            return [torch.stack(list(map(transform, tensors))) for _ in range(_views(name))]
        made, moved = zip(*map(transform, tensors, map(tv_tensors.Mask, masks)), strict=True)
        return torch.stack(made), torch.stack(moved).long()

    return batch


def _policy(strength: float, interpolation: int, p: float) -> Any:
    def affine(**motion: Any) -> Any:
        return A.Affine(**motion, interpolation=interpolation, p=1)

    def jitter(**only: float) -> Any:
        return A.ColorJitter(**{"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0} | only, p=1)

    around = (-strength, strength)
    moves = [affine(shear={axis: (-17, 17)}) for axis in "xy"] + [affine(rotate=(-30, 30))]
    moves += [affine(translate_percent={axis: (-0.4, 0.4)}) for axis in "xy"]
    colours = [A.RandomBrightnessContrast(*limits, p=1) for limits in [(around, (0, 0)), ((0, 0), around)]]
    colours += [jitter(saturation=strength), A.Sharpen(p=1), A.Posterize((4, 7), p=1), A.Solarize(p=1)]
    return A.OneOf([*moves, *colours, A.AutoContrast(p=1), A.Equalize(p=1), A.NoOp()], p=p)


def albumentations(name: str, batch_size: int) -> Batcher:
    flip, nearest = A.HorizontalFlip(), cv2.INTER_NEAREST
    steps = {
        "imagenet_basic": [A.RandomResizedCrop((224, 224)), flip],
        "trivial_augment_mixup": [A.RandomResizedCrop((176, 176)), flip, _policy(0.99, nearest, 1), A.Erasing(p=0.1)],
        "timm_rand_augment": [
            A.RandomResizedCrop((224, 224), interpolation=cv2.INTER_CUBIC),
            flip,
            *(_policy(0.8, cv2.INTER_CUBIC, 0.5) for _ in range(2)),
            A.Erasing(fill="random", p=0.25),
        ],
        "two_views": [
            A.RandomResizedCrop((160, 160), scale=(0.2, 1)),
            flip,
            A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((15, 15), (0.1, 2), p=0.5),
        ],
        "cifar_auto_augment": [
            A.Pad(4),
            A.RandomCrop(32, 32),
            flip,
            *(_policy(0.5, nearest, 0.55) for _ in range(2)),
            A.Erasing(),
        ],
        "csv_pillow": [flip, A.Rotate(15, nearest, p=1), A.ColorJitter(0.2, 0.2, 0.2, 0, p=1)],
        "albumentations_masks": [flip, A.Affine((0.9, 1.1), rotate=(-15, 15), p=0.5), A.RandomBrightnessContrast()],
    }[name]
    transform = A.Compose([*steps, A.Normalize(), ToTensorV2()])

    def batch(images: Sequence[np.ndarray], masks: Sequence[np.ndarray] | None) -> Any:
        if masks is None:
            return [torch.stack([transform(image=each)["image"] for each in images]) for _ in range(_views(name))]
        made = [transform(image=image, mask=mask) for image, mask in zip(images, masks, strict=True)]
        return torch.stack([each["image"] for each in made]), torch.stack([each["mask"] for each in made]).long()

    return batch


def dali(name: str, batch_size: int) -> Batcher:
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug import auto_augment, rand_augment, trivial_augment

    def between(low: float, high: float) -> Any:
        return fn.random.uniform(range=(low, high))

    def sometimes(p: float) -> Any:
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    def jitter(images: Any, amount: float, hue: float = 0) -> Any:
        factors = {each: between(1 - amount, 1 + amount) for each in ("brightness", "contrast", "saturation")}
        return fn.color_twist(images, **factors, **({"hue": between(-360 * hue, 360 * hue)} if hue else {}))

    def erased(images: Any, p: float) -> Any:
        box = {
            "anchor": fn.random.uniform(range=(0, 0.6), shape=2),
            "shape": fn.random.uniform(range=(0.2, 0.6), shape=2),
        }
        if sometimes(p):
            images = fn.erase(images, **box, normalized=True, axis_names="HW")
        return images

    def augmented(images: Any) -> Any:
        if name == "imagenet_basic":
            return fn.random_resized_crop(images, size=224)
        if name == "trivial_augment_mixup":
            return erased(trivial_augment.trivial_augment_wide(fn.random_resized_crop(images, size=176)), 0.1)
        if name == "timm_rand_augment":
            images = fn.random_resized_crop(images, size=224, interp_type=types.INTERP_CUBIC)
            return erased(rand_augment.rand_augment(images, 1, 27, shape=[224, 224]), 0.25)
        if name == "cifar_auto_augment":
            corner = fn.random.uniform(values=list(range(-4, 5)), shape=2, dtype=types.INT32)
            images = fn.slice(images, start=corner, shape=(32, 32), axes=(0, 1), out_of_bounds_policy="pad")
            return erased(auto_augment.auto_augment(images, "reduced_cifar10", shape=[32, 32]), 0.5)
        if name == "csv_pillow":
            turned = fn.rotate(
                images, angle=between(-15, 15), keep_size=True, fill_value=0, interp_type=types.INTERP_NN
            )
            return jitter(turned, 0.2)
        images = fn.random_resized_crop(images, size=160, random_area=(0.2, 1))
        if sometimes(0.8):
            images = jitter(images, 0.4, 0.1)
        if sometimes(0.2):
            images = fn.saturation(images, saturation=0)
        if sometimes(0.5):
            images = fn.gaussian_blur(images, sigma=between(0.1, 2), window_size=15)
        return images

    def finished(images: Any, mirror: Any) -> Any:
        return fn.crop_mirror_normalize(images, mean=np.multiply(MEAN, 255), std=np.multiply(STD, 255), mirror=mirror)

    alone = {
        "num_threads": 1,
        "device_id": None,
        "prefetch_queue_depth": 1,
        "exec_async": False,
        "exec_pipelined": False,
    }

    @pipeline_def(batch_size=batch_size, enable_conditionals=True, **alone)
    def graph() -> Any:
        images = fn.external_source(name="images", layout="HWC", no_copy=True)
        if name != "albumentations_masks":
            return tuple(finished(augmented(images), fn.random.coin_flip()) for _ in range(_views(name)))
        masks, mirror = fn.external_source(name="masks", layout="HWC", no_copy=True), fn.random.coin_flip()
        if sometimes(0.5):
            turn = fn.transforms.rotation(angle=between(-15, 15), center=(128, 128))
            matrix = fn.transforms.scale(turn, scale=fn.random.uniform(range=(0.9, 1.1), shape=2), center=(128, 128))
            images = fn.warp_affine(images, matrix, fill_value=0)
            masks = fn.warp_affine(masks, matrix, fill_value=0, interp_type=types.INTERP_NN)
        if sometimes(0.5):
            images = fn.brightness_contrast(images, brightness=between(0.8, 1.2), contrast=between(0.8, 1.2))
        return finished(images, mirror), fn.cast(fn.flip(masks, horizontal=mirror), dtype=types.INT64)

    pipeline = graph()

    def batch(images: Sequence[np.ndarray], masks: Sequence[np.ndarray] | None) -> Any:
        more = {} if masks is None else {"masks": [mask[..., None] for mask in masks]}
        return [torch.from_numpy(output.as_array()) for output in pipeline.run(images=list(images), **more)]

    return batch


PEERS = {"Albumentations": albumentations, "DALI": dali, "torchvision v2": torchvision_v2}
