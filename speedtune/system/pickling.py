"""Pickle by value, as cloudpickle does, but with the names of the files that code came from."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """A pickler that keeps code's file names, for profiles and tracebacks. Only the same Python can read its output."""

    def reducer_override(self, value: Any) -> Any:
        return (marshal.loads, (marshal.dumps(value),)) if type(value) is CodeType else super().reducer_override(value)


def dumps(value: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
