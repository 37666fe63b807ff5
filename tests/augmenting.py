"""Pictures and steps for the tests of the engine's augmentations."""

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from speedtune.engines.deferred.batches import settle
from speedtune.engines.deferred.recording import RecordingEngine
from speedtune.samples.tree import map_leaves
from speedtune.sources.arrays import as_form
from speedtune.system.seeding import seeded

BILINEAR, BICUBIC, NEAREST = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST
VERSIONS = {"v1": v1, "v2": v2}

STEPS = {
    "jitter": lambda T: T.ColorJitter(0.4, (0.2, 1.9), 0.8, 0.3),
    "brightness": lambda T: T.ColorJitter(brightness=0.2),
    "gray": lambda T: T.Grayscale(3),
    "one channel": lambda T: T.Grayscale(),
    "sometimes gray": lambda T: T.RandomGrayscale(0.2),
    "blur": lambda T: T.GaussianBlur((5, 9), (0.3, 2.5)),
    "solarize": lambda T: T.RandomSolarize(99, 0.3),
    "posterize": lambda T: T.RandomPosterize(3),
    "sharpness": lambda T: T.RandomAdjustSharpness(2.5),
    "autocontrast": lambda T: T.RandomAutocontrast(0.8),
    "equalize": lambda T: T.RandomEqualize(),
    "invert": lambda T: T.RandomInvert(0.1),
    "rotation": lambda T: T.RandomRotation((-10, 40), center=(9, 20)),
    "affine": lambda T: T.RandomAffine(20, (0.1, 0.3), (0.7, 1.2), (-5, 9, 0, 20), BILINEAR),
    "perspective": lambda T: T.RandomPerspective(0.6, 0.7),
    "RandAugment": lambda T: T.RandAugment(3, 14),
    "TrivialAugmentWide": lambda T: T.TrivialAugmentWide(interpolation=BILINEAR, fill=[9, 99, 199]),
    "AutoAugment": lambda T: T.AutoAugment(T.AutoAugmentPolicy.CIFAR10),
    "apply": lambda T: T.RandomApply([T.ColorJitter(0.3, hue=0.1), T.RandomHorizontalFlip()], 0.8),
    "choice": lambda T: T.RandomChoice([T.GaussianBlur(3), T.Compose([T.RandomInvert(), T.RandomRotation(9)])], [1, 3]),
    "order": lambda T: T.RandomOrder([T.RandomInvert(1), T.ColorJitter(contrast=0.5), T.RandomVerticalFlip()]),
    "nearest": lambda T: T.RandomResizedCrop(40, interpolation=NEAREST),
}


def picture(seed=0, height=45, width=61, channels=3):
    """Smooth, with noise, in part of the range."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(20, 200, (5, 5, 3), np.uint8)).resize((width, height), Image.BILINEAR)
    return (np.asarray(coarse) + rng.integers(0, 30, (height, width, 3), np.uint8))[:, :, :channels].copy()


def levels(image):
    """Height x width x channels. Floats are taken to run from 0 to 1."""
    if isinstance(image, torch.Tensor):
        return image.numpy().transpose(1, 2, 0) * (255.0 if image.is_floating_point() else 1.0)
    return np.atleast_3d(np.asarray(image, float))


def both_ways(work, pixels, form="pil", seed=0, check=False):
    """With the engine and without, for the same draws; and the engine."""
    engine = RecordingEngine()
    if check:
        engine.renderer.check.share = float("inf")
    else:
        engine.renderer.check.postpone()
    with engine.recording(), seeded(seed):
        ours = map_leaves(settle, work(*engine.as_objects([pixels], form)))
    with seeded(seed):
        return ours, work(as_form(pixels, form)), engine
