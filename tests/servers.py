"""Real MinIO and PostgreSQL servers on 127.0.0.1, and a proxy that delays and cuts. The benchmarks use these too."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

KEY, SECRET = "speedtune-tests", "a-secret-that-must-not-leak"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def minio_program():
    return shutil.which("minio", path=os.pathsep.join([f"{sys.prefix}/minio/bin", os.environ["PATH"]]))


def postgres_programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def _running(command, ready, **options):
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as server:
        try:
            deadline = time.monotonic() + 60
            while not ready():
                log.seek(0)
                assert server.poll() is None and time.monotonic() < deadline, log.read()
                time.sleep(0.1)
            yield
        finally:
            server.send_signal(3)  # both servers take SIGQUIT as "at once"


@contextmanager
def minio():
    """Gives the port."""
    port = free_port()

    def ready():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=2):
            return True

    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings["MINIO_API_ODIRECT"] = "off"  # it reads from the page cache, as a loader on the local disk does
    with tempfile.TemporaryDirectory() as folder:
        command = [minio_program(), "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{folder}/data"]
        with _running(command, ready, env={**settings, "HOME": folder, "MINIO_CI_CD": "on"}):
            yield port


def aws_variables(port):
    """With no way left to the user's own account."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def upload(folder, url):
    from speedtune.system.s3 import S3Path, concurrently

    root, files = S3Path.reach(url), [path for path in Path(folder).rglob("*") if path.is_file()]
    concurrently(lambda file: (root / file.relative_to(folder).as_posix()).write_bytes(file.read_bytes()), files)
    return url


@contextmanager
def postgres():
    """Gives the URL, less a database's name."""
    programs, port = postgres_programs(), free_port()
    options = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "password").write_text(SECRET)
        if options:
            shutil.chown(folder, "nobody")
        data = f"{folder}/data"
        creation = ["-D", data, "-U", "team", "-A", "scram-sha-256", f"--pwfile={folder}/password", "-E", "UTF8", "-N"]
        subprocess.run([programs / "initdb", *creation], check=True, capture_output=True, **options)

        def ready():
            return not subprocess.run([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]).returncode

        command = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with _running(command, ready, **options):
            yield f"postgresql://team:{SECRET}@127.0.0.1:{port}"


class Proxy:
    """Forwards to a port. Each direction is delayed by half the round trip, and a new connection by a whole one."""

    def __init__(self, target, round_trip=0.0):
        self._target, self._round_trip = target, round_trip
        self.cuts, self.cut_after = 0, 0
        """That many answers to requests for objects are broken off after this many bytes."""
        self.upload_cuts = 0
        """That many uploads are broken off at their start."""
        self.refusals, self.refusal = 0, (503, "SlowDown")
        """That many requests are answered with this status and code, and not passed on."""
        self.needs = b""
        """A request without this is denied."""
        self.received = 0
        self.access_keys = set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self._stop = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()

    async def _serve(self):
        await asyncio.start_server(self._connect, sock=self._listener, limit=1 << 22)
        while not self._stop.is_set():
            await asyncio.sleep(0.1)
        self._listener.close()

    async def _connect(self, client, to_client):
        allowed = [None]

        def request(data):
            self.access_keys.update(key.decode() for key in re.findall(rb"Credential=([\w-]+)/", data[:2000]))
            if data.startswith(b"GET ") and (self.refusals or self.needs not in data.lower()):
                status, code = self.refusal if self.refusals else (403, "AccessDenied")
                self.refusals = max(0, self.refusals - 1)
                body = f"<Error><Code>{code}</Code></Error>"
                head = f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                to_client.write((head + body).encode())
                return b""
            if self.upload_cuts and data.startswith(b"PUT "):
                self.upload_cuts -= 1
                return b""
            if data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")):
                allowed[0] = (
                    self.cut_after if data.startswith(b"GET ") and b"?" not in data.partition(b"\r")[0] else None
                )
            return data

        def answer(data):
            self.received += len(data)
            if self.cuts and allowed[0] is not None:
                allowed[0] -= len(data)
                if allowed[0] < 0:
                    self.cuts -= 1
                    to_client.write(data[: allowed[0]])
                    return b""
            return data

        with suppress(OSError, asyncio.CancelledError):
            await asyncio.sleep(self._round_trip)
            server, to_server = await asyncio.open_connection("127.0.0.1", self._target, limit=1 << 22)
            pumps = [self._pump(client, to_server, request), self._pump(server, to_client, answer)]
            _, running = await asyncio.wait(map(asyncio.create_task, pumps), return_when=asyncio.FIRST_COMPLETED)
            for pump in running:
                pump.cancel()
            to_server.close()
        to_client.close()

    async def _pump(self, source, sink, look):
        on_the_wire = asyncio.Queue(16)

        async def receive():
            with suppress(OSError):
                while data := look(await source.read(1 << 20)):
                    await on_the_wire.put((time.monotonic() + self._round_trip / 2, data))
            await on_the_wire.put(None)

        receiving = asyncio.create_task(receive())
        try:
            with suppress(OSError):
                while piece := await on_the_wire.get():
                    await asyncio.sleep(piece[0] - time.monotonic())
                    sink.write(piece[1])
                    await sink.drain()
        finally:
            receiving.cancel()
