"""The user's DataLoader: what is kept of it, and that its replacement gives what it gives."""

import collections
import itertools
import json
import random

import numpy as np
import pytest
import torch
from helpers import SMALL, Numbers, config_for, numbers_of, paired, studies
from torch.utils import data
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import InputError, UnsupportedError, make_loader
from speedtune.testing.pictures import COUNT


class Clips(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"wave": torch.arange(10.0 + index), "text": f"clip {index}"}


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence([each["wave"] for each in samples]), len(samples)


class Buckets:
    def __iter__(self):
        return iter([[0, 1, 2], [9], [4, 4, 20, 7, 5]])

    def __len__(self):
        return 3


class Keyed(data.Dataset):
    def __getitem__(self, key):
        return len(key[0]) * key[1]


def pictures(root, *steps):
    return ImageFolder(root, T.Compose([*steps, T.ToTensor()]))


KEPT = {
    "collate_fn": lambda root: DataLoader(Clips(), 5, collate_fn=padded),
    "drop_last": lambda root: DataLoader(Numbers(), 7, drop_last=True),
    "a list as the sampler": lambda root: DataLoader(pictures(root), 2, sampler=[5, 5, 90, 0, 102]),
    "batch_sampler": lambda root: DataLoader(Clips(), batch_sampler=Buckets(), collate_fn=padded),
    "batch_sampler over images": lambda root: DataLoader(pictures(root), batch_sampler=Buckets()),
    "torch's BatchSampler": lambda root: DataLoader(Numbers(), batch_sampler=data.BatchSampler([3, 1, 2], 2, True)),
    "no batching": lambda root: DataLoader([np.ones(3), np.zeros(2)], batch_size=None),
    "batches as keys": lambda root: DataLoader(data.TensorDataset(torch.arange(30)), None, sampler=Buckets()),
    "other keys and no length": lambda root: DataLoader(Keyed(), 2, sampler=[("a", 1), ("abc", 2), ("ab", 5)]),
    "DistributedSampler": lambda root: DataLoader(Numbers(), 4, sampler=data.DistributedSampler(Numbers(), 3, 1)),
    "tensors with a collate_fn": lambda root: DataLoader(data.TensorDataset(torch.arange(9)), 4, collate_fn=len),
    "PIL images for the collate_fn": lambda root: DataLoader(
        ImageFolder(root, target_transform=lambda label: -label),
        16,
        collate_fn=lambda samples: [(np.array(image).sum(), label) for image, label in samples],
    ),
}


@pytest.mark.parametrize(
    ("kind", "library", "workers"),
    paired(list(KEPT), [pytest.param(*each) for each in [("torch", 0), ("torch", 2), ("torchdata", 2)]]),
)
def test_the_replacement_gives_what_their_loader_gives(numbered, kind, library, workers):
    own = KEPT[kind](numbered)
    size = own.batch_size or getattr(own.batch_sampler, "batch_size", 1)
    with make_loader(own, config_for(library, size, workers)) as loader:
        torch.testing.assert_close(list(loader), list(own))
        assert len(loader) == len(own)
        assert (loader.dataset, loader.sampler, loader.collate_fn) == (own.dataset, own.sampler, own.collate_fn)


@pytest.mark.parametrize("library", ["torch", "webdataset", pytest.param("deeplake", marks=pytest.mark.slow)])
def test_a_collate_fn_does_not_cost_the_decoded_layout(numbered, library):
    def mirrored(samples):
        images, labels = data.default_collate(samples)
        return images.flip(0), labels.float()

    own = DataLoader(pictures(numbered, T.CenterCrop(20)), 8, collate_fn=mirrored)
    with make_loader(own, config_for(library, layout="decoded")) as loader:
        torch.testing.assert_close(list(loader), list(own))


@pytest.mark.parametrize(
    ("library", "keywords", "reason"),
    [
        ("webdataset", {"sampler": [1, 2]}, "cannot follow your sampler"),
        ("torchdata", {"worker_init_fn": print}, "worker_init_fn"),
        pytest.param("dali", {"collate_fn": list}, "your collate_fn", marks=pytest.mark.slow),
        pytest.param("ffcv", {"batch_sampler": Buckets()}, "batch_sampler", marks=pytest.mark.slow),
    ],
)
def test_a_library_that_cannot_keep_a_habit_says_so(numbered, library, keywords, reason):
    with pytest.raises(UnsupportedError, match=reason):
        make_loader(DataLoader(pictures(numbered), **keywords), config_for(library))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["ffcv", "dali", "deeplake"])
def test_indexed_libraries_follow_a_sampler(numbered, library):
    order = [7, 7, 100, 3, 0, 55, 7, 9, 1, 2]
    with make_loader(DataLoader(pictures(numbered), 4, sampler=order), config_for(library, 4)) as loader:
        assert numbers_of(loader) == order


def test_worker_init_fn_finds_the_users_dataset():
    def begin(worker):
        data.get_worker_info().dataset[:] = [worker + 100] * 4

    with make_loader(DataLoader([0] * 4, 2, worker_init_fn=begin), config_for("torch", 2)) as loader:
        assert [batch.tolist() for batch in loader] == [[100, 100], [101, 101]]


def test_shuffle_and_drop_last_are_theirs_unless_given():
    def first(own, **keywords):
        return next(iter(make_loader(own, config_for("torch", 40, 0), **keywords))).tolist()

    values = list(range(50))
    assert first(DataLoader(values)) == first(DataLoader(values, shuffle=True), shuffle=False) == values[:40]
    assert first(DataLoader(values, shuffle=True)) != values[:40]
    seeded = [first(DataLoader(values, shuffle=True, generator=torch.Generator().manual_seed(1))) for _ in range(2)]
    assert seeded[0] == seeded[1]
    assert len(make_loader(DataLoader(values, drop_last=True), config_for("torch", 40), drop_last=False)) == 2
    with pytest.raises(InputError, match="sets the order"):
        first(DataLoader(values, sampler=data.SubsetRandomSampler([1])), shuffle=False)


def test_a_sampler_with_no_end(monkeypatch):
    monkeypatch.setattr("speedtune.loading.sampler._SEGMENT", 10)
    own = DataLoader(list(range(7)), 3, sampler=itertools.cycle(range(7)))
    with make_loader(own, config_for("torch", 3)) as loader:
        assert torch.cat(list(itertools.islice(loader, 14))).tolist() == list(range(7)) * 6
        with pytest.raises(TypeError):
            len(loader)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: data.WeightedRandomSampler([1.0] * 40, 30),
        lambda: data.WeightedRandomSampler(
            [1.0] * 40, 30, generator=torch.Generator().manual_seed(random.getrandbits(30))
        ),
        lambda: data.DistributedSampler(range(40), 2, 1),
    ],
)
def test_a_sampler_resumes_in_mid_epoch(sampler):
    def build():
        return make_loader(DataLoader(list(range(40)), 4, sampler=sampler()), config_for("torch", 4, 0))

    loader = build()
    first = torch.cat(list(loader))
    loader.set_epoch(1)
    batches = iter(loader)
    assert not torch.equal(torch.cat([next(batches), next(batches)]), first[:8])
    resumed = build()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    torch.testing.assert_close([*resumed, *resumed], [*batches, *loader])


def test_a_sampler_that_cannot_be_restored_brings_a_warning():
    class Private:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(99).tolist())

    loader = make_loader(DataLoader(list(range(99)), 9, sampler=Private()), config_for("torch", 9, 0))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="another order"):
        next(iter(loader))


def test_under_ranks_a_sampler_is_split_once(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)

    def share(rank, sampler, **keywords):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        loader = make_loader(DataLoader(list(range(21)), 4, sampler=sampler), config_for("torch", 4, 0), **keywords)
        batches = list(loader)
        assert len(batches) == len(loader)
        return torch.cat(batches).tolist()

    assert share(1, data.DistributedSampler(range(21), 2, 1, shuffle=False)) == [*range(1, 21, 2), 0]
    with pytest.warns(UserWarning, match="shard=False"):
        shares = [share(rank, data.SubsetRandomSampler(range(10))) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == list(range(10))
    assert share(1, [3, 4], shard=False) == [3, 4]


def test_a_loader_with_its_own_iteration_is_refused():
    class Repeating(DataLoader):
        def __iter__(self):
            return itertools.cycle(super().__iter__())

    with pytest.raises(InputError, match="Repeating iterates with its own code"):
        make_loader(Repeating([1]), config_for("torch"))


@pytest.mark.slow
def test_tuning_keeps_the_batch_size_and_starts_from_their_settings():
    def own(**changes):
        return DataLoader(Clips(), **{"batch_size": 5, "collate_fn": padded, "num_workers": 1, **changes})

    best = speedtune.tune(own(prefetch_factor=3, persistent_workers=True), trials=3, cutoff=0.05)
    trials = studies()[0].trials
    assert {trial.params["batch_size"] for trial in trials} == {5}
    assert {"num_workers": 1, "prefetch": 3, "persistent": True}.items() <= trials[0].params.items()
    assert "your DataLoader" in str(best)
    torch.testing.assert_close(list(best.loader()), list(own()))
    assert [size for _, size in best.loader(data=data.Subset(Clips(), range(7)), shuffle=False)] == [5, 2]
    assert speedtune.load_best(own()).config == best.config
    for changes, difference in [({"collate_fn": list}, "collate_fn"), ({"batch_size": 6}, "batch size")]:
        with pytest.raises(speedtune.NotTunedError, match=difference):
            speedtune.load_best(own(**changes))


@pytest.mark.slow
def test_tuning_images_with_a_sampler_and_a_collate_fn_checks_and_uses_copies(numbered):
    sampler = data.WeightedRandomSampler([1.0] * COUNT, 40)
    own = DataLoader(pictures(numbered, T.RandomResizedCrop(8)), 8, sampler=sampler, collate_fn=len)
    best = speedtune.tune(own, libraries="torch,webdataset", trials=4, cutoff=0.05)
    assert "decoded" in {trial.params["layout"] for trial in studies()[0].trials if trial.value}
    assert list(best._record.left_out) == ["webdataset"]
    assert list(best.loader()) == [8] * 5


@pytest.mark.slow
def test_a_dataset_that_worker_init_fn_sets_up_never_runs_without_workers():
    own = DataLoader(Numbers(), 8, num_workers=1, worker_init_fn=random.seed)
    best = speedtune.tune(own, **SMALL)
    assert {trial.params["num_workers"] for trial in studies()[0].trials} == {1}
    assert "worker_init_fn" in best._record.left_out["0 workers"]


@pytest.mark.slow
@pytest.mark.usefixtures("real_clock")
def test_batches_of_their_own_are_counted_by_their_samples():
    own = DataLoader(Clips(), batch_sampler=Buckets(), collate_fn=padded)
    with pytest.raises(InputError, match="makes its own batches"):
        speedtune.tune(own, batch_size=[2, 4])
    best = speedtune.tune(own, step_time=0.05, trials=1, cutoff_batches=3)
    assert 20 < best.samples_per_second <= 3 / 0.05  # counting batches would give 20 at most


@pytest.mark.parametrize("library", ["torch", "torchdata"])
def test_a_datasets_own_generators_do_not_repeat_in_workers(library):
    class Noisy(Numbers):
        def __getitem__(self, index):
            return torch.tensor([self._new.random(), self.old.rand(), self.plain.random()], dtype=torch.float64)

    dataset = Noisy()
    dataset._new, dataset.old, dataset.plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    with make_loader(DataLoader(dataset), config_for(library)) as loader:
        assert len(torch.cat([*loader, *loader]).unique()) == 2 * 40 * 3
    assert dataset._new.random() == np.random.default_rng(0).random()


def test_a_sampler_with_a_length_and_yet_no_end(monkeypatch):
    class Endless(list):
        def __iter__(self):
            return itertools.cycle(range(7))

    monkeypatch.setattr("speedtune.loading.sampler._SEGMENT", 10)
    with make_loader(DataLoader(list(range(7)), 3, sampler=Endless(range(7))), config_for("torch", 3, 0)) as loader:
        assert [len(batch) for batch in itertools.islice(loader, 14)] == [3] * 14


IN_A_MODULE = random.Random(0)


class Noisy(data.Dataset):
    of_the_class = np.random.default_rng(0)

    def __init__(self):
        self._private = [torch.Generator().manual_seed(0)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.of_the_class.random(), torch.rand((), generator=self._private[0]), IN_A_MODULE.random(), self.start


def note_the_seed(number):
    data.get_worker_info().dataset.start = torch.initial_seed()


def test_no_generator_or_workers_seed_repeats_between_workers_and_epochs():
    with make_loader(
        DataLoader(Noisy(), 2, shuffle=True, num_workers=2, worker_init_fn=note_the_seed), config_for("torch", 2)
    ) as loader:
        *draws, seeds = (torch.cat(column).tolist() for column in zip(*loader, *loader, strict=True))
    assert [len(set(each)) for each in (*draws, seeds)] == [16, 16, 16, 4]


def test_a_namedtuple_stays_one_under_a_transform():
    pair = collections.namedtuple("Pair", "signal label")
    batch = next(iter(make_loader([pair(torch.ones(2), 0)] * 8, config_for("torch", 8, 0), transform=torch.neg)))
    assert batch.signal.sum() == -16


def test_an_assignment_that_would_be_ignored_is_refused():
    loader = make_loader(DataLoader(Numbers(), 8), config_for("torch", 8, 0))
    with pytest.raises(InputError, match="collate_fn cannot be changed"):
        loader.collate_fn = list
    with pytest.raises(InputError, match="batch_size cannot be changed"):
        loader.batch_sampler.batch_size = 2
