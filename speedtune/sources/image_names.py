"""Find the image files that a table's cells name, however the paths are written and wherever the files lie."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from speedtune.errors import InputError
from speedtune.sources.data_files import Place, contents
from speedtune.sources.folder import is_any_image, is_image, is_junk

Parts = tuple[str, ...]
"""A folder's path is given as its names below the root, or from an empty name if it is absolute."""
_DEEPEST, _MOST_FOLDERS = 4, 20_000


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class ImageFinder:
    """The images in and below one folder. Deeper folders are listed only while some name is not found."""

    def __init__(self, root: Place, table: Place, *, is_given: bool) -> None:
        """`is_given` means that the user has named the root as the images' folder."""
        self.root, self._table, self._is_given = root, table, is_given
        self._files: dict[str, dict[Parts, list[str]]] = defaultdict(dict)
        self._subfolders: dict[Parts, list[str]] = {}
        self._by_name: dict[str, list[Parts]] = defaultdict(list)
        self._places: dict[Parts, dict[Parts, Parts] | None] = {}
        self._frontier: list[Parts] = [()]
        self.look_deeper()
        self.look_deeper()

    def _list(self, folder: Parts) -> list[str]:
        if folder not in self._subfolders:
            files, below = contents(self.root / "/".join(folder) if folder else self.root)
            self._subfolders[folder] = [name for name in below if not is_junk(name)]
            self._by_name[folded(folder[-1]) if folder and (files or below) else ""].append(folder)
            for file in filter(is_any_image, files):
                for form in {folded(file), folded(file.rpartition(".")[0])}:
                    self._files[form].setdefault(folder, []).append(file)
        return self._subfolders[folder]

    def look_deeper(self) -> bool:
        """List the next level of folders, and return whether there was one."""
        room = max(0, _MOST_FOLDERS - len(self._subfolders))
        level = [each for each in self._frontier if len(each) <= _DEEPEST][:room]
        self._frontier, self._places = [(*folder, name) for folder in level for name in self._list(folder)], {}
        return bool(level)

    def _split(self, cell: str) -> tuple[Parts, str]:
        text = unquote(cell[7:]) if cell.startswith("file://") else cell
        text = os.path.normpath(os.path.expanduser(text.replace("\\", "/")))
        text = text.removeprefix(os.path.normpath(str(self.root)) + "/")
        *parent, name = text.split("/")
        return tuple(parent), name

    def _folders_for(self, parent: Parts) -> dict[Parts, Parts] | None:
        """Map the folders that a path may mean to their part above it, or return None if it may mean any."""
        if parent not in self._places:
            if parent and (parent[0] not in ("", "..") or isinstance(self.root, Path)):
                self._list(parent)
            alike = self._by_name[folded(parent[-1])] if parent and parent[-1] else []
            shared = {folder: _common_end(folder, parent) for folder in alike}
            most = max(shared.values(), default=0)
            found = {folder: folder[:-most] for folder, count in shared.items() if count == most}
            self._places[parent] = found or None
        return self._places[parent]

    def matches(self, cell: str) -> dict[Parts, list[str]]:
        """Return the files that a cell may name, by the folder from which its path would start."""
        parent, name = self._split(cell)
        folders, found = self._folders_for(parent), dict[Parts, list[str]]()
        everywhere = self._files.get(folded(name), {})
        for folder in everywhere if folders is None else filter(everywhere.__contains__, folders):
            files = [name] if name in everywhere[folder] else [*filter(is_image, everywhere[folder])]
            paths = ["/".join((*folder, file)) for file in files or everywhere[folder]]
            found.setdefault(folder if folders is None else folders[folder], []).extend(paths)
        return found

    def names_images(self, cells: Sequence[str]) -> bool:
        """Return whether some of a column's cells are the names of images here."""
        has_endings = any(is_any_image(os.path.basename(cell)) for cell in cells)
        least = 0 if has_endings else len(cells) / 2
        return sum(bool(self.matches(cell)) for cell in cells) > least

    def locate(self, cells: Sequence[str], words: Collection[str]) -> dict[str, list[str]]:
        """Return the files that each cell names. `words` are the table's other cells, folded.

        The folder that has most of the images is taken first. Another is added only if it has none of the same names,
        so that a missing image is never replaced by its mask, or by a namesake from another split.
        """
        cells = list(dict.fromkeys(cells))
        while not all((matched := {cell: self.matches(cell) for cell in cells}).values()) and self.look_deeper():
            pass
        holds: dict[Parts, list[str]] = defaultdict(list)
        for cell, bases in matched.items():
            for base in bases:
                holds[base].append(cell)
        located, ranks = dict[str, list[str]](), {base: self._rank(base, len(held)) for base, held in holds.items()}
        for base in sorted(holds, key=ranks.__getitem__, reverse=True):
            if any(cell in located for cell in holds[base]):
                continue
            for rival in sorted({other for cell in holds[base] for other in matched[cell]} - {base}):
                is_tied = ranks[rival] == ranks[base] and folded("/".join(rival)) != folded("/".join(base))
                if is_tied or (rival and folded(rival[-1]) in words):
                    one, other = (self.root / "/".join(each) for each in (base, rival))
                    raise InputError(
                        f"Images of these names are in {one} and {other}. Choose one folder with --images (data_dir=), "
                        "or write each image's folder in the table."
                    )
            located |= {cell: matched[cell][base] for cell in holds[base]}
        return located

    def _rank(self, base: Parts, count: int) -> tuple[int, ...]:
        """Among folders with as many of the images, prefer the given one, the table's namesake, and a shallow one."""
        word = re.split(r"[\W_]", self._table.name.lower())[0]
        is_the_root = not base and (self._is_given or self._table.name.startswith("metadata."))
        return count, is_the_root, any(name.lower().startswith(word) for name in base), -max(1, len(base))


def _common_end(one: Parts, other: Parts) -> int:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return len(list(takewhile(lambda pair: folded(pair[0]) == folded(pair[1]), pairs)))
