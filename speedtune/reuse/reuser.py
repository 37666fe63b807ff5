"""Make batches of the user's own dataset, with the work that is the same in every epoch done once."""

import os
from collections.abc import Callable
from typing import Any

from speedtune.engines.deferred.batches import settle_tensors
from speedtune.engines.deferred.recording import HOOKS, recording
from speedtune.engines.deferred.renderer import Renderer
from speedtune.errors import SpeedtuneError, one_line
from speedtune.reuse.arrays import ArrayReads
from speedtune.reuse.cut import heads_of
from speedtune.reuse.files import FileList
from speedtune.reuse.findings import FIXED, TRANSFORMS, Findings
from speedtune.reuse.images import ImageReads
from speedtune.reuse.inputs import Inputs, Surveyor, user_namespaces
from speedtune.reuse.keeper import Keeper
from speedtune.reuse.parts import kind_of, parts_of, places_of, read_through
from speedtune.reuse.table import Table
from speedtune.reuse.values import Values
from speedtune.system.patches import Patches
from speedtune.system.spot_checks import Alarm


class Reuser:
    def __init__(
        self,
        dataset: Any,
        findings: Findings,
        means: str,
        renderer: Renderer | None,
        table_for: Callable[[str], Table] | None,
    ) -> None:
        """`table_for` gives the table for a version of the dataset's inputs."""
        self._dataset, self._findings, self._table_for = dataset, findings, None if means == TRANSFORMS else table_for
        self._cuts = findings.cuts if means == FIXED else {}
        self.renderer, self.alarm = renderer, renderer.alarm if renderer else Alarm()
        self.table: Table | None = None
        self.keeper = Keeper(self._cuts, Values(findings.classes), self.alarm)
        self.reads = ImageReads(self._table_for_reads, self.alarm), ArrayReads(self._table_for_reads, self.alarm)
        hooked: list[Any] = list(self.reads) if self._table_for else []
        hooked += [self.keeper.draws, self.keeper.log] if self._cuts else []
        hooks = [*(each.hooks() for each in hooked), *(HOOKS if renderer else ())]
        self._patches = Patches(hooks, user_namespaces(parts_of(dataset)))
        self._surveyor = Surveyor(heads_of(self._cuts.values()))
        self._version = self._table_version = ""
        self._has_just_changed = False
        self._changed_files: list[tuple[str, str | None]] = []
        self._aliases: dict[str, str] = {}
        self._owner, self._has_run = os.getpid(), False
        self.is_filling = False
        """Whether samples still take as long as they do without reuse."""

    def _table_for_reads(self) -> Table | None:
        return None if self.keeper.is_in_a_segment else self.table

    def _survey(self) -> Inputs:
        parts = [part if kind_of(part) in self._cuts else None for part in parts_of(self._dataset)]
        return self._surveyor.survey(parts) if self._cuts else Inputs()

    def _keep(self, inputs: Inputs, version: str) -> None:
        table = self.table if self._cuts and version == self._table_version and not inputs.doubt else None
        files = dict.fromkeys([*self._findings.files, *inputs.files])
        is_settled = all(now for _, now in self._changed_files)
        known = self._aliases.get(inputs.digest, inputs.digest), self._changed_files
        self.keeper.use(table if is_settled else None, parts_of(self._dataset), inputs, known, [*files])

    def begin_epoch(self) -> None:
        """Before workers are forked. What was kept for other attributes or globals than today's is dropped."""
        for check in (self.keeper.check, self.reads[0].check, self.reads[1].check):
            check.reset()
        if self.renderer:
            self.renderer.check.reset()
        self._patches.prepare()
        inputs = self._survey()
        version = self._aliases.get(inputs.digest, inputs.digest)
        has_changed = self.table is not None and version != self._version
        # What changes every epoch is not worth keeping.
        is_steady = not (has_changed and self._has_just_changed)
        if self._table_for and (self.table is None or (version != self._table_version and is_steady)):
            self.table = None  # its disk is needed for the next
            self.keeper.stop()
            try:
                self.table, self._table_version, self.is_filling = self._table_for(version), version, True
            except (OSError, SpeedtuneError) as error:
                self.alarm.ring(f"its work cannot be kept ({one_line(error)})")
        self.is_filling |= version != self._table_version
        self._version, self._has_just_changed = version, has_changed
        if self.table and self._cuts and self._findings.holds_reads:
            files, before = FileList(self.table.folder / "files"), self._changed_files
            self.keeper.log.on_path, self._changed_files = files.add, files.changes()
            self.is_filling |= self._changed_files != before
        self._keep(inputs, version)

    @property
    def is_waiting(self) -> bool:
        """Whether it keeps nothing for now, until an epoch begins with unchanged inputs."""
        return self._table_for is not None and self._version != self._table_version

    def begin_worker(self) -> None:
        """After a `worker_init_fn`, which may have changed the dataset."""
        self._keep(self._survey(), self._version)

    def batch(self, indices: list[Any], collate: Callable[[Any], Any], *, batched: bool, stacks: bool = False) -> Any:
        """`stacks` says that `collate` does what `default_collate` does."""
        is_in_process = os.getpid() == self._owner
        if is_in_process and self.keeper.has_changed():
            self.begin_epoch()
        if self.table:
            self.table.begin_a_batch()
        self.keeper.begin_batch()
        places = places_of(self._dataset, indices) if stacks and self.keeper.may_stack else []
        if (batch := self.keeper.stacked(places)) is not None:
            return batch
        try:
            with recording(self._patches, self.renderer):
                return collate(read_through(self._dataset, indices, batched, self.keeper.read))
        finally:
            if is_in_process and self._cuts and not self._has_run:
                # Many objects set themselves up on first use, as a tokeniser does. That is no new input.
                self._has_run, inputs = True, self._survey()
                self._aliases[inputs.digest] = self._version
                self._keep(inputs, self._version)

    def streamed(self, make: Callable[[], Any]) -> Any:
        """What `make` takes from a stream. That cannot be asked for twice, so any error is passed on."""
        if self.alarm:
            return settle_tensors(make())
        with recording(self._patches, self.renderer):
            return settle_tensors(make())

    def close(self) -> None:
        self.table = None
        self.keeper.stop()
