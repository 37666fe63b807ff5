"""A loader from `make_loader` runs the user's code where their own loader would, and keeps together what belongs so."""

import copy
import os
import random
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import config_for
from own_datasets import COUNT, Own, assert_equal, loader_for, write_pictures
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset, get_worker_info
from torchvision import datasets
from torchvision import transforms as T

import speedtune
from speedtune.batches.contents import Contents
from speedtune.batches.plan import Route
from speedtune.cache.store import Cache
from speedtune.planning.candidates import candidates_for
from speedtune.planning.preparing import make_job, surveyed
from speedtune.planning.space import load_space
from speedtune.sources.resolve import open_source

AUGMENT = T.Compose([T.RandomResizedCrop(24), T.ColorJitter(0.3), T.RandomHorizontalFlip(), T.ToTensor()])
DECODED = config_for("torch", 8, 0, layout="decoded")
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


class Photos(Own):
    """`extra` makes the sample's second part."""

    def __init__(self, paths, extra=lambda self, index: index, **attributes):
        vars(self).update(attributes, paths=paths, extra=extra)

    def __getitem__(self, index):
        return AUGMENT(Image.open(self.paths[index]).convert("RGB")), self.extra(self, index)


@pytest.fixture
def paths(tmp_path):
    return write_pictures(tmp_path, "jpg")


def extras(loader):
    return torch.cat([extra if torch.is_tensor(extra) else torch.stack(extra, 1) for _, extra in loader])


@with_and_without_workers
@pytest.mark.parametrize("reuse", ["reads", "transforms"])
def test_the_fast_path_gives_what_the_users_code_gives_for_the_same_seeds(paths, workers, reuse):
    ours, plain = (loader_for(Photos(paths), each, workers, shuffle=True) for each in (reuse, None))
    for _ in range(3):
        assert_equal(list(ours), list(plain))
    counts = ours.readers.counts
    assert counts["resize"] and counts["stack"] and bool(counts["handover"]) == bool(workers)
    assert bool(counts["hits"]) == (reuse == "reads") and not plain.readers.counts


@with_and_without_workers
def test_it_equals_torchs_own_loader_where_nothing_is_random(paths, workers):
    class Fixed(Photos):
        def __getitem__(self, index):
            return T.Compose([T.Resize((20, 24)), T.ToTensor()])(Image.open(self.paths[index])), index

    ours = loader_for(Fixed(paths), "reads", workers)
    for _ in range(3):
        assert_equal(list(ours), list(DataLoader(Fixed(paths), 4)))
    assert ours.readers.counts["hits"]


@pytest.mark.parametrize("library", ["torchdata", "spdl"])
def test_other_libraries_serve_an_own_dataset_on_the_fast_path(paths, library):
    given = DataLoader(Photos(paths), 4)
    with speedtune.make_loader(given, config_for(library, 4, 2, options={"reuse": "reads"}), seed=0) as ours:
        plain = loader_for(Photos(paths), None)
        for _ in range(2):
            assert_equal(list(ours), list(plain))
        assert ours.readers.counts["hits"]


@with_and_without_workers
def test_labels_in_a_database_and_side_effects_are_never_stale_or_skipped(paths, workers, tmp_path):
    def label(self, index):
        with closing(sqlite3.connect(tmp_path / "labels.db")) as database, (tmp_path / "log").open("a") as log:
            log.write(".")
            return database.execute("SELECT value FROM labels").fetchone()[0]

    loader = loader_for(Photos(paths, label), "reads", workers)
    with closing(sqlite3.connect(tmp_path / "labels.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE labels AS SELECT 0 AS value")
        for value in range(3):
            database.execute("UPDATE labels SET value = ?", (value,))
            assert extras(loader).tolist() == [value] * COUNT
    assert len((tmp_path / "log").read_text()) == 3 * COUNT and loader.readers.counts["hits"]


TWINS = {
    "Generator": (lambda: np.random.default_rng(42), lambda each: each.random()),
    "RandomState": (lambda: np.random.RandomState(42), lambda each: each.rand()),
    "Random": (lambda: random.Random(42), lambda each: each.random()),
    "torch": (lambda: torch.Generator().manual_seed(42), lambda each: torch.rand((), generator=each).item()),
}


@with_and_without_workers
@pytest.mark.parametrize("kind", TWINS)
def test_generators_that_were_equal_stay_equal_and_never_repeat(paths, workers, kind):
    make, draw = TWINS[kind]
    hidden = {"steps": [[None] * 100 + [make()]]}
    dataset = Photos(
        paths, lambda self, _: (draw(self.one), draw(self._other["steps"][0][-1])), one=make(), _other=hidden
    )
    loader = loader_for(dataset, "reads", workers, shuffle=True)
    drawn = torch.cat([extras(loader) for _ in range(3)])
    assert torch.equal(drawn[:, 0], drawn[:, 1]) and len(drawn.unique()) == 3 * COUNT


def test_generators_that_differed_go_on_differing(paths):
    generators = {"one": np.random.default_rng(1), "other": np.random.default_rng(2)}
    drawn = extras(loader_for(Photos(paths, lambda self, _: (self.one.random(), self.other.random()), **generators)))
    assert len(drawn.unique()) == 2 * COUNT


def test_ranks_that_get_the_same_indices_get_the_same_draws(paths, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    drawn, dataset = [], Photos(paths, lambda self, _: random.random())
    for rank in range(4):  # Two groups of two, as in tensor parallelism.
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        given = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 2, rank // 2))
        drawn.append(extras(speedtune.make_loader(given, config_for("torch", 2, 0, options={"reuse": "reads"}))))
    assert torch.equal(drawn[0], drawn[1]) and torch.equal(drawn[2], drawn[3])
    assert len(torch.cat(drawn).unique()) == COUNT


def test_a_loader_of_images_and_one_of_masks_that_are_seeded_alike_draw_alike(numbered):
    """The first runs on the kernels, and the second calls its steps, since it has one that is not known."""

    def loader(*more):
        transform = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), *more, T.ToTensor()])
        given = DataLoader(
            datasets.ImageFolder(numbered, transform), 8, True, generator=torch.Generator().manual_seed(1)
        )
        return speedtune.make_loader(given, DECODED)

    images, masks = loader(), loader(lambda image: image)
    assert (images.readers.plan.route, masks.readers.plan.route) == (Route.KERNELS, Route.STEPS)
    assert_equal(list(images), list(masks))


def pin(worker):
    np.random.seed(worker)
    torch.manual_seed(worker)


def follow_torch(worker):
    np.random.seed(torch.initial_seed() % 2**32)


def test_noise_that_a_worker_init_fn_pins_is_that_of_torchs_own_loader(paths, numbered):
    stock = datasets.ImageFolder(numbered, T.Compose([T.RandomCrop(16), T.ToTensor()]))
    for dataset, layout in ((Photos(paths, lambda self, _: np.random.rand()), "source"), (stock, "decoded")):
        given = DataLoader(dataset, 4, num_workers=2, worker_init_fn=pin)
        with speedtune.make_loader(given, config_for("torch", 4, 2, layout=layout, options={"reuse": "reads"})) as ours:
            for _ in range(2):
                assert_equal(list(ours), list(given))
            assert ours.readers.plan.is_fast


@pytest.mark.parametrize("library", ["torch", "webdataset"])
def test_noise_that_a_worker_init_fn_takes_from_torch_differs_in_every_epoch(numbered, library):
    dataset = datasets.ImageFolder(numbered, T.ToTensor(), lambda label: np.random.rand())
    given = DataLoader(dataset, 8, num_workers=2, worker_init_fn=follow_torch)
    with speedtune.make_loader(given, config_for(library, layout="decoded")) as loader:
        assert len(torch.cat([extras(loader), extras(loader)]).unique()) == 2 * len(dataset)


def settings_for(data, **pins):
    job = surveyed(make_job(open_source(data, Cache()), None, None, Cache()))
    return candidates_for(job, load_space("quick", {"batch_size": 8, **pins}, 2), 2).settings


@pytest.mark.parametrize("code", ["Dataset", "step", "target_transform", "collate_fn"])
def test_own_code_that_had_workers_is_not_searched_without_them_or_with_ones_that_stay(paths, numbered, code):
    steps = T.Compose([T.ToTensor(), *[lambda image: image] * (code == "step")])
    stock = datasets.ImageFolder(numbered, steps, abs if code == "target_transform" else None)
    dataset, collate = Photos(paths) if code == "Dataset" else stock, list if code == "collate_fn" else None
    given = DataLoader(dataset, 8, num_workers=2, collate_fn=collate)
    for config in settings_for(given):
        assert config.num_workers and config.library != "dali" and not config.options.get("persistent"), config
        assert config.options.get("method", "process") == "process", config
    assert 0 in {config.num_workers for config in settings_for(given, num_workers=[0, 2])}
    assert 0 in {config.num_workers for config in settings_for(DataLoader(dataset, 8, collate_fn=collate))}


def test_a_target_transform_runs_in_the_workers_and_in_turn_with_its_transform(numbered):
    seen = {}

    def flip(image):
        seen["flipped"] = random.random() < 0.5
        return torch.full((1,), float(seen["flipped"]))

    dataset = datasets.ImageFolder(numbered, flip, lambda label: (float(seen["flipped"]), os.getpid()))
    for images, (flipped, processes) in speedtune.make_loader(dataset, config_for("torch", layout="decoded")):
        assert images[:, 0].tolist() == flipped.tolist() and os.getpid() not in processes


@pytest.mark.parametrize("patched", ["__getitem__", "pil_loader", "open"])
def test_a_stock_dataset_that_has_been_patched_is_read_by_its_own_code(numbered, monkeypatch, patched):
    holder = {"__getitem__": datasets.DatasetFolder, "pil_loader": datasets.folder, "open": Image}[patched]
    original = getattr(holder, patched)

    def changed(*arguments):
        result = original(*arguments)
        return (result[0], -1) if patched == "__getitem__" else result.rotate(90)

    monkeypatch.setattr(holder, patched, changed)
    given = DataLoader(datasets.ImageFolder(numbered, T.ToTensor()), 8)
    assert_equal(list(speedtune.make_loader(given, config_for("torch", 8, 0))), list(given))


def test_a_stock_datasets_labels_are_read_for_each_batch(numbered):
    folder = datasets.ImageFolder(numbered, T.ToTensor())
    given = DataLoader(Subset(folder, range(20, 60)), 8)
    for number, (ours, theirs) in enumerate(zip(speedtune.make_loader(given, DECODED), given, strict=True)):
        assert_equal(ours, theirs)
        folder.samples[:] = [(path, number + 7) for path, _ in folder.samples]


def test_labels_in_shared_memory_reach_persistent_workers():
    digits = object.__new__(datasets.MNIST)
    labels, pixels = torch.zeros(16, dtype=torch.int64).share_memory_(), torch.zeros(16, 8, 8, dtype=torch.uint8)
    vars(digits).update(data=pixels, targets=labels, transform=T.ToTensor(), target_transform=None)
    given = DataLoader(digits, 8, num_workers=1, persistent_workers=True)
    with speedtune.make_loader(given, config_for("torch", 8, 1, layout="decoded")) as loader:
        assert loader.readers.plan.route is Route.KERNELS
        for value in range(3):
            labels.fill_(value)
            assert extras(loader).tolist() == [value] * 16


def write_level(root, level):
    (root / "a").mkdir(parents=True, exist_ok=True)
    for number in range(4):
        Image.new("RGB", (8, 8), (level + number,) * 3).save(root / "a" / f"{number}.bmp")
        os.utime(root / "a" / f"{number}.bmp", (0, 0))


def levels_in(loader):
    return sorted(round(255 * float(image.mean())) for images, _ in loader for image in images)


def test_images_that_are_replaced_at_the_same_size_and_time_are_never_served_from_the_old_copy(tmp_path):
    write_level(tmp_path / "data", 100)
    with speedtune.make_loader(datasets.ImageFolder(tmp_path / "data", T.ToTensor()), DECODED) as loader:
        assert levels_in(loader) == [100, 101, 102, 103]
        write_level(tmp_path / "data", 200)
        assert levels_in(loader) == [200, 201, 202, 203]
    assert levels_in(speedtune.make_loader(tmp_path / "data", DECODED)) == [200, 201, 202, 203]


def test_a_dataset_that_is_copied_or_touched_keeps_its_converted_copy(tmp_path, monkeypatch):
    write_level(tmp_path / "data", 100)
    speedtune.make_loader(tmp_path / "data", DECODED).close()
    shutil.copytree(tmp_path / "data", tmp_path / "elsewhere", copy_function=shutil.copy)
    (tmp_path / "data" / "a" / "0.bmp").touch()
    monkeypatch.setattr(Contents, "read", None)
    for name in ("data", "elsewhere"):
        assert levels_in(speedtune.make_loader(tmp_path / name, DECODED)) == [100, 101, 102, 103]


class Drawing:
    def __init__(self, draw, **attributes):
        self.draw = draw
        vars(self).update(attributes)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor(self.draw(self), dtype=torch.float64)


def two_epochs(loader):
    with loader:
        return torch.cat([*loader]), torch.cat([*loader])


def on_first_use(self):
    self.mask = self.mask or copy.deepcopy(self.image)
    return self.image.random(), self.mask.random()


def replace_the_masks(worker):
    dataset = get_worker_info().dataset
    dataset.image.seed(worker)
    dataset.mask = random.Random(worker)


def copy_the_images(worker):
    dataset = get_worker_info().dataset
    dataset.mask = copy.deepcopy(dataset.image)


@pytest.mark.parametrize(
    ("mask", "workers", "begin"),
    [(None, 0, None), (None, 2, None), (random.Random(0), 2, replace_the_masks), (None, 2, copy_the_images)],
)
def test_generators_stay_equal_if_one_is_made_later(mask, workers, begin):
    dataset = Drawing(on_first_use, image=random.Random(0), mask=mask)
    drawn = torch.cat(
        two_epochs(loader_for(dataset, None, workers, shuffle=True, num_workers=workers, worker_init_fn=begin))
    )
    assert torch.equal(drawn[:, 0], drawn[:, 1])


def test_a_generator_stays_equal_to_a_global_one_and_to_one_behind_many_annotations():
    np.random.seed(3)
    dataset = Drawing(
        lambda self: (np.random.rand(), self.near.rand(), self.far[0][0][0][0].rand()),
        annotations=[[{"box": [number]} for number in range(100)] for _ in range(250)],
        near=np.random.RandomState(3),
        far=[[[[np.random.RandomState(3)]]]],
    )
    drawn = torch.cat(two_epochs(loader_for(dataset, None)))
    assert (drawn == drawn[:, :1]).all() and len(drawn.unique()) == 32


def test_a_generator_that_is_pinned_to_the_state_that_it_had_stays_pinned():
    dataset = Drawing(lambda self: self.own.random(), own=random.Random(0))
    options = {"num_workers": 2, "worker_init_fn": lambda worker: get_worker_info().dataset.own.seed(worker)}
    expected = torch.cat(list(DataLoader(dataset, 4, **options)))
    assert all(
        torch.equal(each, expected) for each in two_epochs(loader_for(dataset, None, 2, shuffle=True, **options))
    )


def test_shuffling_an_unshuffled_loader_stops_its_generators_from_repeating():
    dataset = Drawing(lambda self: self.own.random(), own=random.Random(0))
    assert len(torch.cat(two_epochs(loader_for(dataset, None, 2, {"shuffle": True}, num_workers=2))).unique()) == 32


class ShuffledAndSplit(IterableDataset):
    def __init__(self, seed=None, share=None):
        self.seed, self.share = seed, share

    def __iter__(self):
        if self.seed is not None:
            random.seed(self.seed)
        for shard in range(5):
            random.shuffle(order := list(range(8 * shard, 8 * shard + 8)))
            yield from order[get_worker_info().id if self.share is None else self.share :: 2]


def test_a_stream_that_seeds_itself_shuffles_alike_in_each_worker():
    first, second = two_epochs(loader_for(ShuffledAndSplit(7), None, 2, num_workers=2))
    assert first.tolist() == second.tolist() == torch.cat([*DataLoader(ShuffledAndSplit(7), 4, num_workers=2)]).tolist()


@pytest.mark.parametrize("seeds", [(5, 5), (5, 6)])
def test_streams_shuffle_alike_on_ranks_that_were_seeded_alike(monkeypatch, seeds):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    samples = []
    for rank, seed in enumerate(seeds):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        torch.manual_seed(seed)
        samples += torch.cat([*loader_for(ShuffledAndSplit(share=rank), None)]).tolist()
    assert (sorted(samples) == list(range(40))) == (seeds[0] == seeds[1])


def test_float_labels_that_are_edited_through_numpy_reach_the_workers():
    labels = np.zeros(8, np.float32)
    with loader_for(TensorDataset(torch.zeros(8, 3), torch.from_numpy(labels)), None, 2) as loader:
        for value in range(3):
            labels[:] = value
            assert torch.cat([batch[1] for batch in loader]).tolist() == [value] * 8


def test_a_stock_dataset_that_is_patched_between_epochs_is_read_by_its_own_code(numbered, monkeypatch):
    with speedtune.make_loader(datasets.ImageFolder(numbered, T.ToTensor()), DECODED) as loader:
        list(loader)
        monkeypatch.setattr(datasets.ImageFolder, "__getitem__", lambda self, index: (torch.zeros(1), 9))
        with pytest.warns(UserWarning, match="read in place"):
            assert {label for _, labels in loader for label in labels.tolist()} == {9}


def test_a_dataset_may_raise_anything_for_a_missing_attribute():
    class Forwarding(Drawing):
        def __getattr__(self, name):
            raise (AttributeError if name.startswith("__") else KeyError)(name)

    assert torch.cat([*loader_for(Forwarding(lambda self: 1))]).tolist() == [1] * 16


def test_a_stop_iteration_in_the_users_code_is_named():
    with pytest.raises(RuntimeError, match="Your code raised StopIteration"):
        list(loader_for(Drawing(lambda self: next(iter(())))))
