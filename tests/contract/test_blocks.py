"""torchdata reading blocks from a real MinIO server."""

import json
import threading
import time
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from helpers import FULL_MATRIX, assert_one_epoch, config_for, numbers_of
from samples import write_coco
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import datasets
from torchvision import transforms as T

from speedtune import UnsupportedError, make_loader
from speedtune.cache.store import Cache
from speedtune.loading.build import build_loader
from speedtune.planning.candidates import candidates_for
from speedtune.planning.preparing import make_job, surveyed
from speedtune.planning.space import load_space
from speedtune.sources.resolve import Opener, open_source
from speedtune.system import s3
from speedtune.system.s3 import S3Path
from speedtune.testing import LibraryContract
from speedtune.testing.pictures import COUNT

pytestmark = pytest.mark.slow

PICTURE = 32 * 32 * 3


def blocks(layout="decoded", method="thread", **more):
    return config_for("torchdata", layout=layout, options={"reads": "blocks", "method": method}, **more)


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    """Shards of 20 pictures, in blocks of 8, shuffled through a buffer of 20."""
    monkeypatch.setattr("speedtune.libraries.shared.shards._MOST_SAMPLES", 20)
    monkeypatch.setattr("speedtune.libraries.shared.blocks.BLOCK_BYTES", 8 * PICTURE)


@pytest.fixture
def downloads(monkeypatch):
    """The size of each ranged request."""
    sizes, read = [], S3Path.read_bytes

    def noted(self, offset=0, size=None):
        sizes.extend([size] if size else [])
        return read(self, offset, size)

    monkeypatch.setattr(S3Path, "read_bytes", noted)
    return sizes


class TestContract(LibraryContract):
    library = "torchdata"
    every_variant, refuses = FULL_MATRIX, {}
    further = "ranks_get.*False|random_steps|awkward(?!.*resized)|uint8|unknown_step|Uniform"

    def variants(self):
        pairs = [("decoded", "thread"), ("encoded", "process")]
        return {f"{layout}-{method}": {"layout": layout, "method": method} for layout, method in pairs}

    @pytest.fixture
    def build(self, variant, bucket):
        # Connections are kept for the whole process, so they are opened before any test counts its files.
        (path := S3Path.reach(f"{bucket}/x")).write_bytes(b"x" * 300_000)
        with ExitStack() as streams:
            for opened in [streams.enter_context(path.open()) for _ in range(s3.CONCURRENT)]:
                opened.read(1)
                streams.callback(opened.read)
        with ExitStack() as loaders:

            def build(data, batch_size=8, workers=1, prefetch=2, **more):
                config = blocks(**variant, batch_size=batch_size, num_workers=workers, prefetch=prefetch)
                return loaders.enter_context(make_loader(data, config, **{"cache_dir": bucket, **more}))

            yield build


def test_an_epoch_downloads_each_byte_once_in_few_requests(numbered, bucket, downloads):
    with make_loader(numbered, blocks(), cache_dir=bucket) as loader:
        assert_one_epoch(loader)
    assert sum(downloads) == COUNT * PICTURE
    assert len(downloads) == 5 * 3 + 1


@pytest.mark.parametrize(("library", "reads"), [("torchdata", "blocks"), ("litdata", "chunks")])
def test_folds_stream_one_copy(numbered, bucket, library, reads):
    parent = datasets.ImageFolder(numbered, T.ToTensor())
    config = config_for(library, layout="decoded", num_workers=1, options={"reads": reads})
    for rows in (range(20, COUNT), range(70)):
        with make_loader(Subset(parent, rows), config, cache_dir=bucket, shuffle=True) as loader:
            assert sorted(numbers_of(loader)) == list(rows)
    assert len(loader.readers.copy.contents) == COUNT
    assert len({entry.name for place in (bucket, None) for entry in Cache(place).entries()}) == 1


def test_a_rank_downloads_only_the_blocks_of_its_share(numbered, bucket, downloads, monkeypatch):
    loader = make_loader(numbered, blocks(), cache_dir=bucket)
    for name, value in {"is_initialized": True, "get_world_size": 4, "get_rank": 1}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert len(numbers_of(loader)) == 26
    assert 26 * PICTURE <= sum(downloads) <= (26 + 2 * 7) * PICTURE  # at each end, it shares a block with another rank


def test_each_lap_of_a_trial_downloads_again(numbered, bucket, downloads):
    job = make_job(open_source(numbered, cache := Cache(bucket)), None, None, cache)
    with build_loader(job, blocks(), for_timing=True) as loader:
        reader = loader.readers.take()
        tasks = replace(loader._schedule(), count=10 * 96, sample=COUNT).tasks(0, reader.streams)
        assert len(list(reader.epoch(tasks))) == 120
        reader.close()
    assert sum(downloads) >= 10 * 96 * PICTURE


def test_only_a_few_blocks_are_held_however_slow_the_step(bucket, downloads):
    with make_loader("random:count=1000,size=32", blocks(num_workers=0), cache_dir=bucket) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.3)
        assert sum(downloads) < 100 * PICTURE
        tracemalloc.start()
        try:
            for _ in range(110):
                next(batches)
            held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/http/client.py")])
        finally:
            tracemalloc.stop()
    assert 8 * PICTURE < sum(trace.size for trace in held.traces) < 200 * PICTURE


def test_a_dropped_connection_is_retried_and_then_fails_loudly(numbered, bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3, "_PATIENCE_SECONDS", 1.5)
    with make_loader(numbered, blocks(), cache_dir=bucket, max_disk=0) as loader:
        proxy.cuts, proxy.cut_after = 3, 2500
        assert_one_epoch(loader)
        assert proxy.cuts == 0
        proxy.cuts, proxy.cut_after = 10**9, 0
        with pytest.raises(s3.Dropped, match=r"after \d+ tries"):
            list(loader)


def test_a_shard_that_was_cut_short_is_named_and_bypassed(numbered, bucket):
    with make_loader(numbered, blocks("encoded"), cache_dir=bucket) as loader:
        root = S3Path.reach(bucket)
        shard = root / next(each.key for each in root.walk() if each.key.endswith("shard-000001.bin"))
        shard.write_bytes(shard.read_bytes()[:-10])
        with pytest.warns(UserWarning, match=r"damaged: .*shard-000001\.bin is shorter"):
            assert_one_epoch(loader)


def test_blocks_are_used_only_when_asked_for_and_possible(numbered, bucket, tmp_path):
    saved = {"library": "torchdata", "layout": "decoded", "batch_size": 8, "num_workers": 2}
    assert make_loader(numbered, config_for(**saved), cache_dir=bucket).config.options["reads"] == "samples"
    assert "reads" not in make_loader(numbered, blocks()).config.options
    assert {entry.name.partition("-")[0] for entry in Cache(bucket).entries()} == {"pack"}


def test_a_sampler_is_refused_by_blocks_and_tuned_without_them(numbered, bucket):
    theirs = DataLoader(datasets.ImageFolder(numbered, T.ToTensor()), 8, sampler=[5, 90, 5, 1])
    with pytest.raises(UnsupportedError, match="cannot follow your sampler"):
        make_loader(theirs, blocks(), cache_dir=bucket)
    assert not Cache(bucket).entries()
    assert numbers_of(make_loader(theirs, blocks())) == [5, 90, 5, 1]
    job = surveyed(make_job(Opener.of(theirs, Cache(bucket)).open(), None, None, Cache(bucket)))
    candidates = candidates_for(job, load_space("quick", {"libraries": "torchdata"}, 2), 2)
    assert {"decoded", "encoded"} <= {probe.layout for probe in candidates.probes}
    assert not any("reads" in config.options for config in [*candidates.probes, *candidates.settings])


def test_a_state_from_mid_epoch_is_refused_where_the_order_would_differ(numbered, bucket):
    with make_loader(numbered, blocks(), cache_dir=bucket) as remote, make_loader(numbered, blocks()) as local:
        batches = iter(remote)
        next(batches)
        with pytest.raises(UnsupportedError, match="shuffles in another way"):
            local.load_state_dict(remote.state_dict())
        list(batches)
        local.load_state_dict(remote.state_dict())
        assert_one_epoch(local)


def test_an_abandoned_pass_leaves_no_thread_with_samples_for_its_workers(bucket):
    def slow(image):
        time.sleep(0.01)
        return T.ToTensor()(image)

    def feeders():
        return {thread for thread in threading.enumerate() if thread.name == "QueueFeederThread"}

    config, before = blocks("encoded", "process", batch_size=32, num_workers=1, prefetch=4), feeders()
    with make_loader("random:count=200,size=128", config, transform=slow, cache_dir=bucket) as loader:
        batches = iter(loader)
        next(batches)
        assert feeders() - before
        batches.close()
    assert not feeders() - before


def test_a_comparison_streams_blocks_and_lists_their_format(numbered, bucket, run):
    flags = ["--libraries", "torchdata", "--batch-size", "8", "--num-workers", "0", "--repeats", "1", "--json"]
    result = json.loads(run("compare", "--dataset", numbered, "--remote", bucket, "--cutoff-batches", "3", *flags)[1])
    (remote,) = [row for row in result["rows"] if row["run"] == "remote"]
    assert remote["options"] == {"reads": "blocks", "engine": "compiled"}
    assert [each["name"] for each in result["formats"]] == ["pack (encoded)", "blocks (encoded), in the bucket"]


class Texts(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"text": "é" * index, "number": index}


def test_samples_that_are_not_images_and_images_with_boxes_arrive_whole(bucket, tmp_path):
    with make_loader(Texts(), blocks(), convert=True, cache_dir=bucket) as loader:
        pairs = [pair for batch in loader for pair in zip(batch["number"].tolist(), batch["text"], strict=True)]
    assert sorted(pairs) == [(index, "é" * index) for index in range(50)]

    def by_id(config, **more):
        with make_loader(coco, config, transform=T.ToTensor(), **more) as loader:
            samples = [pair for batch in loader for pair in zip(*batch, strict=True)]
        return {int(target["image_id"]): (image.tolist(), target["boxes"].tolist()) for image, target in samples}

    coco = write_coco(tmp_path)
    assert by_id(blocks(batch_size=2), cache_dir=bucket) == by_id(config_for("torch", 2, 0))
