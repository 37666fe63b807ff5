import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from speedtune import InputError
from speedtune.engines.python import run_reference
from speedtune.engines.registry import get_engine
from speedtune.pipeline.default import DefaultPipeline
from speedtune.pipeline.reading import read_pipeline
from speedtune.system.seeding import seeded
from speedtune.testing.engines import KNOWN, SIZES
from speedtune.testing.engines import as_floats as tail
from speedtune.testing.engines import smooth as pictures

MEAN, STD = [0.5, 0.4, 0.3], [0.25] * 3


@pytest.fixture(params=["compiled", "numpy"])
def engine(request):
    return get_engine(request.param)


def compare(engine, steps, T, sizes):
    """The pipeline, and its largest mean difference from the user's own objects."""
    pipeline, images = read_pipeline(T.Compose(steps), "pil"), pictures(sizes)
    given, _ = engine.run(pipeline, images, 5, finish=True)
    expected = default_collate(run_reference(pipeline, list(map(Image.fromarray, images)), 5))
    assert (given.shape, given.dtype) == (expected.shape, expected.dtype)
    deferred, to_float = engine.run(pipeline, images, 5, finish=False)
    assert torch.equal(engine.to_float(deferred, to_float) if to_float else deferred, given)
    return pipeline, (given.float() - expected.float()).abs().flatten(1).mean(1).max().item()


@pytest.mark.parametrize("name", KNOWN)
def test_v1_and_v2_are_the_same_workload(name):
    identities = [read_pipeline(T.Compose([*KNOWN[name](T), *tail(T)]), "pil").identity() for T in (v1, v2)]
    assert identities[0] == identities[1]


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
def test_geometry_after_to_tensor_is_known_where_it_commutes(engine, T):
    steps = [*tail(T), T.RandomCrop(30, 2), T.Normalize(MEAN, STD), T.Resize(20), T.RandomHorizontalFlip()]
    pipeline, difference = compare(engine, steps, T, SIZES["small"])
    assert pipeline.unknown == []
    assert difference * 0.25 * 255 < 0.5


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
def test_an_unknown_step_is_named_and_the_steps_around_it_stay_known(engine, T, name):
    pipeline, difference = compare(engine, UNKNOWN[name](T), T, SIZES["mixed"])
    assert pipeline.unknown == [name]
    assert difference * 255 < 0.5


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
def test_an_unknown_step_gets_the_type_that_it_would_have_had(engine, before, kind, dtype):
    seen = []

    def spy(image):
        seen.append((type(image), getattr(image, "dtype", None)))
        return torch.zeros(1)

    engine.run(read_pipeline(v1.Compose([v1.CenterCrop(8), *before, spy]), "pil"), pictures([(9, 9)]), 0, finish=True)
    assert seen == [(kind, dtype)]


def test_the_reference_really_runs_the_users_objects(engine):
    normalize = v1.Normalize(MEAN, STD)
    pipeline, images = read_pipeline(v1.Compose([v1.ToTensor(), normalize]), "pil"), pictures([(8, 8)])
    normalize.mean = [0, 0, 0]
    expected = run_reference(pipeline, [Image.fromarray(images[0])], 0)[0]
    assert not torch.allclose(engine.run(pipeline, images, 0, finish=True)[0][0], expected, atol=0.1)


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


def test_mistakes_are_named(engine):
    with pytest.raises(InputError, match="larger than an image of 32x32"):
        engine.run(read_pipeline(v1.RandomCrop(40), "pil"), pictures([(32, 32)]), 0, finish=True)
    with pytest.raises(InputError, match="cannot share a batch"):
        engine.run(read_pipeline(v1.ToTensor(), "pil"), pictures([(8, 8), (9, 9)]), 0, finish=True)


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
