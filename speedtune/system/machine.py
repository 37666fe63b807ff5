"""Find the cores, memory and storage that this machine offers a job, without importing torch."""

import functools
import math
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from speedtune.system.paths import nearest_existing

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse", "9p")
_RANK_NAMES = ("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_STEP_ID")
_CGROUPS = Path("/sys/fs/cgroup")


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_limits(environ: Mapping[str, str] = os.environ, cgroups: Path = _CGROUPS) -> dict[str, float]:
    """Return every limit on this process's cores, keyed by its origin."""
    limits: dict[str, float] = {"affinity": len(allowed_cpus())}
    quotas = []
    for folder in _cgroup_folders(cgroups, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    if quotas:
        limits["cgroup quota"] = min(quotas)
    for name in ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        # The second lists every node, as in "24(x2),16".
        if counts := re.findall(r"(?:^|,)(\d+)", environ.get(name, "")):
            limits[name] = min(map(int, counts))
            break
    return limits


def node_cores(environ: Mapping[str, str] = os.environ, cgroups: Path = _CGROUPS) -> int:
    """Return the number of cores that the tightest limit allows."""
    return max(1, math.floor(min(core_limits(environ, cgroups).values())))


def usable_cores(environ: Mapping[str, str] = os.environ, cgroups: Path = _CGROUPS, ranks: int | None = None) -> int:
    """Return one rank's share of the node's cores. A launcher may have bound this process to that share already."""
    launched, limits = environ.get("LOCAL_WORLD_SIZE", ""), core_limits(environ, cgroups)
    ranks = max(1, ranks or (int(launched) if launched.isdigit() else 1))
    own, limits["affinity"] = limits["affinity"], len(_launchers_cpus(environ)) if ranks > 1 else limits["affinity"]
    if is_a_slurm_task(environ) and not launched and ranks > 1:
        limits["affinity"] = max(own, limits.get("SLURM_CPUS_ON_NODE", limits["affinity"]))
    return max(1, math.floor(min(own, min(limits.values()) // ranks)))


def is_a_slurm_task(environ: Mapping[str, str] = os.environ) -> bool:
    """Return whether this is one of several srun tasks. A batch script has most of their variables, but no step."""
    task, tasks = environ.get("SLURM_PROCID", ""), environ.get("SLURM_NTASKS", "")
    in_a_step = task != "0" or "SLURM_STEP_ID" in environ
    is_a_shell = environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return task.isdigit() and tasks.isdigit() and int(tasks) > 1 and in_a_step and not is_a_shell


def _launchers_cpus(environ: Mapping[str, str]) -> list[int]:
    """Return the CPUs of the nearest ancestor process outside this rank. A wrapper script is part of the rank."""
    own = allowed_cpus()
    name = next((name for name in _RANK_NAMES if name in environ), None)
    with suppress(OSError, psutil.Error):
        for above in psutil.Process().parents() if name and hasattr(os, "sched_getaffinity") else ():
            with suppress(psutil.AccessDenied):
                if above.environ().get(str(name)) == environ[str(name)]:
                    continue
            return sorted({*own, *os.sched_getaffinity(above.pid)})
    return own


def cpus_of_ranks(ranks: int) -> list[list[int]]:
    """Return each rank's CPUs if a launcher has bound this process: its own, then as many for each further rank."""
    own = allowed_cpus()
    others = [cpu for cpu in _launchers_cpus(os.environ) if cpu not in own] if ranks > 1 else []
    sets = [own, *(others[start : start + len(own)] for start in range(0, len(others), len(own)))]
    return [sets[rank % len(sets)] for rank in range(ranks)] if others else []


def memory_limit(cgroups: Path = _CGROUPS) -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders(cgroups, "memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def free_memory(cgroups: Path = _CGROUPS) -> int:
    """Return the bytes that are free on the machine and in every cgroup of this process. Cached files count as free."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(cgroups, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes") or ["0"]
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            free.append(max(0, int(limit[0]) - int(used[0]) + cached))
    return min(free)


def shared_memory() -> tuple[int, int] | None:
    """Return the bytes used and free in /dev/shm, through which workers hand over batches, or None if it is absent."""
    if not os.path.isdir("/dev/shm"):
        return None
    usage = shutil.disk_usage("/dev/shm")
    return usage.used, usage.free


def storage_kind(path: Path | None) -> str:
    """Return where a path is stored: 'memory', 'network' or 'local'. Data with no path is in memory."""
    if path is None:
        return "memory"
    real = nearest_existing(path).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind in ("tmpfs", "ramfs"):
        return "memory"
    return "network" if kind.startswith(_NETWORK_FILESYSTEMS) and kind != "fuseblk" else "local"


@functools.cache
def accelerator() -> str | None:
    if shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
            names = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
            return ", ".join(sorted(set(names.splitlines()))) or None
    return None


def cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def machine_identity() -> dict[str, Any]:
    """Describe the kind of machine that a result holds for. Memory is rounded, since similar nodes differ a little."""
    return {
        "cpu": cpu_model(),
        "cores": node_cores(),
        "memory_gib": round(2 ** (round(2 * math.log2(memory_limit() / 2**30)) / 2)),
        "accelerator": accelerator(),
    }


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in v1 and v2, since any may hold the limit."""
    groups = {Path()}
    for line in _words(Path("/proc/self/cgroup")):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            groups |= {own, *own.parents}
    return (base / group for base in (root, root / controller) for group in groups)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
