"""Count the warnings that are shown or recorded, so that a call that warns is not cached. Hide a key's own."""

from typing import Any

from speedtune.fastpath.cached_calls import warned
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope, current


def _count(scope: Scope | None, msg: Any) -> Any:
    warned["shown"] += 1
    return None if current.is_keying else NotImplemented


PATCHES = [Patch("warnings:_showwarnmsg", _count, None, always=True)]
