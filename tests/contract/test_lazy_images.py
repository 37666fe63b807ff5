"""Lazy images against Pillow, over formats, modes, edits in place, views and errors."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from observing import plainly
from oracle import assert_same_calls, scene, settled
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFile, ImageFilter, ImageOps, ImageStat, PngImagePlugin
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import functional

pytestmark = pytest.mark.usefixtures("kernels")
TURNED, TEXT = Image.Exif(), PngImagePlugin.PngInfo()
TURNED[0x0112] = 6
TEXT.add_text("prompt", "a cat")
CACHED = {
    **{f"{mode}.jpg": {} for mode in ("RGB", "L", "CMYK")},
    **{f"{mode}.png": {} for mode in ("RGB", "L", "P", "LA", "RGBA", "I;16")},
    "RGB progressive.jpg": {"progressive": True, "dpi": (300, 300)},
    "RGB turned.jpg": {"exif": TURNED},
    "RGB text.png": {"pnginfo": TEXT, "exif": TURNED},
    "RGB transparent.png": {"transparency": (1, 2, 3)},
    "P transparent.png": {"transparency": 3},
}
LEFT_TO_PILLOW = {
    **{name: {} for name in ("1.png", "RGB.webp", "RGB.bmp", "RGB.tiff", "F.tiff", "P.gif")},
    "RGB animated.png": {"save_all": True, "append_images": [Image.new("RGB", (83, 61))]},
}


def edited(edit):
    """An edit of an image shows in it and its aliases, and in nothing that was made from it before."""

    def use(image):
        before, crop = image.transpose(0), image.crop((3, 3, 40, 40))
        later = crop.resize((20, 20))
        return edit(crop), edit(image), before, later, crop, image.transpose(1)

    return use


def viewed(image):
    crop = image.crop((0, 0, 30, 30))
    (array := np.array(crop))[:9] = 0
    shared = Image.fromarray(levels := np.array(image.convert("L")))
    flipped = shared.transpose(0)
    levels[:5] = 0
    return array, np.asarray(crop), shared, flipped


def closed(image):
    made = image.crop((0, 0, 9, 9))
    image.close()
    return made, attempt(image.copy), attempt(image.load)


def saved(image):
    image.resize((30, 20)).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


def on_a_thread(image):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(np.array, [image.crop((1, 1, 50, 50))] * 4))


USES = {
    "nothing": lambda image: image,
    "attributes": lambda image: (image.load() is None, image.format, image.readonly, image.tile, image.fp is None),
    "text and tags": lambda image: (image.copy(), dict(image.getexif()), getattr(image, "text", None), image.info),
    "convert": lambda image: [image.convert(mode) for mode in ("RGB", "L", "RGBA", "P", "1", "F", None)],
    "resize": lambda image: [image.resize(size, method) for size in ((40, 30), (99, 61)) for method in range(6)],
    "resize a box": lambda image: (image.resize((9, 9), box=(1, 2, 50, 40)), image.reduce(2)),
    "rotate": lambda image: [image.rotate(angle, expand=True) for angle in (0, 33, 90, 180)],
    "exif_transpose": ImageOps.exif_transpose,
    "draft": lambda image: (image.draft("L", (20, 15)), image.resize((10, 10)), image),
    "enhance": lambda image: [kind(image).enhance(1.4) for kind in (ImageEnhance.Color, ImageEnhance.Contrast)],
    "numpy_radius": lambda image: attempt(lambda: image.filter(ImageFilter.GaussianBlur(np.float64(1.5)))),
    "filter": lambda image: [image.filter(kind) for kind in (ImageFilter.GaussianBlur(1.5), ImageFilter.SHARPEN)],
    "ops": lambda image: (ImageOps.expand(image, 2, 7), ImageOps.fit(image, (9, 9)), ImageOps.autocontrast(image)),
    "two images": lambda image: (ImageChops.add(image.copy(), image), Image.blend(image, image.transpose(0), 0.3)),
    "statistics": lambda image: (ImageStat.Stat(image.copy()).mean, image.getbbox(), image.copy().getextrema()),
    "bands": lambda image: (image.copy().split(), image.getpixel((3, 4)), image == image.copy()),
    "bytes": lambda image: (image.copy().tobytes(), attempt(lambda: image.transpose(0).tobytes("raw", "RGBX"))),
    "copies": lambda image: (copy.deepcopy(image.copy()), pickle.loads(pickle.dumps(image.crop((0, 0, 5, 5))))),
    "to_tensor": lambda image: (functional.to_tensor(image), functional.pil_to_tensor(image.transpose(0))),
    "paste": edited(lambda image: image.paste(0, (2, 2, 20, 20))),
    "draw": edited(lambda image: ImageDraw.Draw(image).line((0, 0, 30, 20), 1, 3)),
    "pixel access": edited(lambda image: image.load().__setitem__((1, 1), 0)),
    "putalpha": edited(lambda image: image.putalpha(9)),
    "thumbnail": edited(lambda image: image.thumbnail((16, 16))),
    "views": viewed,
    "close": closed,
    "save": saved,
    "a thread": on_a_thread,
    "verify": lambda image: (image.verify(), image.copy()),
    "seek": lambda image: (image.copy(), attempt(lambda: image.seek(1)), image.copy()),
    "an empty crop": lambda image: image.crop((5, 5, 5, 9)),
    "a box that is inside out": lambda image: image.crop((9, 9, 5, 5)),
    "a bad size": lambda image: image.resize((-1, 4)),
    "a bad filter": lambda image: image.resize((4, 4), 17),
}


def attempt(call):
    try:
        return plainly(call())
    except Exception as error:
        return plainly(error)


def write(folder, name):
    mode, image = name.replace(".", " ").split()[0], scene(np.random.default_rng(0), 83, 61)
    image = Image.fromarray(np.array(image)[..., 0] * np.uint16(257)) if mode == "I;16" else image.convert(mode)
    image.save(folder / name, **(CACHED | LEFT_TO_PILLOW)[name])
    return settled(folder / name)


@pytest.mark.parametrize("name", CACHED | LEFT_TO_PILLOW)
def test_every_use_of_a_file_gives_pillows_result(name, tmp_path):
    path = write(tmp_path, name)
    openers = Image.open, lambda path: Image.open(io.BytesIO(path.read_bytes())), pil_loader

    def calls():
        return {
            (number, use): attempt(lambda: USES[use](opened(path)))  # noqa: B023
            for number, opened in enumerate(openers)
            for use in USES
        }

    counts = assert_same_calls(calls, "transpose", rounds=2)
    assert bool(counts["hits"]) == (name in CACHED)


@pytest.mark.parametrize("forgives", [False, True])
@pytest.mark.parametrize("name", ["RGB.jpg", "RGB progressive.jpg", "RGB.png", "P.png"])
def test_a_damaged_file_fails_in_the_call_in_which_pillow_fails(name, forgives, tmp_path, monkeypatch):
    content = write(tmp_path, name).read_bytes()
    damaged = [content[:length] for length in (0, 10, 200, len(content) // 2, -14, -5, -1)]
    damaged += [content[:at] + b"\xff" * 9 + content[at + 9 :] for at in range(20, len(content) - 9, 211)]
    for number, data in enumerate([content, *damaged]):
        (tmp_path / str(number)).write_bytes(data)

    def stages(path):
        reached = []
        try:
            reached.append((image := Image.open(path)).size)
            reached.append((image := image.convert("RGB")).size)
            reached.append(plainly(image))
        except Exception as error:
            reached.append(plainly(error))
        return reached, attempt(lambda: pil_loader(path))

    def calls():
        seen = []
        for setting in (forgives, not forgives):
            monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", setting)
            seen += [stages(tmp_path / str(number)) for number in range(len(damaged) + 1)]
        return seen

    assert_same_calls(calls, "hits")


def test_a_known_file_is_still_held_to_the_limit_on_pixels(tmp_path, monkeypatch):
    path = write(tmp_path, "RGB.jpg")

    def calls():
        for limit in (None, 4000, 2000):
            monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
            yield attempt(lambda: pil_loader(path))

    assert_same_calls(lambda: list(calls()), "header")


def test_a_file_object_is_left_where_pillow_leaves_it(tmp_path):
    def position(path):
        with path.open("rb") as file:
            Image.open(file).convert("RGB")
            return file.tell(), file.closed

    paths = [write(tmp_path, name) for name in CACHED]
    assert_same_calls(lambda: list(map(position, paths)), "hits")


def test_a_fixed_resize_of_a_whole_file_is_cached_in_its_place(photos):
    def calls():
        return [plainly(Image.open(path).convert("RGB").resize((40, 40))) for path in sorted(photos.glob("*/*.jpg"))]

    assert assert_same_calls(calls, "resize", rounds=4)["hits"] >= 60
