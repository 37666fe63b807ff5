"""Any sample as a record of bytes, and the schema that describes many."""

import dataclasses
import json
import re
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FULL_MATRIX
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import default_collate

import speedtune
from speedtune import UnsupportedError
from speedtune.samples.classes import find_classes
from speedtune.samples.records import pack, schema_from_json, schema_of, schema_to_json, unpack, unpack_stacked
from speedtune.samples.tree import containers
from speedtune.sources.base import Source
from speedtune.sources.dataset.frozen import FrozenWriter, entry_of, open_frozen
from speedtune.testing.awkward_samples import Assorted, Clip, Uniform, assert_same


def classes_of(record):
    return find_classes((each.name, each.keys) for each in containers(schema_of(record).tree) if ":" in each.name)


def there_and_back(sample):
    return unpack(record := pack(sample), classes_of(record))


def test_a_sample_comes_back_as_it_was():
    sample = {
        "tensors": (torch.rand(2, 3).T, torch.tensor(True), torch.zeros(0, 4), torch.ones(3, dtype=torch.bfloat16)),
        "arrays": [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.float32(0.5), np.array(["ab"]), np.zeros((0, 2))],
        7: ["tuple", None, 1, 1.0, float("inf"), b"\x00\xff", "\ud800", 2**70, 1j, bytearray(b"a")],
        (1, "key"): [[], (), {}, [1, 2.0], [True, False], [2**63, 0]],
    }
    assert repr(there_and_back(sample)) == repr(sample)
    assert_same(there_and_back(Assorted()[5]), Assorted()[5])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_an_image_keeps_its_mode(mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 11), np.uint8)).convert(mode)
    assert_same(there_and_back(image), image)


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    arrays.arrays(st.sampled_from(["?", "u1", "i8", "f2", "f4"]), arrays.array_shapes(min_side=0)).map(
        torch.from_numpy
    ),
)
TREES = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        st.lists(parts),
        st.lists(parts).map(tuple),
        st.dictionaries(st.text() | st.integers(), parts),
        st.builds(Clip, parts, parts),
    ),
    max_leaves=8,
)


@settings(max_examples=1000 if FULL_MATRIX else 100, deadline=None, derandomize=True, database=None)
@given(TREES)
def test_any_tree_of_known_leaves_comes_back(sample):
    assert_same(there_and_back(sample), sample)


@pytest.mark.parametrize(
    ("leaf", "name"),
    [({1}, "set"), (np.array([object()]), "ndarray of object"), (Path("a"), "PosixPath"), (len, "builtin")],
)
def test_what_only_pickle_could_store_is_named(leaf, name):
    with pytest.raises(UnsupportedError, match=f"hold a {name}"):
        pack([{"a": leaf}, 1])


def test_a_stored_name_finds_only_namedtuples_and_dataclasses():
    @dataclasses.dataclass
    class Scaled:
        value: int

        def __post_init__(self):
            self.value *= 2

    assert there_and_back(Scaled(2)).value == 4
    assert type(there_and_back((point := namedtuple("Point", "x y"))(1, "a"))) is point
    with pytest.raises(UnsupportedError, match="no such class"):
        find_classes([("subprocess:Popen", ["args"])])


def test_a_schema_names_each_kind():
    schema = schema_of(pack(Assorted()[1]))
    kinds = {field.path: field.kind for field in schema.fields}
    assert kinds["views", 0] == "image"
    assert kinds["masks", 0] == kinds["masks", 1] == "mask"
    assert kinds["boxes",] == "boxes"
    assert kinds["clip", "wave"] == kinds["caption", "tokens"] == "array"
    assert [kinds[path] for path in [("clip", "rate"), ("caption", "text"), (7, "raw")]] == ["number", "text", "bytes"]
    assert schema_from_json(json.loads(json.dumps(schema_to_json(schema)))) == schema


@pytest.mark.parametrize(("lengths", "is_fixed"), [([2, 2, 2], True), ([2, 3, 2], False)])
def test_frozen_samples_have_a_fixed_schema_only_if_all_are_alike(lengths, is_fixed, tmp_path):
    writer = FrozenWriter(tmp_path)
    for length in lengths:
        writer.add([entry_of({"wave": np.zeros(length)})])
    writer.finish()
    assert open_frozen(tmp_path).schema.is_fixed is is_fixed


def test_records_of_one_shape_are_stacked_without_unpacking_each():
    samples = [Uniform()[index] for index in range(7)]
    records = list(map(pack, samples))
    assert_same(unpack_stacked(records, classes_of(records[0])), default_collate(samples))
    same_length = [pack(np.zeros(shape, np.uint8)) for shape in [(2, 3), (3, 2)]]
    assert unpack_stacked(same_length, {}) is unpack_stacked([pack("a"), pack("b")], {}) is None


def test_only_sources_know_a_format_or_a_class_of_source():
    def below(kind):
        return [kind.__name__, *(name for each in kind.__subclasses__() for name in below(each))]

    package = Path(speedtune.__file__).parent
    files = {path.relative_to(package).as_posix(): path.read_text() for path in package.rglob("*.py")}
    test = re.compile(rf"(isinstance|issubclass)\(.*\b({'|'.join(below(Source))})\b")
    testers = {name for name, text in files.items() if test.search(text)}
    assert testers
    assert {name.partition("/")[0] for name in testers} == {"sources"}
    knowers = {name for name, text in files.items() if re.search(r"Coco[A-Z]|\bcoco\b", text)}
    assert knowers == {"sources/coco.py", "sources/formats.py"}
