"""A whole batch from compiled draws and kernels equals what torchvision makes of one image after another."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from known_steps import KNOWN, SIZES, as_floats, assert_as_torchvision, by_the_kernels, random_step, smooth
from torchvision import transforms as v1
from torchvision.transforms import v2

from speedtune import InputError
from speedtune.engines import kit
from speedtune.engines.kernels import address_of, readable
from speedtune.pipeline import rendering
from speedtune.pipeline.reading import read_pipeline

AUGMENT = v1.Compose([v1.RandomResizedCrop(24), v1.RandomCrop(24, 3), v1.RandomHorizontalFlip(), v1.ToTensor()])


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("op", KNOWN)
def test_known_steps_give_torchvisions_values_and_draws(T, sizes, op):
    transform = T.Compose([*KNOWN[op](T), *as_floats(T), T.Normalize([0.5, 0.4, 0.3], [0.229, 0.224, 0.225])])
    assert_as_torchvision(transform, images := smooth(SIZES[sizes]), 5)
    levels, table = (
        by_the_kernels(transform, images, 5, floats=False)[0],
        read_pipeline(transform, "pil").first.table(3),
    )
    later = rendering.as_floats(kit.load(), levels, table, torch.empty(levels.shape))
    assert torch.equal(later, by_the_kernels(transform, images, 5)[0])


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("size", [(32, 32), (32, 20), (20, 32)])
def test_a_crop_with_no_room_on_a_side_draws_as_its_version_does(T, size):
    transform = T.Compose([T.RandomCrop(size), T.RandomHorizontalFlip(), T.PILToTensor()])
    for sizes in ([(32, 32)] * 6, [(32, 32), (40, 32), (32, 40)]):
        assert_as_torchvision(transform, smooth(sizes), 1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("ending", [v1.PILToTensor(), v1.ToTensor()], ids=["uint8", "float"])
def test_any_chain_of_steps_on_noise_of_any_size(channels, ending):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        steps = [random_step(rng, channels) for _ in range(rng.integers(5))]
        sizes = rng.integers(1, 70, (3, 2)) if seed % 2 else rng.integers(1, 70, (1, 2)).repeat(3, axis=0)
        images = [rng.integers(0, 256, (*size, channels), np.uint8) for size in sizes]
        assert_as_torchvision(v1.Compose([*steps, ending]), images, seed)


def test_mistakes_are_named():
    with pytest.raises(InputError, match="larger than an image of 32x32"):
        by_the_kernels(v1.RandomCrop(40), smooth([(32, 32)]), 0)
    with pytest.raises(InputError, match="cannot share a batch"):
        by_the_kernels(v1.ToTensor(), smooth([(8, 8), (9, 9)]), 0)


@pytest.mark.parametrize("transform", [v1.PILToTensor(), AUGMENT])
def test_any_strides_are_read_and_the_input_is_left_alone(transform):
    pixels = np.stack(smooth(SIZES["small"]))
    expected, before = by_the_kernels(transform, pixels.copy(), 1)[0], pixels.copy()
    planar = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    for images in (pixels, list(pixels), planar, list(planar), smooth(SIZES["small"])):
        given = by_the_kernels(transform, images, 1)[0]
        assert torch.equal(given, expected)
        given.zero_()
        assert np.array_equal(images, before)


def test_an_image_at_the_end_of_a_page_is_copied_before_the_kernels_read_past_it():
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    assert address_of(readable(page[:300])) == address_of(page)
    assert not np.shares_memory(readable(page[-300:]), page) and not np.shares_memory(readable(page[:-63]), page)


def test_a_seed_decides_a_batch_on_any_thread_and_the_global_generator_is_untouched():
    images, state = smooth(SIZES["mixed"]), torch.get_rng_state()

    def run(seed):
        return by_the_kernels(AUGMENT, images, seed)[0].numpy().tobytes()

    in_turn = list(map(run, range(24)))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(24))) == in_turn
    assert len(set(in_turn)) == 24
    assert torch.equal(torch.get_rng_state(), state)
