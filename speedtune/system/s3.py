"""Objects in S3, or in a server that speaks its protocol. botocore finds the credentials and the endpoint."""

import io
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from speedtune.errors import InputError, SpeedtuneError, keep_secret, without_secrets
from speedtune.system import deadline
from speedtune.system.log import logger
from speedtune.system.units import show_seconds

INSTALL = "pip install boto3"
CONCURRENT = 32
"""One process has up to this many requests in flight for a batch."""

_PATIENCE_SECONDS = 300.0
"""One request is retried for up to this many seconds."""
_LONGEST_PAUSE = 10.0
_SAID_AT = 9
_PART_ATTEMPTS = 5
_PASSING_CODES = (
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "OperationAborted", "IncompleteBody"),
    *("Throttling", "ThrottlingException", "RequestThrottled", "RequestLimitExceeded", "BandwidthLimitExceeded"),
    *("SlowDown", "TooManyRequestsException", "BadDigest"),
)
"""These error codes are transient, and are retried whatever their HTTP status."""
_FILES = re.compile(r"[{*]|\.(tar(\.\w+)?|tgz|parq(uet)?|pq|arrow|feather|[ct]sv|jsonl|ndjson)$", re.IGNORECASE)
_PAYER = "AWS_REQUEST_PAYER"
_STALL_SECONDS = 20
_FIRST_CONTACT_SECONDS = 3
_BEYOND = "it is shorter than it was"
_CAUSES = {
    "NoSuchBucket": "there is no such bucket",
    "NoSuchKey": "there is no such object",
    "InvalidAccessKeyId": "the server does not know the access key (AWS_ACCESS_KEY_ID)",
    "SignatureDoesNotMatch": "the secret key is wrong (AWS_SECRET_ACCESS_KEY)",
    "ExpiredToken": "the session token has expired",
    "AccessDenied": "access is denied. Check the credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
    f"For a requester-pays bucket, accept its charges with {_PAYER}=requester",
    "InvalidRange": _BEYOND,
    "PreconditionFailed": "it changed while it was being read",
}

T = TypeVar("T")

_jitter = random.SystemRandom()
"""The jitter draws nothing from the user's generators, and differs between forked workers."""


class Dropped(SpeedtuneError):
    """The server could not be reached, or kept dropping the connection."""


class Missing(InputError):
    """An object is missing, or has changed."""


class Listed(NamedTuple):
    key: str
    size: int
    etag: str


def is_s3(value: object) -> bool:
    return isinstance(value, str) and value.lower().startswith("s3://")


@cache
def _session(environment: tuple[tuple[str, str], ...]) -> Any:
    """Return the boto3 session for these AWS variables. Forked workers inherit it, with the service model loaded."""
    try:
        import boto3
    except ImportError:
        raise InputError(f"Reading from S3 needs boto3. Run: {INSTALL}") from None
    try:
        return boto3.Session()
    except Exception as error:
        raise InputError(f"The AWS settings cannot be used: {without_secrets(str(error))}") from None


@cache
def _credentials(session: Any) -> Any:
    """Return the session's credentials. botocore caches those it finds, but not their absence, which takes seconds."""
    return session.get_credentials()


def _accept_the_charges(request: Any, **others: Any) -> None:
    del request.headers["x-amz-request-payer"]
    request.headers["x-amz-request-payer"] = "requester"


@dataclass
class _Process:
    """One process's S3 clients and thread pool. Sockets and threads do not survive a fork, so each has its own."""

    session: Any
    lock: threading.Lock = field(default_factory=threading.Lock)
    clients: dict[tuple[int, int], Any] = field(default_factory=dict)
    pool: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(CONCURRENT, "speedtune-s3"))

    def client(self, timeout: int = _STALL_SECONDS, attempts: int = 1) -> Any:
        import botocore.config

        with self.lock:
            if (timeout, attempts) not in self.clients:
                settings = botocore.config.Config(
                    connect_timeout=min(timeout, 10),
                    read_timeout=timeout,
                    retries={"total_max_attempts": attempts, "mode": "standard"},
                    max_pool_connections=2 * CONCURRENT,
                    signature_version=None if self.credentials() else botocore.UNSIGNED,
                    response_checksum_validation="when_required",
                )
                self.clients[timeout, attempts] = client = self.session.client("s3", config=settings)
                if os.environ.get(_PAYER, "").lower() == "requester":
                    client.meta.events.register("before-sign.s3", _accept_the_charges)
        return self.clients[timeout, attempts]

    def credentials(self) -> Any:
        found = _credentials(self.session)
        frozen = found and found.get_frozen_credentials()
        if frozen:
            keep_secret(frozen.secret_key, frozen.token)
        return frozen


_processes: dict[object, _Process] = {}
os.register_at_fork(after_in_child=_processes.clear)


def _here() -> _Process:
    environment = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    if environment not in _processes:
        _processes.setdefault(environment, _Process(_session(environment)))
    return _processes[environment]


@dataclass(frozen=True)
class S3Path:
    """An object or prefix in a bucket. Its requests are retried after transient errors."""

    bucket: str
    key: str

    @classmethod
    def reach(cls, url: str) -> "S3Path":
        """Parse a URL and contact its bucket, so that a wrong access key, bucket or endpoint fails within seconds."""
        bucket, _, key = url[len("s3://") :].partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"[?&](x-amz-|signature=)", key, re.IGNORECASE):
            raise InputError("An S3 URL is s3://bucket/prefix. Credentials go in the usual AWS variables or files.")
        path = cls(bucket, key.strip("/"))
        # The prefix keeps its slash, since a policy may allow listing only what lies under it.
        prefix = re.split(r"[{*]", path.key)[0] if _FILES.search(path.key) else f"{path.key}/".lstrip("/")
        query = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1}
        try:
            path._retry(lambda: _here().client(_FIRST_CONTACT_SECONDS).list_objects_v2(**query), is_first=True)
        except InputError:
            _credentials.cache_clear()  # The user may add credentials, and try again in this process.
            _processes.clear()
            raise
        except Dropped as error:
            raise InputError(f"{error} Check --endpoint-url or AWS_ENDPOINT_URL.") from None
        return path

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "S3Path":
        return replace(self, key=f"{self.key}/{name}" if self.key else name)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return replace(self, key=self.key.rpartition("/")[0])

    def walk(self, prefix: str = "/") -> Iterator[Listed]:
        """Yield every object whose key starts with this key followed by `prefix`."""
        for page in self._pages({"Bucket": self.bucket, "Prefix": (self.key + prefix).lstrip("/")}):
            yield from (Listed(each["Key"], each["Size"], each["ETag"]) for each in page.get("Contents", ()))

    def children(self) -> tuple[list[Listed], list[str]]:
        """Return the objects directly below this prefix, and the names of its folders."""
        objects, folders = [], []
        for page in self._pages({"Bucket": self.bucket, "Prefix": f"{self.key}/".lstrip("/"), "Delimiter": "/"}):
            objects += [Listed(each["Key"], each["Size"], each["ETag"]) for each in page.get("Contents", ())]
            folders += [each["Prefix"].split("/")[-2] for each in page.get("CommonPrefixes", ())]
        return objects, folders

    def folders(self) -> list[str]:
        return self.children()[1]

    def _pages(self, query: dict[str, str]) -> Iterator[dict[str, Any]]:
        while True:
            deadline.check("listing the bucket")
            page = self._retry(lambda: _here().client().list_objects_v2(**query))
            yield page
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_Download(self, 0, None), 1 << 18)

    def open_ranges(self, size: int) -> IO[bytes]:
        """Open the object as a seekable file, at the cost of one request for each read."""
        return cast(IO[bytes], _Ranges(self, size))

    def read_up_to(self, offset: int, size: int) -> bytes:
        try:
            with _Download(self, offset, size) as download:
                return download.readall()
        except Missing as error:
            if _BEYOND in str(error):
                return b""
            raise

    def read_bytes(self, offset: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        with _Download(self, offset, size) as download:
            content = download.readall()
        if size not in (None, len(content)):
            raise Missing(f"{self} is shorter than it was.")
        return content

    def write_bytes(self, content: bytes) -> None:
        self._retry(lambda: _here().client().put_object(Bucket=self.bucket, Key=self.key, Body=content))

    def upload(self, file: Path) -> None:
        # This uses botocore's own retries, which repeat one part and not the whole file.
        self._retry(lambda: _here().client(attempts=_PART_ATTEMPTS).upload_file(str(file), self.bucket, self.key))

    def delete(self) -> None:
        self._retry(lambda: _here().client().delete_object(Bucket=self.bucket, Key=self.key))

    def _retry(self, request: Callable[[], T], *, is_first: bool = False) -> T:
        """Run a request, retrying transient errors. A first contact that twice gets no answer means a wrong server."""
        _here()
        import botocore.exceptions as boto
        import urllib3.exceptions
        from boto3.exceptions import S3UploadFailedError

        passing = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, urllib3.exceptions.HTTPError)
        until = time.monotonic() + _PATIENCE_SECONDS
        for attempt in count(1):
            try:
                return request()
            except (boto.ClientError, S3UploadFailedError) as error:
                answer = getattr(error, "response", None) or getattr(error.__context__, "response", {})
                cause = answer.get("Error", {}).get("Code") or "an answer that is not S3's"
                status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
                if status < 500 and status not in (408, 429) and cause not in _PASSING_CODES:
                    kind = Missing if cause in ("NoSuchKey", "InvalidRange", "PreconditionFailed") else InputError
                    raise kind(f"Cannot use {self} at {_endpoint()}: {_CAUSES.get(cause, cause)}.") from None
                is_first &= "Code" not in answer.get("Error", {})
            except (*passing, ConnectionError, TimeoutError) as error:
                cause = type(error).__name__
            except Exception as error:
                is_renewal = isinstance(error, boto.CredentialRetrievalError) and not is_first
                if not is_renewal:
                    raise InputError(f"Cannot use {self}: {without_secrets(str(error))[:300]}") from None
                cause = "the credentials could not be renewed"
            # The pause is random, so that the workers of a cluster do not all retry at once.
            pause = _jitter.uniform(0.25, 1) * min(_LONGEST_PAUSE, 0.05 * 2 ** min(attempt, 20))
            if (is_first and attempt > 1) or time.monotonic() + pause > until:
                break
            if pause > deadline.left():
                raise deadline.OutOfTime(f"waiting for {self}")
            if attempt == _SAID_AT:
                logger.warning(
                    f"Cannot reach {self} ({cause}). Trying again, for up to {show_seconds(_PATIENCE_SECONDS)}."
                )
            time.sleep(pause)
        raise Dropped(f"Cannot reach {self} at {_endpoint()}, after {attempt} tries: {cause}.")


def _endpoint() -> str:
    return without_secrets(_here().client().meta.endpoint_url)


class _Download(io.RawIOBase):
    """An object's bytes as one stream, which resumes after a dropped connection."""

    def __init__(self, path: S3Path, offset: int, size: int | None) -> None:
        self._path, self._at, self._end = path, offset, None if size is None else offset + size
        self._body: Any = None
        self._same: dict[str, str] = {}

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._path._retry(lambda: self._read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._path._retry(lambda: self._read(1 << 24)), b""))

    def _read(self, most: int) -> bytes:
        if self._at == self._end:
            return b""
        if self._body is None:
            last = "" if self._end is None else self._end - 1
            part = {"Range": f"bytes={self._at}-{last}"} if self._at or self._end else {}
            answer = _here().client().get_object(Bucket=self._path.bucket, Key=self._path.key, **part, **self._same)
            self._body, self._same = answer["Body"], {"IfMatch": answer["ETag"]}
            self._end = self._at + answer["ContentLength"]
        try:
            data = self._body.read(min(most, (self._end or 0) - self._at))
            if not data and self._at != self._end:
                raise ConnectionError
        except BaseException:
            self._hang_up()
            raise
        self._at += len(data)
        return data

    def _hang_up(self) -> None:
        if self._body is not None and self._at != self._end:
            self._body.close()
        self._body = None

    def close(self) -> None:
        self._hang_up()
        super().close()


class _Ranges(io.RawIOBase):
    def __init__(self, path: S3Path, size: int) -> None:
        self._path, self._size, self._at = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        content = self._path.read_bytes(self._at, left if size < 0 else min(size, left))
        self._at += len(content)
        return content


def concurrently(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map a function over items in threads, so that a batch waits for one round trip and not one for each sample."""
    return list((_here().pool.map if len(items) > 1 else map)(function, items))


def connection_settings() -> dict[str, str]:
    """Return botocore's region, credentials and endpoint by Deep Lake's names, for libraries with their own client."""
    client, found = _here().client(), _here().credentials()
    values = {"aws_region": client.meta.region_name}
    if found:
        values |= {"aws_access_key_id": found.access_key, "aws_secret_access_key": found.secret_key}
        values |= {"aws_session_token": found.token} if found.token else {}
    if not client.meta.endpoint_url.endswith(".amazonaws.com"):
        values |= {"endpoint_url": client.meta.endpoint_url, "s3_force_path_style": "true"}
    return values
