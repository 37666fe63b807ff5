"""Copies and call caches that are damaged, before a loader is built or while it runs."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import LIBRARIES, SMALL, Numbers, config_for, paired, studies
from own_datasets import Own, assert_equal, loader_for, write_pictures
from PIL import Image
from torchvision import transforms as T

import speedtune
from speedtune import SpeedtuneError, make_loader
from speedtune.cache.store import Cache
from speedtune.libraries.shared.pack import PackFormat
from speedtune.testing.pictures import COUNT

AS_IT_IS = T.PILToTensor()


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Each picture is a class, so that its label names it."""
    root, pixels = tmp_path_factory.mktemp("noise"), np.random.default_rng(0).integers(0, 256, (COUNT, 24, 24, 3), "u1")
    for number, each in enumerate(pixels):
        (root / f"{number:03}").mkdir()
        Image.fromarray(each).save(root / f"{number:03}" / "x.png")
    return root, torch.from_numpy(pixels).permute(0, 3, 1, 2)


def build(noise, library, workers=0, layout="decoded", **more):
    return make_loader(noise[0], config_for(library, 8, workers, layout=layout), transform=AS_IT_IS, seed=0, **more)


def assert_right(noise, batches):
    images, labels = (torch.cat(part) for part in zip(*batches, strict=True))
    assert sorted(labels.tolist()) == list(range(COUNT))
    assert torch.equal(images, noise[1][labels])
    return labels.tolist()


def files_of(home):
    """The empty one only marks the copy's last use."""
    files = (path for path in home.glob("cache/*.speedtune-copy/**/*") if path.is_file() and path.name != "used")
    return sorted(files, key=os.path.getsize)


def flip(path):
    """In many places among its first bytes that are not padding, and with its times kept."""
    times, content = path.stat(), np.memmap(path, np.uint8, "r+")
    used = np.flatnonzero(content)
    content[used[len(used) // 3 :: max(1, len(used) // 50)]] ^= 0x10
    content.flush()
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def cut(path):
    os.truncate(path, path.stat().st_size // 300)


@pytest.mark.parametrize("library", LIBRARIES)
def test_flipped_bytes_are_named_and_bypassed_and_then_the_copy_is_made_again(noise, home, library):
    with build(noise, library) as loader:
        unbroken = [assert_right(noise, loader) for _ in range(2)]
    flip(files_of(home)[-1])
    with pytest.warns(UserWarning, match=r"The copy \S+ in .* is damaged"), build(noise, library) as loader:
        assert [assert_right(noise, loader) for _ in range(2)] == unbroken
    with warnings.catch_warnings(action="error"), build(noise, library, prepare=False) as loader:
        assert_right(noise, loader)


@pytest.mark.parametrize(("library", "damage"), paired(LIBRARIES, [flip, cut, os.unlink]))
def test_damage_in_the_middle_of_an_epoch_changes_no_sample(noise, home, library, damage):
    with build(noise, library, workers=2 * (damage is flip)) as loader, pytest.warns(UserWarning, match="is damaged"):
        assert_right(noise, loader)
        epoch = iter(loader)
        batches = [next(epoch), next(epoch)]
        damage(files_of(home)[-1])
        assert_right(noise, [*batches, *epoch])
        assert_right(noise, loader)


def test_damage_to_any_other_file_is_found_when_a_loader_is_built(noise, home):
    build(noise, "torch").close()
    for name in [path.name for path in files_of(home)[:-1]]:
        for damage in (flip, cut):
            damage(next(path for path in files_of(home) if path.name == name))
            with pytest.warns(UserWarning, match="is damaged"), build(noise, "torch") as loader:
                assert_right(noise, loader)
                assert_right(noise, loader)


def test_touching_a_copy_is_no_damage(noise, home):
    with warnings.catch_warnings(action="error"), build(noise, "torch") as loader:
        first = next(epoch := iter(loader))
        for path in files_of(home):
            path.touch()
        assert_right(noise, [first, *epoch])


def test_without_prepare_a_damaged_copy_is_only_bypassed(noise, home):
    build(noise, "webdataset").close()
    cut(files_of(home)[-1])
    with pytest.warns(UserWarning, match="speedtune prepare"), build(noise, "webdataset", prepare=False) as loader:
        assert assert_right(noise, loader) != assert_right(noise, loader)
    assert [entry.about for entry in Cache().entries()] == ["damaged"]


def test_a_copy_that_reads_back_wrong_is_not_published(noise, monkeypatch):
    def write_badly(self, folder, *arguments):
        write(self, folder, *arguments)
        flip(folder / "samples.bin")

    write = PackFormat.write
    monkeypatch.setattr(PackFormat, "write", write_badly)
    with pytest.raises(SpeedtuneError, match="what was read back is not what was written"):
        build(noise, "torch")
    assert Cache().entries() == []


def test_a_damaged_snapshot_is_read_again(home):
    def rows(library):
        config = config_for(library, 40, 0, layout="decoded")
        return next(iter(make_loader(Numbers(), config, convert=True, data_version=1, shuffle=False)))[0][:, 0].tolist()

    rows("torch")
    flip(next(home.glob("cache/samples-*/data/samples.bin")))
    with pytest.warns(UserWarning, match=r"samples-\w+ in .* is damaged"):
        assert rows("webdataset") == list(range(40))


@pytest.mark.slow
def test_a_search_makes_a_damaged_copy_again_and_loses_no_trial(noise, home, capsys):
    for layout in ("encoded", "decoded"):
        build(noise, "webdataset", layout=layout).close()
    for shard in home.glob("cache/*/data/*.tar"):
        flip(shard)
    speedtune.tune(noise[0], transform=AS_IT_IS, **{**SMALL, "libraries": "webdataset", "num_workers": 0})
    assert {trial.state.name for trial in studies()[0].trials} <= {"COMPLETE", "PRUNED"}
    assert {trial.params["layout"] for trial in studies()[0].trials} >= {"encoded", "decoded"}
    assert capsys.readouterr().err.count("is damaged") == 2


@pytest.mark.parametrize("theirs", ["", "signal.signal(signal.SIGBUS, signal.SIG_DFL)", "faulthandler.enable()"])
def test_a_mapping_that_is_cut_turns_into_zeros_and_any_other_bus_error_still_ends_the_process(tmp_path, theirs):
    """Also if a library sets a handler later. Python's faulthandler passes a fault back to the one before it: ours."""
    script = f"""
import faulthandler, mmap, signal
from speedtune.system.mapping import FileMap, install_sigbus_handler
files = [open(name, "w+b", buffering=0) for name in "ab"]
[file.write(b"x" * 20_000) for file in files]
ours, theirs = FileMap(files[0].fileno(), 0), mmap.mmap(files[1].fileno(), 0)
install_sigbus_handler()
{theirs}
install_sigbus_handler()
[file.truncate(0) for file in files]
print(ours[15_000], ours.is_zeroed, flush=True)
theirs[15_000]
"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.stdout, ended.returncode) == ("0 True\n", -signal.SIGBUS)
    assert ended.stderr.count("Bus error") == ("faulthandler" in theirs)


class Pictures(Own):
    def __init__(self, paths):
        self.paths = paths

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]).convert("RGB"))[:40, :40] * np.random.rand()


@pytest.mark.parametrize("damage", [flip, cut])
def test_damage_to_the_call_cache_changes_no_sample(home, tmp_path, damage):
    dataset = Pictures(write_pictures(tmp_path))
    ours, plain = loader_for(dataset), loader_for(dataset, None)
    for name in (None, "*.values", None, "index"):
        if name:
            damage(max(home.glob(f"cache/calls-*/data/{name}"), key=lambda path: path.stat().st_size))
        assert_equal(list(ours), list(plain))
    assert ours.readers.counts["hits"]


def test_a_dataset_whose_cache_cannot_be_made_is_read_without_one(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / ".locks").touch()
    dataset = Pictures(write_pictures(tmp_path))
    with pytest.warns(UserWarning, match="Decoded files are not cached"):
        ours = loader_for(dataset, keywords={"cache_dir": tmp_path / "cache"})
    assert_equal(list(ours), list(loader_for(dataset, None)))


def test_a_whole_copy_is_read_from_a_cache_that_cannot_be_locked_or_written(noise, home):
    build(noise, "torch").close()
    shutil.rmtree(home / "cache" / ".locks")
    (home / "cache" / ".locks").touch()  # which stops root too
    assert_right(noise, build(noise, "torch"))
    cut(files_of(home)[-1])
    with pytest.warns(UserWarning, match="cannot be made again"):
        assert_right(noise, build(noise, "torch"))


@pytest.mark.parametrize("system", ["NFS, as a second user", "Lustre without flock", "no locks anywhere"])
def test_copies_and_the_call_cache_do_without_the_file_systems_locks(noise, home, tmp_path, monkeypatch, system):
    def refusing(lock):
        def refuse(file, kind):
            if str(home) in os.readlink(f"/proc/self/fd/{file}") or (system == "no locks anywhere" and lock is flock):
                if not system.startswith("NFS"):
                    raise OSError(errno.ENOSYS, "Function not implemented")
                if lock is flock and kind & fcntl.LOCK_EX:
                    raise OSError(errno.EBADF, "Bad file descriptor")
            return lock(file, kind)

        return refuse

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", refusing(flock))
    monkeypatch.setattr(fcntl, "lockf", refusing(fcntl.lockf))
    assert_right(noise, build(noise, "torch"))
    assert [entry.name.rsplit("-", 1)[0] for entry in Cache().entries()] == ["pack-decoded"]
    with loader_for(Pictures(write_pictures(tmp_path))) as loader:
        assert_equal(*([batch.shape for batch in loader] for _ in range(2)))
        assert loader.readers.counts["hits"]


def test_anyone_in_a_team_may_open_a_lock_for_writing_as_nfs_asks(noise, tmp_path):
    (team := tmp_path / "team").mkdir()
    team.chmod(0o777)
    make_loader(noise, config_for("torch", layout="decoded"), cache_dir=team).close()
    assert {path.stat().st_mode & 0o777 for path in (team / ".locks").iterdir()} == {0o666}
