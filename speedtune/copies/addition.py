"""Work out which samples a new copy must write, given the existing copies, and which of those it replaces."""

import os
import shutil
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from speedtune.cache.description import Lineage, Send, Writer
from speedtune.copies.copy import Copy
from speedtune.errors import DamagedCopy
from speedtune.libraries.shared.joined import KEYS, PARTS, link_part, locate, parts_of
from speedtune.system.log import logger
from speedtune.system.progress import Watch
from speedtune.system.units import counted

_MOST_PARTS = 64
_LEAST_SHARE = 0.05
"""Copies that share fewer of their samples than this stay apart, since two datasets may overlap by chance."""


@dataclass(frozen=True)
class Addition:
    """A plan to write the copy `whole` by hard-linking parts of existing copies, and converting only the rest."""

    whole: Copy
    new: Copy  # This covers the samples that `parts` lack.
    parts: list[Path] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)  # These copies contain the parts.

    @classmethod
    def for_copy(cls, copy: Copy, holding: ExitStack) -> "Addition":
        keys, cache, relatives = copy.keys, copy.cache, copy.relatives()
        # Related copies share files, and so share any damage.
        if keys is None or copy.is_damaged or any(each.damage for each in relatives.values()):
            return cls(copy, copy)
        parts, bases = dict[int, Path](), list[str]()
        for name, relative in relatives.items():
            with suppress(DamagedCopy, OSError):
                own = parts_of(holding.enter_context(cache.hold(name, None)).path)
                is_related = np.mean(locate(keys, own).parts >= 0) >= _LEAST_SHARE
                if is_related and not copy.is_mostly_outdated(relative, own):
                    _check_links(own[0])
                    parts |= {(part / KEYS).stat().st_ino: part for part in own}
                    bases.append(name)
        if not 0 < len(parts) < _MOST_PARTS:
            return cls(copy, copy)
        missing = np.flatnonzero(locate(keys, list(parts.values())).parts < 0)
        new = copy.contents.part(missing if len(missing) else np.zeros(1, np.int64))  # A copy cannot be empty.
        return cls(copy, replace(copy, contents=new), list(parts.values()), bases)

    def writer(self, watch: Watch) -> Writer:
        whole, new = self.whole, self.new
        about = f"{whole.contents.source.label}, {self._count():,} samples"
        checks = whole.format.payload, partial(new.read_back, watch=watch)
        return Writer(partial(self._write, watch), about, new.staged_bytes, whole.resumable, *checks, self._lineage)

    def _count(self) -> int:
        stored = sum((part / KEYS).stat().st_size // 8 for part in self.parts)
        return self.whole.count if not self.parts or self.whole.contents.source.whole_of() else stored + self.new.count

    def _write(self, watch: Watch, folder: Path, send: Send) -> None:
        if (keys := self.new.keys) is not None:
            if any(folder.iterdir()) and not (
                (folder / KEYS).exists() and (folder / KEYS).read_bytes() == keys.tobytes()
            ):
                raise DamagedCopy("it was begun with other samples")
            (folder / KEYS).write_bytes(keys.tobytes())
            shutil.rmtree(folder / PARTS, ignore_errors=True)
            for number, part in enumerate(self.parts):
                link_part(part, folder / PARTS / f"{number:02}" / "data")
            if self.parts:
                logger.info(f"Adding {counted(self.new.count, 'sample')} to the copy, which holds the others")
        self.new.write(folder, send, watch)

    def _lineage(self) -> Lineage:
        copy = self.whole
        whole_of = copy.contents.source.whole_of() if copy.contents.scale == 1 else ""
        replaces = {
            name: each.folder
            for name, each in copy.relatives().items()
            if name in self.bases or each.damage or (whole_of and each.lineage.whole_of == whole_of)
        }
        return Lineage(copy.family, whole_of, replaces)


def _check_links(folder: Path) -> None:
    """Raise `OSError` if the file system has no hard links."""
    os.link(folder / KEYS, probe := folder.parent / f"{uuid.uuid4().hex}.tmp")
    probe.unlink()
