"""The call cache under several writers, damage and a full disk, and its life on disk around a job."""

import errno
import multiprocessing
import os
import stat

import pytest
from observing import epochs
from oracle import assert_same, switching
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from speedtune.cache import calls
from speedtune.cache.calls import CallCache, key_of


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


@pytest.mark.parametrize("name", ["values", "index"])
def test_damage_is_a_miss(name, tmp_path):
    fill(cache := CallCache(tmp_path, None), range(2000))
    content = bytearray((tmp_path / name).read_bytes())
    content[::97] = os.urandom(len(content[::97]))
    (tmp_path / name).write_bytes(content[: len(content) * 3 // 4])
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


@pytest.mark.parametrize("version", [None, 1])
def test_it_is_private_and_outlives_the_job_only_with_a_version(version, photos, home):
    for _ in range(2):
        with switching([{}], data_version=version) as counts:
            list(loader_of(photos))
            (folder,) = home.glob("cache/calls-*/data")
            modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "values", folder / "index")]
    assert modes == [0o700, 0o600, 0o600]
    assert (folder.exists(), counts["misses"] == 0) == (bool(version), bool(version))


@pytest.mark.parametrize("keywords", [{"reuse": False}, {"max_disk": "100kB"}])
def test_a_job_with_no_room_for_its_files_gets_the_same_batches(keywords, photos, home):
    assert assert_same(lambda: epochs(loader_of(photos)), "resize", **keywords)["hits"] < 36
