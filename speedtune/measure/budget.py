"""Manage the copies that a search reads: their disk budget, their cost, and whether they are timed warm or cold."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from speedtune.batches.contents import Contents
from speedtune.cache.held import files_in
from speedtune.config import Config
from speedtune.copies.copy import Copy
from speedtune.copies.materialize import materialize
from speedtune.errors import DamagedCopy, UnsupportedError
from speedtune.libraries.protocol import Folder
from speedtune.planning.job import Job
from speedtune.planning.preparing import copy_for
from speedtune.system.log import logger
from speedtune.system.page_cache import Cold, PageCache, evict, fits
from speedtune.system.units import show_bytes


class CopyBudget:
    """The copies that a search's trials read. They stay open until `release`, and together must fit in `max_disk`."""

    def __init__(self, job: Job) -> None:
        self._job, self._disk = job, job.disk_budget()
        if isinstance(job.snapshot, Job) and job.max_disk is not None:
            self._disk -= sum(map(os.path.getsize, job.snapshot.source.local_files()))
        self._held = ExitStack()
        self._folders: dict[str, Folder] = {}
        self._page_cache = PageCache()
        self.copies: dict[str, tuple[Copy, int, float]] = {}
        """This maps the name of each copy used so far to the copy, its bytes and its conversion seconds."""
        self.made: set[str] = set()  # These copies did not exist before the search.

    def release(self) -> None:
        self._held.close()

    def copy_of(self, config: Config) -> Copy | None:
        return copy_for(self._job, config)

    def folder(self, config: Config, convert: Callable[[Config, Copy], None]) -> Folder | None:
        """Return the folder of the setting's copy, if any. `convert` makes a missing copy that fits the budget."""
        copy = self.copy_of(config)
        if copy is None:
            return None
        if copy.name not in self._folders:
            if copy.is_damaged:
                logger.warning(f"The copy {copy.name} in {self._job.cache} is damaged. Making it again.")
            entry = copy.entry
            if not copy.remote:
                self._charge(copy, entry.size if entry else None)
            elif not copy.format.sequential and (entry is None or copy.contents.scale > 1):
                self._check_staging(copy)
            if entry is None:
                if not (self.made or copy.remote):
                    room = f"up to {show_bytes(self._disk)} in {self._job.cache.root}"
                    logger.info(f"Converted copies may take {room}. max_disk=0, or --max-disk 0, forbids them")
                self.made |= set() if copy.is_damaged or copy.is_begun else {copy.name}
                convert(config, copy)
            try:
                held = materialize(copy, may_write=False)
            except DamagedCopy as error:
                if entry is None or copy.entry:
                    raise UnsupportedError(f"its copy {copy.name} is damaged: {error}") from None
                return self.folder(config, convert)
            self._folders[copy.name] = self._held.enter_context(held).path
            entry = copy.entry
            self.copies[copy.name] = copy, entry.size if entry else 0, entry.seconds if entry else 0.0
        return self._folders[copy.name]

    def has_lost(self, config: Config) -> bool:
        """Return whether the setting's copy has turned out damaged, and if so drop it so that `folder` remakes it."""
        copy = self.copy_of(config)
        if copy is None or copy.name not in self._folders or copy.entry:
            return False
        del self._folders[copy.name], self.copies[copy.name]
        return True

    def cost(self, config: Config) -> tuple[int, float] | None:
        """Return the bytes and conversion seconds of the setting's full copy, extrapolated from the trials' copy."""
        copy = self.copy_of(config)
        if copy is None:
            return None
        if copy.name in self.copies:
            _, size, seconds = self.copies[copy.name]
        else:  # A resumed search may not have opened this copy itself.
            size, seconds = (entry.size, entry.seconds) if (entry := copy.entry) else (copy.expected_bytes, 0.0)
        return int(size * copy.contents.scale), (seconds + copy.contents.source.made_in) * copy.contents.scale

    def _check_staging(self, copy: Copy) -> None:
        if (needed := copy.expected_bytes * copy.contents.scale) > (free := self._job.cache.free_bytes()):
            raise UnsupportedError(
                f"its copy of {show_bytes(needed)} must be whole on the local disk before it goes to the bucket, "
                f"and {show_bytes(free)} is free"
            )

    def _charge(self, copy: Copy, size: int | None) -> None:
        if self._job.max_disk is None and self._job.cache.is_exempt(copy.name):
            self._disk += size or 0
        needed = size or copy.expected_bytes
        left = self._disk - sum(used for each, used, _ in self.copies.values() if not each.remote)
        if needed > left:
            raise UnsupportedError(
                f"its copy needs {show_bytes(needed)}, and {show_bytes(max(left, 0))} of the disk budget "
                f"(max_disk, {show_bytes(self._disk)}) is left"
            )
        if needed * copy.contents.scale > self._disk:
            raise UnsupportedError(
                f"its full copy would need {show_bytes(needed * copy.contents.scale)}, "
                f"and the disk budget (max_disk) is {show_bytes(self._disk)}"
            )

    def condition(self, config: Config) -> str | None:
        """Return how the real job would find its data: 'warm', 'cold', 'remote', or None if only user code knows."""
        source, size = self._job.source, 0.0
        if (copy := self.copy_of(config)) and (cost := self.cost(config)):
            remote, size = copy.remote, cost[0]
        elif files := self._files_in_place:
            remote, size = bool(source.remote), files.lengths.sum() * self._job.scale
        else:
            return None
        return "remote" if remote else "warm" if fits(size) else "cold"

    def stage(self, config: Config) -> Cold | None:
        """Warm or evict the page cache to match `condition`. Return a `Cold` unless the data is warm or unknown."""
        condition = self.condition(config)
        if condition in (None, "remote"):
            return Cold([]) if condition else None
        copy, source = self.copy_of(config), self._job.source
        if condition == "cold":
            evict(paths := self._files(copy))
            return Cold(paths)
        size = self.copies[copy.name][1] if copy else int(cast(Contents, self._files_in_place).lengths.sum())
        self._page_cache.warm(copy.name if copy else source.label, lambda: self._files(copy), size)
        return None

    @property
    def _files_in_place(self) -> Contents | None:
        contents = self._job.contents("source")
        return contents if contents and contents.survey.checksums is not None else None

    def _files(self, copy: Copy | None) -> list[str]:
        if copy is None:
            return self._job.source.local_files()
        folder = self._folders[copy.name]
        return files_in(folder) if isinstance(folder, Path) else []
