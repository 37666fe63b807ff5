"""Count the warnings that are shown or recorded, so that a call that warns is not cached."""

from typing import Any

from speedtune.fastpath.cached_calls import warned
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope


def _count(scope: Scope | None, msg: Any) -> Any:
    warned["shown"] += 1
    return NotImplemented


PATCHES = [Patch("warnings:_showwarnmsg", _count, None, always=True)]
