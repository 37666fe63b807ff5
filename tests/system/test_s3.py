"""Data and copies in a real MinIO server."""

import json
import os
import shutil
import socket
import threading
import warnings
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import servers
from helpers import (
    FULL_MATRIX,
    SMALL,
    assert_one_epoch,
    command,
    config_for,
    libraries,
    numbers_of,
    paired,
    studies,
    torch_and,
)
from samples import write_lake, write_shards
from servers import SECRET, upload

import speedtune
from speedtune import InputError, SpeedtuneError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.system.s3 import S3Path, connection_settings
from speedtune.testing.pictures import COUNT

pytestmark = pytest.mark.slow

STREAMING = ["torch", "torchdata", "webdataset", "deeplake"]
ALSO_STREAMING = ["spdl", "tensorstore"]


@pytest.mark.parametrize("library", torch_and("webdataset", "spdl"))
def test_every_library_serves_a_folder_in_a_bucket(numbered, bucket, library):
    url = upload(numbered, f"{bucket}/mes données+1/train")
    with make_loader(url, config_for(library)) as loader:
        assert_one_epoch(loader)
        assert (loader.config.layout == "source") == (library in ("torch", "torchdata", "spdl"))


@pytest.mark.parametrize(("library", "layout"), paired(STREAMING + ALSO_STREAMING, ["encoded", "decoded"]))
def test_a_copy_in_the_bucket_is_streamed_and_serves_another_machine(
    numbered, bucket, library, layout, monkeypatch, tmp_path
):
    monkeypatch.setattr("speedtune.libraries.shared.shards._MOST_SAMPLES", 20)
    url, config = upload(numbered, f"{bucket}/data"), config_for(library, layout=layout)
    make_loader(url, config, cache_dir=f"{bucket}/cache").close()
    assert Cache().entries() == []
    monkeypatch.setenv("SPEEDTUNE_HOME", str(tmp_path / "other machine"))
    with make_loader(url, config, cache_dir=f"{bucket}/cache", prepare=False) as loader:
        assert assert_one_epoch(loader) != assert_one_epoch(loader)
    cache = Cache(f"{bucket}/cache")
    (entry,) = cache.entries()
    assert cache.remove(entry.name, remote=True)
    assert (cache.entries(), len(open_source(url, Cache()))) == ([], COUNT)


@pytest.mark.parametrize(("library", "name"), [("webdataset", "shard-{000..002}.tar"), ("torch", ""), ("deeplake", "")])
def test_shards_and_deep_lake_are_streamed_in_place(numbered, bucket, tmp_path, library, name):
    (write_lake if library == "deeplake" else write_shards)(tmp_path / "data", numbered)
    with make_loader(
        f"{upload(tmp_path / 'data', f'{bucket}/data')}/{name}", config_for(library), classes="1,2"
    ) as loader:
        assert loader.config.layout == "source"
        assert_one_epoch(loader, [1, 2])


def test_a_listing_past_1000_keys_is_complete_and_splits_share_their_classes(numbered, bucket, tmp_path):
    names = [f"train/{'cat' if n % 2 else 'cat-big'}/{n}.jpg" for n in range(1100)] + [
        "val/cat-big/a.jpg",
        "train/cat/._a.jpg",
        "train/annotations/x.json",
    ]
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(numbered / "class0" / "000.jpg", tmp_path / "data" / name)
    upload(tmp_path / "data", bucket)
    remote, local = (open_source(data, Cache()) for data in (bucket, tmp_path / "data"))
    assert (remote.identity(), remote.labels.tolist(), remote.classes) == (
        local.identity(),
        local.labels.tolist(),
        local.classes,
    )
    assert len(remote) == 1100
    assert (
        open_source(f"{bucket}/val", Cache()).labels.tolist()
        == open_source(bucket, Cache(), split="val").labels.tolist()
        == [2]
    )


def test_a_changed_or_bad_object_is_noticed(numbered, bucket):
    url, config = upload(numbered, bucket), config_for("torch", layout="decoded")
    make_loader(url, config).close()
    target = S3Path.reach(url) / "class0/000.jpg"
    target.write_bytes((numbered / "class0" / "009.jpg").read_bytes())
    assert numbers_of(make_loader(url, config, shuffle=False))[:2] == [9, 1]
    target.write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"s3://.*/class0/000\.jpg"):
        make_loader(url, config_for("torch"))


@pytest.mark.parametrize("library", STREAMING)
def test_a_dropped_connection_is_retried_and_then_fails_loudly(numbered, bucket, proxy, library, monkeypatch):
    monkeypatch.setattr("speedtune.system.s3._PATIENCE_SECONDS", 1.5)

    def build():
        config = config_for(library, num_workers=1, layout="decoded")
        return make_loader(numbered, config, cache_dir=f"{bucket}/cache", max_disk=0)

    loader, doomed = build(), build()
    proxy.cuts, proxy.cut_after = 3, 2500
    assert_one_epoch(loader)
    assert proxy.cuts == 0
    loader.close()  # its worker has inherited the proxy's sockets, and would keep a cut connection open
    if library == "deeplake" and not FULL_MATRIX:
        return  # it waits for most of a minute before it gives up
    proxy.cuts, proxy.cut_after = 10**9, 0
    with pytest.raises(Exception, match=r"(?i)tries|s3|curl") as raised:
        list(doomed)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("refusal", [(503, "SlowDown"), (400, "RequestTimeout"), (500, "InternalError")])
def test_a_long_run_of_passing_faults_is_waited_out_with_pauses_that_differ(bucket, proxy, monkeypatch, refusal):
    (path := S3Path.reach(f"{bucket}/blob")).write_bytes(b"whole")
    pauses = []
    monkeypatch.setattr("speedtune.system.s3.time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses)))
    proxy.refusals, proxy.refusal = 25, refusal
    assert path.read_bytes() == b"whole"
    assert (len(set(pauses)), 45 < sum(pauses) < 300) == (25, True)


@pytest.mark.parametrize("library", libraries(*STREAMING, in_the_matrix=["torchdata"]))
def test_a_server_that_refuses_everything_for_a_while_does_not_end_an_epoch(numbered, bucket, proxy, library):
    config = config_for(library, num_workers=1, layout="decoded")
    with make_loader(numbered, config, cache_dir=f"{bucket}/cache") as loader, warnings.catch_warnings(action="error"):
        proxy.refusals = 10**9
        threading.Timer(2, setattr, (proxy, "refusals", 0)).start()
        assert_one_epoch(loader)


@pytest.mark.parametrize("library", libraries(*STREAMING, in_the_matrix=["torchdata"]))
def test_a_damaged_copy_in_a_bucket_is_bypassed_and_replaced(numbered, bucket, library):
    def objects():
        return sorted(S3Path.reach(f"{bucket}/cache").walk(), key=lambda each: each.size)

    config = config_for(library, num_workers=1, layout="decoded")
    make_loader(numbered, config, cache_dir=f"{bucket}/cache").close()
    before = objects()
    largest = S3Path(bucket.removeprefix("s3://"), before[-1].key)
    largest.write_bytes(bytes(255 - byte if at % 997 == 600 else byte for at, byte in enumerate(largest.read_bytes())))
    with (
        pytest.warns(UserWarning, match="is damaged"),
        make_loader(numbered, config, cache_dir=f"{bucket}/cache") as loader,
    ):
        assert_one_epoch(loader)
        assert_one_epoch(loader)
    assert len(objects()) == len(before)
    assert largest.key not in [each.key for each in objects()]


def test_a_requester_pays_bucket_is_named_and_paid_for_only_on_request(numbered, bucket, proxy, monkeypatch):
    upload(numbered / "class0", f"{bucket}/data/class0")
    proxy.needs = b"x-amz-request-payer: requester"
    with pytest.raises(InputError, match="AWS_REQUEST_PAYER=requester"):
        open_source(f"{bucket}/data", Cache())
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    assert len(numbers_of(make_loader(f"{bucket}/data", config_for("torch", num_workers=0)))) == 21


def test_missing_credentials_are_looked_for_once(point_at, monkeypatch):
    from botocore.credentials import CredentialResolver

    looks = []
    point_at(servers.free_port())
    monkeypatch.setattr(CredentialResolver, "load_credentials", lambda chain: looks.append(chain))
    assert all("aws_access_key_id" not in connection_settings() for _ in range(3))
    if not (worker := os.fork()):
        connection_settings()
        os._exit(len(looks))
    assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == len(looks) == 1


def test_a_dropped_upload_is_retried_and_a_failed_one_leaves_no_copy(numbered, bucket, proxy, monkeypatch):
    monkeypatch.setattr("speedtune.system.s3._PATIENCE_SECONDS", 1.5)
    monkeypatch.setattr("speedtune.system.s3._PART_ATTEMPTS", 1)
    config, cache = config_for("torch", layout="decoded"), f"{bucket}/cache"
    proxy.upload_cuts = 10**9
    with pytest.raises(SpeedtuneError, match=r"Cannot reach s3://.* after \d+ tries"):
        make_loader(numbered, config, cache_dir=cache)
    assert Cache(cache).entries() == []
    proxy.upload_cuts = 3
    with make_loader(numbered, config, cache_dir=cache) as loader:
        assert proxy.upload_cuts == 0
        assert_one_epoch(loader)


@pytest.mark.parametrize("library", libraries(*STREAMING, in_the_matrix=["torchdata"]))
def test_a_running_loader_takes_up_renewed_credentials(numbered, bucket, proxy, library, monkeypatch, tmp_path):
    import boto3

    roles = boto3.Session().client("sts")

    def renew():
        issued = roles.assume_role(RoleArn="arn:aws:iam::0:role/training", RoleSessionName="job")["Credentials"]
        soon = datetime.now(UTC) + timedelta(minutes=5)  # so near that botocore asks again each time
        (tmp_path / "keys.json").write_text(json.dumps(issued | {"Version": 1, "Expiration": soon.isoformat()}))
        proxy.access_keys.clear()
        return issued["AccessKeyId"]

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'keys.json'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    renew()
    config = config_for(library, layout="encoded", num_workers=1)
    with make_loader(numbered, config, cache_dir=f"{bucket}/cache", max_disk=0) as loader:
        assert_one_epoch(loader)
        renewed = renew()
        assert_one_epoch(loader)
        assert renewed in proxy.access_keys


def test_an_object_that_changes_under_a_reader_is_an_error(bucket, proxy):
    (path := S3Path.reach(f"{bucket}/blob")).write_bytes(b"a" * 900_000)
    proxy.cuts, proxy.cut_after = 1, 500_000
    with path.open() as stream:
        stream.read(10)
        path.write_bytes(b"b" * 900_000)
        with pytest.raises(SpeedtuneError, match="changed while"):
            stream.read()


def test_a_wrong_key_bucket_or_endpoint_is_named(bucket, monkeypatch, point_at):
    def error(url=bucket, **variables):
        with monkeypatch.context() as patched:
            for pair in variables.items():
                patched.setenv(*pair)
            with pytest.raises(InputError) as raised:
                open_source(url, Cache())
        assert SECRET not in str(raised.value)
        return str(raised.value)

    assert "no such bucket" in error("s3://not-there/x")
    assert "No images" in error(f"{bucket}/typo")
    assert "no shard" in error(f"{bucket}/a-{{0..1}}.tar")
    assert "AWS_ACCESS_KEY_ID" in error(AWS_ACCESS_KEY_ID="stranger")
    assert "secret key is wrong" in error(AWS_SECRET_ACCESS_KEY=SECRET + "x")
    assert "denied" in error(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert "nobody" in error(AWS_PROFILE="nobody")
    assert "usual AWS variables" in error(f"s3://me:{SECRET}@bucket/x")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for port in (servers.free_port(), mute.getsockname()[1]):
            point_at(port)
            assert f"127.0.0.1:{port}" in error()


@pytest.mark.last
def test_no_trial_gains_from_what_an_earlier_one_downloaded(numbered, bucket, proxy, monkeypatch):
    from speedtune.measure.runner import TrialRunner

    downloads, measure = [], TrialRunner.measure

    def counted(self, config, *arguments, **keywords):
        before, result = proxy.received, measure(self, config, *arguments, **keywords)
        downloads.append((config.library, proxy.received - before))
        return result

    monkeypatch.setattr(TrialRunner, "measure", counted)
    search = {**SMALL, "libraries": "deeplake", "num_workers": 0, "batch_size": COUNT, "trials": 3, "max_disk": 0}
    best = speedtune.tune(numbered, cache_dir=f"{bucket}/cache", **search)
    assert best._record.condition == "remote"
    with pytest.raises(speedtune.NotTunedError, match="To use it, give cache_dir="):
        speedtune.load_best(numbered)
    assert min(size for library, size in downloads if library == "deeplake") > 10_000
    assert len(downloads) > 5


@pytest.mark.last
@pytest.mark.usefixtures("lent_hosts")
def test_the_command_reaches_every_library_by_one_flag_and_keeps_no_secret(numbered, bucket, home, minio, tmp_path):
    config_for("deeplake"), config_for("squirrel")
    (tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id={servers.KEY}\naws_secret_access_key={SECRET}\n"
    )
    url = upload(numbered, f"{bucket}/data")
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    environment |= servers.aws_variables(servers.free_port()) | {
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")
    }
    del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
    where = ["--dataset", url, "--cache-dir", f"{bucket}/cache", "--endpoint-url", f"http://127.0.0.1:{minio}"]
    search = ["--libraries", ",".join([*STREAMING, "squirrel"]), "--batch-size", 32, "--trials", 6, "--cutoff", 0.05]
    tuned = command("optimize", *where, *search, "--verbose", env=environment)
    assert tuned.returncode == 0, tuned.stderr
    assert tuned.stdout.count("streams") == 4
    assert "reads=blocks" in tuned.stderr
    assert "copies to local disk first" in tuned.stdout
    assert {trial.params["library"] for trial in studies()[0].trials if trial.value} == {*STREAMING, "squirrel"}
    found = command("best", *where, "--json", env=environment)
    assert json.loads(found.stdout)["copy_costs"]["squirrel"]["bytes"] > 0
    written = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert not any(
        SECRET.encode() in each for each in [*written, (tuned.stdout + tuned.stderr + found.stdout).encode()]
    )


@pytest.mark.usefixtures("real_clock")
def test_a_comparison_streams_its_remote_run_and_times_each_run_with_and_without_the_step(run, numbered, bucket):
    grid = ["--libraries", "webdataset", "--batch-size", 8, "--num-workers", 0, "--repeats", 1, "--cutoff-batches", 2]
    more = ["--remote", f"{bucket}/copies", "--ranks", 2, "--step-time", 0.05, "--json"]
    code, out, err = run("compare", "--dataset", numbered, *grid, *more)
    assert code == 0, err
    rates = {row["run"]: row["samples_per_second"] for row in json.loads(out)["rows"] if row["library"] == "webdataset"}
    assert set(rates) == {name + step for name in ("plain", "2-rank", "remote") for step in ("", ", with the step")}
    assert rates["remote, with the step"] <= 8 / 0.05
    assert [entry.name.rsplit("-", 1)[0] for entry in Cache(f"{bucket}/copies").entries()] == ["webdataset-encoded"]
