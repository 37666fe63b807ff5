"""Compiled draws take torch's own numbers, and leave its generator where torch would."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import FULL_MATRIX
from observing import generators, plainly
from oracle import assert_same_calls, scene
from torchvision import transforms as T
from torchvision.transforms import v2

pytestmark = pytest.mark.usefixtures("kernels")
IMAGES = [scene(np.random.default_rng(0), *size) for size in ((32, 32), (47, 32), (32, 90), (96, 33))]
IMAGES.append(IMAGES[1].convert("L"))
for image in IMAGES:
    image.info["source"] = "a test"

DRAWS = [
    *(version.RandomResizedCrop(8, scale) for version in (T, v2) for scale in ((0.08, 1), (0.95, 1))),
    T.RandomResizedCrop(8, ratio=(0.1, 0.2)),
    T.RandomCrop(30),
    T.RandomHorizontalFlip(0.3),
    T.RandomVerticalFlip(),
    T.RandomGrayscale(0.4),
    T.RandomApply([T.RandomRotation((-10, 50))], 0.6),
    T.ColorJitter(0.4, 0, (0.2, 3), 0.1),
    T.GaussianBlur(3),
    *(T.AutoAugment(policy) for policy in T.AutoAugmentPolicy),
    T.RandAugment(),
    T.TrivialAugmentWide(),
]
IN_A_COMPOSE = [
    version.Compose([step])
    for version in (T, v2)
    for step in (
        *(version.RandomCrop(32, padding, fill=fill) for padding, fill in ((None, 0), (4, 0), ((0, 3), 128))),
        version.RandomCrop((20, 34), (1, 2, 3, 4), pad_if_needed=True),
        version.RandomHorizontalFlip(0.7),
        version.RandomVerticalFlip(),
    )
]


def applied(step, rounds=400 if FULL_MATRIX else 30):
    seen = []
    for image in IMAGES * rounds:
        result = step(image)
        seen.append((plainly(result), result is image, torch.randn(3).tolist()))
    return seen, generators()


@pytest.mark.parametrize("step", DRAWS, ids=lambda step: type(step).__name__)
def test_a_transform_draws_torchs_numbers(step):
    assert_same_calls(lambda: applied(step), "draws", rounds=1)


@pytest.mark.parametrize("step", IN_A_COMPOSE, ids=lambda step: type(step.transforms[0]).__name__)
def test_a_crop_or_flip_in_a_compose_draws_torchs_numbers(step):
    assert_same_calls(lambda: applied(step), "crop_flip", rounds=1)


def test_a_new_seed_and_a_restored_state_are_followed():
    def calls():
        state, first = torch.get_rng_state(), applied(DRAWS[0], 2)
        torch.set_rng_state(state)
        again = applied(DRAWS[0], 2)
        torch.manual_seed(2**40 + 3)
        return first, again, applied(DRAWS[0], 2)

    assert_same_calls(calls, "draws", rounds=1)


def test_a_patched_draw_a_hook_and_a_subclass_are_the_users_code():
    class Centred(T.RandomCrop):
        get_params = staticmethod(lambda image, size: (1, 1, *size))

    def calls():
        seen, flip = [], T.RandomHorizontalFlip()
        flip.register_forward_hook(lambda *arguments: seen.append(plainly(arguments[2])))
        with mock.patch.object(torch, "rand", lambda *_: torch.zeros(1)):
            seen.append(applied(T.Compose([T.RandomVerticalFlip()]), 2))
        return seen, applied(T.Compose([Centred(20), flip]), 2)

    assert "crop_flip" not in assert_same_calls(calls, "transpose", rounds=1)


def test_another_default_dtype_is_left_to_torch():
    torch.set_default_dtype(torch.float64)
    try:
        counts = assert_same_calls(lambda: applied(T.Compose([DRAWS[0], T.ToTensor()]), 2), "resize", rounds=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not counts.keys() & {"draws", "to_tensor"}


def test_a_step_that_warns_about_its_caller_names_torchvision():
    def old(image):
        warnings.warn("an old step", stacklevel=2)
        return image

    def calls():
        with pytest.warns(UserWarning, match="an old step") as warned:
            T.Compose([old, T.ToTensor()])(IMAGES[0])
        return warned[0].filename

    assert_same_calls(calls, "to_tensor", rounds=1)
