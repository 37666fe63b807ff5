"""What macOS lacks is taken away here. That is no run on a Mac."""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_one_epoch, config_for

import speedtune
from speedtune.system import machine, page_cache
from speedtune.system.devices import device_name


def test_a_loader_and_the_page_cache_do_without_linuxs_own_calls(numbered, monkeypatch):
    for name in ("fdatasync", "posix_fadvise", "sched_getaffinity", "sched_setaffinity", "RWF_NOWAIT", "memfd_create"):
        monkeypatch.delattr(os, name, raising=False)
    page_cache.evict(numbered.rglob("*.jpg"))
    assert machine.cpus_of_ranks(2) == []
    assert_one_epoch(speedtune.make_loader(numbered, config_for("torch", layout="decoded")))


def test_batches_travel_torchs_way_where_memory_has_no_files(numbered, monkeypatch):
    monkeypatch.setattr("speedtune.fetching.arena.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("speedtune.fetching.arena.Arena", None)
    assert_one_epoch(speedtune.make_loader(numbered, config_for("torch", layout="decoded")))


def test_a_macs_gpu_is_a_device(monkeypatch):
    with pytest.raises(speedtune.InputError, match="needs a Mac's GPU"):
        device_name("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert device_name(torch.device("mps", 0)) == "mps"


def test_windows_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="Run it under WSL"):
        importlib.reload(speedtune)
