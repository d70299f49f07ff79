"""Report the progress of long-running operations to a callback."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

PROGRESS_CALLBACK: ContextVar[Callable[[str, float], None] | None] = ContextVar(
    "progress_callback", default=None
)
"""Called with the title and completed fraction of a long-running operation."""


def report_progress(title: str, fraction: float) -> None:
    """Pass `title` and the completed `fraction` to `PROGRESS_CALLBACK`, if it is set."""
    if callback := PROGRESS_CALLBACK.get():
        callback(title, fraction)


def track_progress[T](items: Sequence[T], title: str) -> Iterator[T]:
    """Yield `items`, and report progress after each one."""
    for n_completed, item in enumerate(items, 1):
        yield item
        report_progress(title, n_completed / len(items))
