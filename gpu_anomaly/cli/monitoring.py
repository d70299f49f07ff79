"""The watch command, and the handling of time-ordered logs in other commands."""

import signal
import sys
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from gpu_anomaly import io
from gpu_anomaly.cli import console
from gpu_anomaly.cli.estimators import build_monitor, is_detector_unspecified
from gpu_anomaly.cli.options import CommandOptions, DetectorKind
from gpu_anomaly.metrics import argsort_by_severity, format_incident_row

if TYPE_CHECKING:
    import pyarrow as pa

    from gpu_anomaly import Monitor
    from gpu_anomaly.pipeline.model import Model

_MAX_PRINTED_INCIDENTS = 20  # so that the summary fits on one screen


def _has_time_options(options: CommandOptions) -> bool:
    return bool(options.time or options.time_zone or options.period)


def is_log_input(options: CommandOptions, table: io.FileTable) -> bool:
    """Return whether a time option is set, or `Monitor.suits` accepts `table`."""
    return _has_time_options(options) or build_monitor(options, table).suits(table)


def rank_as_log(options: CommandOptions, table: io.FileTable) -> "tuple[Monitor, Model] | None":
    """Return a monitor and its ranking model, or None if rows must be scored independently.

    A monitor is used if it was requested, or if `table` is a log and no detector was specified.
    """
    is_requested = options.detector is DetectorKind.monitor
    if not (is_requested or is_detector_unspecified(options)):
        return None
    monitor = build_monitor(options, table)
    if label := table.header.label:  # used only for evaluation
        monitor.exclude = [*table.source.resolve_columns(options.exclude), label]
    rank = monitor.rank if is_requested or _has_time_options(options) else monitor.rank_if_log
    ranking = rank(table.with_labels(None, []))
    return None if ranking is None else (monitor, ranking.model_)


def group_into_incidents(
    ranking: "Model", options: CommandOptions, table: io.FileTable, required: bool
) -> "pa.Table | None":
    """Group the rows that `ranking` flags into incidents, if `required` or `table` is a log."""
    try:
        if required or is_log_input(options, table):
            return build_monitor(options, table).group_flags(table, ranking)
    except ValueError as error:
        if required or options.time:
            raise
        console.print_warning(f"The flagged rows are not grouped into incidents. {error}")
    return None


def print_incidents(incidents: "pa.Table") -> None:
    """Print the incident count, and the most severe incidents in their original order."""
    rows = incidents.to_pylist()
    if not rows:
        console.print_line("0 incident(s).", "bold")
        return
    top_indices = argsort_by_severity(rows)[:_MAX_PRINTED_INCIDENTS]
    is_truncated = len(rows) > len(top_indices)
    suffix = f", of which the {len(top_indices)} most severe are" if is_truncated else ""
    console.print_line(f"{len(rows):,} incident(s){suffix}:", "bold")
    print_incident_table([rows[index] for index in sorted(top_indices)])


def print_incident_table(incidents: list[dict[str, Any]]) -> None:
    rows = [format_incident_row(incident) for incident in incidents]
    console.print_table(list(rows[0]), (list(row.values()) for row in rows))


def run_watch(model_path: str, state_path: Path | None, options: CommandOptions) -> None:
    encoding = options.encoding or "utf-8-sig"
    monitor = io.read_model(model_path).model
    # Unbuffered, because a thread blocked on a buffered stream blocks interpreter shutdown.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    stop_event = Event()
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    try:
        for line in io.watch_lines(
            monitor, stream, console.print_warning, encoding, state_path, stop_event.is_set
        ):
            sys.stdout.write(line + "\n")
            sys.stdout.flush()
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if stop_event.is_set():
        sys.exit(128 + signal.SIGTERM)
