"""Each of the engine's ops against its original, at forced parameters."""

import numpy as np
import pytest
import torch
from augmenting import BICUBIC, BILINEAR, NEAREST, both_ways, levels, picture
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

from speedtune.engines.deferred.batches import Unconverted, collate_deferred
from speedtune.engines.deferred.recording import RecordingEngine

EXACT, ROUNDING = (0, 0), (0.6, 1)
"""The greatest mean difference, and the greatest of one value, of 255."""
FACTORS = [(0.0,), (0.37,), (1.0,), (1.9,), (9.0,)]
CORNERS = [[0, 0], [60, 0], [60, 44], [0, 44]]

# By the function's name: its arguments, and the bounds on PIL images and on tensors.
CASES = {
    "adjust_brightness": (FACTORS, EXACT, ROUNDING),
    "adjust_contrast": (FACTORS, EXACT, ROUNDING),
    "adjust_saturation": (FACTORS, EXACT, ROUNDING),
    "adjust_sharpness": (FACTORS, EXACT, ROUNDING),
    "adjust_hue": ([(-0.5,), (-0.013,), (0,), (0.2,), (0.5,)], (0.01, 1), ROUNDING),
    "rgb_to_grayscale": ([(3,)], EXACT, ROUNDING),
    "autocontrast": ([()], EXACT, ROUNDING),
    "equalize": ([()], EXACT, EXACT),
    "invert": ([()], EXACT, EXACT),
    "posterize": ([(1,), (5,), (8,)], EXACT, EXACT),
    "solarize": ([(0,), (99.5,), (128,), (255,)], EXACT, EXACT),
    "gaussian_blur": (
        [([1, 1], [0.1]), ([3, 9], [0.4, 3.0]), ([23, 23], [2.0]), ([5, 5], [50.0])],
        (0.01, 1),
        (0.01, 1),
    ),
    "pad": ([([1, 2, 3, 4], 7), (5, 0, "reflect"), ([2, 9], 0, "edge"), (3, 0, "symmetric")], EXACT, EXACT),
    "crop": ([(3, 4, 9, 11), (2, 3, 70, 70)], EXACT, EXACT),
    "resize": ([([7, 9], NEAREST), ([90, 100], NEAREST), ([1, 1], NEAREST)], EXACT, EXACT),
    "rotate": ([(17.0,), (180,), (-133.7, BILINEAR), (0, BILINEAR)], (0.01, 1), (0.01, 1)),
    "affine": (
        [(9, [3, -8], 0.7, [5, -11]), (0, [99, 0], 1, [0, 0]), (31, [0, 1], 3, [9, 0], BILINEAR)],
        (0.01, 1),
        (0.01, 1),
    ),
    "perspective": ([(CORNERS, [[3, 5], [50, 2], [55, 40], [9, 33]], BILINEAR)], (0.01, 1), (0.01, 1)),
}
PICTURES = {
    "picture": picture(),
    "noise": np.random.default_rng(0).integers(0, 256, (17, 33, 3), np.uint8),
    "flat": np.full((13, 15, 3), (255, 0, 128), np.uint8),
}


def assert_within(ours, theirs, bounds):
    assert (type(ours), getattr(ours, "dtype", None)) == (type(theirs), getattr(theirs, "dtype", None))
    gaps = np.abs(levels(ours) - levels(theirs))
    assert levels(ours).shape == levels(theirs).shape
    assert gaps.mean() <= bounds[0] + 1e-4 and gaps.max() <= bounds[1] + 1e-3, (gaps.mean(), gaps.max())


@pytest.mark.parametrize(("F", "form"), [(F1, "pil"), (F1, "tensor"), (F2, "pil"), (F2, "image")])
@pytest.mark.parametrize("name", CASES)
def test_torchvisions_functions(name, F, form):
    cases, on_pictures, on_tensors = CASES[name]
    for arguments in cases:
        for kind, pixels in PICTURES.items():

            def work(image, arguments=arguments):
                image = F.adjust_brightness(image, 1.0)  # so that a crop too is left to the engine
                return getattr(F, name)(image, *arguments)

            ours, theirs, engine = both_ways(work, pixels, form, check=True)
            bounds = on_pictures if form == "pil" else on_tensors
            # A flat image's one value rounds the same way everywhere.
            assert_within(ours, theirs, (bounds[1], bounds[1]) if kind == "flat" else bounds)
            assert engine.renderer.seen and not engine.renderer.alarm, str(engine.renderer.alarm)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("autocontrast", "equalize", "posterize", "solarize")]
)
def test_on_floats_the_result_is_rounded_to_a_level(name):
    arguments = CASES[name][0][1 % len(CASES[name][0])]
    ours, theirs, engine = both_ways(
        lambda image: getattr(F1, name)(F1.to_tensor(image), *arguments), picture(), check=True
    )
    assert_within(ours, theirs, (0.35, 1))
    assert len(engine.renderer.seen) > 1 and not engine.renderer.alarm


AFFINE, PERSPECTIVE = Image.Transform.AFFINE, Image.Transform.PERSPECTIVE
OF_PILLOW = {
    "table": (lambda image: image.point([*range(255, -1, -1), *[9] * 256, *range(256)]), EXACT),
    "turns": (lambda image: [image.transpose(method).rotate(0) for method in Image.Transpose], EXACT),
    "right angle": (lambda image: image.rotate(90, Image.BICUBIC), EXACT),
    "expanded": (lambda image: image.rotate(31, expand=True, fillcolor=(1, 2, 3)), EXACT),
    "shear": (lambda image: image.transform(image.size, AFFINE, (1, 0.2, 0, 0, 1, 0)), EXACT),
    "shift": (lambda image: image.transform((9, 80), AFFINE, (1, 0, -3.3, 0, 1, 0.5), Image.BICUBIC), (0.02, 1)),
    "tilt": (lambda image: image.transform((50, 50), PERSPECTIVE, (1, 0.1, 0, 0, 1, 2, 0.003, -0.02)), EXACT),
    "bicubic": (lambda image: image.rotate(12, Image.BICUBIC, fillcolor=(124, 116, 104)), (0.01, 1)),
    "blur": (lambda image: [image.filter(ImageFilter.GaussianBlur(r)) for r in (0, 0.1, 0.9, (2, 0), 30)], (0.05, 1)),
    "lanczos": (lambda image: [image.resize(size, Image.LANCZOS) for size in [(9, 7), (99, 70)]], (0.3, 1)),
    "box": (lambda image: image.resize((30, 22), Image.BOX), (0.4, 1)),
    "gray": (lambda image: image.convert("L").convert("RGB"), EXACT),
    "enhanced twice": (lambda image: [ImageEnhance.Color(image).enhance(factor) for factor in (-1, 2)], EXACT),
    "array": (lambda image: Image.fromarray(np.array(ImageOps.equalize(image))), EXACT),
}


@pytest.mark.parametrize("name", OF_PILLOW)
def test_pillows_own_calls(name):
    work, bounds = OF_PILLOW[name]
    ours, theirs, engine = both_ways(work, picture(), check=True)
    for pair in zip(*(each if isinstance(each, list) else [each] for each in (ours, theirs)), strict=True):
        assert_within(*pair, bounds)
    assert engine.renderer.seen and not engine.renderer.alarm


@pytest.mark.parametrize("channels", [1, 3])
def test_any_chain_on_an_image_of_any_size(channels):
    """Of the ops that are exact. The kernels check no bounds."""
    ops = [
        lambda image, rng: ImageEnhance.Sharpness(image).enhance(rng.uniform(0, 2)),
        lambda image, rng: ImageEnhance.Contrast(image).enhance(rng.uniform(0, 2)),
        lambda image, rng: ImageEnhance.Color(image).enhance(rng.uniform(0, 2)),
        lambda image, rng: ImageOps.autocontrast(image),
        lambda image, rng: ImageOps.equalize(image),
        lambda image, rng: ImageOps.mirror(image),
        lambda image, rng: image.rotate(rng.uniform(0, 360), expand=rng.random() < 0.5),
        lambda image, rng: image.resize(rng.integers(1, 40, 2).tolist(), Image.NEAREST),
        lambda image, rng: image.crop((-1, 0, *rng.integers(1, 40, 2).tolist())),
        lambda image, rng: image.convert("RGB" if rng.random() < 0.7 else "L"),
    ]
    for seed in range(300):

        def work(image, seed=seed):
            rng = np.random.default_rng(seed)
            for number in rng.integers(len(ops), size=rng.integers(1, 6)):
                image = ops[number](image, rng)
            return F1.to_tensor(image)

        size = np.random.default_rng(seed).integers(1, 9 if seed % 2 else 50, 2)
        assert_within(*both_ways(work, picture(seed, *size, channels))[:2], EXACT)


def drawn_on(image):
    ImageDraw.Draw(image := ImageOps.invert(image)).line((0, 0, 20, 20), "red")
    return ImageOps.solarize(image)


def erased(image):
    tensor = F1.normalize(F1.to_tensor(image), [0.5], [2.0], inplace=True)
    tensor[:, 3:9, -5:], tensor[..., :4, 2:7] = torch.randn(3, 6, 5), -1
    return tensor


def changed_in_place(image):
    (tensor := F1.pil_to_tensor(ImageOps.invert(image)))[0, 1] = 7
    return F1.invert(tensor)


def masked(image):
    mask = tv_tensors.Mask(torch.arange(45 * 61).reshape(45, 61) % 7)
    boxes = tv_tensors.BoundingBoxes([[3, 4, 30, 40]], format="XYXY", canvas_size=(45, 61))
    fill, types = {tv_tensors.Image: 200, "others": 0}, {tv_tensors.Image: torch.float32, "others": None}
    steps = [v2.ToImage(), v2.RandomRotation(40, fill=fill), v2.RandomCrop(30), v2.ToDtype(types, scale=True)]
    return v2.Compose(steps)(image, mask, boxes)


OF_USERS = {
    "drawn on": drawn_on,
    "erased": erased,
    "changed in place": changed_in_place,
    "with a mask and boxes": masked,
    "a gray mask": lambda image: F1.pil_to_tensor(F1.resize(image.convert("L"), [20, 20], BILINEAR)),
    "other arguments": lambda image: [
        ImageOps.autocontrast(image, cutoff=2),
        image.resize((9, 9), Image.HAMMING),
        image.filter(ImageFilter.EMBOSS),
        image.point(lambda value: value // 2),
        F1.resize(F1.pil_to_tensor(image), [9, 9], antialias=False),
        F1.rotate(F1.pil_to_tensor(image), 30, expand=True),
        F1.adjust_contrast(F1.normalize(F1.to_tensor(image), [0.5], [0.2]), 2),
    ],
    "one channel stays one": lambda image: F1.normalize(F1.rgb_to_grayscale(F1.to_tensor(image.convert("L")), 3), 0, 2),
    "a crop outside": lambda image: F1.crop(F1.pil_to_tensor(image), -30, -3, 20, 20),
    "there and back": lambda image: v2.ToPILImage()(v2.ToPureTensor()(v2.RandomInvert(1)(v2.ToImage()(image)))),
}


@pytest.mark.filterwarnings("ignore:scale was set")
@pytest.mark.parametrize("name", OF_USERS)
def test_whatever_else_is_done_gives_what_it_gave(name):
    ours, theirs, engine = both_ways(OF_USERS[name], picture(), check=True)
    for one, other in zip(
        *(each if isinstance(each, list | tuple) else [each] for each in (ours, theirs)), strict=True
    ):
        assert type(one) is type(other)
        torch.testing.assert_close(np.asarray(one), np.asarray(other), rtol=0, atol=1e-6)
    assert not engine.renderer.alarm


MASKS = {
    "class numbers": (1, lambda mask: F1.to_tensor(mask.rotate(9)) * 255),
    "softened": (1, lambda mask: F1.resize(F1.to_tensor(mask.resize((50, 50), Image.BILINEAR)), [64, 64])),
    "colours": (3, lambda mask: F1.to_tensor(mask.resize((50, 50), Image.NEAREST).rotate(9))),
    "colours, v1": (3, lambda mask: F1.convert_image_dtype(F1.pil_to_tensor(mask))),
    "colours, v2": (3, lambda mask: F2.to_dtype(F2.pil_to_tensor(mask), scale=True)),
}


@pytest.mark.parametrize(("channels", "work"), MASKS.values(), ids=MASKS)
def test_a_mask_that_becomes_floats_is_equal_to_the_last_bit(channels, work):
    mask = np.random.default_rng(0).integers(0, 256, (40, 40, channels), np.uint8)
    assert torch.equal(*both_ways(work, mask)[:2])
    with (engine := RecordingEngine()).recording():
        sent = collate_deferred([work(*engine.as_objects([mask], "pil"))], finish=False)
    batch = engine.to_float(sent.images, sent.to_float) if isinstance(sent, Unconverted) else sent
    assert torch.equal(batch[0], both_ways(work, mask)[1])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda image: F1.adjust_hue(image, 0.7),
        lambda image: F1.gaussian_blur(image, 4),
        lambda image: F1.gaussian_blur(image, 301),
        lambda image: image.resize((0, 3)),
        lambda image: image.rotate(9, Image.LANCZOS),
        lambda image: image.crop((9, 9, 3, 3)),
        lambda image: F1.resize(F1.pil_to_tensor(image), [9, 9], InterpolationMode.HAMMING),
        lambda image: F1.rotate(F1.pil_to_tensor(image), 9, BICUBIC),
        lambda image: F1.normalize(F1.to_tensor(image), [0.5], [0.0]),
    ],
)
def test_a_mistake_raises_the_librarys_own_error(mistake):
    errors = []

    def work(image):
        with pytest.raises(Exception, match=r".") as raised:
            mistake(image)
        errors.append(repr(raised.value))

    both_ways(work, picture())
    assert errors[0] == errors[1]
