"""Report the rows that cannot be used, as an error or, with `skip_bad`, as a note."""

from collections.abc import Sequence

from speedtune.errors import InputError
from speedtune.system.log import logger
from speedtune.system.units import counted


def note_on_bad_rows(origin: object, problems: Sequence[str], bad: int, total: int, may_skip: bool) -> list[str]:
    """Return a note on skipped rows, or raise `InputError`. `problems` lists the first; one may cover many rows."""

    def listed(verdict: str) -> str:
        return "\n  ".join([f"{counted(bad, 'row')} of {total:,} {verdict}:", *problems])

    if not total:
        raise InputError(f"There are no samples in {origin}.")
    if bad == total:
        raise InputError(listed("cannot be used, which leaves none"))
    if bad and not may_skip:
        raise InputError(f"{listed('cannot be used')}\nRepair them, or leave them out with skip_bad=True (--skip-bad).")
    if bad:
        logger.info(listed("left out as bad"))
    return [listed("left out as bad")] * bool(bad)
