"""Render the HTML template of the report."""

from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import pyarrow as pa

from gpu_anomaly.calibration.metrics import format_metrics
from gpu_anomaly.monitoring.incidents import (
    argsort_by_severity,
    format_incident_entity,
    format_incident_row,
)
from gpu_anomaly.pipeline.table_model import get_schema
from gpu_anomaly.reporting.charts import build_detail_charts, build_overview_charts
from gpu_anomaly.reporting.timeline import build_log_charts
from gpu_anomaly.results.summary import ScoringSummary
from gpu_anomaly.utils.filesystem import (
    FileKind,
    LocationLike,
    open_for_writing,
    parse_location,
    require_replaceable,
)
from gpu_anomaly.utils.formatting import escape_unprintable, format_percent

_MAX_LISTED_INCIDENTS = 200
_MAX_COUNT_TABLE_ROWS = 10
_APPENDIX_METRICS = ("F1", "ROC AUC")


class _FlagCountTable(NamedTuple):
    """Counts of flagged rows, grouped by reason or by the values of one key."""

    title: str
    heading: str
    rows: list[tuple[str, int]]
    note: str


@dataclass(frozen=True, repr=False)
class Report:
    """A rendered HTML report, which notebooks display inline.

    Attributes
    ----------
    html : str
        The complete HTML document.
    """

    html: str

    def save(self, path: LocationLike) -> None:
        """Write the report in UTF-8.

        Parameters
        ----------
        path : str or path-like
            A local path or an s3:// URL.
        """
        location = parse_location(path)
        require_replaceable(location, FileKind.HTML)
        with open_for_writing(location) as file:
            file.write(self.html.encode())

    def _repr_html_(self) -> str:
        """Wrap the report in an iframe, to isolate its styles from the notebook."""
        style = "width: 100%; height: 50rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def render_report(summary: ScoringSummary, incidents: pa.Table | None = None) -> Report:
    """Render the summary of a scored table as an HTML page.

    Parameters
    ----------
    summary : ScoringSummary
        The result of `score_table`.
    incidents : pyarrow.Table, optional
        The result of `Monitor.group_flags`, for a model that does not produce incidents.

    Returns
    -------
    Report
    """
    incidents = summary.incidents if incidents is None else incidents
    rows = [] if incidents is None else incidents.to_pylist()
    top_indices = argsort_by_severity(rows)[:_MAX_LISTED_INCIDENTS]
    timeline, incident_plots = build_log_charts(summary)
    template = jinja2.Template(
        files(__package__).joinpath("page.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    header = summary.header
    metrics = format_metrics(summary.metrics) if summary.metrics else {}
    html = template.render(
        name=escape_unprintable(Path(header.source_name).name) if header.is_file else "the table",
        n_rows=summary.n_rows,
        n_scored=summary.n_scored,
        n_partial=summary.n_partial,
        n_flagged=summary.n_flagged,
        top_fraction=summary.model.calibration.flag_rate if summary.model.in_sample else None,
        notes=summary.notes,
        format_percent=format_percent,
        drift_warning=summary.drift,
        metrics={name: text for name, text in metrics.items() if name not in _APPENDIX_METRICS},
        appendix_metrics={name: metrics[name] for name in _APPENDIX_METRICS if metrics},
        overview_charts={} if timeline else build_overview_charts(summary),
        detail_charts={} if timeline else build_detail_charts(summary),
        count_tables=[] if timeline else _build_count_tables(summary),
        incidents=incidents,
        listed_incidents={index: format_incident_row(rows[index]) for index in sorted(top_indices)},
        entities={index: format_incident_entity(rows[index]) for index in top_indices},
        timeline=timeline,
        incident_plots=incident_plots,
        context_names=summary.context_columns.names,
        position_name=header.position_unit,
        top_rows=list(zip(summary.get_top_rows(), summary.format_top_row_context(), strict=False)),
        plan=get_schema(summary.model).plan,
    )
    return Report(html)


def _build_count_tables(summary: ScoringSummary) -> list[_FlagCountTable]:
    """Count the flagged rows by top-contributing column, and by each key."""
    if not summary.n_flagged:
        return []
    reasons = summary.count_flags_by_column()[:_MAX_COUNT_TABLE_ROWS]
    note = "Each row is counted once, under the column that contributes most to its score."
    tables = [_FlagCountTable("Flags by reason", "top feature", reasons, note)]
    for name, key_counts in zip(
        summary.context_columns.keys, summary.aggregate.flag_distribution.by_key, strict=True
    ):
        note = f"{len(key_counts.counts):,} distinct values have flags."
        if key_counts.max_error:
            note = (
                "There are too many distinct values to count exactly. Each count may be up to "
                f"{key_counts.max_error:,} too low."
            )
        if key_counts.counts:
            rows = key_counts.most_common(_MAX_COUNT_TABLE_ROWS)
            tables.append(_FlagCountTable(f"Flags by {name}", name, rows, note))
    return tables
