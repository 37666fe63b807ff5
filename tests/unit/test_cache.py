import os
import signal
import threading
import time

import pytest

from speedtune import Config, SpeedtuneError, UnsupportedError, make_loader
from speedtune.cache.description import Writer
from speedtune.cache.store import Cache


def hold(cache, write=lambda folder, send: (folder / "x").write_text("whole"), expected_bytes=5):
    return cache.hold("copy", Writer(write, "test", expected_bytes))


def test_a_killed_conversion_is_never_read():
    def die(folder, send):
        (folder / "x").write_text("ha")
        os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        hold(Cache(), die)
    os.waitpid(pid, 0)
    assert [entry.about for entry in Cache().entries()] == ["unfinished"]
    with hold(Cache()) as held:
        assert (held.path / "x").read_text() == "whole"


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("write", [lambda cache: hold(cache).release(), lambda cache: cache.notes.keep("sizes", x=[1])])
def test_the_default_cache_is_closed_to_other_users(write, exists):
    cache = Cache()
    if exists:
        cache.root.mkdir(0o755, parents=True)
    write(cache)
    assert cache.root.stat().st_mode & 0o777 == 0o700


def test_a_named_cache_keeps_its_permissions(tmp_path):
    (folder := tmp_path / "team").mkdir()
    folder.chmod(0o2775)
    hold(Cache(folder)).release()
    assert folder.stat().st_mode & 0o7777 == 0o2775


def test_two_at_once_convert_once():
    calls = []

    def write(folder, send):
        calls.append(folder)
        time.sleep(0.2)

    threads = [threading.Thread(target=lambda: hold(Cache(), write).release()) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(calls) == 1


def test_a_copy_that_lost_bytes_is_made_again():
    with hold(Cache()) as held:
        (held.path / "x").write_text("wh")
    with hold(Cache()) as held:
        assert (held.path / "x").read_text() == "whole"


def test_a_full_disk_is_named_and_leaves_nothing():
    with pytest.raises(UnsupportedError, match="needs about"):
        hold(Cache(), expected_bytes=10**18)

    def overflow(folder, send):
        with open("/dev/full", "w") as full:
            full.write("x")

    with pytest.raises(SpeedtuneError, match="No space left"):
        hold(Cache(), overflow)
    assert Cache().entries() == []


def test_a_copy_stays_while_a_loader_holds_it(numbered):
    loader = make_loader(numbered, Config(library="torch", batch_size=8, layout="decoded"))
    (entry,) = Cache().entries()
    assert not Cache().remove(entry.name)
    del loader
    assert Cache().remove(entry.name)
    assert Cache().entries() == []
