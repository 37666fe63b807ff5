"""Test that a library's pixels and random choices are those of the user's own pipeline."""

from functools import partial
from typing import Any, cast

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from speedtune.batches.plan import Route
from speedtune.errors import UnsupportedError
from speedtune.loading.loader import Loader
from speedtune.loading.schedule import Schedule
from speedtune.sources.base import ImageSource, Transform
from speedtune.system.seeding import seeded
from speedtune.testing.contract import Build, Contract, Folder, on_every_route, with_each

_TOLERANCE = 2.0
_STD = 0.25
_NORMALIZE = [T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [_STD] * 3)]
_PIPELINES = {
    "resized-crop": [T.RandomResizedCrop(40), T.RandomHorizontalFlip()],
    "validation": [T.Resize(44), T.CenterCrop(40)],
    "bicubic": [T.Resize((30, 50), T.InterpolationMode.BICUBIC), T.RandomVerticalFlip()],
    "padded": [T.Resize(36, max_size=60), T.RandomCrop(48, (1, 2, 3, 4), pad_if_needed=True, fill=(9, 99, 199))],
    "borders": [
        T.RandomHorizontalFlip(),
        T.CenterCrop(70),
        T.Pad(3, padding_mode="symmetric"),
        T.Pad((2, 5), fill=200),
        T.Resize((41, 37)),
        T.RandomCrop(36, 6, padding_mode="reflect"),
        T.Pad(2, padding_mode="edge"),
    ],
}


def _assert_close(given: torch.Tensor, expected: torch.Tensor, level: float) -> None:
    assert (given.shape, given.dtype) == (expected.shape, expected.dtype)
    gaps = (given.double() - expected.double()).abs().mean(dim=(1, 2, 3)) / level
    assert gaps.mean() <= _TOLERANCE, gaps
    assert gaps.max() <= 3 * _TOLERANCE, gaps


def _assert_as_reference(loader: Loader, level: float) -> None:
    """Compare an unshuffled loader's first epoch with the user's transform under the same seeds."""
    job, expected = loader.readers.job, list[torch.Tensor]()
    source, transform = cast(ImageSource, job.source), cast(Transform, job.transform)
    for task in Schedule(len(source), loader.config.batch_size, False, False, loader.state_dict()["seed"]).tasks(0):
        with seeded(task.seed):
            expected += map(transform, map(source.load, task.indices))
    images, labels = (torch.cat(parts) for parts in zip(*loader, strict=True))
    assert labels.tolist() == source.labels.tolist()
    if loader.readers.plan.route is Route.NATIVE:
        _assert_close(images, torch.stack(expected), level)
    else:
        assert torch.equal(images, torch.stack(expected))


class PixelContract(Contract):
    """The tests that compare a library's images with torchvision's."""

    @on_every_route
    def test_plain_pixels_are_those_of_image_folder(self, build: Build, folder: Folder) -> None:
        dataset = ImageFolder(folder("numbered"), T.Compose([T.Resize(20), T.CenterCrop(16), *_NORMALIZE]))
        images = torch.cat([images for images, _ in build(dataset, shuffle=False)])
        _assert_close(images, torch.stack([image for image, _ in dataset]), 1 / 255 / _STD)

    @on_every_route
    @with_each("pipeline", _PIPELINES)
    def test_awkward_images_come_out_as_in_torchvision(
        self, build: Build, folder: Folder, variant: dict[str, Any], pipeline: str
    ) -> None:
        given = {"transform": T.Compose([*_PIPELINES[pipeline], *_NORMALIZE]), "shuffle": False}
        loader = self.unless_refused("awkward files", variant, lambda: build(folder("awkward"), 5, **given))
        _assert_as_reference(loader or build(folder("numbered"), 32, **given), 1 / 255 / _STD)

    def test_a_pipeline_may_end_in_uint8(self, build: Build, folder: Folder) -> None:
        dataset = ImageFolder(folder("numbered"), v2.Compose([v2.ToImage(), v2.CenterCrop(20)]))
        images = torch.cat([images for images, _ in build(dataset, shuffle=False)])
        _assert_close(images, torch.stack([image for image, _ in dataset]), 1)

    @on_every_route
    def test_one_channel_in_memory(self, build: Build, variant: dict[str, Any]) -> None:
        pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (21, 1, 28, 28), np.uint8))
        transform = v2.Compose([v2.Resize(20), v2.Pad(2), v2.ToDtype(torch.float32, scale=True)])
        served = partial(build, TensorDataset(pixels, torch.arange(21)), transform=transform, shuffle=False)
        if variant["layout"] == "encoded":
            with pytest.raises(UnsupportedError, match="no files to keep encoded"):
                served()
        elif loader := self.unless_refused("pixels in memory", variant, served):
            _assert_close(torch.cat([images for images, _ in loader]), transform(pixels), 1 / 255)

    def test_an_unknown_step_runs_as_the_users_own_or_is_named(
        self, build: Build, folder: Folder, variant: dict[str, Any]
    ) -> None:
        def invert(image: Image.Image) -> Image.Image:
            return image.point(lambda value: 255 - value)

        dataset = ImageFolder(folder("numbered"), T.Compose([T.CenterCrop(24), invert, T.Resize(12), *_NORMALIZE]))
        loader = self.unless_refused("unknown steps", variant, lambda: build(dataset, shuffle=False))
        if loader is None:  # The unknown step must have been the only obstacle.
            dataset.transform.transforms.remove(invert)
            loader = build(dataset, shuffle=False)
        images = torch.cat([images for images, _ in loader])
        _assert_close(images, torch.stack([image for image, _ in dataset]), 1 / 255 / _STD)
