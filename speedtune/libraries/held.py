"""The random generators and open files that the user's objects, classes and modules hold."""

from typing import Any

from speedtune.identity.fingerprint import generators_in
from speedtune.reuse.draws import GENERATORS, is_global
from speedtune.reuse.inputs import Surveyor


class HeldByUserCode:
    def __init__(self, code: list[Any]) -> None:
        self._code, inputs = code, Surveyor({}).survey(code)
        further = [each for each in inputs.generators.values() if not is_global(each)]
        # The order gives each its seed, and so must stay.
        self._generators = list({id(each): each for each in (*generators_in(code), *further)}.values())
        self.files = list(inputs.files)

    def generators_now(self) -> list[Any]:
        """A `set_epoch` may have made new ones. Looking takes a while, so it needs some sign of one."""
        attributes = (value for each in self._code for value in getattr(each, "__dict__", {}).values())
        has_any = self._generators or any(isinstance(value, GENERATORS) for value in attributes)
        return HeldByUserCode(self._code)._generators if has_any else []
