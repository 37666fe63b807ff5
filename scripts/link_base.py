"""Give a new environment a wheel's base dependencies, and no others, as links into the present environment.

Installing them again would take minutes and gigabytes, for the same files.
"""

import email
import os
import sys
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def link(requirements: list[str], extras: set[str], target: Path, done: set[tuple[str, frozenset[str]]]) -> None:
    for requirement in map(Requirement, requirements):
        applies = not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in {"", *extras})
        if not applies or (key := (requirement.name.lower(), frozenset(requirement.extras))) in done:
            continue
        done.add(key)
        found = metadata.distribution(requirement.name)
        for file in found.files or ():
            if ".." not in file.parts and not os.path.lexists(place := target / file):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(found.locate_file(file))
        link(found.requires or [], requirement.extras, target, done)


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        about = email.message_from_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith("/METADATA"))))
    link(about.get_all("Requires-Dist"), set(), next(Path(sys.argv[2]).glob("lib/*/site-packages")), set())
