"""Random tables that pyarrow writes arrive as pyarrow reads them."""

import datetime
import io
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from helpers import config_for
from PIL import Image

from speedtune import InputError, make_loader

ROWS = 7
MOMENT = 1_700_000_000


def leaves(chance):
    def whole(bits, is_signed):
        least = -(2 ** (bits - 1)) * is_signed
        return lambda: chance.choice([least, least + 2**bits - 1, 0, chance.randrange(least, least + 2**bits)])

    def text():
        return chance.choice(["007", "1e3", "", " a ", "nan", "été", "e\u0301", "None", "x" * 20])

    yield from ((getattr(pa, f"{'u' * (not s)}int{b}")(), whole(b, s)) for b in (8, 16, 32, 64) for s in (True, False))
    yield from ((kind, lambda: chance.choice([0.5, -2.0, float("inf")])) for kind in (pa.float32(), pa.float64()))
    yield pa.float16(), lambda: np.float16(chance.random())
    yield pa.bool_(), lambda: chance.random() < 0.5
    yield from ((kind, text) for kind in (pa.string(), pa.large_string(), pa.string_view()))
    yield from ((kind, lambda: b"\0" + chance.randbytes(3)) for kind in (pa.binary(), pa.binary_view(), pa.binary(4)))
    for kind in (pa.decimal128(12, 3), pa.decimal256(50, 3)):
        yield kind, lambda: Decimal(chance.randrange(-(10**9), 10**9)).scaleb(-3)
    yield from ((kind, lambda: datetime.date(2020, 1, chance.randint(1, 31))) for kind in (pa.date32(), pa.date64()))
    yield pa.time64("us"), lambda: datetime.time(1, 2, 3, chance.randrange(10**6))
    for unit, scale in {"ms": 10**3, "us": 10**6, "ns": 10**9}.items():
        yield pa.duration(unit), lambda: chance.randrange(-(10**10), 10**10)
        for zone in (None, "UTC", "Europe/Paris", "+05:30"):
            yield pa.timestamp(unit, zone), lambda scale=scale: MOMENT * scale + chance.randrange(10**7 * scale)


def random_type(chance, depth=0):
    """Return a type, and a function that makes its values."""
    if depth > 2 or chance.random() < 0.6:
        return chance.choice(list(leaves(chance)))
    (kind, make), (other, make_other) = random_type(chance, depth + 1), random_type(chance, depth + 1)

    def some():
        return [make() if chance.random() < 0.9 else None for _ in range(chance.randrange(4))]

    return chance.choice(
        [
            (pa.list_(kind), some),
            (pa.large_list(kind), some),
            (pa.list_(kind, 2), lambda: [make(), make()]),
            (pa.struct({"bytes": kind, "b": other}), lambda: {"bytes": make(), "b": make_other()}),
            (pa.map_(pa.string(), kind), lambda: [(str(key), value) for key, value in enumerate(some())]),
        ]
    )


def delivered(path, layout="source", **keywords):
    config = config_for("torch", num_workers=0, layout=layout)
    with make_loader(path, config, shuffle=False, collate_fn=list, **keywords) as loader:
        return [sample for batch in loader for sample in batch]


def shown(rows):
    return [[repr(cell.tolist() if isinstance(cell, np.ndarray) else cell) for cell in row] for row in rows]


def picture(size=(8, 8), orientation=None):
    (exif := Image.Exif()).update({0x0112: orientation} if orientation else {})
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def assert_read_as_by_pyarrow(table, path, has_an_image, layout="source"):
    is_parquet = path.suffix == ".parquet"
    whole = table.add_column(0, "image", [[picture()] * len(table)]) if has_an_image else table
    (pyarrow.parquet.write_table if is_parquet else pyarrow.feather.write_feather)(whole, path)
    read = (pyarrow.parquet if is_parquet else pyarrow.feather).read_table(path).select(table.column_names)
    got = [sample[has_an_image:] for sample in delivered(path, layout, columns=whole.column_names)]
    assert shown(got) == shown(row.values() for row in read.to_pylist()), table.schema


@pytest.mark.parametrize("seed", range(60))
def test_a_random_table(seed, tmp_path):
    chance = random.Random(seed)
    kinds = [random_type(chance) for _ in range(6)]
    table = pa.table({f"c{n}": pa.array([make() for _ in range(ROWS)], kind) for n, (kind, make) in enumerate(kinds)})
    has_nested_views = any("view" in str(kind) and kind.num_fields for kind, _ in kinds)  # pyarrow's writer fails.
    path = tmp_path / ("a.arrow" if has_nested_views else chance.choice(["a.parquet", "a.arrow"]))
    assert_read_as_by_pyarrow(table, path, seed % 2, "decoded" if seed % 5 == 0 else "source")


@pytest.mark.parametrize("has_an_image", [False, True])
def test_the_rarer_types(has_an_image, tmp_path):
    columns = {
        "uuid": pa.array([uuid.UUID(int=5).bytes] * 2, pa.uuid()),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["a"]),
        "dictionary": pa.array([b"a", b"b"]).dictionary_encode(),
        "view": pa.array([[1], [2, 3]], pa.list_view(pa.int8())),
        "interval": pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()),
        "union": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]),
        "pictures": pa.array([[{"bytes": picture(), "path": None}]] * 2),
    }
    assert_read_as_by_pyarrow(pa.table(columns), tmp_path / "a.arrow", has_an_image)


def test_views_hold_images_and_class_names(tmp_path):
    columns = {"image": pa.array([picture()] * 2, pa.binary_view()), "label": pa.array(["b", "a"], pa.string_view())}
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert [(image.size, label) for image, label in delivered(path)] == [((8, 8), 1), ((8, 8), 0)]


@pytest.mark.parametrize("layout", ["source", "encoded", "decoded"])
@pytest.mark.parametrize("form", ["parquet", "folder"])
def test_photos_are_turned_as_datasets_turns_them(form, layout, tmp_path):
    datasets = pytest.importorskip("datasets")
    files = [picture((6, 10), orientation) for orientation in (None, *range(1, 9))]
    theirs = datasets.Dataset.from_dict({"image": [{"bytes": each, "path": None} for each in files], "label": [0] * 9})
    theirs = theirs.cast_column("image", datasets.Image())
    (root := tmp_path / "data").mkdir()
    if form == "parquet":
        theirs.to_parquet(root / "train-00000-of-00001.parquet")
    else:
        for number, file in enumerate(files):
            (root / f"photo{number}.jpg").write_bytes(file)
        (root / "metadata.csv").write_text("file_name,label\n" + "".join(f"photo{n}.jpg,0\n" for n in range(9)))
    got = [(image.size, image.tobytes()) for image, _ in delivered(root, layout)]
    assert got == [(row["image"].size, row["image"].tobytes()) for row in theirs]


@pytest.mark.parametrize(
    "name", ["{}-00000-of-00001.parquet", "data/{}-00000-of-00001-0a1b2c.parquet", "{}/0000.parquet"]
)
def test_splits_of_any_name_are_kept_apart(name, tmp_path):
    for split in ("train_sft", "train_gen", "holdout"):
        (path := tmp_path / "hub" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.table({"text": [split]}), path)
    assert delivered(tmp_path / "hub", split="train_sft") == [("train_sft",)]
    with pytest.raises(InputError, match=r"split.*train_gen"):
        delivered(tmp_path / "hub")


def write_shards(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        pyarrow.parquet.write_table(pa.table({"text": [name]}), folder / f"{name}.parquet")


@pytest.mark.parametrize(
    ("numbers", "total", "given", "missing"),
    [
        ([0, 2], 4, "", "2 numbered shards: train-00001-of-00004, train-00003-of-00004. "),
        ([0, 2], 4, "data/train-*.parquet", "2 numbered shards: train-00001-of-00004, train-00003-of-00004. "),
        ([1, 3], 3, "data", "1 numbered shard: train-00002-of-00003. "),
        ([0], 900, "", "899 numbered shards: train-00001-of-00900, .*train-00005-of-00900 and 894 more. "),
    ],
)
def test_missing_shards_are_named_and_the_others_are_read(numbers, total, given, missing, tmp_path):
    names = [f"train-{number:05}-of-{total:05}-{number}a1b" for number in numbers]
    write_shards(tmp_path / "hub" / "data", [*names, "test-00000-of-00002"])
    with pytest.warns(UserWarning, match=f"lacks {missing}Going on with the {len(names)} file"):
        assert delivered(tmp_path / "hub" / given) == [(name,) for name in names]


@pytest.mark.filterwarnings("error:.*numbered shard")
@pytest.mark.parametrize(
    ("numbers", "total", "given", "count"),
    [
        ([0, 1], 2, "", 2),
        ([1, 2], 2, "", 2),
        ([0, 1], 4, "train-00001-of-00004.parquet", 1),
        ([0, 1], 4, "train-{00000..00001}-of-00004.parquet", 2),
        (range(10), 20, "train-0000*-of-00020.parquet", 10),
    ],
)
def test_shards_that_were_not_asked_for_are_not_missed(numbers, total, given, count, tmp_path):
    write_shards(tmp_path / "hub", [*(f"train-{number:05}-of-{total:05}" for number in numbers), "test-00000-of-00002"])
    assert len(delivered(tmp_path / "hub" / given)) == count


def test_classes_that_differ_only_in_unicode_form_are_named(tmp_path):
    table = pa.table({"image": [picture()] * 2, "label": ["caf\u00e9", "cafe\u0301"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match="label differ only in their Unicode form"):
        delivered(tmp_path / "a.parquet")
