"""IterableDatasets, which must give the same samples under whatever setting wins."""

import functools
import io
import itertools
import os
import random

import pytest
import torch
from helpers import SMALL, config_for, studies
from own_datasets import assert_equal, loader_for, picture
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import transforms as T

import speedtune
from speedtune import UnsupportedError, make_loader
from speedtune.cache.store import Cache
from speedtune.config import save_config
from speedtune.measure import splitting
from speedtune.sources.resolve import open_source


class Stream(IterableDataset):
    def __init__(self, how="splits", count=53, noise=None):
        self.how, self.count, self.noise = how, count, noise
        self.part = (0, 1)

    def __iter__(self):
        info, (first, stride), count = get_worker_info(), self.part, self.count
        if info and self.how in ("splits", "drops the remainder"):
            first, stride = info.id, info.num_workers
        if self.how == "drops the remainder":
            count -= count % stride
        numbers = itertools.count(first, stride) if count is None else range(first, count, stride)
        return ((number, self.noise()) if self.noise else number for number in numbers)


def split_from_outside(worker):
    get_worker_info().dataset.part = worker, get_worker_info().num_workers


def verdict(data, workers):
    source = open_source(data, Cache())
    one = splitting.probe(source, 1, 0, None, lambda: None)
    known = one.samples.total() if one.ended else None
    repeatable = one.ended and splitting.probe(source, 1, 1, known, lambda: None).samples == one.samples
    given = splitting.probe(source, workers, 0, known, lambda: None)
    return splitting.why_changed(workers, given, one, repeatable, is_theirs=False)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (Stream(), None),
        (Stream(noise=random.random), None),
        (Stream(count=None), None),
        (DataLoader(Stream("ignores"), worker_init_fn=split_from_outside), None),
        (Stream("ignores"), "106 samples in place of 53"),
        (Stream("ignores", noise=lambda: os.urandom(4)), "106 samples"),
        (Stream("drops the remainder"), "52 samples"),
        (Stream("ignores", count=None), "the same samples"),
        (Stream("ignores", count=None, noise=random.random), "does not split itself"),
    ],
)
def test_worker_counts_that_change_the_samples_are_found(data, reason, monkeypatch):
    monkeypatch.setattr(splitting, "_MOST_SAMPLES", 500)
    assert verdict(data, 0) is None
    assert reason in verdict(data, 2) if reason else verdict(data, 2) is None


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_all_batches_but_the_last_are_full_whatever_the_workers(workers):
    with make_loader(Stream(), config_for("torch", 8, workers)) as loader:
        batches = list(loader)
    assert [len(batch) for batch in batches] == [8] * 6 + [5]
    assert sorted(torch.cat(batches).tolist()) == list(range(53))
    assert len(list(make_loader(DataLoader(Stream(), drop_last=True), config_for("torch", 8, workers)))) == 6


def test_a_stream_repeats_by_seed_differs_by_epoch_and_resumes_by_reading_past():
    def build():
        return make_loader(Stream(noise=random.random), config_for("torch"), seed=1)

    loader = build()
    first, batches = list(loader), iter(loader)
    assert not torch.equal(next(batches)[1], first[0][1])
    resumed = build()
    torch.testing.assert_close(list(resumed), first)
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close(list(resumed), list(batches))
    with pytest.raises(TypeError):
        len(loader)
    with pytest.raises(UnsupportedError, match="IterableDataset"):
        make_loader(Stream(), config_for("torchdata"))


@pytest.mark.slow
def test_a_stream_that_does_not_split_cannot_win_by_repeating(capsys):
    own = DataLoader(Stream("ignores"), 8, num_workers=2)
    best = speedtune.tune(own, **{**SMALL, "libraries": None, "num_workers": [0, 1, 2, 3], "trials": 9})
    assert {trial.params["num_workers"] for trial in studies()[0].trials} == {0, 1}
    assert "159 samples in place of 53" in best._record.left_out["3 workers"]
    assert "with your DataLoader's 2 workers" in capsys.readouterr().err
    assert torch.cat(list(best.loader())).tolist() == list(range(53))
    with pytest.raises(speedtune.InputError, match="None of the chosen worker counts"):
        speedtune.tune(own, num_workers=3)


@pytest.mark.slow
def test_a_stream_with_no_end_that_splits_is_tuned_over_workers():
    best = speedtune.tune(Stream(count=None), **{**SMALL, "num_workers": [2], "trials": 1})
    assert best.num_workers == 2
    assert "unknown length" in str(best)
    assert "checked on the dataset's first" in str(best)


def test_loader_json_gives_its_workers_only_to_the_stream_that_was_checked(tmp_path):
    checked = open_source(Stream(), Cache()).identity()["code"]
    save_config(tmp_path / "loader.json", config_for("torch"), "cpu", checked)
    assert make_loader(Stream(), tmp_path / "loader.json").num_workers == 2
    assert len(torch.cat(list(make_loader(Stream("ignores"), tmp_path / "loader.json")))) == 53


@pytest.mark.slow
def test_a_stream_with_its_own_generator_is_not_moved_into_workers():
    best = speedtune.tune(Stream(noise=functools.partial(random.Random.random, random.Random(0))), **SMALL)
    assert (best.num_workers, "own random generator" in str(best)) == (0, True)


class Pictures(IterableDataset):
    """It holds transformed samples from one batch to the next, as a shuffle buffer does."""

    def __init__(self):
        self.transform = T.Compose([T.RandomResizedCrop(24), T.ColorJitter(0.3), T.ToTensor()])

    def __iter__(self):
        held = []
        for number in range(11):
            held.append({"image": self.transform(picture(number)), "number": number})
            if len(held) > 2:
                yield held.pop(random.randrange(3))
        yield from held


@pytest.mark.parametrize("workers", [0, 1])
def test_the_kernels_do_a_streams_work_on_pixels(workers):
    ours = loader_for(Pictures(), "transforms", workers)
    assert_equal(list(ours), list(loader_for(Pictures(), None, workers)))
    assert ours.readers.counts["enhance"]


class Files(IterableDataset):
    """As WebDataset decodes: from bytes in memory. It holds opened images from one batch to the next."""

    def __init__(self, count=11):
        self.transform, self.files, self.count = T.Compose([T.RandomResizedCrop(24), T.ToTensor()]), [], count
        for number in range(11):
            picture(number, 400, 480).save(content := io.BytesIO(), "PNG")
            self.files.append(content.getvalue())

    def __iter__(self):
        held = []
        for number, file in enumerate(itertools.islice(itertools.cycle(self.files), self.count)):
            with io.BytesIO(file) as stream:
                (image := Image.open(stream)).load()
            held.append((image.convert("RGB"), number))
            if len(held) > 2:
                image, label = held.pop(random.randrange(3))
                yield self.transform(image), label
        yield from ((self.transform(image), label) for image, label in held)


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_stream_decodes_is_cached(workers):
    ours, plain = loader_for(Files(), "reads", workers), loader_for(Files(), None, workers)
    for _ in range(3):
        assert_equal(list(ours), list(plain))
    assert ours.readers.counts["hits"] >= 11


def test_the_users_collate_fn_never_runs_in_the_training_process():
    loader = loader_for(Files(), None, 2, collate_fn=lambda samples: (len(samples), os.getpid()))
    sizes, processes = zip(*loader, strict=True)
    assert sizes == (4, 4, 4, 4, 4, 2) and os.getpid() not in processes


@pytest.mark.slow
@pytest.mark.parametrize("count", [11, None])
def test_cached_reads_compete_only_where_a_whole_pass_can_be_timed(count, monkeypatch):
    monkeypatch.setattr(splitting, "_SECONDS", 0.2)
    monkeypatch.setattr("speedtune.measure.runner._CUTOFFS_TO_FILL", 600 if count else 1)
    best = speedtune.tune(DataLoader(Files(count), 4), **{**SMALL, "batch_size": 4, "num_workers": 0})
    tried = {trial.params.get("reuse") for trial in studies()[0].trials if trial.value}
    assert ("reads" in tried, "transforms" in tried) == (bool(count), True)
    assert ("a pass over the stream takes over" in str(best)) == (count is None)
