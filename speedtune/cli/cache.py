import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from speedtune.cli import flags
from speedtune.errors import InputError, SpeedtuneError, unknown
from speedtune.system.units import counted, show_bytes, show_seconds

if TYPE_CHECKING:
    from speedtune.cache.store import Cache

app = typer.Typer(help="Show or clear the call cache and the converted copies. What is missing is made again.")

_DAY = 86_400
_LIVE_DAYS = 7


@app.callback(invoke_without_command=True)
def default(
    context: typer.Context,
    cache_dir: flags.CacheDir = None,
    storage: flags.Storage = None,
    endpoint_url: flags.EndpointUrl = None,
    json: flags.Json = False,
) -> None:
    given = {"cache_dir": cache_dir, "storage": storage, "json": json}
    if context.invoked_subcommand is None:
        show(cache_dir, storage, endpoint_url, json)
    context.default_map = dict.fromkeys(("show", "clear"), given)


def _copies(cache: "Cache", storage: str | None) -> list[dict[str, Any]]:
    from speedtune.store.database import Store

    records, entries = Store(storage).results(), cache.entries()
    replaced = {pair for entry in entries for pair in entry.lineage.replaces.items()}
    return [
        {
            "name": entry.name,
            "bytes": entry.size,
            "about": entry.about,
            "made": entry.made,
            "last_used": None if cache.bucket else cache.last_used(entry.name),
            "replaced": (is_replaced := (entry.name, entry.token) in replaced),
            "results": list(dict.fromkeys(each.study for each in records if each.uses_copy(entry) and not is_replaced)),
        }
        for entry in entries
    ]


def _is_live(copy: dict[str, Any]) -> bool:
    """Return whether this is a call cache that a job has read lately. Jobs need no stored result to use one."""
    from speedtune.cache.opening import CALLS

    return bool(copy["name"].startswith(CALLS) and time.time() - (copy["last_used"] or 0) < _LIVE_DAYS * _DAY)


def _unused(cache: "Cache", storage: str | None) -> list[str]:
    return [each["name"] for each in _copies(cache, storage) if not (each["results"] or _is_live(each))]


def _why_no_result(copy: dict[str, Any]) -> str:
    return "none: a newer copy replaces it" if copy["replaced"] else "any job" if _is_live(copy) else "none"


def _beside(cache: "Cache") -> "Cache | None":
    """Return the node's scratch, if that holds the call cache in place of this one."""
    from speedtune.cache.opening import place_for_calls

    with suppress(SpeedtuneError):
        return None if cache.bucket or (local := place_for_calls(cache)) is cache else local
    return None


def _ago(when: float | None) -> str:
    if when is None:
        return ""
    seconds = max(0.0, time.time() - when)
    return f"{counted(int(seconds // _DAY), 'day') if seconds > 2 * _DAY else show_seconds(seconds)} ago"


@app.command()
def show(
    cache_dir: flags.CacheDir = None,
    storage: flags.Storage = None,
    endpoint_url: flags.EndpointUrl = None,
    json: flags.Json = False,
) -> None:
    """List the copies, with their data, age, last use and the results that use them."""
    from speedtune.cache.store import Cache
    from speedtune.report.text_table import table

    copies = _copies(cache := Cache(cache_dir), storage)
    if json:
        return flags.print_json({"cache": str(cache), "copies": copies})
    print(f"{cache} holds {show_bytes(cache.used_bytes())}.")
    if local := _beside(cache):
        print(f"{local} holds {show_bytes(local.used_bytes())} of decoded files, for this node.")
    rows = [
        (
            each["name"],
            show_bytes(each["bytes"]),
            each["about"],
            _ago(each["made"]),
            _ago(each["last_used"]),
            "; ".join(each["results"]) or _why_no_result(each),
        )
        for each in copies
    ]
    for line in table([("Copy", "Size", "Data", "Made", "Last used", "Results"), *rows], right=[1]) if rows else ():
        print(line)


@app.command()
def clear(
    names: Annotated[list[str] | None, typer.Argument(help="Copies to remove. Default: all.")] = None,
    unused: Annotated[bool, typer.Option("--unused", help="Only those that no result or recent job uses.")] = False,
    cache_dir: flags.CacheDir = None,
    storage: flags.Storage = None,
    endpoint_url: flags.EndpointUrl = None,
    json: flags.Json = False,
) -> None:
    """Remove copies, except those that a job on this machine holds. Results and downloaded datasets stay."""
    from speedtune.cache.store import Cache

    if names and unused:
        raise InputError("Give names or --unused, not both.")
    cache = Cache(cache_dir)
    known, before = [entry.name for entry in cache.entries()], cache.used_bytes()
    for name in names or []:
        if name not in known:
            raise unknown("copy", name, known)
    wanted = names or known
    if unused:
        wanted = _unused(cache, storage)
    held = [name for name in wanted if not cache.remove(name, remote=cache.bucket is not None)]
    removed = [name for name in wanted if name not in held]
    if not (names or unused):
        cache.notes.clear()
    freed = max(0, before - cache.used_bytes())
    if not names and (local := _beside(cache)):
        sizes = {entry.name: entry.size for entry in local.entries()}
        freed += sum(
            sizes.get(name, 0) for name in (_unused(local, storage) if unused else sizes) if local.remove(name)
        )
    if json:
        return flags.print_json({"removed": removed, "in_use": held, "bytes": freed})
    if unused and known and not (wanted or freed):
        print("Each copy is used by a stored result or a recent job. `speedtune cache show` says which.")
    print(*(f"Kept {name}: it is in use." for name in held), f"Freed {show_bytes(freed)}.", sep="\n")
