"""`speedtune run`."""

import os
from typing import Annotated

from typer import Argument, Option

from speedtune.cli import flags
from speedtune.errors import InputError
from speedtune.integrate.launch import become_python
from speedtune.integrate.settings import Settings

CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}
"""All that follows the script's name is the script's."""


def run(
    command: Annotated[list[str], Argument(metavar="(SCRIPT | -m MODULE) [ITS ARGUMENTS]...", show_default=False)],
    watch: Annotated[bool, Option("--watch", help="Only report how long the job waits, and change nothing.")] = False,
    reuse: flags.Reuse = True,
    data_version: flags.DataVersion = None,
    tolerance: flags.Tolerance = 2.0,
    max_disk: flags.MaxDisk = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Run a training script as Python would, and tune its DataLoaders while it trains."""
    script = command[0]
    if script == "-m" and len(command) < 2:
        raise InputError("-m needs the name of a module.")
    if script != "-m" and script.startswith("-"):
        raise InputError(f"speedtune run has no option {script}. Those of your script go after its name.")
    if script != "-m" and not os.path.exists(script):
        is_program = script in ("python", "python3", "torchrun", "accelerate")
        hint = " Name the script itself, or a launcher's module, as in -m torch.distributed.run." if is_program else ""
        raise InputError(f"There is no script {script}.{hint}")
    become_python(command, Settings.of(watch, reuse, data_version, tolerance, max_disk, storage, cache_dir))
