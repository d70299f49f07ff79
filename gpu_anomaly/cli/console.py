"""Terminal output. Text from input files is printed literally, not as markup or escape codes."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gpu_anomaly.utils.formatting import escape_unprintable
from gpu_anomaly.utils.progress import PROGRESS_CALLBACK

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_NON_TTY_WIDTH = 400  # characters, so that piped tables are not wrapped

_is_stdout_reserved = False
_pending_prints: list[Callable[[], None]] | None = None


@contextmanager
def buffer_output() -> Iterator[None]:
    """Defer printing until the block exits, so that a failed write cannot abort the job."""
    global _pending_prints
    pending: list[Callable[[], None]] = []
    _pending_prints = pending
    try:
        yield
    finally:
        _pending_prints = None
        for emit in pending:
            emit()


def _print_renderable(
    renderable: "RenderableType", stderr: bool = False, style: str | None = None
) -> None:
    def emit() -> None:
        console = _create_console(stderr)
        console.print(renderable, style=style, soft_wrap=isinstance(renderable, str))

    if _pending_prints is None:
        emit()
    else:
        _pending_prints.append(emit)


def set_output_path(output_path: str | None) -> str | None:
    """Redirect messages to stderr if `output_path` is "-". Return it, as a Typer callback must."""
    global _is_stdout_reserved
    _is_stdout_reserved = output_path == "-"
    return output_path


def _create_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stderr = stderr or _is_stdout_reserved
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _NON_TTY_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_line(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    _print_renderable(escape_unprintable(text), stderr, style)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print_line(line)


def print_warning(text: str) -> None:
    print_line(f"Warning: {text}", "yellow", stderr=True)


def print_error(error: Exception) -> None:
    """Print `error` on one line, with its type unless invalid input commonly raises that type."""
    text = " ".join(str(error).split())
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror + (f": {error.filename}" if error.filename else "")
    elif not isinstance(error, ValueError | OSError | RuntimeError) or not text:
        text = f"{type(error).__name__}: {text} (set GPU_ANOMALY_TRACEBACK=1 for a traceback)"
    print_line(f"Error: {text}", "red", stderr=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    _print_renderable(table)


def print_json(value: object) -> None:
    """Print `value` as strict JSON, with null for NaN and infinity."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


@contextmanager
def show_progress() -> Iterator[None]:
    """Show a progress bar if stderr is a terminal. It is indeterminate between reported tasks."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_create_console(stderr=True), transient=True) as bar:
        task = bar.add_task("Working", total=None)

        def update_bar(title: str, fraction: float) -> None:
            is_running = fraction < 1
            bar.tasks[task].total = 1 if is_running else None
            description = escape_unprintable(title) if is_running else "Working"
            bar.update(task, description=description, completed=fraction)

        token = PROGRESS_CALLBACK.set(update_bar)
        try:
            yield
        finally:
            PROGRESS_CALLBACK.reset(token)
