"""Stop two speedtune processes from measuring on the same cores, or working on the same study, at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from speedtune.system.locks import Lock, node_locks
from speedtune.system.log import logger
from speedtune.system.machine import allowed_cpus


@contextmanager
def cpu_lock(study_key: str) -> Iterator[None]:
    folder = node_locks()
    announce = cache(lambda: logger.info("Waiting for another speedtune process to finish measuring"))
    with ExitStack() as held:
        # A fixed order prevents deadlock. The key is cut short to bound the number of lock files.
        for name in [f"study-{study_key[:2]}", *(f"cpu-{cpu}" for cpu in allowed_cpus())]:
            held.enter_context(Lock(folder / name, on_wait=announce))
        yield
