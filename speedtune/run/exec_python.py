"""Start the user's script in place of this process."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from speedtune.run.settings import Settings

_BOOTSTRAP = Path(__file__).with_name("bootstrap")


def become_python(arguments: Sequence[str], settings: Settings) -> NoReturn:
    """Replace this process with `python arguments`, so the script owns `__main__`, streams, signals and exit status."""
    path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **settings.as_environment(), "PYTHONPATH": path}
    flags = [each for each in sys.orig_argv[1 : -len(sys.argv)] if each != "-m"]  # One example is torchrun's -u.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # This Python ignores them, and exec would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)
