from pathlib import Path
from typing import Any

from speedtune.cli import flags
from speedtune.errors import UnsupportedError
from speedtune.system import machine
from speedtune.system.paths import default_store
from speedtune.system.units import show_bytes
from speedtune.system.video_readers import video_readers

_SMALL_SHARED_MEMORY = 1 << 30


def doctor(
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    json: flags.Json = False,
) -> None:
    """Show this machine's limits, and each library's version or the line that installs it."""
    from speedtune.cache.store import Cache
    from speedtune.report.text_table import table
    from speedtune.store.database import Store

    cache, shared = Cache(cache_dir), machine.shared_memory()
    store = str(default_store()) if storage is None else Store(storage).name
    facts = {
        **machine.machine_identity(),
        "core_limits": machine.core_limits(),
        "memory_bytes": machine.memory_limit(),
        "shared_memory_free_bytes": shared and shared[1],
        "store": store,
        "cache": str(cache),
        "cache_free_bytes": cache.free_bytes(),
    }
    libraries, readers = _libraries(), video_readers()
    if json:
        return flags.print_json({"machine": facts, "libraries": libraries, "video_readers": readers})
    limits = ", ".join(f"{origin} {cores:g}" for origin, cores in machine.core_limits().items())
    small = (
        "; too little for many workers (in Docker, raise --shm-size)"
        if shared and shared[1] < _SMALL_SHARED_MEMORY
        else ""
    )
    rows = [
        ("CPU", facts["cpu"]),
        ("Usable cores", f"{facts['cores']} ({limits})"),
        ("Memory", f"{show_bytes(machine.memory_limit())}, {show_bytes(machine.free_memory())} free"),
        ("Shared memory", f"{show_bytes(shared[1])} free{small}" if shared else "no /dev/shm"),
        ("Accelerator", facts["accelerator"] or "none"),
        ("Store", store if "://" in store else f"{store} ({machine.storage_kind(Path(store))})"),
        ("Cache", f"{cache.root} ({machine.storage_kind(cache.root)}, {show_bytes(cache.free_bytes())} free)"),
        *[("Copies", str(cache))] * bool(cache.bucket),
    ]
    states = [(name, state["problem"] or f"ok, {state['version']}") for name, state in libraries.items()]
    print("\n".join(["Machine", *table(rows), "", "Libraries", *table(states)]))
    if readers:
        print("\n".join(["", "Video readers", *table(list(readers.items()))]))


def _libraries() -> dict[str, dict[str, Any]]:
    """Return each library's version and problem. Each is imported in its own process, as a broken one can crash."""
    from speedtune.libraries.registry import library_names, usable_versions
    from speedtune.measure.hosts import host_for_library, start_host

    versions = usable_versions(library_names())
    states = {}
    with start_host() as root:
        for name in library_names():
            states[name] = {"version": versions.get(name), "problem": None}
            try:
                host_for_library(root, name).close()
            except UnsupportedError as error:
                states[name]["problem"] = str(error)
    return states
