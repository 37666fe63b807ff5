"""`speedtune cache`."""

from typing import Annotated

import typer

from speedtune.cli import flags
from speedtune.errors import unknown
from speedtune.system.units import show_bytes

app = typer.Typer(help="Show or clear the converted copies. A missing copy is made again when a loader needs it.")


@app.callback(invoke_without_command=True)
def default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@app.command()
def show(cache_dir: flags.CacheDir = None, endpoint_url: flags.EndpointUrl = None, json: flags.Json = False) -> None:
    """List the copies and their sizes."""
    from speedtune.cache.store import Cache
    from speedtune.report.as_json import FORMAT_VERSION
    from speedtune.report.columns import table

    cache = Cache(cache_dir)
    entries = cache.entries()
    if json:
        copies = [{"name": entry.name, "bytes": entry.size, "about": entry.about} for entry in entries]
        flags.print_json({"format_version": FORMAT_VERSION, "cache": str(cache), "copies": copies})
        return
    print(f"{cache} holds {show_bytes(sum(entry.size for entry in entries))}.")
    for line in table([(entry.name, show_bytes(entry.size), entry.about) for entry in entries], right=[1]):
        print(line)


@app.command()
def clear(
    names: Annotated[list[str] | None, typer.Argument(help="Copies to remove. Default: all.")] = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
) -> None:
    """Remove copies, except those that a job on this machine holds. Results and downloaded datasets stay."""
    from speedtune.cache.store import Cache

    cache = Cache(cache_dir)
    sizes = {entry.name: entry.size for entry in cache.entries()}
    for name in names or []:
        if name not in sizes:
            raise unknown("copy", name, sizes)
    freed = 0
    for name in names or sizes:
        if cache.remove(name, remote=cache.bucket is not None):
            freed += sizes[name]
        else:
            print(f"Kept {name}: it is in use.")
    if not names:
        cache.forget()
    print(f"Freed {show_bytes(freed)}.")
