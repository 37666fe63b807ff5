"""The data that the frameworks' jobs need beyond the recipes'. The pixels are real, and the boxes are made up."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, BOXES, LONGEST_SIDE = 80, 7, 640
SQUARES, SQUARE_SIDE = 400, 480


def write_more(root: Path) -> None:
    """Add to the folder that `recipe_data.write_all` has filled, unless that has been done."""
    if (root / "coco.json").exists():
        return
    for name in ("yolo/images", "yolo/labels", "squares"):
        (root / name).mkdir(parents=True, exist_ok=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    for number, path in enumerate(sorted((root / "images").iterdir())):
        photo = Image.open(path).convert("RGB")
        photo.putpixel((0, 0), (number % 256, number // 256, 0))
        photo = photo.crop((number // 100, 0, *photo.size))  # Copies of one photo must not share a cache entry.
        if number < SQUARES:
            square = photo.resize((SQUARE_SIDE, SQUARE_SIDE))
            square.save(root / "squares" / f"{path.stem}.png", compress_level=3, icc_profile=None)
        photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        photo.save(root / "yolo/images" / path.name, quality=92)
        images.append({"id": number, "file_name": path.name, "width": photo.width, "height": photo.height})
        sides = rng.uniform(0.1, 0.6, (BOXES, 2))
        corners, classes = rng.random((BOXES, 2)) * (1 - sides), rng.integers(CLASSES, size=BOXES)
        rows = np.column_stack([classes, corners + sides / 2, sides])
        np.savetxt(root / "yolo/labels" / f"{path.stem}.txt", rows, "%d" + " %.5f" * 4)
        for kind, box in zip(classes.tolist(), np.hstack([corners, sides]) * (photo.size * 2), strict=True):
            annotations.append({"id": len(annotations), "image_id": number, "category_id": kind, "bbox": box.tolist()})
    categories = [{"id": kind, "name": f"class {kind}"} for kind in range(CLASSES)]
    (root / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
