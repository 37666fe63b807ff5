"""Fetch one file and check it, giving up promptly where there is no network."""

import hashlib
import http.client
import os
import queue
import threading
import urllib.request
from pathlib import Path
from typing import Any

from speedtune.errors import SpeedtuneError
from speedtune.system import deadline
from speedtune.system.paths import replacing
from speedtune.system.progress import progress

CONNECT_SECONDS = 6.0
STALL_SECONDS = 30.0


class DownloadError(SpeedtuneError):
    pass


def download(url: str, md5: str, target: Path) -> None:
    """Download `url` to `target`, which appears only once it is complete and its checksum is right."""
    if os.environ.get("SPEEDTUNE_OFFLINE", "0").lower() not in ("", "0", "false", "no"):
        raise DownloadError("SPEEDTUNE_OFFLINE forbids downloads")
    try:
        with _connect(url) as response, replacing(target) as partial:
            target.parent.mkdir(parents=True, exist_ok=True)
            size = int(response.headers.get("Content-Length") or 0)
            with partial.open("wb") as file, progress(f"Downloading {target.name}, kB", size // 1000) as advance:
                while block := response.read(1 << 18):
                    file.write(block)
                    advance(file.tell() // 1000)
                    deadline.check(f"downloading {target.name}")
            if not has_checksum(partial, md5):
                raise DownloadError(f"the file from {url} has the wrong checksum")
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"the download from {url} failed: {getattr(error, 'reason', error)}") from None


def has_checksum(path: Path, md5: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5


def _connect(url: str) -> Any:
    """Open the URL in a thread, because a socket's timeout does not cover the DNS lookup."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def connect() -> None:
        try:
            answers.put(urllib.request.urlopen(url, timeout=STALL_SECONDS))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        answer = answers.get(timeout=CONNECT_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"no answer in {CONNECT_SECONDS:g} s") from None
    if isinstance(answer, Exception):
        raise answer
    return answer
