"""Lets the exceptions of a program's signal handlers through, wherever in the tuner they are raised."""

import inspect
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


def is_from_a_handler(error: BaseException) -> bool:
    """Whether an installed signal handler raised this error, or its cause."""
    installed = filter(callable, map(signal.getsignal, signal.valid_signals()))
    handlers = (getattr(one, "func", one) for one in installed)
    functions = (one if inspect.isroutine(one) else type(one).__call__ for one in handlers)
    codes = [getattr(one, "__code__", None) for one in functions]
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        return True
    return error.__cause__ is not None and is_from_a_handler(error.__cause__)


@contextmanager
def ignoring_errors() -> Iterator[None]:
    """As `suppress(Exception)`, but for the errors of signal handlers."""
    try:
        yield
    except Exception as error:
        if is_from_a_handler(error):
            raise
