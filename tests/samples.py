"""Small datasets in the formats that people already have."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

from speedtune.testing.contract import require

CATEGORIES = {1: "person", 18: "dog", 90: "tooth brush"}
"""With gaps, as in COCO."""


def coco_content(count=7):
    """Each picture is black but for a white box. The last has no box, and the first has awkward ones as well."""
    images, annotations = [], []
    for number in range(count):
        images.append({"id": 900 - number, "file_name": f"{number}.png", "width": 60 + 6 * number, "height": 48})
        if number < count - 1:
            label = list(CATEGORIES)[number % 3]
            annotations.append({"image_id": 900 - number, "category_id": label, "bbox": [4 + number, 8, 20, 16]})
    annotations += [
        {"image_id": 900, "category_id": 1, "bbox": [3, 3, 10, 0]},
        {"image_id": 900, "category_id": 1, "bbox": [70, 3, 10, 10]},
        {"image_id": 900, "category_id": 18, "bbox": [3, 3, 30, 30], "iscrowd": 1},
    ]
    annotations = [{"id": number, "iscrowd": 0, "area": 1, **each} for number, each in enumerate(annotations)]
    categories = [{"id": label, "name": name} for label, name in CATEGORIES.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(root, content=None, images="images", name="instances.json"):
    content = content or coco_content()
    (root / images).mkdir(parents=True, exist_ok=True)
    for number, entry in enumerate(content["images"]):
        pixels = np.zeros((entry["height"], entry["width"], 3), np.uint8)
        pixels[8:24, 4 + number : 24 + number] = 255
        Image.fromarray(pixels).save(root / images / entry["file_name"])
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(json.dumps(content))
    return root / name


def labelled_files(folder, mixed=True):
    files = [(path.read_bytes(), int(path.parent.name[-1])) for path in sorted(folder.glob("*/*"))]
    return [files[index] for index in np.random.default_rng(0).permutation(len(files))] if mixed else files


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_shards(root, folder, mixed=True):
    """Three shards of unequal size, written by WebDataset itself."""
    import webdataset

    files = labelled_files(folder, mixed)
    root.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate([files[:60], files[60:67], files[67:]]):
        with (root / f"shard-{number:03}.tar").open("wb") as file, webdataset.TarWriter(file) as shard:
            for place, (content, label) in enumerate(part):
                shard.write({"__key__": f"part.{number}/{place}", "jpg": content, "cls": label, "json": {"a": 1}})
    return f"{root}/shard-{{000..002}}.tar"


def write_lake(url, folder, kind="image", **options):
    require("deeplake")
    import deeplake

    files, types = labelled_files(folder, mixed=False), deeplake.types
    column = {"image": types.Image(sample_compression="jpeg"), "bytes": types.Bytes(), "array": types.Array("uint8", 3)}
    dataset = deeplake.create(str(url), **options)
    dataset.add_column("pictures", column[kind])
    dataset.add_column("id", types.Int64())
    dataset.add_column("labels", types.ClassLabel("int32"))
    dataset["labels"].metadata["class_names"] = [f"class{label}" for label in range(5)]
    pictures = [np.array(Image.open(io.BytesIO(data))) if kind == "array" else data for data, _ in files]
    dataset.append({"pictures": pictures, "id": list(range(len(files))), "labels": [label for _, label in files]})
    dataset.commit()
    return url
