"""Keep the errors of our own extra work from the user, whose code did not ask for that work."""

from collections.abc import Callable
from typing import Any

from speedtune.system.signals import is_from_a_handler


def or_else(find: Callable[[], Any], otherwise: Any) -> Any:
    """Return `find()`, or `otherwise` if that fails. An error from the user's signal handler is still raised."""
    try:
        return find()
    except Exception as error:
        if is_from_a_handler(error):
            raise
        return otherwise
