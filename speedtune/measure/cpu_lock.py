"""Two speedtune processes never measure at once on the same cores, nor work on the same study."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from speedtune.system.locks import Lock
from speedtune.system.log import logger
from speedtune.system.machine import allowed_cpus


@contextmanager
def cpu_lock(study_key: str) -> Iterator[None]:
    # Not under TMPDIR, which differs from job to job on a cluster.
    folder = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()) / "speedtune.locks"
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o1777)
    announce = cache(lambda: logger.info("Waiting for another speedtune process to finish measuring"))
    with ExitStack() as held:
        # Everyone takes them in this order, so nobody waits in a circle. Studies share a bounded set of files.
        for name in [f"study-{study_key[:2]}", *(f"cpu-{cpu}" for cpu in allowed_cpus())]:
            held.enter_context(Lock(folder / name, on_wait=announce))
        yield
