"""Start the user's script in place of this process."""

import os
import signal
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from speedtune.run.messages import ACTIVE
from speedtune.run.settings import Settings
from speedtune.system.paths import default_cache, make_cache_folder

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_MARK = "SPEEDTUNE_MARK"
"""This variable holds the script's process id, and a file that any other process makes on meeting a loader."""


def note_a_loader() -> None:
    """Let the script's first process know that the job has a loader, so that it does not say otherwise at exit."""
    pid, _, mark = os.environ.get(_MARK, "").partition(":")
    if mark and pid != str(os.getpid()):
        with suppress(OSError):
            make_cache_folder(Path(mark).parent)
            Path(mark).touch(0o600)


def become_python(arguments: Sequence[str], settings: Settings) -> NoReturn:
    """Replace this process with `python arguments`, so the script owns `__main__`, streams, signals and exit status."""
    path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **settings.as_environment(), "PYTHONPATH": path}
    environment[_MARK] = f"{os.getpid()}:{default_cache() / f'.seen-{uuid.uuid4().hex}'}"
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        del environment[_MARK]
    elif not settings.profile:
        print(f"speedtune: {ACTIVE}", file=sys.stderr, flush=True)
    flags = [each for each in sys.orig_argv[1 : -len(sys.argv)] if each != "-m"]  # One example is torchrun's -u.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # This Python ignores them, and exec would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)
