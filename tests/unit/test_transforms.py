import random

import numpy as np
import pytest
import torch
from helpers import config_for
from known_steps import KNOWN, SIZES, by_the_kernels, by_torchvision
from known_steps import as_floats as tail
from known_steps import smooth as pictures
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import speedtune
from speedtune.batches.plan import Route
from speedtune.pipeline.default import DefaultPipeline
from speedtune.pipeline.reading import read_pipeline
from speedtune.system.seeding import seeded

MEAN, STD = [0.5, 0.4, 0.3], [0.25] * 3


@pytest.mark.parametrize("name", KNOWN)
def test_v1_and_v2_are_the_same_workload(name):
    identities = [read_pipeline(T.Compose([*KNOWN[name](T), *tail(T)]), "pil").identity() for T in (v1, v2)]
    assert identities[0] == identities[1]


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
def test_geometry_after_to_tensor_is_known_where_it_commutes(T):
    steps = [*tail(T), T.RandomCrop(30, 2), T.Normalize(MEAN, STD), T.Resize(20), T.RandomHorizontalFlip()]
    given, expected = (
        make(T.Compose(steps), pictures(SIZES["small"]), 5)[0] for make in (by_the_kernels, by_torchvision)
    )
    assert (given - torch.stack(expected)).abs().mean() * 0.25 * 255 < 0.5


def both_ways(dataset, **more):
    """Return an epoch from a decoded copy, and one from the user's own loader with the same seeds."""
    configs = config_for("torch", 32, 0, layout="decoded"), config_for("torch", 32, 0, options={"transform": "sample"})
    ours, theirs = (speedtune.make_loader(dataset, config, seed=3, **more) for config in configs)
    with ours, theirs:
        return list(ours), list(theirs), ours.readers


class Subclassed(v1.CenterCrop):
    pass


UNKNOWN = {
    "ColorJitter": lambda T: [T.RandomResizedCrop(20), T.ColorJitter(0.4), T.RandomHorizontalFlip(), *tail(T)],
    "RandAugment": lambda T: [T.RandomCrop(24), T.RandAugment(), *tail(T), T.Normalize(MEAN, STD)],
    "RandomErasing": lambda T: [T.RandomCrop(24), *tail(T), T.RandomErasing(1)],
    "Grayscale": lambda T: [T.Grayscale(), T.RandomCrop(24), *tail(T), T.Normalize([0.5], [0.5])],
    "lambda": lambda T: [T.CenterCrop(20), lambda image: np.array(image), *tail(T)],
    "Subclassed": lambda T: [Subclassed(20), *tail(T)],
    "Resize": lambda T: [T.Resize((20, 20), T.InterpolationMode.NEAREST), *tail(T)],
    "RandomCrop": lambda T: [*tail(T), T.Normalize(MEAN, STD), T.RandomCrop(30, 4)],
}


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_with_an_unknown_step_the_users_transform_runs_on_the_fast_path(numbered, T, name):
    ours, theirs, readers = both_ways(ImageFolder(numbered, T.Compose(UNKNOWN[name](T))))
    assert (readers.job.pipeline.unknown, readers.plan.route) == ([name], Route.STEPS)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert readers.counts["to_tensor"] or name == "lambda"


def darker(original):
    return lambda *arguments, **keywords: original(*arguments, **keywords).point(lambda level: level // 2)


def with_a_hook(patch, step):
    step.register_forward_hook(lambda module, given, image: image.rotate(90))


PATCHES = {
    "class": lambda patch, step: patch.setattr(v1.CenterCrop, "forward", darker(v1.CenterCrop.forward)),
    "instance": lambda patch, step: patch.setattr(step, "forward", darker(step.forward)),
    "function": lambda patch, step: patch.setattr(v1.functional, "center_crop", darker(v1.functional.center_crop)),
    "Pillow": lambda patch, step: patch.setattr(Image.Image, "crop", darker(Image.Image.crop)),
    "hook": with_a_hook,
}


@pytest.mark.parametrize("patched", PATCHES)
def test_a_patched_step_is_the_users_code(numbered, monkeypatch, patched):
    dataset = ImageFolder(numbered, v1.Compose([step := v1.CenterCrop(20), v1.ToTensor()]))
    before, _, readers = both_ways(dataset, shuffle=False)
    assert readers.plan.route is Route.KERNELS
    PATCHES[patched](monkeypatch, step)
    after, _, readers = both_ways(dataset, shuffle=False)
    assert torch.equal(after[0][0], torch.stack([dataset[index][0] for index in range(32)]))
    assert not torch.equal(after[0][0], before[0][0])


@pytest.mark.parametrize(
    ("before", "kind", "dtype"),
    [
        ([], Image.Image, None),
        ([v1.PILToTensor()], torch.Tensor, torch.uint8),
        ([v2.ToImage()], tv_tensors.Image, torch.uint8),
        ([v1.ToTensor()], torch.Tensor, torch.float32),
        (tail(v2), tv_tensors.Image, torch.float32),
    ],
)
def test_an_unknown_step_gets_the_type_that_it_would_have_had(numbered, before, kind, dtype):
    seen = []

    def spy(image):
        seen.append((type(image), getattr(image, "dtype", None)))
        return torch.zeros(1)

    both_ways(ImageFolder(numbered, v1.Compose([v1.CenterCrop(8), *before, spy])))
    assert set(seen) == {(kind, dtype)}


@pytest.mark.parametrize(
    ("steps", "once"),
    [
        ([v1.Resize(64), v1.CenterCrop(56)], 2),
        ([v1.Resize(64), v1.RandomCrop(56), v1.Resize(8)], 1),
        ([v1.RandomResizedCrop(16)], 0),
        ([v1.RandomHorizontalFlip(), v1.Resize(16)], 0),
        ([v1.CenterCrop(90), v1.Resize(224)], 1),
        ([v1.ColorJitter(1), v1.Resize(16)], 0),
    ],
)
def test_only_leading_fixed_steps_that_shrink_are_applied_once(steps, once):
    assert len(read_pipeline(v1.Compose(steps), "pil").split(np.array([[100, 120]]))[0].ops) == once


def test_seeding_repeats_differs_by_generator_and_restores():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with seeded(1):
        first = draw()
        with seeded(2):
            other = draw()
        second = draw()
    with seeded(1):
        assert (draw(), draw()) == (first, second)
    assert len({*first, *other}) == 6


@pytest.mark.parametrize("crop", [{}, {"crop": 224}, {"crop": 32, "padding": 4}])
@pytest.mark.parametrize(
    "rest", [{}, {"flip": True, "mean_and_std": ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.26))}]
)
def test_a_usual_pipeline_describes_itself_as_torchvisions_is_read(crop, rest):
    usual = DefaultPipeline(**crop, **rest)
    assert usual.pipeline.identity() == read_pipeline(usual.build(), "pil").identity()
