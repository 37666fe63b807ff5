"""Tables in a bucket, and what a loader keeps of its downloads."""

import pytest
from helpers import assert_one_epoch, config_for
from samples import write_shards
from servers import upload
from tabular import assert_captioned, write_captioned_shards, write_label_table, write_parquet, write_zarr

from speedtune import make_loader
from speedtune.cache.store import Cache

pytestmark = pytest.mark.slow

WRITERS = {"folder": None, "shards": write_shards, "parquet": write_parquet, "labels": write_label_table}


def kept():
    return [entry for entry in Cache().entries() if entry.name.startswith("downloads-")]


def downloaded(proxy, loader):
    before = proxy.received
    assert_one_epoch(loader)
    return proxy.received - before


@pytest.mark.parametrize(
    ("kind", "library"), [*((kind, "torch") for kind in WRITERS), ("shards", "webdataset"), ("parquet", "torchdata")]
)
def test_a_source_is_downloaded_once(numbered, tmp_path, bucket, proxy, kind, library):
    if WRITERS[kind]:
        WRITERS[kind](tmp_path / "data", numbered)
    url = upload(tmp_path / "data" if WRITERS[kind] else numbered, f"{bucket}/data") + "/train.csv" * (kind == "labels")
    with make_loader(url, config_for(library)) as loader:
        assert downloaded(proxy, loader) > 0
        assert (downloaded(proxy, loader), len(kept())) == (0, 1)
    assert kept() == []


@pytest.mark.parametrize(
    ("library", "options"), [("torch", {}), ("torchdata", {"reads": "blocks"}), ("webdataset", {})]
)
def test_a_copy_is_downloaded_once(numbered, bucket, proxy, library, options, monkeypatch):
    monkeypatch.setattr("speedtune.libraries.shared.shards._MOST_SAMPLES", 20)
    with make_loader(numbered, config_for(library, layout="decoded", options=options), cache_dir=bucket) as loader:
        assert downloaded(proxy, loader) > 300_000
        assert downloaded(proxy, loader) == 0


@pytest.mark.parametrize("max_disk", [0, 200_000])
def test_it_keeps_no_more_than_max_disk(numbered, bucket, proxy, max_disk):
    with make_loader(numbered, config_for("torch", layout="decoded"), cache_dir=bucket, max_disk=max_disk) as loader:
        first, second = downloaded(proxy, loader), downloaded(proxy, loader)
        assert sum(entry.size for entry in kept()) <= max_disk
        assert second / first == pytest.approx(0.55 if max_disk else 1, abs=0.1)


def test_damage_to_what_is_kept_costs_a_download(numbered, bucket, proxy):
    with make_loader(upload(numbered, bucket), config_for("torch")) as loader:
        assert_one_epoch(loader)
        for file in Cache().root.glob("downloads-*/data/*/*"):
            file.write_bytes(file.read_bytes()[:-9] + bytes(9))
        assert downloaded(proxy, loader) > 0
        assert downloaded(proxy, loader) == 0


def test_captions_and_zarr_in_a_bucket(numbered, tmp_path, bucket):
    shards = upload(write_captioned_shards(tmp_path / "shards", numbered), f"{bucket}/shards")
    assert_captioned(make_loader(shards, config_for("webdataset")))
    assert_one_epoch(make_loader(upload(write_zarr(tmp_path / "zarr", numbered), f"{bucket}/z"), config_for("torch")))
