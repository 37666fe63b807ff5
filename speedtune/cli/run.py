import os
from typing import Annotated

from typer import Argument, Option

from speedtune.cli import flags
from speedtune.errors import InputError
from speedtune.run.exec_python import become_python
from speedtune.run.settings import Settings

CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}
"""These settings pass every argument after the script's name on to the script."""


def run(
    command: Annotated[
        list[str], Argument(metavar="SCRIPT", help="The script, or -m and a module, and then its own arguments.")
    ],
    watch: Annotated[bool, Option("--watch", help="Only report how long the job waits, and change nothing.")] = False,
    check: Annotated[
        bool, Option("--check", help="Make every faster call both ways, and fail on a difference.")
    ] = False,
    tune_workers: Annotated[
        bool, Option("--tune-workers", help="Also search workers and prefetch. That changes the random draws.")
    ] = False,
    reuse: Annotated[bool, Option(help="Keep decoded files in the call cache.")] = True,
    data_version: Annotated[str | None, Option(metavar="TEXT", help="Use a call cache of this name.")] = None,
    tolerance: Annotated[float, Option(help="The mean pixel difference, of 255, that a kernel may have.")] = 0.0,
    max_disk: Annotated[
        str | None, Option(metavar="SIZE", help="For the call cache, such as 20GB. Default: a quarter of what is free.")
    ] = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Run a training script as Python would, with the same batches, sooner."""
    settings = Settings.of(watch, check, tune_workers, reuse, data_version, tolerance, max_disk, storage, cache_dir)
    start("run", command, settings)


def start(name: str, command: list[str], settings: Settings) -> None:
    script = command[0]
    if script == "-m" and len(command) < 2:
        raise InputError("-m needs the name of a module.")
    if script != "-m" and script.startswith("-"):
        raise InputError(f"speedtune {name} has no option {script}. Those of your script go after its name.")
    if script != "-m" and not os.path.exists(script):
        is_program = script in ("python", "python3", "torchrun", "accelerate")
        hint = " Name the script itself, or a launcher's module, as in -m torch.distributed.run." if is_program else ""
        raise InputError(f"There is no script {script}.{hint}")
    become_python(command, settings)
