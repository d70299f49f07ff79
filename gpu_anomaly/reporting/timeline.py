"""Charts of a log: the score timeline, and observed and expected values during each incident."""

from dataclasses import dataclass
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from gpu_anomaly.monitoring.features import Segment
from gpu_anomaly.monitoring.incidents import (
    WHOLE_LOG,
    AlarmRun,
    RowTimestamp,
    argsort_by_severity,
    select_top_columns,
)
from gpu_anomaly.monitoring.log_tracking import IncidentTracker
from gpu_anomaly.monitoring.schema import LogSchema, StateColumn
from gpu_anomaly.monitoring.scorer import LogScorer
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.columns import ColumnSpec, NumericColumn
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.log_conversion import build_wide_log_batch
from gpu_anomaly.preprocessing.time_order import DAY, LogBatch
from gpu_anomaly.reporting.charts import FLAGGED_COLOR, NORMAL_COLOR, render_svg
from gpu_anomaly.results.summary import ScoringSummary
from gpu_anomaly.utils.devices import to_host
from gpu_anomaly.utils.formatting import escape_unprintable
from gpu_anomaly.utils.warnings import capture_warnings

_MAX_INCIDENT_PLOTS = 10
_MAX_PLOTTED_SENSORS = 3
_MAX_TIMELINE_LANES = 24
_MAX_STATE_TICKS = 8
_MAX_TIMELINE_POINTS = 1500
_MIN_CONTEXT_ROWS = 60  # plotted on each side of an incident
# Per sensor: x, the observed values, two expected values, and their two standard deviations.
_TRACES_PER_SENSOR = 6
_TIMELINE_SCORE_RANGE = (0.02, 1e6)
_EXPECTED_COLOR = "#7a8794"
_INCIDENT_COLORS = {"high priority": FLAGGED_COLOR, "low priority": "#e0a526", "silence": "#5b4b8a"}
_BACKGROUND_ALPHA = 0.18


class _PartitionPlotData(NamedTuple):
    """The values to plot from one partition."""

    peaks: np.ndarray
    """Shape (2, n_points): the x coordinates and values of the highest scores."""
    traces: list[np.ndarray]
    """The result of `_extract_traces` for each plotted incident."""


@dataclass(frozen=True)
class _TimeAxis:
    """The x axis: wall-clock time, or the row index if the log has no time column."""

    schema: LogSchema

    def get_coordinate(self, timestamp: RowTimestamp) -> float:
        return timestamp[1 if self.schema.is_ordered else 2]

    def to_plot_units(self, x: np.ndarray) -> np.ndarray:
        return x / DAY if self.schema.has_dates else x  # Matplotlib dates are days since 1970

    def get_extent(self, run: AlarmRun) -> np.ndarray:
        """Return the start and width of `run`, in plot units."""
        start = self.get_coordinate(run.start)
        return self.to_plot_units(np.array([start, self.get_coordinate(run.end) - start]))

    def format_axes(self, axes: Axes) -> None:
        if self.schema.has_dates:
            locator = AutoDateLocator(minticks=4, maxticks=9)
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        elif self.schema.is_ordered:
            axes.set_xlabel(escape_unprintable(self.schema.time_columns[0].name))
        else:
            axes.set_xlabel("row index")
        axes.margins(x=0.005)


def build_log_charts(summary: ScoringSummary) -> tuple[str | None, list[tuple[int, str]]]:
    """Plot a scored log, in one more pass over its rows.

    Returns
    -------
    timeline : str or None
        A base64-encoded SVG image. None unless a monitor scored at least one row.
    incident_plots : list of (int, str)
        The incident index and image of each of the most severe deviations.
    """
    if not (summary.replay_result and summary.dataset and summary.n_scored):
        return None, []
    runs = summary.replay_result.runs
    tracker = summary.replay_result.tracker
    axis = _TimeAxis(tracker.schema)
    assert summary.incidents is not None  # it has one row for each of `runs`
    by_severity = argsort_by_severity(
        summary.incidents.select(["priority", "peak_score"]).to_pylist()
    )
    n_fitted_entities = tracker.schema.n_entities
    deviation_indices = [
        index
        for index in by_severity
        if runs[index].kind == "deviation" and runs[index].group < n_fitted_entities
    ]
    top_runs = {index: runs[index] for index in deviation_indices[:_MAX_INCIDENT_PLOTS]}
    extract = partial(_extract_plot_data, summary.model, axis, list(top_runs.values()))
    with capture_warnings():  # already issued during scoring
        plot_data = tracker.schema.encode_dataset(summary.dataset).reduce(extract, add)
    peaks = _downsample_peaks(np.hstack([data.peaks for data in plot_data]))
    groups = list(dict.fromkeys(runs[index].group for index in by_severity))[:_MAX_TIMELINE_LANES]
    lanes = {
        group: _format_lane_label(tracker, group)
        for group in sorted(groups)
        if tracker.schema.entity_columns
    }
    plot = partial(_plot_timeline, axis, summary.threshold, runs, top_runs, lanes, peaks)
    timeline = render_svg(plot, (12, 3.1 + 0.28 * len(lanes)))
    incident_plots = []
    for rank, (index, run) in enumerate(top_runs.items()):
        traces = np.concatenate([data.traces[rank] for data in plot_data], axis=-1)
        traces = traces[..., np.argsort(traces[0, 0], kind="stable")]
        image = render_svg(partial(_plot_incident, axis, run, traces), (6.4, 3.6))
        incident_plots.append((index, image))
    return timeline, incident_plots


def _format_lane_label(tracker: IncidentTracker, group: int) -> str:
    entity = "all" if group == WHOLE_LOG else tracker.get_entity_name(group)
    values = entity if isinstance(entity, tuple) else (entity,)
    return escape_unprintable(" / ".join(map(str, values)))[:24]


def _get_legend_label(run: AlarmRun) -> str:
    return "silence" if run.kind == "silence" else f"{run.priority} priority"


def _downsample_peaks(points: np.ndarray) -> np.ndarray:
    """Keep the highest score in each bin of x. `points` has shape (2, n_points): x and score."""
    x, scores = points
    if len(x) <= _MAX_TIMELINE_POINTS:
        return points
    bins = ((x - x.min()) / (np.ptp(x) or 1) * (_MAX_TIMELINE_POINTS - 1)).astype(int)
    bin_maxima = np.zeros(_MAX_TIMELINE_POINTS)
    np.maximum.at(bin_maxima, bins, scores)
    indices = np.flatnonzero(scores == bin_maxima[bins])
    return points[:, indices[np.unique(bins[indices], return_index=True)[1]]]


def _extract_plot_data(
    model: Model, axis: _TimeAxis, runs: list[AlarmRun], partition: EncodedBatch
) -> list[_PartitionPlotData]:
    assert isinstance(model.scorer, LogScorer)
    log = build_wide_log_batch(model.add_lookback_rows(partition)).to_host()
    scores = to_host(model.compute_scores(partition))
    x = log.wall_clock
    if not axis.schema.is_ordered:
        x = np.arange(len(log.time)) - (log.own_rows.start or 0) + (partition.start or 0.0)
    traces = [_extract_traces(model.scorer, axis, run, log, x) for run in runs]
    points = np.array([x[log.own_rows], scores])
    return [_PartitionPlotData(_downsample_peaks(points[:, ~np.isnan(scores)]), traces)]


def _extract_traces(
    scorer: LogScorer, axis: _TimeAxis, run: AlarmRun, log: LogBatch, x: np.ndarray
) -> np.ndarray:
    """Return the values to plot for the rows of `log` near `run`, excluding lookback rows.

    The result has shape (n_sensors, `_TRACES_PER_SENSOR`, n_rows).
    """
    series = scorer.series[run.group]
    sensors = select_top_columns(run.weights)[:_MAX_PLOTTED_SENSORS]
    step = (axis.schema.is_ordered and series.step) or 1
    start, end, peak = map(axis.get_coordinate, (run.start, run.end, run.peak_timestamp))
    margin = max((end - start) / 2, _MIN_CONTEXT_ROWS * step)
    in_window = np.zeros(len(x), bool)
    in_window[log.own_rows] = ((x >= start - margin) & (x <= end + margin))[log.own_rows]
    order = log.order.indices
    ranks = np.flatnonzero((in_window & (log.group == run.group))[order])
    if not len(ranks):
        return np.empty((len(sensors), _TRACES_PER_SENSOR, 0))
    rows_since_outage = log.count_rows_since_outage(scorer.outage_thresholds)
    span = slice(ranks[0] - min(rows_since_outage[ranks[0]], series.lookback), ranks[-1] + 1)
    window = log.take(order[span])
    segment = Segment(window.values, window.wall_clock, rows_since_outage[span], window.time)
    with np.errstate(all="ignore"):
        expected, stds = series.compute_expected_values(segment)
    stride = int((end - start + 2 * margin) / step // _MAX_TIMELINE_POINTS) + 1
    ranks = ranks[(ranks % stride == 0) | (x[order[ranks]] == peak)]
    offsets = ranks - span.start
    traces = np.empty((len(sensors), _TRACES_PER_SENSOR, len(ranks)))
    for sensor_traces, sensor in zip(traces, sensors, strict=True):
        sensor_traces[0] = x[order[ranks]]
        sensor_traces[1] = window.values[sensor, offsets]
        sensor_traces[2:4] = expected[:, sensor, offsets]
        sensor_traces[4:] = stds[:, sensor, None]
    return traces


def _split_axes(axes: Axes, height_ratios: list[float]) -> list[Axes]:
    """Replace `axes` with vertically stacked axes that share the x axis."""
    figure = axes.figure
    axes.remove()
    grid = figure.subplots(
        len(height_ratios), sharex=True, squeeze=False, height_ratios=height_ratios
    )
    return list(grid[:, 0])


def _plot_timeline(
    axis: _TimeAxis,
    threshold: float,
    runs: list[AlarmRun],
    top_runs: dict[int, AlarmRun],
    lanes: dict[int, str],
    peaks: np.ndarray,
    axes: Axes,
) -> None:
    panels = _split_axes(axes, [8, len(lanes) + 0.5] if lanes else [1])
    score_axes = panels[0]
    x, scores = peaks[:, np.argsort(peaks[0])]
    scores = np.clip(scores, *_TIMELINE_SCORE_RANGE)
    _shade_runs(score_axes, axis, runs)
    colors = np.where(scores > threshold, FLAGGED_COLOR, NORMAL_COLOR)
    score_axes.scatter(axis.to_plot_units(x), scores, s=5, lw=0, c=colors, rasterized=True)
    score_axes.axhline(threshold, color="black", ls="--", lw=1, label="threshold")
    for index, run in top_runs.items():
        peak_x = float(axis.to_plot_units(np.array(axis.get_coordinate(run.peak_timestamp))))
        anchor = (peak_x, min(run.peak_score, _TIMELINE_SCORE_RANGE[1]))
        score_axes.annotate(
            str(index + 1), anchor, (0, 4), textcoords="offset points", ha="center", weight="bold"
        )
    limits = (scores.min() / 1.5, max(scores.max(), threshold) * 3)
    score_axes.set(yscale="log", ylabel="maximum score", ylim=limits)
    score_axes.yaxis.set_major_formatter("{x:,g}")
    score_axes.yaxis.set_minor_formatter("")
    for label in sorted(set(map(_get_legend_label, runs))):
        score_axes.fill([], [], color=_INCIDENT_COLORS[label], label=label)
    if lanes:
        lane_axes = panels[1]
        for lane, group in enumerate(lanes):
            group_runs = [run for run in runs if run.group == group]
            _plot_run_bars(lane_axes, axis, group_runs, (lane - 0.3, 0.6))
        lane_axes.set_yticks(range(len(lanes)), list(lanes.values()))
        lane_axes.set_ylim(len(lanes) - 0.4, -0.6)
        lane_axes.grid(axis="y", color="#dde3e8")
        lane_axes.set_axisbelow(True)
    axis.format_axes(panels[-1])


def _plot_run_bars(
    axes: Axes,
    axis: _TimeAxis,
    runs: list[AlarmRun],
    y_extent: tuple[float, float],
    **style: object,
) -> None:
    x_extents = [tuple(axis.get_extent(run)) for run in runs]
    colors = [_INCIDENT_COLORS[_get_legend_label(run)] for run in runs]
    axes.broken_barh(x_extents, y_extent, color=colors, lw=1.5, rasterized=True, **style)  # type: ignore[arg-type]


def _shade_runs(axes: Axes, axis: _TimeAxis, runs: list[AlarmRun]) -> None:
    transform = axes.get_xaxis_transform()
    _plot_run_bars(axes, axis, runs, (0, 1), transform=transform, alpha=_BACKGROUND_ALPHA)


def _plot_incident(axis: _TimeAxis, run: AlarmRun, traces: np.ndarray, axes: Axes) -> None:
    panels = _split_axes(axes, [1.0] * len(traces))
    for panel, sensor, sensor_traces in zip(
        panels, select_top_columns(run.weights), traces, strict=False
    ):
        _shade_runs(panel, axis, [run])
        x, observed = sensor_traces[:2]
        means = sensor_traces[2:4]
        stds = sensor_traces[4:]
        # The two expected values are marginal, and conditional on the other sensors. Plot the one
        # with the larger standardised residuals during the incident.
        in_incident = (x >= axis.get_coordinate(run.start)) & (x <= axis.get_coordinate(run.end))
        selected = np.nansum(np.abs((observed - means) / stds)[:, in_incident], axis=1).argmax()
        mean, std = means[selected], stds[selected]
        values = np.array([observed, mean, mean - 3 * std, mean + 3 * std])
        column = axis.schema.sensors[sensor]
        _plot_sensor(panel, column, axis.to_plot_units(x), values, in_legend=panel is panels[0])
    axis.format_axes(panels[-1])


def _plot_sensor(
    axes: Axes, column: ColumnSpec, x: np.ndarray, values: np.ndarray, in_legend: bool
) -> None:
    """Plot `values` of shape (4, n_rows): observed, expected, lower bound and upper bound."""
    if isinstance(column, NumericColumn):
        values = np.clip(column.inverse_transform(values), -1e100, 1e100)
    observed, expected, lower, upper = values
    if isinstance(column, StateColumn):
        codes = np.unique(observed[~np.isnan(observed)]).astype(int)[:_MAX_STATE_TICKS]
        names = [*column.levels, "never seen"]
        axes.set_yticks(codes, [escape_unprintable(names[code])[:16] for code in codes])
    axes.fill_between(x, lower, upper, color=_EXPECTED_COLOR, alpha=0.2, lw=0, rasterized=True)
    axes.plot(x, expected, color=_EXPECTED_COLOR, lw=1, label="expected" if in_legend else "")
    axes.plot(x, observed, color=NORMAL_COLOR, lw=1, label="observed" if in_legend else "")
    axes.set_title(escape_unprintable(column.name)[:60], loc="left", fontsize=10)
