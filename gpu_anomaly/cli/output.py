"""Print the summary of a scored table."""

from typing import TYPE_CHECKING

from gpu_anomaly.cli import console
from gpu_anomaly.cli.monitoring import print_incidents
from gpu_anomaly.metrics import format_metrics
from gpu_anomaly.utils.formatting import format_percent

if TYPE_CHECKING:
    import pyarrow as pa

    from gpu_anomaly.results.summary import ScoringSummary

_MAX_PRINTED_ROWS = 5  # so that the summary fits on one screen. The report lists more.


def print_summary(summary: "ScoringSummary", incidents: "pa.Table | None" = None) -> None:
    """Print the row counts, reader notes, incidents, top rows, metrics and any drift warning."""
    flag_rate = format_percent(summary.n_flagged / summary.n_scored) if summary.n_scored else "n/a"
    console.print_line(
        f"{summary.n_rows:,} rows: {summary.n_scored:,} scored "
        f"({summary.n_partial:,} with missing values), "
        f"{summary.n_rows - summary.n_scored:,} not scored (too few values). "
        f"{summary.n_flagged:,} flagged ({flag_rate}).",
        "bold",
    )
    console.print_lines(summary.notes)
    if incidents is not None:
        print_incidents(incidents)
    if top_rows := summary.get_top_rows(_MAX_PRINTED_ROWS):
        table_rows = (
            [
                row.position,
                f"{row.score:.5g}",
                "yes" if row.flagged else "no",
                "; ".join(row.reasons),
            ]
            for row in top_rows
        )
        console.print_table(
            [summary.header.position_unit, "score", "flagged", "reasons"], table_rows
        )
    print_metrics(summary)
    print_drift_warning(summary)


def print_metrics(summary: "ScoringSummary") -> None:
    if summary.metrics is not None:
        formatted_metrics = format_metrics(summary.metrics)
        console.print_table(list(formatted_metrics), [list(formatted_metrics.values())])


def print_drift_warning(summary: "ScoringSummary") -> None:
    if message := summary.drift:
        console.print_warning(message)
