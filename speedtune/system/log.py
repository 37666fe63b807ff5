"""The `speedtune` logger. With logging left unconfigured, its messages go to stderr as plain lines."""

import logging
import sys

logger = logging.getLogger("speedtune")


def printable(text: str) -> str:
    """Escape control characters and bytes that are not text, which file and class names may hold, for a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


class _Stderr(logging.Handler):
    """A handler that looks up `sys.stderr` for each message, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not self._is_shown_anyway(record):
            prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)

    def _is_shown_anyway(self, record: logging.LogRecord) -> bool:
        """Return whether a console handler of the user's shows the record, as after `logging.basicConfig()`."""
        consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
        return any(
            isinstance(handler, logging.StreamHandler)
            and handler.stream in consoles
            and handler.level <= record.levelno
            for handler in [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        )


logger.addFilter(_make_printable)
logger.addHandler(_Stderr())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
