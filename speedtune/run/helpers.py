"""Start speedtune's own processes beside a job. None is forked, since a fork of a process with threads can hang."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from speedtune.run.settings import VARIABLE


def start_helper(module: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """Run `speedtune.run.<module>`, where neither the job's signals nor its output reach it.

    Raises:
        OSError: It could not be started.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise OSError("this program has no Python to start")
    folders = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop(VARIABLE, None)
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | streams
    command = [sys.executable, "-P", "-m", f"speedtune.run.{module}"]
    return subprocess.Popen(command, env=environment, process_group=0, **quiet)
