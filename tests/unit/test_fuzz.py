"""Seeded damage to our own formats. A reader gives what was written, or says that it cannot."""

import json
import shutil
import tempfile
import warnings
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FULL_MATRIX, Numbers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from speedtune import Config, SpeedtuneError, make_loader
from speedtune.cache.calls import CallCache, key_of
from speedtune.cache.notes import arrays_in, note_of
from speedtune.config import as_dict, load_config
from speedtune.samples.records import pack, schema_from_json, schema_of, schema_to_json, unpack


def seeded(examples):
    count = examples * (20 if FULL_MATRIX else 1)
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def damages(draw):
    """A function from a file's bytes to others."""
    kind, share = draw(st.sampled_from(["flip", "flip", "cut", "zero", "insert"])), draw(st.integers(0, 9_999)) / 10_000
    noise = draw(st.binary(min_size=1, max_size=8))

    def damage(content):
        at = int(share * len(content))
        flipped = bytes(byte ^ (mask or 1) for byte, mask in zip(content[at:], noise, strict=False))
        rest = {"flip": flipped + content[at + len(noise) :], "zero": bytes(len(content) - at), "cut": b""}
        return content[:at] + rest.get(kind, noise + content[at:])

    return damage


SCALARS = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(max_size=6)
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
IMAGES = torch.utils.data.TensorDataset(
    torch.randint(256, (6, 3, 4, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8), torch.arange(6)
)


@pytest.mark.parametrize("kind", ["pack", "shards", "records"])
def test_a_loader_on_damaged_files_gives_the_same_samples(home, tmp_path, kind):
    def epoch():
        config = Config(library="webdataset" if kind == "shards" else "torch", batch_size=40, layout="decoded")
        data, more = (Numbers(count=6), {"convert": True, "data_version": 1}) if kind == "records" else (IMAGES, {})
        with warnings.catch_warnings(action="ignore"), make_loader(data, config, shuffle=False, **more) as loader:
            return list(loader)

    expected = epoch()
    whole = shutil.copytree(home / "cache", tmp_path / "whole")
    files = sorted(path.relative_to(whole) for path in whole.glob("*.speedtune-copy/**/*") if path.is_file())

    @seeded(25 if kind == "records" else 80)
    @given(st.sampled_from(files), damages())
    def check(file, damage):
        shutil.rmtree(home / "cache")
        shutil.copytree(whole, home / "cache")
        (home / "cache" / file).write_bytes(damage((whole / file).read_bytes()))
        torch.testing.assert_close(epoch(), expected, rtol=0, atol=0)

    check()


@seeded(80)
@given(st.sampled_from(["index", "*.values"]), damages())
def test_a_damaged_call_cache_gives_an_entry_whole_or_not_at_all(name, damage):
    entries = {key_of(number): bytes([number + 1]) * size for number, size in enumerate([1, 90, 5000, 70])}
    with tempfile.TemporaryDirectory() as folder, closing(CallCache(Path(folder), None)) as cache:
        assert all(cache.write(key, content, has_returned=True) for key, content in entries.items())
        for path in cache.folder.glob(name):
            path.write_bytes(damage(path.read_bytes()))
        for _ in range(2):
            for key, content in entries.items():
                assert cache.read(key) in (None, content)
                cache.write(key, content, has_returned=True)


@seeded(100)
@given(damages())
def test_a_damaged_note_is_computed_again(damage):
    note = note_of({"sizes": np.arange(20)})
    assert arrays_in(note)["sizes"].tolist() == list(range(20))
    assert arrays_in(damage(note)) is None or damage(note) == note


@seeded(150)
@given(VALUES)
def test_any_sample_and_its_schema_come_back(sample):
    assert repr(unpack(record := pack(sample))) == repr(sample)
    assert schema_from_json(json.loads(json.dumps(schema_to_json(schema_of(record))))) == schema_of(record)


SAVED = {
    "format_version": 1,
    **as_dict(Config(library="torch", batch_size=2, options={"engine": "numpy"})),
    "device": "cpu",
}


def changed(content):
    keys = st.sampled_from([*content, "stream"])
    return st.dictionaries(keys, VALUES, min_size=1, max_size=2).map(lambda changes: content | changes)


@seeded(300)
@given(
    damages().map(lambda damage: damage(json.dumps(SAVED).encode()))
    | (changed(SAVED) | VALUES | changed(SAVED["options"]).map(lambda options: SAVED | {"options": options})).map(
        lambda content: json.dumps(content).encode()
    )
)
def test_any_loader_json_gives_a_loader_or_one_of_our_errors(content):
    with tempfile.TemporaryDirectory() as folder, suppress(SpeedtuneError):
        (path := Path(folder, "loader.json")).write_bytes(content)
        config = load_config(path)[0]
        assert hash(config) == hash(Config(**as_dict(config)))
        assert len(make_loader(Numbers(), path)) == -(-40 // config.batch_size)


STATE = make_loader(Numbers(), Config(library="torch", batch_size=8), seed=0).state_dict() | {"batch": 2}


@seeded(200)
@given(
    changed({key: value for key, value in STATE.items() if key != "config"}).map(
        lambda state: {"config": STATE["config"]} | state
    )
    | VALUES.map(lambda config: STATE | {"config": config})
)
def test_any_state_resumes_or_is_refused(state):
    loader = make_loader(Numbers(), Config(library="torch", batch_size=8))
    with suppress(SpeedtuneError):
        loader.load_state_dict(state)
        assert len(list(loader)) == max(0, 5 - int(state["batch"]))
