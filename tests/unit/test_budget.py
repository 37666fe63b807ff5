"""One disk budget for a user's jobs, on a disk whose size the test sets."""

import errno
import multiprocessing
import os
import shutil
import signal
import stat
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

import speedtune
from speedtune.cache import budget
from speedtune.cache.calls import key_of
from speedtune.cache.description import Writer
from speedtune.cache.held import size_of
from speedtune.cache.opening import open_call_cache
from speedtune.cache.store import Cache
from speedtune.errors import UnsupportedError

MB, VALUE = 10**6, 10**5


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A disk of 80 MB, so that the budget is 20."""
    disk = SimpleNamespace(size=80 * MB, taken=lambda: size_of(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=disk.size - disk.taken()))
    return disk


@contextmanager
def job(root=None, max_disk=None):
    with ExitStack() as closing:
        yield open_call_cache(Cache(root), None, max_disk, closing)


def fill(calls, name, megabytes):
    for number in range(megabytes * MB // VALUE):
        calls.write(key_of((name, number)), bytes(VALUE), has_returned=True)


def held(calls, name):
    """Return the megabytes of a dataset that can be read."""
    calls.close()
    return sum(calls.read(key_of((name, number))) is not None for number in range(600)) * VALUE / MB


def filled(name, megabytes, root=None, **keywords):
    with job(root, **keywords) as calls:
        fill(calls, name, megabytes)
    time.sleep(0.02)


def copy_of(name, megabytes, root=None):
    budget.make_room(cache := Cache(root), size := megabytes * MB, name)
    return cache.hold(name, Writer(lambda folder, send: (folder / "samples").write_bytes(bytes(size)), name, size))


def test_jobs_at_once_share_a_quarter_even_from_several_folders(disk, tmp_path):
    jobs = [multiprocessing.Process(target=filled, args=(n, 30, [None, tmp_path / "named"][n % 2])) for n in range(4)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
    assert 15 * MB < disk.taken() < 24 * MB


def test_a_full_cache_keeps_what_it_has_and_takes_nothing_from_a_running_job(disk):
    filled("first", 15)
    with job() as running, job() as later:
        assert held(running, "first") == 15
        fill(later, "second", 30)
        assert held(running, "first") == 15 and 4 < held(later, "second") < 5
        assert later.read(key_of(("second", 0)))


def test_the_data_used_least_recently_goes_first(disk):
    filled("old", 6)
    copy_of("copy", 6).release()
    filled("newer", 6)
    with job() as calls:
        held(calls, "old")
    filled("latest", 10)
    with job() as calls:
        assert (held(calls, "old"), Cache().entry("copy"), held(calls, "latest")) == (6, None, 10)
        assert 2 < held(calls, "newer") < 4


def test_room_is_given_back_while_a_job_only_reads(disk, monkeypatch):
    monkeypatch.setattr(budget, "_LOOK_SECONDS", 0)
    with job() as calls:
        fill(calls, "data", 30)
        pages = calls.map(key_of(("data", 0)), VALUE)
        disk.size -= 48 * MB
        calls.allowance._due = 0
        calls.allowance.look_if_due()
        assert 6 < held(calls, "data") <= 8
        assert pages[:VALUE] == bytes(VALUE)


def test_a_quota_is_given_back_once_it_has_been_met(disk, monkeypatch):
    def fail(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with job() as calls:
        fill(calls, "data", 12)
        with monkeypatch.context() as patch:
            patch.setattr(os, "writev", fail)
            fill(calls, "more", 1)
    filled("later", 12)
    assert disk.taken() < 4 * MB


def test_a_killed_jobs_values_count_and_can_be_evicted(disk):
    def die():
        with job() as calls:
            fill(calls, "killed", 30)
            os.kill(os.getpid(), signal.SIGKILL)

    (killed := multiprocessing.Process(target=die)).start()
    killed.join()
    with job() as calls:
        fill(calls, "next", 15)
        assert held(calls, "next") == 15 and disk.taken() < 21 * MB


@pytest.mark.parametrize(("days", "left"), [(6, 5), (8, 0)])
def test_what_nobody_reads_for_a_week_is_reclaimed(days, left, disk, monkeypatch):
    filled("data", 5)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + days * 86_400)
    with job() as calls:
        assert held(calls, "data") == left


def test_the_index_reuses_the_slots_of_evicted_values(disk):
    sizes = []
    for turn in range(4):
        with job() as calls:
            for number in range(8000):
                calls.write(key_of((turn, number)), b"value", has_returned=True)
            sizes.append((calls.folder / "index").stat().st_blocks)
            for segment in calls.folder.glob("*.values"):
                segment.unlink()
    assert sizes[-1] < 2 * sizes[0]


def test_a_copy_makes_room_for_itself_but_not_at_a_running_jobs_cost(disk):
    filled("idle", 15)
    with copy_of("first", 12):
        assert disk.taken() < 21 * MB
        with pytest.raises(UnsupportedError, match=r"quarter of the free space.*running jobs hold.*max_disk"):
            copy_of("second", 12)
    copy_of("second", 12).release()
    assert Cache().entry("first") is None


DECODED = speedtune.Config(library="torch", batch_size=4, num_workers=0, prefetch=0, layout="decoded")


def test_a_copy_that_max_disk_has_allowed_is_not_evicted(disk, numbered):
    disk.size = disk.taken() + 10 * MB
    with speedtune.make_loader(numbered, DECODED) as loader:
        name, size = loader.readers.copy.name, loader.readers.copy.entry.size
    Cache().remove(name)
    disk.size = disk.taken() + 3 * size
    with pytest.raises(UnsupportedError, match="Allow more with max_disk"):
        speedtune.make_loader(numbered, DECODED)
    speedtune.make_loader(numbered, DECODED, max_disk=2 * size).close()
    filled("data", 1)
    assert Cache().entry(name)


@pytest.mark.parametrize(
    ("mode", "wanted"), [(None, {0o700, 0o600}), (0o2770, {0o2770, 0o660}), (0o1777, {0o755, 0o644})]
)
def test_copies_are_private_unless_a_teams_folder_says_otherwise(mode, wanted, tmp_path, numbered):
    root = tmp_path / "named"
    if mode:
        root.mkdir()
        root.chmod(mode)
    speedtune.make_loader(numbered, DECODED, cache_dir=root).close()
    made = [path for path in root.rglob("*") if ".locks" not in path.parts]
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == wanted
