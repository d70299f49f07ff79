"""The package's warning classes, and functions that issue and capture warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_CAPTURED_WARNINGS: ContextVar[list[UserWarning] | None] = ContextVar(
    "captured_warnings", default=None
)


class TooFewRowsWarning(UserWarning):
    """There are too few training rows for a threshold that meets `false_alarm_rate`."""


class TooManyColumnsWarning(UserWarning):
    """The detector is inaccurate in this many columns."""


def warn(message: str | UserWarning) -> None:
    """Issue a UserWarning, attributed to the first caller outside this package."""
    warning = UserWarning(message) if isinstance(message, str) else message
    if (captured := _CAPTURED_WARNINGS.get()) is not None:
        captured.append(warning)
        return
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame = frame.f_back
        level += 1
    warnings.warn(warning, stacklevel=level)


@contextmanager
def capture_warnings() -> Iterator[list[UserWarning]]:
    """Collect the warnings that this thread passes to `warn`, instead of issuing them."""
    captured: list[UserWarning] = []
    token = _CAPTURED_WARNINGS.set(captured)
    try:
        yield captured
    finally:
        _CAPTURED_WARNINGS.reset(token)
