import hashlib
import io
import os
import pickle
import socket
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from helpers import SMALL, studies
from PIL import Image

import speedtune
from speedtune.cache.store import Cache
from speedtune.sources import cifar10
from speedtune.sources.resolve import open_source
from speedtune.system import download

PLANES = np.random.default_rng(0).integers(0, 256, (20, 3072), np.uint8)


def archive():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
            content = pickle.dumps({"data": PLANES, "labels": list(range(10)) * 2}, protocol=2)
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(served.length))
            self.end_headers()
            self.wfile.write(served.content)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.content, served.requests = archive(), 0
        served.length = len(served.content)
        monkeypatch.setattr(cifar10, "URL", f"http://127.0.0.1:{served.server_port}/cifar.tar.gz")
        monkeypatch.setattr(cifar10, "MD5", hashlib.md5(served.content).hexdigest())
        monkeypatch.setenv("SPEEDTUNE_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def load(folder, **options):
    return open_source("cifar10", Cache(), data_dir=folder, **options)


def test_it_is_downloaded_once_and_kept_as_torchvision_keeps_it(server, tmp_path):
    train, test = load(tmp_path / "data"), load(tmp_path / "data", split="test")
    assert (server.requests, len(train), len(test), train.stand_in) == (1, 100, 20, None)
    assert np.array_equal(train.load(3), PLANES[3].reshape(3, 32, 32).transpose(1, 2, 0))
    assert (tmp_path / "data" / "cifar-10-batches-py" / "data_batch_1").is_file()


@pytest.mark.parametrize("damage", ["altered", "cut"])
def test_a_damaged_download_is_not_kept(server, tmp_path, damage):
    server.content = server.content[:-50] + (b"x" * 50 if damage == "altered" else b"")
    assert "checksum" in load(tmp_path / "data").stand_in
    assert os.listdir(tmp_path / "data") == []


def test_offline_forbids_the_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SPEEDTUNE_OFFLINE", "1")
    found = load(tmp_path / "data")
    assert "SPEEDTUNE_OFFLINE" in found.stand_in
    assert (server.requests, len(found), found.load(0).size) == (0, 50_000, (32, 32))


def test_a_server_that_never_answers_is_given_up(server, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(cifar10, "URL", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        monkeypatch.setattr(download, "CONNECT_SECONDS", 0.2)
        assert "no answer" in load(tmp_path).stand_in


def test_an_archive_that_is_already_there_is_read_and_checked(server, tmp_path):
    (tmp_path / "cifar-10-python.tar.gz").write_bytes(server.content)
    assert (len(load(tmp_path)), server.requests) == (100, 0)
    (tmp_path / "cifar-10-python.tar.gz").write_bytes(b"junk")
    with pytest.raises(speedtune.InputError, match="checksum"):
        load(tmp_path)


@pytest.mark.parametrize("under", ["", "train", "cifar10-jpeg/train"])
def test_class_folders_are_found(tmp_path, under):
    for name in cifar10.CLASSES:
        (tmp_path / under / name).mkdir(parents=True)
        Image.new("RGB", (32, 32)).save(tmp_path / under / name / "0.jpg")
    assert load(tmp_path).labels.tolist() == list(range(10))


def test_a_batch_file_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(speedtune.InputError, match="damaged"):
        load(tmp_path, split="test")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_the_stand_in_is_marked_never_trained_on_and_seeds_the_real_study(server, monkeypatch):
    monkeypatch.setenv("SPEEDTUNE_OFFLINE", "1")
    search = {**SMALL, "libraries": "torchdata", "num_workers": 0, "trials": 3}
    timed = speedtune.tune("cifar10", **search)
    assert "STAND-IN" in str(timed)
    assert "stand_in" in studies()[0].user_attrs
    for make in (
        timed.loader,
        speedtune.load_best("cifar10").loader,
        lambda: speedtune.make_loader("cifar10", timed.config),
    ):
        with pytest.raises(speedtune.InputError, match="--data-dir"):
            make()

    monkeypatch.setenv("SPEEDTUNE_OFFLINE", "0")
    load(None)
    with pytest.raises(speedtune.NotTunedError, match="stand-in there"):
        speedtune.load_best("cifar10")
    # Of two batch sizes the probes take the larger, so only the earlier winner can bring the smaller this early.
    real = speedtune.tune("cifar10", **{**search, "batch_size": [8, 16]})
    seeded = studies()[1].trials[2]
    assert (seeded.user_attrs["origin"], seeded.params["batch_size"]) == ("earlier winner", 8)
    assert "STAND-IN" not in str(real)
    assert sum(len(labels) for _, labels in real.loader()) == 100
