"""The numbered pictures as shards, Parquet, tables of labels and Zarr, each written by its format's own library."""

import io
from importlib.util import find_spec

import numpy as np
from helpers import config_for, needs
from PIL import Image
from samples import write_tar

from speedtune import make_loader
from speedtune.testing.pictures import COUNT, numbers_in


def caption_of(number):
    return f"un café, n° {number}"


def numbered_rows(folder):
    """Number, file and label, in a mixed order."""
    rows = [(int(path.stem), path.read_bytes(), int(path.parent.name[-1])) for path in sorted(folder.glob("*/*"))]
    return [rows[index] for index in np.random.default_rng(0).permutation(COUNT)]


def in_order(data, **keywords):
    with make_loader(data, config_for("torch", num_workers=0), shuffle=False, **keywords) as loader:
        return list(loader)


def assert_captioned(loader, whole=True):
    numbers = []
    for images, captions in loader:
        assert list(captions) == list(map(caption_of, numbers_in(images)))
        numbers += numbers_in(images)
    assert not whole or sorted(numbers) == list(range(COUNT))
    return numbers


def write_captioned_shards(root, folder, with_labels=False):
    for shard in range(3):
        members = []
        for number, file, label in numbered_rows(folder)[shard::3]:
            members += [(f"{number}.jpg", file), (f"{number}.txt", caption_of(number).encode())]
            members += [(f"{number}.cls", b"%d" % label)] * with_labels
        write_tar(root / f"{shard}.tar", members)
    return root


def columns_of(folder):
    numbers, files, labels = map(list, zip(*numbered_rows(folder), strict=True))
    return {"image": files, "label": labels, "caption": list(map(caption_of, numbers))}


def write_parquet(root, folder, names=("image", "label"), **changes):
    needs(find_spec("pyarrow"), "pyarrow is needed")
    import pyarrow.parquet

    columns = columns_of(folder) | changes
    table = pyarrow.table({name: columns[name] for name in names})
    root.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate((0, 60)):
        part = table.slice(start, 60)
        pyarrow.parquet.write_table(part, root / f"{number}.parquet", row_group_size=25, write_page_checksum=True)
    return root


def write_label_table(root, folder):
    needs(find_spec("pandas"), "pandas is needed")
    (root / "images").mkdir(parents=True)
    lines = ["file,label"]
    for number, file, label in numbered_rows(folder):
        (root / "images" / f"img_{number}.jpg").write_bytes(file)
        lines.append(f"img_{number}.jpg,{label}")
    (root / "train.csv").write_text("\n".join(lines))
    return root / "train.csv"


def arrays_of(folder):
    columns = columns_of(folder)
    pixels = np.stack([np.array(Image.open(io.BytesIO(file))) for file in columns["image"]])
    return {"images": pixels, "labels": np.array(columns["label"], np.int32)}


def write_zarr(root, folder, version=3, arrays=None):
    needs(find_spec("zarr") and find_spec("tensorstore"), "zarr and tensorstore are needed")
    import zarr

    group = zarr.open_group(root, mode="w", zarr_format=version)
    for name, values in (arrays or arrays_of(folder)).items():
        group.create_array(name, data=values, chunks=(10, *values.shape[1:]))
    return root
