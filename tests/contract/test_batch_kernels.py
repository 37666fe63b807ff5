"""The contract of an engine: torchvision's pixels for the same random choices, in memory of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from speedtune.engines.protocol import Engine
from speedtune.engines.python import run_reference
from speedtune.engines.registry import load_engine
from speedtune.errors import InputError
from speedtune.pipeline.reading import read_pipeline
from speedtune.sources.arrays import as_form
from speedtune.sources.base import Pixels

KNOWN: dict[str, Callable[[Any], list[Any]]] = {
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

_STD = 0.25
_AUGMENT = v1.Compose([v1.RandomResizedCrop(24), v1.RandomCrop(24, 3), v1.RandomHorizontalFlip(), v1.ToTensor()])


def as_floats(T: Any) -> list[Any]:
    return [T.ToTensor()] if T is v1 else [T.ToImage(), T.ToDtype(torch.float32, scale=True)]


def smooth(sizes: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    coarse = [Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)) for _ in sizes]
    return [np.asarray(image.resize(size[::-1])) for image, size in zip(coarse, sizes, strict=True)]


def _random_step(rng: np.random.Generator, channels: int) -> Any:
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


class EngineContract:
    """Subclass it, and set `name` to the engine's."""

    name: ClassVar[str]

    @pytest.fixture
    def engine(self) -> Engine:
        return load_engine(self.name)

    @pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
    @pytest.mark.parametrize("sizes", SIZES)
    @pytest.mark.parametrize("op", KNOWN)
    def test_known_steps_give_torchvisions_pixels(self, engine: Engine, T: Any, sizes: str, op: str) -> None:
        steps = [*KNOWN[op](T), *as_floats(T), T.Normalize([0.5, 0.4, 0.3], [_STD] * 3)]
        pipeline, images = read_pipeline(T.Compose(steps), "pil"), smooth(SIZES[sizes])
        given, nothing = engine.run(pipeline, images, 5, finish=True)
        expected = torch.stack(run_reference(pipeline, list(map(Image.fromarray, images)), 5))
        assert (pipeline.unknown, nothing, given.is_contiguous()) == ([], None, True)
        assert (given.shape, given.dtype) == (expected.shape, expected.dtype)
        assert (given - expected).abs().flatten(1).mean(1).max() * _STD * 255 < 0.5
        deferred, to_float = engine.run(pipeline, images, 5, finish=False)
        assert torch.equal(engine.to_float(deferred, to_float) if to_float else deferred, given)

    @pytest.mark.parametrize("channels", [1, 3])
    @pytest.mark.parametrize("ending", [v1.PILToTensor(), v1.ToTensor(), None], ids=["uint8", "float", "pil"])
    def test_any_chain_of_steps_on_noise_of_any_size(self, engine: Engine, channels: int, ending: Any) -> None:
        """Exactly equal, but for one level of rounding in each resize."""
        for seed in range(150):
            rng = np.random.default_rng(seed)
            steps = [_random_step(rng, channels) for _ in range(rng.integers(5))]
            images = [rng.integers(0, 256, (*rng.integers(1, 70, 2), channels), np.uint8) for _ in range(3)]
            pipeline = read_pipeline(v1.Compose([*steps, ending] if ending else steps), "pil")
            expected = run_reference(pipeline, [as_form(image, "pil") for image in images], seed)
            levels = sum(isinstance(step, v1.Resize | v1.RandomResizedCrop) for step in steps)
            for given, right in zip(engine.run_each(pipeline, images, seed), expected, strict=True):
                assert type(given) is type(right)
                ours, theirs = np.asarray(given), np.asarray(right)
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), steps
                gaps = np.abs(ours.astype(float) - theirs) * (1 if ours.dtype == np.uint8 else 255)
                assert gaps.max() <= levels + 1e-3, steps

    def test_images_of_mixed_sizes_come_as_a_list_and_never_as_a_batch(self, engine: Engine) -> None:
        pipeline, images = read_pipeline(v1.ToTensor(), "pil"), smooth(SIZES["mixed"])
        given, _ = engine.run(pipeline, images, 0, finish=True, stack=False)
        torch.testing.assert_close(given, [v1.ToTensor()(image.copy()) for image in images])
        with pytest.raises(RuntimeError if engine.runs_user_code else InputError, match=r"cannot share|equal size"):
            engine.run(pipeline, images, 0, finish=True)

    @pytest.mark.parametrize("transform", [v1.PILToTensor(), _AUGMENT])
    def test_it_reads_any_strides_and_leaves_its_input_alone(self, engine: Engine, transform: Any) -> None:
        pipeline, pixels = read_pipeline(transform, "pil"), np.stack(smooth(SIZES["small"]))
        expected, before = engine.run(pipeline, pixels.copy(), 1, finish=True)[0], pixels.copy()
        planar = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        forms: list[Pixels] = [pixels, list(pixels), planar, list(planar), smooth(SIZES["small"])]
        for images in forms:
            given, _ = engine.run(pipeline, images, 1, finish=True)
            assert torch.equal(given, expected)
            given.zero_()
            assert np.array_equal(images, before)

    def test_a_seed_decides_a_batch_and_global_generators_are_untouched(self, engine: Engine) -> None:
        pipeline, images, state = read_pipeline(_AUGMENT, "pil"), smooth(SIZES["mixed"]), torch.get_rng_state()

        def run(seed: int) -> bytes:
            return bytes(engine.run(pipeline, images, seed, finish=True)[0].numpy().data)

        in_turn = list(map(run, range(24)))
        with ThreadPoolExecutor(1 if engine.runs_user_code else 4) as threads:
            assert list(threads.map(run, range(24))) == in_turn
        assert len(set(in_turn)) == 24
        assert torch.equal(torch.get_rng_state(), state)
