"""The steps that run on a whole batch, and ways to make one both with the kernels and with torchvision."""

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1

from speedtune.engines import kit
from speedtune.engines.draws import Draws
from speedtune.pipeline.reading import read_pipeline
from speedtune.pipeline.rendering import render, sizes_of
from speedtune.samples.transfer import new_tensor
from speedtune.sources.arrays import as_form
from speedtune.system.seeding import seeded, torch_generator

KNOWN = {
    "resize": lambda T: [T.Resize((20, 30))],
    "enlarge": lambda T: [T.Resize((150, 140), T.InterpolationMode.BICUBIC)],
    "short side": lambda T: [T.Resize(24), T.CenterCrop(21)],
    "max size": lambda T: [T.Resize(30, max_size=33), T.CenterCrop((37, 18))],
    "pad and crop": lambda T: [T.RandomCrop(28, 4), T.RandomHorizontalFlip()],
    "flip of whole words": lambda T: [T.RandomCrop(24), T.RandomHorizontalFlip()],
    "uneven padding": lambda T: [T.RandomCrop((30, 25), (1, 2, 3, 4), fill=(1, 100, 200))],
    "pad if needed": lambda T: [T.RandomCrop(64, (3, 1), pad_if_needed=True, fill=7)],
    "reflect": lambda T: [T.RandomCrop(30, 5, padding_mode="reflect")],
    "edge": lambda T: [T.Pad((2, 6), padding_mode="edge"), T.RandomCrop(33)],
    "symmetric": lambda T: [T.Pad(4, padding_mode="symmetric"), T.RandomCrop(38)],
    "resized crop": lambda T: [T.RandomResizedCrop(24), T.RandomVerticalFlip(0.7)],
    "no crop fits": lambda T: [T.RandomResizedCrop(24, scale=(0.95, 1), ratio=(3, 4))],
    "flip first": lambda T: [T.RandomHorizontalFlip(), T.Compose([T.Resize(40), T.RandomResizedCrop(16)])],
}
"""Each op, from torchvision's v1 or v2."""
SIZES = {"small": [(32, 32)] * 9, "mixed": [(32, 47), (120, 33), (65, 64), (200, 310), (31, 31)]}


def as_floats(T):
    return [T.ToTensor()] if T is v1 else [T.ToImage(), T.ToDtype(torch.float32, scale=True)]


def smooth(sizes):
    rng = np.random.default_rng(0)
    coarse = [Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)) for _ in sizes]
    return [np.asarray(image.resize(size[::-1])) for image, size in zip(coarse, sizes, strict=True)]


def random_step(rng, channels):
    size, padding = rng.integers(1, 70, 2).tolist(), rng.integers(0, 20, 4).tolist()
    border = {"padding_mode": rng.choice(["constant", "edge", "reflect", "symmetric"]).item()}
    border["fill"] = tuple(rng.integers(0, 256, channels).tolist())
    steps = [
        v1.RandomHorizontalFlip(),
        v1.RandomVerticalFlip(),
        v1.CenterCrop(size),
        v1.Pad(padding, **border),
        v1.RandomCrop(size, padding, pad_if_needed=True, fill=border["fill"]),
        v1.Resize(size),
        v1.RandomResizedCrop(size),
    ]
    return steps[rng.integers(len(steps))]


def by_the_kernels(transform, images, seed, *, stack=True, floats=True):
    pipeline, generator = read_pipeline(transform, "pil"), torch_generator(seed)
    assert pipeline.unknown == []
    program = pipeline.first.program(sizes_of(images), Draws(kit.load(), generator))
    table = pipeline.first.table(images[0].shape[2]) if floats else None
    return render(kit.load(), images, program, table, new_tensor, stack), generator.get_state()


def by_torchvision(transform, images, seed):
    with seeded(seed):
        return [transform(as_form(image, "pil")) for image in images], torch.get_rng_state()


def assert_as_torchvision(transform, images, seed):
    """Every value is equal, and so is the state in which the generator is left."""
    (ours, state), (theirs, their_state) = (
        by_the_kernels(transform, images, seed, stack=False),
        by_torchvision(transform, images, seed),
    )
    for one, other in zip(ours, theirs, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), transform
        assert torch.equal(one, other), transform
    assert torch.equal(state, their_state), transform
