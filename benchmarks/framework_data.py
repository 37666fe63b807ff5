"""The data that the frameworks' jobs need beyond the recipes'. The pixels are real, and the boxes are made up."""

import json
from pathlib import Path

import av
import nibabel
import numpy as np
from PIL import Image

CLASSES, BOXES, LONGEST_SIDE = 80, 7, 640
SQUARES, SQUARE_SIDE = 400, 480
RATE, CLIPS, CLIP_FRAMES, RECORDINGS, RECORDING_FRAMES, SCANS = 30, 100, 120, 10, 100, 24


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


def _write_pan(photo: Path, target: Path, size: tuple[int, int], frames: int, **options: str) -> None:
    """Write a video that moves across a photo by a pixel in each frame."""
    scene = Image.open(photo).convert("RGB").resize((size[0] + frames, size[1] + frames))
    with av.open(target, "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "veryfast", **options}, width=size[0], height=size[1])
        for shift in range(frames):
            view = scene.crop((shift, shift, size[0] + shift, size[1] + shift))
            file.mux(stream.encode(av.VideoFrame.from_image(view)))
        file.mux(stream.encode())


def write_videos_and_scans(root: Path) -> None:
    """Add short clips, a robot's recordings with a keyframe in every two, and made-up CT scans."""
    if (root / "scans").exists():
        return
    for name in ("clips", "robot", "scans.partial"):
        (root / name).mkdir(exist_ok=True)
    for number, photo in enumerate(sorted((root / "images").iterdir())[:CLIPS]):
        _write_pan(photo, root / f"clips/{number}.mp4", (320, 240), CLIP_FRAMES)
        if number < RECORDINGS:
            _write_pan(photo, root / f"robot/{number}.mp4", (640, 480), RECORDING_FRAMES, g="2", crf="30")
    rng, (x, y, z) = np.random.default_rng(0), np.ogrid[-1:1:256j, -1:1:256j, -1:1:80j]
    for number in range(SCANS):
        across, down = rng.uniform(-0.3, 0.3, 2)
        organ = (x - across) ** 2 + (y - down) ** 2 + z**2 < 0.06
        scan = np.where(x**2 + y**2 < 0.85, rng.normal(40 + 80 * organ, 25), -1000)
        for name, voxels in {"image": scan.astype(np.int16), "label": organ.astype(np.uint8)}.items():
            volume = nibabel.Nifti1Image(voxels, np.diag([0.9, 0.9, 2.5, 1]))
            nibabel.save(volume, root / f"scans.partial/{name}{number}.nii.gz")
    (root / "scans.partial").rename(root / "scans")
