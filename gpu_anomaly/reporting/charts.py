"""Charts of a scored table, as base64-encoded SVG images."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from sklearn.metrics import precision_recall_curve

from gpu_anomaly.preprocessing.columns import NumericColumn
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch
from gpu_anomaly.results.context_columns import TIME_BIN_WIDTHS, FlagTimeHistogram
from gpu_anomaly.results.summary import (
    FIRST_FEATURE_COLUMN,
    POSITION_COLUMN,
    SCORE_COLUMN,
    TIME_COLUMN,
    ScoringSummary,
)
from gpu_anomaly.utils.formatting import escape_unprintable

NORMAL_COLOR = "#1f5fa8"
FLAGGED_COLOR = "#c62828"

_REGION_COLOR = "#fbe3e0"
_MAX_HISTOGRAM_BARS = 120
_MAX_REGION_POINTS = 5000  # sampled rows plotted over the decision region
_REGION_GRID_VALUES = 2**17  # grid points times features, scored to plot the decision region
_MAX_PLOTTED_SCORE = 1e100  # scores are clipped to this, so that infinity can be plotted
_DATE_TICK_FORMATS = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"]  # from years to seconds
_RC_PARAMS = {
    "text.parse_math": False,  # column names may contain $
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Chart(NamedTuple):
    """A base64-encoded SVG image and its caption."""

    image: str
    note: str = ""


def render_svg(plot: Callable[[Axes], None], size: tuple[float, float] = (6.4, 4)) -> str:
    """Call `plot` on a new figure of `size` inches, add a legend, and return base64-encoded SVG."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders text in its own fonts
        figure = Figure(figsize=size, layout="constrained")
        plot(figure.subplots())
        figure.legend(loc="outside upper right", ncols=4, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", dpi=160, metadata={"Date": None, "Creator": None})
    return base64.b64encode(image.getvalue()).decode()


def build_overview_charts(summary: ScoringSummary) -> dict[str, Chart]:
    """Return charts of flags and scores by date, or by row if there is no date, keyed by title."""
    if not summary.n_scored:
        return {}
    sample_note = ""
    if len(summary.aggregate.sample.rows) < summary.n_scored:
        sample_note = "A sample of the rows, plus the highest-scoring row of each interval."
    time_range = _compute_time_range(summary)
    if time_range is None:
        image = render_svg(partial(_plot_scores_by_row, summary), (12.8, 4))
        return {"Scores by row": Chart(image, sample_note)}
    charts = {}
    if summary.n_flagged:
        histogram = _rebin_for_plot(summary.aggregate.flag_distribution.by_date, time_range)
        n_omitted = summary.n_flagged - histogram.counts.sum()
        note = f"{n_omitted:,} more have no date in this period." if n_omitted else ""
        image = render_svg(partial(_plot_flags_by_date, histogram, time_range))
        charts[f"Flags by {TIME_BIN_WIDTHS[histogram.bin_width]}"] = Chart(image, note)
    size = (6.4, 4) if charts else (12.8, 4)
    image = render_svg(partial(_plot_scores_by_date, summary, time_range), size)
    charts["Scores by date"] = Chart(image, sample_note)
    return charts


def build_detail_charts(summary: ScoringSummary) -> dict[str, Chart]:
    """Return the score histogram, precision-recall curve and decision region, keyed by title."""
    if not summary.n_scored:
        return {}
    charts = {"Score distribution": Chart(render_svg(partial(_plot_score_histogram, summary)))}
    labels_and_scores = summary.labels_and_scores
    if labels_and_scores is not None:
        labels, scores = labels_and_scores
        if 0 < labels.sum() < len(labels):
            image = render_svg(partial(_plot_precision_recall, summary, labels, scores))
            charts["Precision and recall"] = Chart(image)
    schema = summary.schema
    numeric_columns = schema.get_columns_of_type(NumericColumn)
    # With keys or groups, the decision region differs between their values.
    has_single_region = not (schema.key_indices or schema.group_columns)
    if len(numeric_columns) >= 2 and has_single_region:
        by_flag_count = sorted(
            numeric_columns, key=lambda index: -summary.aggregate.top_feature_counts[index]
        )
        column_pair = {index: numeric_columns[index] for index in sorted(by_flag_count[:2])}
        note = ""
        if schema.n_columns > 2:
            note = (
                "The two numeric columns that are most often the top feature, with the other "
                "columns imputed from them. Rows are scored on all columns, so their labels may "
                "not match the shading."
            )
        image = render_svg(partial(_plot_decision_region, summary, column_pair))
        charts["Decision region"] = Chart(image, note)
    return charts


class _ScoreScale:
    """An asinh scale: linear near the median score, and logarithmic in the tails."""

    def __init__(self, summary: ScoringSummary) -> None:
        scores = _clip_plotted_scores(summary.aggregate.sample.rows[:, SCORE_COLUMN])
        lower_quartile, self.median, upper_quartile = np.quantile(scores, [0.25, 0.5, 0.75])
        threshold = _clip_plotted_scores(summary.threshold)
        self.linear_width = max(
            upper_quartile - lower_quartile, abs(threshold - self.median) / 1000, 1e-9
        )

    def transform(self, scores: ArrayLike) -> np.ndarray:
        return np.arcsinh((_clip_plotted_scores(scores) - self.median) / self.linear_width)

    def format_axis(self, axis: Axis) -> None:
        """Label only the median, because scores have no interpretable unit."""
        axis.set_ticks([0], ["median"])
        axis.set_label_text("anomaly score →")


def _clip_plotted_scores(scores: ArrayLike) -> np.ndarray:
    return np.clip(scores, -_MAX_PLOTTED_SCORE, _MAX_PLOTTED_SCORE)


def _get_plotted_points(summary: ScoringSummary) -> np.ndarray:
    """Return the position, score and time of each row to plot, with shape (n_points, 3)."""
    return np.vstack([summary.aggregate.sample.rows[:, : TIME_COLUMN + 1], summary.aggregate.peaks])


def _compute_time_range(summary: ScoringSummary) -> tuple[float, float] | None:
    """Return the range to plot in epoch seconds, without outliers. None if there is no range."""
    sample_times = summary.aggregate.sample.rows[:, TIME_COLUMN]
    sample_times = sample_times[~np.isnan(sample_times)]
    if not len(sample_times):
        return None
    low = np.quantile(sample_times, 0.01, method="higher")
    high = np.quantile(sample_times, 0.99, method="lower")
    times = _get_plotted_points(summary)[:, TIME_COLUMN]
    inlier_times = times[np.abs(times - (low + high) / 2) <= 1.5 * (high - low)]
    return (inlier_times.min(), inlier_times.max()) if low < high else None


def _rebin_for_plot(
    histogram: FlagTimeHistogram, time_range: tuple[float, float]
) -> FlagTimeHistogram:
    """Crop to `time_range`, with the narrowest bins that respect `_MAX_HISTOGRAM_BARS`."""
    start, end = time_range
    min_width = max(histogram.bin_width, (end - start) / _MAX_HISTOGRAM_BARS)
    histogram = histogram.rebin(
        next((width for width in TIME_BIN_WIDTHS if width >= min_width), max(TIME_BIN_WIDTHS))
    )
    in_range = (histogram.bin_starts + histogram.bin_width > start) & (histogram.bin_starts <= end)
    return FlagTimeHistogram(
        histogram.bin_width, histogram.bin_starts[in_range], histogram.counts[in_range]
    )


def _seconds_to_datetimes(seconds: ArrayLike) -> np.ndarray:
    return (np.asarray(seconds) * 1000).astype("datetime64[ms]")


def _format_date_axis(axes: Axes) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, formats=_DATE_TICK_FORMATS))


def _plot_flags_by_date(
    histogram: FlagTimeHistogram, time_range: tuple[float, float], axes: Axes
) -> None:
    bar_width = np.timedelta64(int(900 * histogram.bin_width), "ms")  # 90% of the bin width
    bin_starts = _seconds_to_datetimes(histogram.bin_starts)
    axes.bar(
        bin_starts, histogram.counts, bar_width, align="edge", color=FLAGGED_COLOR, label="flagged"
    )
    # An invisible line extends the axis over the bins without flags.
    axes.plot(_seconds_to_datetimes(time_range), [0, 0], alpha=0)
    axes.set_ylabel("rows")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    _format_date_axis(axes)


def _plot_scores_by_date(
    summary: ScoringSummary, time_range: tuple[float, float], axes: Axes
) -> None:
    points = _get_plotted_points(summary)
    points = points[
        (points[:, TIME_COLUMN] >= time_range[0]) & (points[:, TIME_COLUMN] <= time_range[1])
    ]
    _plot_scores(
        summary, axes, _seconds_to_datetimes(points[:, TIME_COLUMN]), points[:, SCORE_COLUMN]
    )
    _format_date_axis(axes)


def _plot_scores_by_row(summary: ScoringSummary, axes: Axes) -> None:
    points = _get_plotted_points(summary)
    _plot_scores(summary, axes, points[:, POSITION_COLUMN], points[:, SCORE_COLUMN])
    axes.set_xlabel(summary.header.position_unit)


def _plot_scores(summary: ScoringSummary, axes: Axes, x: np.ndarray, scores: np.ndarray) -> None:
    scale = _ScoreScale(summary)
    _scatter_by_flag(axes, x, scale.transform(scores), scores > summary.threshold)
    threshold = float(scale.transform(summary.threshold))
    axes.axhline(threshold, color="black", ls="--", label="threshold")
    scale.format_axis(axes.yaxis)


def _scatter_by_flag(axes: Axes, x: np.ndarray, y: np.ndarray, is_flagged: np.ndarray) -> None:
    for mask, color, label in (
        (~is_flagged, NORMAL_COLOR, "normal"),
        (is_flagged, FLAGGED_COLOR, "flagged"),
    ):
        axes.scatter(
            x[mask], y[mask], s=7, lw=0, color=color, alpha=0.7, label=label, rasterized=True
        )


def _plot_score_histogram(summary: ScoringSummary, axes: Axes) -> None:
    scale = _ScoreScale(summary)
    scores = summary.aggregate.sample.rows[:, SCORE_COLUMN]
    limits = scale.transform(
        [scores.min(), summary.aggregate.peaks[:, SCORE_COLUMN].max(), summary.threshold]
    )
    bins = np.linspace(limits.min() - 0.05, limits.max() + 0.05, 60).tolist()
    is_flagged = scores > summary.threshold
    axes.hist(
        [scale.transform(scores[~is_flagged]), scale.transform(scores[is_flagged])],
        bins,
        stacked=True,
        log=True,
        color=[NORMAL_COLOR, FLAGGED_COLOR],
        label=["normal", "flagged"],
    )
    threshold = float(scale.transform(summary.threshold))
    axes.axvline(threshold, color="black", ls="--", label="threshold")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")
    is_sampled = len(scores) < summary.n_scored
    axes.set_ylabel(f"rows in a sample of {len(scores):,}" if is_sampled else "rows")
    scale.format_axis(axes.xaxis)


def _plot_precision_recall(
    summary: ScoringSummary, labels: np.ndarray, scores: np.ndarray, axes: Axes
) -> None:
    precision, recall, _ = precision_recall_curve(labels, np.nan_to_num(scores))
    axes.step(
        recall, precision, where="post", color=NORMAL_COLOR, label="all thresholds", rasterized=True
    )
    metrics = summary.metrics or {}
    operating_point = metrics["detection_rate"], metrics["precision"]
    axes.plot(*operating_point, "o", color=FLAGGED_COLOR, label="model threshold")
    axes.set(xlabel="recall (detection rate)", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))


def _plot_decision_region(
    summary: ScoringSummary, column_pair: dict[int, NumericColumn], axes: Axes
) -> None:
    """Plot the flagged region over two numeric columns, with all other columns imputed."""
    schema = summary.schema
    sample = summary.aggregate.sample
    # Keyed by feature index, whereas `column_pair` is keyed by column index.
    columns = {schema.input_slices[index].start: column for index, column in column_pair.items()}
    sampled_rows = sample.rows[np.argsort(sample.keys)[:_MAX_REGION_POINTS]]
    rows = np.vstack([sampled_rows, *(row for row, _, _ in summary.aggregate.top_rows)])
    rows = rows[~np.isnan(rows[:, FIRST_FEATURE_COLUMN:][:, list(columns)]).any(axis=1)]
    points = np.array(
        [
            column.inverse_transform(rows[:, FIRST_FEATURE_COLUMN + index])
            for index, column in columns.items()
        ]
    )

    low, high = np.array([[column.low, column.high] for column in columns.values()]).T
    span = np.maximum(high - low, 1e-6)
    low = np.clip(points.min(axis=1, initial=np.inf), low - 10 * span, low) - span / 10
    high = np.clip(points.max(axis=1, initial=-np.inf), high, high + 10 * span) + span / 10
    resolution = int(np.clip(np.sqrt(_REGION_GRID_VALUES / schema.n_features), 20, 150))
    x, y = np.meshgrid(*np.linspace(low, high, resolution).T)

    grid = np.full((x.size, rows.shape[1] - FIRST_FEATURE_COLUMN), np.nan)
    codes = np.full((x.size, len(schema.layout.level_counts)), NO_CODE, np.int32)
    for (index, column), values in zip(columns.items(), (x, y), strict=True):
        grid[:, index] = column.transform(values.ravel())
    grid_labels = summary.model.compute_labels(
        EncodedBatch(grid, codes, requested_device="cpu")
    ).reshape(x.shape)

    axes.contourf(x, y, grid_labels, [-1, 0.5, 2], colors=["white", _REGION_COLOR])
    axes.fill([], [], color=_REGION_COLOR, label="flagged region")
    _scatter_by_flag(axes, points[0], points[1], rows[:, SCORE_COLUMN] > summary.threshold)
    xlabel, ylabel = (escape_unprintable(column.name)[:50] for column in columns.values())
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(low[0], high[0]), ylim=(low[1], high[1]))
