"""Datasets whose work only looks fixed. Each gives what its own code gives."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import select
import signal
import time

import numpy as np
import pytest
import safetensors.numpy
import torch
from reusing import COUNT, Own, Pair, assert_equal, differ, let_files_settle, loader_for, of, picture, slow, slow_calls
from torch.utils.data import default_collate
from torchvision import transforms as T

from speedtune.cache.store import Cache
from speedtune.reuse.draws import Draws

pytestmark = pytest.mark.slow

WORKERS = pytest.mark.parametrize("workers", [0, 2])
SCALE = 1


def ramp(index, length=64):
    return slow(np.arange(length, dtype=np.float32) + index)


class Long(Own):
    """More samples than the probe looks at."""

    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.sample(index)


def values_of(loader):
    return torch.cat(list(loader))


@pytest.mark.parametrize(
    ("draw", "tail"), [(random.random, int), (np.random.rand, random.random), (lambda: torch.rand(()).item(), int)]
)
def test_a_draw_that_only_one_index_makes(draw, tail):
    def sample(index):
        values = ramp(index) + (draw() if index == 57 else 0)
        return values + tail()

    pair = Pair(lambda: Long(sample))
    pair.assert_keeps(most=8)


def test_a_draw_that_takes_numpys_spare_normal_and_so_moves_no_bits():
    draws = Draws([generator := np.random.RandomState(0)])
    states = []
    for _ in range(4):
        states.append(draws.state())
        assert draws.state() == states[-1]
        generator.normal()
    assert all(one != other for one, other in itertools.combinations(states, 2))


@pytest.mark.parametrize(
    "unseeded",
    [
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: int.from_bytes(os.urandom(2)) / 65536,
        lambda: torch.Generator().seed() % 99991 / 99991,
    ],
)
def test_a_generator_made_inside_with_no_seed(unseeded):
    def sample(index):
        values = ramp(index).astype(float)
        return values + (unseeded() if index == 57 else 0)

    loader = loader_for(Long(sample))
    seen = [values_of(loader)[57, 0].item() for _ in range(4)]
    assert len(set(seen)) == 4 and all(57 <= each < 58 for each in seen)


def test_a_generator_with_no_seed_in_every_sample():
    loader = loader_for(of(lambda index: ramp(index) + np.random.default_rng().random()))
    assert (values_of(loader) != values_of(loader)).all() and loader.readers.job.findings.cuts


def test_a_generator_made_inside_with_a_seed_is_fixed():
    Pair(lambda: of(lambda index: ramp(index) + np.random.default_rng(index).random())).assert_keeps()


def held_by_the_class():
    class Holding(Own):
        rng = np.random.default_rng(0)

        def __getitem__(self, index):
            return ramp(index) + self.rng.random()

    return Holding()


class InAPrivateList(Own):
    def __init__(self):
        self.__generators = [random.Random(0), torch.Generator().manual_seed(0)]

    def __getitem__(self, index):
        values = ramp(index) + torch.rand((), generator=self.__generators[1]).item()
        return values + self.__generators[0].random()


@pytest.mark.parametrize("make", [held_by_the_class, InAPrivateList])
def test_a_generator_that_is_held_out_of_sight(make):
    pair = Pair(make)
    epochs = [torch.cat(batches) for batches in pair.epochs()]
    assert pair.work <= 3 and (epochs[0] != epochs[1]).all() and (epochs[1] != epochs[2]).all()


@WORKERS
def test_a_sample_that_reads_another_at_random(workers):
    class Mixing(Own):
        def load(self, index):
            return ramp(index)

        def __getitem__(self, index):
            return self.load(index) + 100 * self.load(random.randrange(COUNT))

    assert differ(*Pair(Mixing, workers=workers).epochs()[1:])


def test_a_sample_that_calls_getitem_for_another():
    class Retrying(Own):
        def __getitem__(self, index):
            values = ramp(index)
            if random.random() < 0.4:
                return self[random.randrange(COUNT)]
            return values

    Pair(Retrying).epochs(4)


class Changing(Own):
    def __init__(self):
        self.epoch, self.mosaic, self.sizes, self.table = 0, True, {"side": 8}, np.zeros(COUNT)
        self.transform = T.Compose([T.Resize((24, 24)), T.RandomCrop(16), T.ToTensor()])

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        values = ramp(index + self.epoch, self.sizes["side"]) * SCALE + self.table[index]
        if self.mosaic:
            values = values + ramp(COUNT - index, self.sizes["side"])
        return values, self.transform(picture(index))


CHANGES = {
    "set_epoch": lambda dataset, step: dataset.set_epoch(step),
    "a switch": lambda dataset, step: setattr(dataset, "mosaic", not dataset.mosaic),
    "inside a dict": lambda dataset, step: dataset.sizes.update(side=8 + step),
    "inside an array": lambda dataset, step: dataset.table.__setitem__(5, step),
    "a global": lambda dataset, step: globals().update(SCALE=step + 1),
    "a step's size": lambda dataset, step: setattr(dataset.transform.transforms[0], "size", (24 + step, 30)),
    "a new step": lambda dataset, step: dataset.transform.transforms.insert(0, T.CenterCrop(36 - step)),
    "a new transform": lambda dataset, step: setattr(
        dataset, "transform", T.Compose([T.Resize((8 + step, 8)), T.ToTensor()])
    ),
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in CHANGES), ("set_epoch", 2)])
def test_a_change_between_epochs(name, workers, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1)
    pair = Pair(Changing, workers=workers)
    pair.epochs(2)
    for step in (1, 2, 3):
        pair.each_dataset(lambda dataset: CHANGES[name](dataset, step))  # noqa: B023
        pair.epoch()
    pair.assert_keeps(most=8)


class Scaled(Own):
    factor, calls = 1, 0

    def __getitem__(self, index):
        values = ramp(index) + random.random()
        if index == 70:
            self.calls += 1
        return values * self.factor + self.calls


def test_workers_stay_between_short_epochs_only_while_new_ones_would_be_the_same(monkeypatch):
    def epoch():
        """Gives the worker."""
        ours, workers = zip(*((batch, multiprocessing.active_children()) for batch in loaders[0]), strict=True)
        torch.testing.assert_close(list(ours), list(loaders[1]))
        return {worker.pid for worker in workers[0]} - others

    order, others = list(range(COUNT)), {child.pid for child in multiprocessing.active_children()}
    loaders = [loader_for(Scaled(), means, 1, sampler=order) for means in ("fixed", None)]
    assert epoch() == (first := epoch())
    for each in loaders:
        each.dataset.factor = 2
    assert first != (second := epoch()) == epoch()
    order[0] = 70  # which the probe has not seen, and which changes the worker's dataset
    assert second == epoch() != epoch()
    order[0] = 0
    monkeypatch.setattr("speedtune.reuse.workers.LONGEST_SECONDS", 0)
    assert epoch() != epoch()


def test_a_file_read_by_safetensors_an_attribute_named_in_a_string_and_the_working_directory(tmp_path, monkeypatch):
    class Reading(Own):
        suffix = 1

        def __getitem__(self, index):
            weight = safetensors.numpy.load_file("weights")["w"] if index == 9 else 0
            return ramp(index) + weight + int("{0.suffix}".format(self))  # noqa: UP030, UP032

    def write(folder, value):
        folder.mkdir(exist_ok=True)
        safetensors.numpy.save_file({"w": np.float32([value])}, folder / "weights")

    write(tmp_path, 1), write(tmp_path / "other", 2), monkeypatch.chdir(tmp_path)
    pair = Pair(Reading, keywords={"data_version": 1})
    changes = [(write, tmp_path, 3), (setattr, Reading, "suffix", 5), (monkeypatch.chdir, tmp_path / "other")]
    for change, *arguments in changes:
        let_files_settle()
        pair.assert_keeps()
        change(*arguments)
        pair.epoch()


def test_a_change_in_mid_epoch_with_no_workers():
    pair = Pair(Changing)
    pair.epochs(2)
    for ours, theirs in zip(pair.ours, pair.plain, strict=True):
        assert_equal(ours, theirs)
        pair.each_dataset(lambda dataset: dataset.set_epoch(dataset.epoch + 1))


def test_a_change_that_only_the_rest_reads_drops_nothing():
    class Fading(Own):
        strength = 1

        def __getitem__(self, index):
            values = ramp(index)
            noise = random.random()
            return values + noise * self.strength

    pair = Pair(Fading)
    pair.epochs(2)
    pair.each_dataset(lambda dataset: setattr(dataset, "strength", 0.5))
    pair.epoch()
    assert pair.work <= 3


class FromFiles(Own):
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, index):
        return ramp(int((self.folder / f"{index}.txt").read_text())) + random.random()


@pytest.fixture
def texts(tmp_path):
    for index in range(COUNT):
        (tmp_path / f"{index}.txt").write_text("1")
    let_files_settle()
    return tmp_path


def edit_unseen(path, text):
    """With its size and time as they were."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@WORKERS
def test_a_file_edited_between_epochs(texts, workers):
    pair = Pair(lambda: FromFiles(texts), workers=workers)
    pair.assert_keeps(most=4)
    edit_unseen(texts / "7.txt", "9")
    assert 9 <= torch.cat(pair.epoch())[7, 0] < 10


def test_a_file_edited_between_runs_that_share_their_kept_work(texts):
    def run():
        with loader_for(FromFiles(texts), keywords={"data_version": 1}) as loader:
            before = slow_calls()
            return values_of(loader)[:, 0].floor().tolist(), slow_calls() - before

    assert run() == ([1] * COUNT, COUNT)
    edit_unseen(texts / "7.txt", "9")
    values, work = run()
    assert values == [1] * 7 + [9] + [1] * 4 and work <= 4


@pytest.mark.parametrize("how", ["an attribute", "lru_cache"])
def test_a_file_that_each_worker_reads_once(texts, how):
    class Lazy(Own):
        labels = None

        def __getitem__(self, index):
            if self.labels is None and how == "an attribute":
                self.labels = (texts / "0.txt").read_text()
            return ramp(index) + int((self.labels or remembered()).zfill(COUNT)[index])

    remembered = functools.cache(lambda: (texts / "0.txt").read_text())
    pair = Pair(Lazy, workers=2, batch_size=2)
    pair.assert_keeps(most=4)
    (texts / "0.txt").write_text("500")
    let_files_settle()
    assert torch.cat(pair.epoch())[9, 0] == 14
    pair.assert_keeps(most=4)


def test_other_inputs_of_one_sample(tmp_path, monkeypatch):
    def scale():
        return scale.factor

    def sample(index):
        read = int(os.getenv("EXTRA", "0")) + os.access(tmp_path / "flag", os.R_OK) + mapped[0] + scale()
        return ramp(index) + read * (index == 9)

    scale.factor, mapped = 0, np.memmap(tmp_path / "mapped", np.uint8, "w+", shape=8)
    mapped[0] = 1
    pair = Pair(lambda: of(sample))
    changes = [(monkeypatch.setenv, "EXTRA", "1"), ((tmp_path / "flag").touch,), (mapped.fill, 2)]
    for change, *arguments in [*changes, (setattr, scale, "factor", 1)]:
        let_files_settle()
        pair.assert_keeps()
        change(*arguments)
        pair.epoch()


def test_a_draw_after_which_the_generator_is_put_back():
    def sample(index):
        values = ramp(index)
        with torch.random.fork_rng(devices=[]) if index == 57 else contextlib.nullcontext():
            return values + (torch.rand(()).item() if index == 57 else 0)

    Pair(lambda: Long(sample)).assert_keeps(most=8)


def test_an_image_and_its_mask_that_share_a_generators_state():
    def sample(index):
        values, state = ramp(index), torch.get_rng_state()
        image = values + torch.rand(()).item()
        torch.set_rng_state(state)
        return image, values * torch.rand(()).item()

    Pair(lambda: of(sample)).assert_keeps()


def test_without_a_data_version_nothing_outlives_the_loader(texts):
    with loader_for(FromFiles(texts)) as loader:
        list(loader)
        assert [entry.size > 0 for entry in Cache(None).entries()] == [True]
    assert Cache(None).entries() == []


@pytest.mark.parametrize("length", [64, 400_000], ids=["read", "mapped"])
def test_a_tail_that_changes_its_input_in_place(length):
    def sample(index):
        values = ramp(index, length)
        same, part = values, torch.from_numpy(ramp(index))
        values[random.randrange(8)] += 100
        part.add_(1)
        return same[:8].copy(), part

    Pair(lambda: of(sample)).assert_keeps(most=6)


def test_a_view_stays_a_view_of_its_array():
    def sample(index):
        values = ramp(index)
        first = values[:8]
        values += random.random()
        return first

    Pair(lambda: of(sample)).epochs()


def test_a_training_loop_that_changes_its_batches_in_place():
    pair = Pair(lambda: of(lambda index: torch.from_numpy(ramp(index))), collate_fn=list)
    for _ in range(3):
        for batch in pair.epoch():
            batch[0].zero_()


def test_a_tail_that_changes_the_datasets_own_array():
    class Wearing(Own):
        def __init__(self):
            self.rows = np.zeros((COUNT, 4))

        def __getitem__(self, index):
            row = slow(self.rows[index])
            row += random.random()
            return row.copy()

    pair = Pair(Wearing)
    pair.epochs()
    assert_equal(pair.ours.dataset.rows, pair.plain.dataset.rows)


@WORKERS
@pytest.mark.parametrize("is_used", [True, False])
def test_a_dataset_that_counts_its_calls(workers, is_used):
    class Counting(Own):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return ramp(index) + (self.calls if is_used else 0)

    pair = Pair(Counting, workers=workers)
    pair.epochs()
    assert pair.ours.dataset.calls == pair.plain.dataset.calls


def test_a_counter_that_workers_share():
    class Counting(Own):
        def __init__(self):
            self.epoch = multiprocessing.Value("i", 0)

        def __getitem__(self, index):
            return ramp(index + self.epoch.value)

    pair = Pair(Counting, workers=2, num_workers=2, persistent_workers=True)
    for epoch in range(3):
        pair.each_dataset(lambda dataset: setattr(dataset.epoch, "value", epoch))  # noqa: B023
        pair.epoch()


@pytest.mark.parametrize("tick", [1e-6, 0.3])
def test_a_dataset_that_depends_on_the_time(tick):
    def sample(index):
        return ramp(index)[0], time.time() // tick

    loader = loader_for(of(sample))
    for _ in range(3):
        began = time.time() // tick
        assert all(stamps.min() >= began for _, stamps in loader)
        time.sleep(tick)


@WORKERS
def test_a_sample_that_raises(workers):
    def sample(index):
        values = ramp(index)
        if index == 9:
            raise KeyError("sample 9 is unreadable")
        return values + random.random()

    loader = loader_for(of(sample), workers=workers)
    for _ in range(2):
        batches = iter(loader)
        assert len(next(batches)) == len(next(batches)) == 4
        with pytest.raises(KeyError, match="sample 9 is unreadable"):
            next(batches)


@pytest.mark.parametrize("tail", [lambda: 0, random.random], ids=["whole", "cut"])
def test_a_sample_that_is_none(tail):
    def sample(index):
        values = ramp(index)
        if index % 4 == 1:
            return None
        return values + tail()

    def without_none(samples):
        return default_collate([each for each in samples if each is not None])

    pair = Pair(lambda: of(sample), collate_fn=without_none)
    assert [len(batch) for batch in pair.epochs()[-1]] == [3, 3, 3]


def test_a_tuple_as_index():
    def sample(index):
        number, side = index
        return ramp(number, side) + random.random()

    batches = [[(number, side) for number in range(4)] for side in (8, 16, 8, 24)]
    pair = Pair(lambda: of(sample), batch_size=1, batch_sampler=batches)
    pair.assert_keeps()
    assert [batch.shape[1] for batch in pair.epoch()] == [8, 16, 8, 24]


def test_a_change_that_nothing_shows_is_found_by_a_spot_check():
    reading, writing = os.pipe()
    os.set_blocking(reading, False)

    def sample(index):
        return ramp(index) + len(select.select([reading], [], [], 0)[0])

    loader = loader_for(of(sample))
    list(loader)
    os.write(writing, b".")
    with pytest.warns(UserWarning, match="Reuse has ended"):
        assert values_of(loader)[:, 0].tolist() == list(range(1, COUNT + 1))


def test_a_budget_for_half_of_the_samples_saves_half_of_the_work():
    dataset = Long(lambda index: ramp(index, 25_000))
    pair = Pair(lambda: dataset, keywords={"max_disk": 4_000_000})
    pair.epochs()
    assert 24 <= pair.work <= 36
    assert sum(entry.size for entry in Cache(None).entries()) <= 4_000_000


def test_a_kill_while_it_fills_leaves_only_whole_entries():
    def open_loader():
        return loader_for(Long(lambda index: ramp(index, 300_000)), keywords={"data_version": 1})

    def fill():
        pwrite, writes = os.pwrite, iter(range(100))

        def cut_short(descriptor, content, offset):
            if next(writes) < 31:
                return pwrite(descriptor, content, offset)
            pwrite(descriptor, content[: len(content) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)

        loader = open_loader()
        os.pwrite = cut_short
        torch.set_num_threads(1)
        list(loader)

    (child := multiprocessing.get_context("fork").Process(target=fill)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    loader = open_loader()
    before = slow_calls()
    assert values_of(loader)[:, -1].tolist() == [299_999 + index for index in range(60)]
    assert 45 < slow_calls() - before < 58


def test_ranks_on_one_node_share_what_is_kept(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1234"}.items():
        monkeypatch.setenv(name, value)
    first = loader_for(of(ramp))
    monkeypatch.setenv("RANK", "1")
    second, other_data = loader_for(of(ramp)), loader_for(of(lambda index: ramp(-index)))
    expected, before = values_of(first), slow_calls()
    assert_equal(values_of(second), expected)
    assert slow_calls() - before <= 3
    assert values_of(other_data)[:, 0].tolist() == [-index for index in range(COUNT)]
