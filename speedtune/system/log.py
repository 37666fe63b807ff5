"""The `speedtune` logger. With logging left unconfigured, its messages go to stderr as plain lines."""

import logging
import sys

logger = logging.getLogger("speedtune")


def printable(text: str) -> str:
    """File and class names may hold control characters or bytes that are not text; a terminal gets neither."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each message, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not self._is_shown_anyway(record):
            prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)

    def _is_shown_anyway(self, record: logging.LogRecord) -> bool:
        """By a handler of the user's, as after `logging.basicConfig()`. One that writes a file does not count."""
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
