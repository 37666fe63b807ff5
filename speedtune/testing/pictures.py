"""Write small image folders whose pixels show a test what a loader did."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

COUNT = 103  # It is prime, so that no batch size, worker count or rank count divides it.
CLASSES = 5


def _save(path: Path, pixels: np.ndarray, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path, **options)


def label_of(number: int) -> int:
    return number * CLASSES // COUNT


def write_numbered(root: Path) -> Path:
    """Write images sorted by class. Each shows its number in binary as black and white stripes, which survive JPEG."""
    for number in range(COUNT):
        stripes = np.repeat((number >> np.arange(8)) & 1, 4) * 255
        _save(root / f"class{label_of(number)}" / f"{number:03}.jpg", np.tile(stripes[:, None, None], (1, 32, 3)))
    return root


def numbers_in(images: Any) -> list[int]:
    """Return the numbers that a batch of numbered images shows. The batch must be as `ToTensor` gives it."""
    return ((np.asarray(images)[:, 0, 2::4, 16] > 0.5) @ (1 << np.arange(8))).tolist()


def write_awkward(root: Path) -> Path:
    """Write mixed sizes, every colour mode, colliding names, pure red, a fine checkerboard and one large photo."""
    rng = np.random.default_rng(0)

    def scene(height: int, width: int) -> np.ndarray:
        coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))

    for place, name in enumerate(["img.v1.jpg", "img.v2.jpg", "a.jpg", "a.png", "B.JPG", "é {x}.jpg"]):
        _save(root / "one" / name, scene(50 + 17 * place, 140 - 13 * place))
    _save(root / "two" / "a.jpg", scene(61, 47))
    _save(root / "two" / "red.jpg", np.full((64, 64, 3), (255, 0, 0)))
    _save(root / "two" / "checks.png", np.dstack([np.indices((96, 96)).sum(axis=0) % 2 * 255] * 3))
    _save(root / "two" / "checks.jpg", np.dstack([np.indices((96, 96)).sum(axis=0) % 2 * 255] * 3), quality=100)
    _save(root / "two" / "large.jpg", scene(3000, 4000))
    _save(root / "two" / "really-png.JPEG", scene(48, 52), format="PNG")
    rotated = Image.Exif()
    rotated[0x0112] = 6
    _save(root / "two" / "rotated.jpg", scene(48, 90), exif=rotated)
    for mode, name in [("L", "gray.jpg"), ("CMYK", "cmyk.jpg"), ("P", "palette.png"), ("RGBA", "alpha.png")]:
        Image.fromarray(scene(55, 66)).convert(mode).save(root / "two" / name)
    Image.fromarray(scene(55, 66)[:, :, 0].astype(np.uint16) * 257).save(root / "two" / "deep.png")
    return root
