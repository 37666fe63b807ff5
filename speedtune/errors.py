"""The errors that speedtune raises."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_secrets: set[str] = set()


class SpeedtuneError(Exception):
    """The base of every error that speedtune raises."""


class InputError(SpeedtuneError, ValueError):
    """An argument, file or dataset cannot be used as given."""


class UnsupportedError(SpeedtuneError):
    """A library or layout cannot serve this workload on this machine."""


class NotTunedError(SpeedtuneError, LookupError):
    """No stored result applies to this workload on this kind of machine."""


class DamagedCopy(SpeedtuneError):
    """A converted copy no longer holds what was written. The message says how the damage was detected."""


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not in `known`, with a guess at what was meant."""
    known = list(known)
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    shown = map(repr, known) if any("," in each for each in known) else known
    listed = f" Choose from: {', '.join(shown)}." if 0 < len(known) <= 12 else ""
    return InputError(f"Unknown {what} {name!r}.{guess}{listed}")


@contextmanager
def full_disk_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = f"The disk that holds {error.filename}" if error.filename else "A disk"
        raise SpeedtuneError(f"{where} is full. Free some space, and the same command resumes.") from None


def keep_secret(*secrets: str | None) -> None:
    """Register secrets to mask in messages. Very short ones are skipped: masking would garble text and reveal them."""
    _secrets.update(secret for secret in secrets if secret and len(secret) >= 6)


def without_secrets(text: str) -> str:
    for secret in list(_secrets):
        text = text.replace(secret, "***")
    return re.sub(r"(://[^/\s:]*):[^/\s]*@", r"\1:***@", text)


def one_line(error: BaseException) -> str:
    """Format an error as one line. A worker's error contains a traceback, whose last line is the cause."""
    text = without_secrets(str(error).strip())
    if "Traceback (most recent call last)" in text:
        return text.splitlines()[-1].removeprefix("speedtune.errors.")
    text = " ".join(text.split())[:600]
    return text if isinstance(error, SpeedtuneError) else f"{type(error).__name__}: {text}"
