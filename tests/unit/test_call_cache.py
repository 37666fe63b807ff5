"""The call cache under several writers, damage and a full disk, and its life on disk around a job."""

import errno
import io
import multiprocessing
import os
import stat
import time
from collections import Counter

import numpy as np
import pytest
from observing import epochs
from oracle import assert_same, switching
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from speedtune.cache import calls, opening
from speedtune.cache.calls import CallCache, key_of
from speedtune.fastpath.admission import Admission
from speedtune.system import paths


def value_of(number):
    return b"%d." % number * (1 + number % 40)


def fill(cache, numbers):
    for number in numbers:
        cache.write(key_of(number), value_of(number), has_returned=False)


def found(cache, numbers):
    values = {number: cache.read(key_of(number)) for number in numbers}
    assert all(value in (None, value_of(number)) for number, value in values.items())
    return sum(map(bool, values.values()))


def test_processes_fill_it_together_beyond_its_first_level(tmp_path):
    fill(cache := CallCache(tmp_path, None), [0])
    writers = [multiprocessing.Process(target=fill, args=(cache, range(at, 30_000, 3))) for at in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert found(cache, range(30_000)) > 29_900
    assert found(cache, range(30_000, 31_000)) == 0


@pytest.mark.parametrize("name", ["*.values", "index"])
def test_damage_is_a_miss(name, tmp_path):
    fill(cache := CallCache(tmp_path, None), range(2000))
    content = bytearray((path := next(tmp_path.glob(name))).read_bytes())
    content[::97] = os.urandom(len(content[::97]))
    path.write_bytes(content[: len(content) * 3 // 4])
    assert 100 < found(cache, range(2000)) < 1600


def test_it_stops_at_its_limit_and_sooner_for_values_that_have_not_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "FIRST_SIGHT_BYTES", 2 * 10**6)
    cache = CallCache(tmp_path, 5 * 10**6)
    for has_returned, room in ((False, 1), (True, 3)):
        stored = [cache.write(key_of((has_returned, n)), bytes(10**6), has_returned=has_returned) for n in range(9)]
        assert sum(stored) == room


def test_a_full_or_missing_disk_raises_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    fill(cache := CallCache(tmp_path, None), range(5))
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", fail)
        fill(cache, range(5, 10))
    fill(missing := CallCache(tmp_path / "missing", None), range(5))
    assert (found(cache, range(10)), found(missing, range(5))) == (5, 0)


def loader_of(photos):
    return DataLoader(ImageFolder(photos, T.Compose([T.RandomResizedCrop(16), T.ToTensor()])), 6)


def one_epoch(photos, **keywords):
    with switching([{}], **keywords) as counts:
        list(loader_of(photos))
    return counts


def test_a_second_run_decodes_nothing_and_all_its_files_are_private(photos, home, capsys):
    assert one_epoch(photos)["misses"] == 36
    said = capsys.readouterr().err
    assert said.count(f"decoded data in {home / 'cache'}") == 1 and "--no-reuse" in said
    counts = assert_same(lambda: epochs(loader_of(photos)), "hits", settings=[{}])
    assert not counts["misses"] and "decoded data" not in capsys.readouterr().err
    assert {stat.S_IMODE(path.stat().st_mode) for path in (home / "cache").rglob("*")} == {0o700, 0o600}


def test_nothing_outlives_a_data_version_a_numeric_setting_or_a_librarys_code(photos, monkeypatch, tmp_path):
    (package := tmp_path / "site" / "edited_library").mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(opening, "_EDITED_IN_PLACE", ["edited_library"])
    monkeypatch.setattr(opening, "_installed", opening._installed.__wrapped__)
    assert [one_epoch(photos)["misses"] for _ in range(2)] == [36, 0]
    assert one_epoch(photos, data_version=2)["misses"] == 36
    (package / "transforms.py").touch()
    assert one_epoch(photos)["misses"] == 36
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert one_epoch(photos)["misses"] == 36


class Recompressed:
    """Its augmentation makes new bytes each time, and a seeded run makes the same ones as the last."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        Image.fromarray(np.random.randint(0, 256, (64, 64, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
        return np.array(Image.open(io.BytesIO(file.getvalue())).convert("RGB"))


def test_random_values_that_a_seeded_run_repeats_are_not_stored(kernels, monkeypatch):
    for later in (0, 5):
        monkeypatch.setattr(time, "time", lambda later=later, now=time.time: now() + later)
        assert not assert_same(lambda: epochs(DataLoader(Recompressed(), 4)), "decode", settings=[{}])["stored"]


@pytest.mark.parametrize("has_scratch", [True, False])
def test_a_home_on_a_network_file_system_is_not_used(has_scratch, photos, home, tmp_path, monkeypatch, capsys, run):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(paths, "_SCRATCHES", [str(scratch)])
    monkeypatch.setattr(
        opening, "storage_kind", lambda path: ["network", "local"][has_scratch and scratch in path.parents]
    )
    assert bool(one_epoch(photos)["stored"]) == bool(list(scratch.rglob("*.values"))) == has_scratch
    assert not list(home.rglob("*.values"))
    assert ("no local scratch" in capsys.readouterr().err) != has_scratch
    run("cache", "clear")
    assert not list(scratch.rglob("*.values"))


def test_clearing_the_unused_reaches_a_nodes_scratch_after_a_week(photos, tmp_path, monkeypatch, run):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(paths, "_SCRATCHES", [str(scratch)])
    monkeypatch.setattr(opening, "storage_kind", lambda path: "local" if scratch in path.parents else "network")
    one_epoch(photos)
    run("cache", "clear", "--unused")
    assert list(scratch.rglob("*.values"))
    for path in scratch.rglob("*"):
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    run("cache", "clear", "--unused")
    assert not list(scratch.rglob("*.values"))


def test_a_slow_disk_is_bypassed_and_then_gets_no_more(tmp_path, monkeypatch):
    def slowly(descriptor, buffers, offset, flags=0, read=os.preadv):
        if flags:
            raise BlockingIOError
        time.sleep(0.01)
        return read(descriptor, buffers, offset)

    cache, target = CallCache(tmp_path, None), memoryview(bytearray(10**5))
    for name, seconds in {"cheap": 1e-4, "dear": 60}.items():
        cache.write(key_of(name), bytes(10**5), has_returned=True, seconds=seconds)
    monkeypatch.setattr(os, "preadv", slowly)
    assert [sum(cache.read_into(key_of(name), target) for _ in range(20)) for name in ("cheap", "dear")] == [1, 20]
    assert [Admission().refusal(cache, 10**5, each, has_returned=True) for each in (1e-4, 60)] == ["slow-disk", None]


def test_what_saves_most_time_for_each_byte_gets_the_room(tmp_path):
    cache, admission, stored = CallCache(tmp_path, 10**7), Admission(), Counter()
    for batch in np.random.default_rng(0).permutation(4000).reshape(-1, 16).tolist():
        for index in batch:
            if not admission.refusal(cache, 10**4, seconds := 1e-2 if index % 3 == 0 else 1e-3, has_returned=True):
                stored[seconds] += cache.write(key_of(index), bytes(10**4), has_returned=True)
        admission.end_batch(cache, batch)
    assert stored[1e-2] > 850 and stored[1e-3] < 50


@pytest.mark.parametrize(("source", "admitted"), [(10**8, True), (7.5 * 10**8, False), (10**10, True)])
def test_it_does_not_push_a_source_that_fits_out_of_memory(source, admitted, tmp_path, monkeypatch):
    monkeypatch.setattr("speedtune.fastpath.admission.free_memory", lambda: 10**9)
    cache, admission = CallCache(tmp_path, None), Admission()
    admission.source_bytes = source / 1000
    admission.end_batch(cache, [999])
    assert admission.refusal(cache, 10**8, 0.2, has_returned=True) == (None if admitted else "memory")


@pytest.mark.parametrize("keywords", [{"reuse": False}, {"max_disk": "100kB"}])
def test_a_job_with_no_room_for_its_files_gets_the_same_batches(keywords, photos, home):
    assert assert_same(lambda: epochs(loader_of(photos)), "resize", **keywords)["hits"] < 36
