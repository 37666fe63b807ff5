"""Each kernel against its library, on random images and settings. Not one level may differ."""

import random

import numpy as np
import pytest
import torch
from helpers import FULL_MATRIX
from observing import plainly
from oracle import assert_same_calls, scene
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.transforms import functional, v2

from speedtune.engines import kit
from speedtune.fastpath.images import lazy_image, pixels_of
from speedtune.fastpath.scope import current

pytestmark = pytest.mark.usefixtures("kernels")
CASES = 2000 if FULL_MATRIX else 150


def side():
    return random.choice([1, 2, 3, 15, 16, 17, 32, 33, *range(4, 260, 9)])


def colour(image):
    return random.choice([None, 0, tuple(random.randrange(256) for _ in image.mode)])


def box(image):
    left, top = random.randint(-20, image.width), random.randint(-20, image.height)
    return left, top, left + side(), top + side()


def warp(image):
    near = [
        random.choice([0, 0, random.uniform(-1, 1), 0.5]) * scale + (at in (0, 4))
        for at, scale in enumerate([0.6, 0.6, 30] * 2)
    ]
    return image.transform((side(), side()), Image.AFFINE, near, random.choice([0, 2, 3]), fillcolor=colour(image))


def enhance(image):
    kind = random.choice([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness])
    return kind(image).enhance(random.choice([0, 1, random.uniform(0, 2), random.uniform(-1, 5)]))


def levels(image):
    return random.choice(
        [
            ImageOps.autocontrast,
            ImageOps.equalize,
            ImageOps.invert,
            lambda image: ImageOps.solarize(image, random.uniform(-3, 260)),
            lambda image: ImageOps.posterize(image, random.randint(1, 8)),
            lambda image: image.point([random.randrange(256) for _ in range(256 * len(image.mode))]),
        ]
    )(image)


def blur(image):
    sides = [random.randrange(3, 24, 2) for _ in range(2)]
    return random.choice([T, v2]).GaussianBlur(sides, (0.1, 4))(image) if min(image.size) > 12 else image


OPS = {
    "resize": lambda image: image.resize((side(), side()), random.randrange(5)),
    "crop": lambda image: ImageOps.expand(image.crop(box(image)), random.randrange(5), colour(image) or 0),
    "transpose": lambda image: image.transpose(random.randrange(7)),
    "affine": warp,
    "convert": lambda image: image.convert(random.choice(["L", "RGB"])),
    "enhance": enhance,
    "levels": levels,
    "hue": lambda image: functional.adjust_hue(image, random.uniform(-0.5, 0.5)),
    "box_blur": lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.05, 9))),
    "blur": blur,
}


def lazily(image):
    """Some ops leave a large image that is already in memory to Pillow."""
    return lazy_image(pixels_of(current.scope, image, copies=True), {}) if current.scope else image


def images():
    rng = np.random.default_rng(0)
    for number in range(CASES):
        size = side(), side()
        extremes = Image.fromarray(rng.integers(0, 2, (size[1], size[0], 3), np.uint8) * 255)
        image = (scene(rng, *size), extremes, Image.new("RGB", size, (9, 200, 77)))[number % 7 // 3]
        yield lazily(image.convert("L") if number % 5 == 0 else image)


def test_no_feature_differs_from_the_installed_libraries():
    assert kit.available().facts.unequal == []


@pytest.mark.parametrize("feature", OPS)
def test_an_op_equals_its_library(feature):
    counts = assert_same_calls(lambda: [plainly(OPS[feature](image)) for image in images()], rounds=1)
    assert counts[feature] > CASES / 3


def test_chains_of_ops_equal_their_library():
    def chained(image):
        for op in random.choices(list(OPS.values()), k=random.choice([2, 3, 6, 60])):
            image = op(image)
        return plainly(image)

    assert_same_calls(lambda: list(map(chained, images())), *OPS, rounds=1)


@pytest.mark.slow
def test_hue_and_grey_equal_pillows_for_every_colour():
    every = Image.fromarray(np.arange(2**24, dtype=np.uint32).view(np.uint8).reshape(4096, 4096, 4)[..., :3].copy())

    def calls():
        return plainly([functional.adjust_hue(lazily(every), 0.137), lazily(every).convert("L")])

    assert_same_calls(calls, "hue", "convert", rounds=1)


SCALED = v2.ToDtype(torch.float32, scale=True)
TO_TENSORS = [
    [T.ToTensor()],
    [T.ToTensor(), T.Normalize([0.45], [0.226], inplace=True), T.RandomErasing(value="random")],
    [T.PILToTensor()],
    [T.PILToTensor(), T.ConvertImageDtype(torch.float32), T.Normalize(torch.tensor([0.1]), np.array([3.0]))],
    [T.PILToTensor(), T.ConvertImageDtype(torch.float16)],
    [v2.ToImage(), SCALED, v2.Normalize([0.5], [0.5]), v2.RandomErasing(value=0.3)],
    [v2.PILToTensor(), v2.ToDtype(torch.float32), T.Lambda(torch.neg), v2.Normalize([9], [70])],
]


@pytest.mark.parametrize("steps", TO_TENSORS)
def test_tensors_equal_torchvisions_in_bytes_types_and_strides(steps):
    compose = (v2 if "v2" in type(steps[0]).__module__ else T).Compose(steps)
    assert_same_calls(lambda: [plainly(compose(image)) for image in images()], "to_tensor", rounds=1)
