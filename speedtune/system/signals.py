"""Recognise errors from the user's signal handlers. They can surface in any code, and are never that code's fault."""

import inspect
import signal
import traceback


def is_from_a_handler(error: BaseException) -> bool:
    handlers = [each for each in map(signal.getsignal, signal.valid_signals()) if callable(each)]
    functions = [getattr(each, "func", each) for each in handlers]
    codes = {getattr(each if inspect.isroutine(each) else type(each).__call__, "__code__", None) for each in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
