"""The model of one entity's log.

Arrays have shape (n_columns, n_rows) or (n_sensors, n_rows), oldest row first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.monitoring.counters import MAX_RATE_LOOKBACK, compute_counter_rates
from gpu_anomaly.monitoring.features import (
    BASELINE_WINDOW,
    CHANGE_VIEW,
    MAX_LONG_WINDOW,
    ROW_VIEW,
    SHORT_WINDOW,
    Segment,
    build_view_operators,
    build_z_score_matrices,
    clip_rows,
    compute_baselines,
    compute_squared_z_scores,
    compute_view_distances,
    compute_window_sums,
    difference_nonstationary,
    impute_view,
    mask_warm_up,
)
from gpu_anomaly.monitoring.quantization import ROUNDING_WINDOW, RoundingDetector
from gpu_anomaly.monitoring.seasonality import (
    DstShiftDetector,
    SeasonalComponent,
    remove_seasonality,
)
from gpu_anomaly.monitoring.subsequences import SubsequenceDetector
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, DeviceCachedState
from gpu_anomaly.utils.typing import Array

MAX_FREEZE_ROWS = 256
_RULE_VIOLATION_SCORE = 4.0
"""Score of a frozen sensor or an unseen state. The decision threshold is near 1."""

_MAX_MAGNITUDE = 1e100
# A sensor rounded to more than a third of its mean change can repeat without being frozen.
_MIN_STEPS_PER_CHANGE = 3

FusedViewKernel = Callable[[np.ndarray, np.ndarray, "SeriesModel"], np.ndarray | None]
"""Maps residuals and the bounds of their outage-free runs to the maximum view score per row."""


class ResidualViews(NamedTuple):
    values: list[Array]
    """The changes, the rows, and the short and long window sums, all imputed."""
    distances: Array
    """Squared distances of the row view."""
    missing: Array | None
    """Mask of the missing values in the row view. None if the input had none."""


class PreprocessedSegment(NamedTuple):
    """The intermediate results that scores and attributions share."""

    segment: Segment
    readings: Array
    """Sensor values in their original units, with counters converted to rates."""
    residuals: Array
    """Standardized values with the state effects and the seasonality removed."""
    inverse_scale: Array | float
    """Reciprocal of the seasonal scale of each residual."""
    rounding_variance: Array | None
    """Squared maximum rounding error of each residual. None if rounding is as in training."""
    rule_violations: dict[int, Array]
    """By column index, a mask of the rows with an unseen state or a frozen sensor."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesModel(DeviceCachedState):
    """The fitted model of one entity's columns.

    The columns in `sensors` are continuous. Those in `state_columns` are discrete or constant.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "sensors": ("int64", ("d",)),
        "counter_directions": ("int64", ("d",)),
        "asinh_scales": ("float64", ("d",)),
        "shift": ("float64", ("d",)),
        "scale": ("float64", ("d",)),
        "state_columns": ("int64", ("s",)),
        "state_values": ("float64", ("s",)),
        "state_tolerances": ("float64", ("s",)),
        "state_effects": ("float64", ("d", "s")),
        "step": ("float64", ()),
        "nonstationary_projection": ("float64", ("d", "d")),
        "centers": ("float64", ("centered_views", "d")),
        "precision_factors": ("float64", ("views", "d", "d")),
        "thresholds": ("float64", ("views",)),
        "max_row_distance": ("float64", ()),
        "range_centers": ("float64", ("d",)),
        "inverse_range_limits": ("float64", ("d",)),
        "max_constant_run_lengths": ("int64", ("d",)),
        "idle_values": ("float64", ("d",)),
    }

    sensors: np.ndarray
    """Column index of each sensor."""
    counter_directions: np.ndarray
    """1 or -1 for a counter, which is replaced by its rate. 0 for a gauge."""
    per_unit_time: bool = False
    """Whether rates are per unit of time rather than per row."""
    asinh_scales: np.ndarray
    """Scale of the variance-stabilizing asinh transform of each sensor, or 0 for none."""
    shift: np.ndarray
    scale: np.ndarray
    state_columns: np.ndarray
    state_values: np.ndarray
    state_tolerances: np.ndarray
    """Absolute tolerance within which a value matches each of `state_values`."""
    state_effects: np.ndarray
    """Additive effect of each known state on each standardized sensor."""
    seasonal_components: tuple[SeasonalComponent, ...] = ()
    dst_detector: DstShiftDetector | None = None
    step: float
    """Typical time between rows."""
    nonstationary_projection: np.ndarray
    """Projection matrix onto the nonstationary subspace."""
    centers: np.ndarray
    """Means of the change view and of the row view."""
    precision_factors: np.ndarray
    """For each view, an upper triangular W such that W.T @ W is its precision matrix."""
    thresholds: np.ndarray
    """For each view, the squared distance that scores 1."""
    max_row_distance: float
    """Squared distance to which a row is clipped in the window sums, so spikes do not persist."""
    long_window: int
    """Number of rows in the long window."""
    range_centers: np.ndarray
    inverse_range_limits: np.ndarray
    """Reciprocal of the largest allowed distance from `range_centers`, or 0 for no limit.

    It bounds the sensors that are, or may be, nonstationary.
    """
    max_constant_run_lengths: np.ndarray
    """Number of repeats after which a sensor is frozen, or 0 to disable the check."""
    idle_values: np.ndarray
    """The value that each sensor may repeat without being frozen."""
    rounding_detector: RoundingDetector | None = None
    subsequence_detectors: tuple[SubsequenceDetector, ...] = ()

    def check_consistency(self) -> None:
        n_sensors = len(self.sensors)
        scales = np.r_[self.scale, self.thresholds, self.max_row_distance]
        if not (scales > 0).all():
            raise ValueError(
                f"scale, thresholds and max_row_distance must be positive, got {scales.min()}"
            )
        run_lengths = self.max_constant_run_lengths
        if not ((run_lengths >= 0) & (run_lengths <= MAX_FREEZE_ROWS)).all():
            raise ValueError(
                f"max_constant_run_lengths must be between 0 and {MAX_FREEZE_ROWS}, "
                f"got values from {run_lengths.min()} to {run_lengths.max()}"
            )
        if len(self.thresholds) != 4:
            raise ValueError(f"thresholds must have length 4, got {len(self.thresholds)}")
        long_windows = range(2 * SHORT_WINDOW, MAX_LONG_WINDOW + 1, SHORT_WINDOW)
        if self.long_window not in long_windows:
            raise ValueError(
                f"long_window must be one of {list(long_windows)}, got {self.long_window!r}"
            )
        matches_sensors = [
            *(
                isinstance(component, SeasonalComponent) and len(component.means) == n_sensors
                for component in self.seasonal_components
            ),
            *(
                isinstance(detector, SubsequenceDetector) and 0 <= detector.sensor < n_sensors
                for detector in self.subsequence_detectors
            ),
            self.dst_detector is None or self.dst_detector.column in self.sensors,
            self.rounding_detector is None
            or len(self.rounding_detector.min_grid_steps) == n_sensors,
        ]
        if not all(matches_sensors):
            raise ValueError(
                "seasonal_components, subsequence_detectors, dst_detector and rounding_detector "
                f"must match the model's {n_sensors} sensors, "
                f"got {matches_sensors.count(False)} mismatch(es)"
            )

    @cached_property
    def lookback(self) -> int:
        """Number of preceding rows on which a score depends."""
        return self._aligned_lookback + (self.dst_detector.lookback if self.dst_detector else 0)

    @cached_property
    def _view_lookback(self) -> int:
        """Includes two baselines, because missing values in one are imputed from their own."""
        return 2 * BASELINE_WINDOW + self.long_window - 1

    @cached_property
    def _aligned_lookback(self) -> int:
        """The lookback once the clock is aligned for daylight saving time."""
        residual_lookback = max(
            [self._view_lookback, *(detector.lookback for detector in self.subsequence_detectors)]
        )
        residual_lookback += MAX_RATE_LOOKBACK * bool(len(self._counter_indices))
        max_run_length = int(self.max_constant_run_lengths.max(initial=0))
        return max(
            residual_lookback,
            ROUNDING_WINDOW
            + max(self.long_window, max_run_length if self.rounding_detector else 0),
            max_run_length,
        )

    @cached_property
    def precisions(self) -> np.ndarray:
        return self.precision_factors.transpose(0, 2, 1) @ self.precision_factors

    @cached_property
    def states(self) -> dict[int, np.ndarray]:
        """Maps each state column to its indices in the state arrays."""
        columns = self.state_columns
        return {int(column): np.flatnonzero(columns == column) for column in np.unique(columns)}

    @cached_property
    def _counter_indices(self) -> np.ndarray:
        return np.flatnonzero(self.counter_directions)

    @cached_property
    def _asinh_indices(self) -> list[int]:
        return np.flatnonzero(self.asinh_scales).tolist()

    @cached_property
    def is_nonstationary(self) -> bool:
        return bool(self.nonstationary_projection.any())

    @cached_property
    def _has_range_limits(self) -> bool:
        return bool(self.inverse_range_limits.any())

    @cached_property
    def _rounding_multipliers(self) -> tuple[int, ...]:
        """For each view, the number of times that a rounding error can enter it."""
        return (2, 1, SHORT_WINDOW, self.long_window)

    def build_working_arrays(self) -> dict[str, np.ndarray]:
        """Return the scoring arrays, with per-sensor values in shape (n_sensors, 1)."""
        return {
            "shift": self.shift[:, None],
            "inverse_scale": 1 / self.scale[:, None],
            "counter_directions": self.counter_directions[self._counter_indices, None].astype(
                float
            ),
            "projection": self.nonstationary_projection,
            "change_center": self.centers[CHANGE_VIEW, :, None],
            "row_center": self.centers[ROW_VIEW, :, None],
            "factors": self.precision_factors,
            "range_centers": self.range_centers[:, None],
            "inverse_range_limits": self.inverse_range_limits[:, None],
        }

    def _select_sensors(self, values: Array) -> Array:
        all_are_sensors = len(self.sensors) == values.shape[0]
        return values if all_are_sensors else get_device(values).take(values, self.sensors)

    def extract_readings(self, segment: Segment) -> Array:
        """Return the sensor values in their original units, with counters converted to rates."""
        values = self._select_sensors(segment.values)
        if not len(self._counter_indices):
            return values
        device = get_device(values)
        directions = self.get_device_arrays(values).counter_directions
        rates = compute_counter_rates(
            device.take(values, self._counter_indices), directions, segment, self.per_unit_time
        )
        values = device.xp.asarray(values, copy=True)
        for k, j in enumerate(self._counter_indices.tolist()):
            values[j, :] = rates[k, :]
        return values

    def standardize(self, readings: Array) -> Array:
        """Apply the asinh transform where it is fitted, then center and scale `readings`."""
        xp = get_device(readings).xp
        arrays = self.get_device_arrays(readings)
        standardized = readings - arrays.shift
        for j in self._asinh_indices:
            transformed = xp.asinh(readings[j, :] / float(self.asinh_scales[j]))
            standardized[j, :] = transformed - float(self.shift[j])
        standardized *= arrays.inverse_scale
        return standardized

    def remove_state_effects(
        self, residuals: Array, segment: Segment
    ) -> tuple[Array, dict[int, Array]]:
        """Return `residuals` minus the state effects, and a mask of unseen states by column."""
        device = get_device(residuals)
        xp = device.xp
        is_unseen = {}
        for column, entries in self.states.items():
            values = segment.values[column, :]
            offsets = values - device.put(self.state_values[entries, None])
            matches = xp.abs(offsets) <= device.put(self.state_tolerances[entries, None])
            is_known = xp.any(matches, axis=0)
            is_unseen[column] = ~(is_known | xp.isnan(values))
            if (effects := self.state_effects[:, entries]).any():
                residuals = residuals - device.put(effects) @ xp.astype(matches, xp.float64)
                is_unaffected = device.put(~effects.any(axis=1, keepdims=True))
                residuals = xp.where(is_known | is_unaffected, residuals, xp.nan)
        return residuals, is_unseen

    def preprocess(self, segment: Segment, last_count: int) -> PreprocessedSegment:
        """Preprocess the last `last_count` rows of `segment` and the lookback rows they need."""
        count = last_count + self._aligned_lookback
        segment = (
            self.dst_detector.align_clock(segment, count)
            if self.dst_detector
            else segment.get_tail(count)
        )
        readings = self.extract_readings(segment)
        standardized = self.standardize(readings)
        residuals, unseen_states = self.remove_state_effects(standardized, segment)
        residuals, inverse_scale = remove_seasonality(residuals, self.seasonal_components, segment)
        sensors = segment._replace(values=self._select_sensors(segment.values))
        steps = self.rounding_detector.detect_steps(sensors) if self.rounding_detector else None
        rounding_variance = None
        if steps is not None:
            # The rate of a counter has the rounding errors of two values.
            error_factors = np.where(
                self.counter_directions, 1 / (self.step if self.per_unit_time else 1), 0.5
            )
            max_errors = steps * get_device(steps).put(error_factors[:, None])
            perturbed = self.standardize(readings + max_errors)
            rounding_variance = ((perturbed - standardized) * inverse_scale) ** 2
            rounding_variance = get_device(rounding_variance).xp.where(
                rounding_variance < _MAX_MAGNITUDE, rounding_variance, 0.0
            )
        return PreprocessedSegment(
            segment,
            readings,
            residuals,
            inverse_scale,
            rounding_variance,
            unseen_states | self._find_frozen_sensors(sensors, steps),
        )

    def compute_views(
        self,
        residuals: Array,
        rows_since_outage: Array | None,
        rounding_variance: Array | None = None,
    ) -> ResidualViews:
        """Compute the four imputed views of `residuals`, of shape (n_sensors, n_rows)."""
        xp = get_device(residuals).xp
        arrays = self.get_device_arrays(residuals)
        flattened = xp.reshape(residuals, (-1,))
        has_missing = not float(flattened @ flattened) < _MAX_MAGNITUDE
        if has_missing:
            residuals = clamp(residuals, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        baselines = compute_baselines(residuals, rows_since_outage, has_missing)
        baselines += arrays.change_center
        # Correlated sensors need baselines over the same rows, so impute and recompute.
        if has_missing:
            filled = baselines + impute_view(
                mask_warm_up(residuals - baselines, rows_since_outage), self.precisions[CHANGE_VIEW]
            )
            filled = xp.where(
                xp.isnan(residuals), mask_warm_up(filled, rows_since_outage, xp.nan), residuals
            )
            imputed_baselines = (
                compute_baselines(filled, rows_since_outage, has_missing) + arrays.change_center
            )
            baselines = xp.where(xp.isnan(baselines), xp.nan, imputed_baselines)
        change = mask_warm_up(residuals - baselines, rows_since_outage)
        row = (
            difference_nonstationary(residuals, change, arrays.projection, has_missing)
            if self.is_nonstationary
            else residuals
        )
        row = row - arrays.row_center
        missing = xp.isnan(row) if has_missing else None
        if has_missing:
            change = impute_view(change, self.precisions[CHANGE_VIEW])
            row = impute_view(row, self.precisions[ROW_VIEW])
        distances = compute_view_distances(row, arrays.factors[ROW_VIEW, ...], rounding_variance)
        clipped = row
        if float(xp.max(distances)) > self.max_row_distance:
            clipped = clip_rows(row, distances, self.max_row_distance)
        sums = compute_window_sums(clipped, self.long_window, rows_since_outage)
        if has_missing:
            sums = [
                impute_view(xp.where(missing, xp.nan, view), precision)
                for view, precision in zip(sums, self.precisions[2:], strict=True)
            ]
        return ResidualViews([change, row, *sums], distances, missing)

    def _scale_rounding_variance(self, view: int, rounding_variance: Array | None) -> Array | None:
        return (
            None
            if rounding_variance is None
            else rounding_variance * self._rounding_multipliers[view] ** 2
        )

    def _score_range_excess(self, residuals: Array, rounding_variance: Array | None) -> Array:
        """Return the squared distance of each residual from its range center, over the limit."""
        xp = get_device(residuals).xp
        arrays = self.get_device_arrays(residuals)
        excess = residuals - arrays.range_centers
        if rounding_variance is not None:
            excess = xp.maximum(xp.abs(excess) - xp.sqrt(rounding_variance), 0.0)
        excess *= arrays.inverse_range_limits
        excess *= excess
        return xp.where(xp.isnan(excess), 0.0, xp.minimum(excess, _MAX_MAGNITUDE**2))

    def _find_frozen_sensors(self, sensors: Segment, steps: Array | None) -> dict[int, Array]:
        """Return, by column index, a mask of the rows at which the sensor is frozen."""
        values = sensors.values
        device = get_device(values)
        xp = device.xp
        is_repeat = values[:, 1:] == values[:, :-1]
        if sensors.rows_since_outage is not None:
            is_repeat = is_repeat & (sensors.rows_since_outage[1:] > 0)
        if steps is not None and self.rounding_detector:
            mean_abs_changes = self.rounding_detector.get_device_arrays(steps).mean_abs_changes
            is_repeat = is_repeat & (_MIN_STEPS_PER_CHANGE * steps[:, 1:] <= mean_abs_changes)
        if not xp.count_nonzero(is_repeat):
            return {}
        has_enough_repeats = (
            device.get(xp.count_nonzero(is_repeat, axis=1)) >= self.max_constant_run_lengths
        )
        frozen = {}
        for j in np.flatnonzero(has_enough_repeats & (self.max_constant_run_lengths > 0)).tolist():
            limit = int(self.max_constant_run_lengths[j])
            repeats = xp.astype(
                is_repeat[j, :] & (values[j, 1:] != float(self.idle_values[j])), xp.int32
            )
            total = xp.cumulative_sum(repeats, dtype=xp.int32, include_initial=True)
            flags = xp.zeros(values.shape[1], dtype=xp.bool, device=device.xp_device)
            flags[limit:] = total[limit:] - total[:-limit] == limit
            frozen[int(self.sensors[j])] = flags
        return frozen

    def _score_latest_row(self, residuals: np.ndarray) -> float | None:
        """Return the maximum view score of the last row of `residuals`, in a few matrix products.

        `compute_views` makes about a hundred NumPy calls, which would slow a one-row update by 25%.
        The rows must have no outage and no coarser rounding than in training. Returns None if there
        are too few rows, or if a value is missing or huge.
        """
        change_operator, sum_operator = build_view_operators(self.long_window)
        residuals = residuals[:, -len(change_operator) :]
        if (
            residuals.shape[1] < len(change_operator)
            or not np.vdot(residuals, residuals) < _MAX_MAGNITUDE
        ):
            return None
        arrays = self.get_device_arrays(residuals)
        change = residuals @ change_operator
        change -= arrays.change_center
        latest = residuals[:, BASELINE_WINDOW:]
        rows = latest - arrays.row_center
        if self.is_nonstationary:
            rows -= self.nonstationary_projection @ (latest - change)
        whitened = self.precision_factors[ROW_VIEW] @ rows
        distances = np.add.reduce(whitened * whitened)
        if max(distances.tolist()) > self.max_row_distance:
            rows = clip_rows(rows, distances, self.max_row_distance)
        views = rows @ sum_operator
        views[:, CHANGE_VIEW] = change[:, -1]
        whitened = (self.precision_factors @ views.T[:, :, None])[:, :, 0]
        scores = np.add.reduce(whitened * whitened, axis=1)
        scores[ROW_VIEW] = distances[-1]
        score = max((scores / self.thresholds).tolist())
        if self._has_range_limits:
            score = max(score, self._score_range_excess(residuals[:, -1:], None).max())
        return score

    def _score_views(
        self, preprocessed: PreprocessedSegment, last_count: int, fused: FusedViewKernel | None
    ) -> Array:
        is_plain = (
            preprocessed.rounding_variance is None
            and preprocessed.segment.rows_since_outage is None
        )
        if last_count == 1 and is_plain and isinstance(preprocessed.residuals, np.ndarray):
            score = self._score_latest_row(preprocessed.residuals)
            if score is not None:
                return np.array([score])
        count = last_count + self._view_lookback
        recent = preprocessed.segment._replace(values=preprocessed.residuals).get_tail(count)
        residuals = recent.values
        rounding_variance = (
            None
            if preprocessed.rounding_variance is None
            else preprocessed.rounding_variance[:, -residuals.shape[1] :]
        )
        if fused is not None and rounding_variance is None:
            breaks = (
                ()
                if recent.rows_since_outage is None
                else np.flatnonzero(recent.rows_since_outage[1:] == 0) + 1
            )
            bounds = np.array([0, *breaks, residuals.shape[1]])
            if (scores := fused(np.ascontiguousarray(residuals), bounds, self)) is not None:
                return scores[-last_count:]
        xp = get_device(residuals).xp
        factors = self.get_device_arrays(residuals).factors
        views = self.compute_views(residuals, recent.rows_since_outage, rounding_variance)
        rounding_variance = (
            None if rounding_variance is None else rounding_variance[:, -last_count:]
        )
        scores = views.distances[-last_count:] * (1 / float(self.thresholds[ROW_VIEW]))
        for k in (CHANGE_VIEW, 2, 3):
            distances = compute_view_distances(
                views.values[k][:, -last_count:],
                factors[k, ...],
                self._scale_rounding_variance(k, rounding_variance),
            )
            scores = xp.maximum(scores, distances / float(self.thresholds[k]))
        if self._has_range_limits:
            excess = self._score_range_excess(residuals[:, -last_count:], rounding_variance)
            scores = xp.maximum(scores, xp.max(excess, axis=0))
        return scores

    def compute_scores(
        self, segment: Segment, fused: FusedViewKernel | None = None, last_count: int | None = None
    ) -> Array:
        """Score the rows of `segment`.

        Parameters
        ----------
        segment : Segment
            The rows, on any device.
        fused : FusedViewKernel, optional
            A compiled kernel for the view scores.
        last_count : int, optional
            Score only this many trailing rows, which is faster. The default is all rows.

        Returns
        -------
        array of shape (last_count,), dtype float64
            The decision threshold is near 1. NaN for a row whose values are all missing.
        """
        last_count = last_count or segment.values.shape[1]
        return self.score_preprocessed(self.preprocess(segment, last_count), last_count, fused)

    def score_preprocessed(
        self,
        preprocessed: PreprocessedSegment,
        last_count: int,
        fused: FusedViewKernel | None = None,
    ) -> Array:
        """Score the last `last_count` rows of the output of `preprocess`."""
        segment = preprocessed.segment
        xp = get_device(segment.values).xp
        scores = self._score_views(preprocessed, last_count, fused)
        for detector in self.subsequence_detectors:
            subsequence_scores = detector.score_subsequences(
                preprocessed.residuals, preprocessed.segment, last_count
            )
            scores = xp.maximum(scores, subsequence_scores)
        for flags in preprocessed.rule_violations.values():
            scores = xp.where(
                flags[-last_count:], xp.maximum(scores, _RULE_VIOLATION_SCORE), scores
            )
        if xp.count_nonzero(xp.isnan(segment.values[0, -last_count:])):
            is_empty_row = xp.all(xp.isnan(segment.values[:, -last_count:]), axis=0)
            scores = xp.where(is_empty_row, xp.nan, scores)
        return scores

    def compute_attributions(self, segment: Segment, last_count: int | None = None) -> Array:
        """Return the attribution of each cell, of shape (n_columns, last_count), in score units.

        It averages the marginal and conditional squared z-scores, and is the maximum over views.
        """
        return self.compute_attributions_and_magnitudes(segment, last_count)[0]

    def compute_attributions_and_magnitudes(
        self, segment: Segment, last_count: int | None = None
    ) -> tuple[Array, Array]:
        """Return attributions and magnitudes, each of shape (n_columns, last_count).

        A magnitude is the attribution from the row view alone. It is unbounded in the size of a
        fault, whereas the window views clip extreme rows.
        """
        device = get_device(segment.values)
        xp = device.xp
        last_count = last_count or segment.values.shape[1]
        segment, _, residuals, _, rounding_variance, rule_violations = self.preprocess(
            segment, last_count
        )
        sensor_attributions = self._score_range_excess(residuals, rounding_variance)
        views = self.compute_views(residuals, segment.rows_since_outage, rounding_variance).values
        for k, view in enumerate(views):
            marginal, conditional = (
                compute_squared_z_scores(
                    view, device.put(matrix), self._scale_rounding_variance(k, rounding_variance)
                )
                for matrix in self._z_score_matrices[k]
            )
            candidate = (marginal + conditional) / float(2 * self.thresholds[k])
            sensor_attributions = xp.maximum(sensor_attributions, candidate)
            if k == ROW_VIEW:
                sensor_magnitudes = candidate
        for detector in self.subsequence_detectors:
            candidate = sensor_attributions[detector.sensor, -last_count:]
            sensor_attributions[detector.sensor, -last_count:] = xp.maximum(
                candidate, detector.score_subsequences(residuals, segment, last_count)
            )
        attributions = xp.zeros_like(segment.values)
        magnitudes = xp.zeros_like(segment.values)
        for j, column in enumerate(self.sensors.tolist()):
            attributions[column, :] = sensor_attributions[j, :]
            magnitudes[column, :] = sensor_magnitudes[j, :]
        for column, flags in rule_violations.items():
            attributions[column, :] = xp.where(
                flags, attributions[column, :] + _RULE_VIOLATION_SCORE, attributions[column, :]
            )
        missing = xp.isnan(segment.values)
        attributions = xp.where(missing, 0.0, attributions)
        magnitudes = xp.where(missing, 0.0, magnitudes)
        return attributions[:, -last_count:], magnitudes[:, -last_count:]

    @cached_property
    def _z_score_matrices(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [build_z_score_matrices(precision) for precision in self.precisions]

    def compute_expected_values(self, segment: Segment) -> tuple[np.ndarray, np.ndarray]:
        """Compute the expected values of `segment`, which must be on the CPU.

        Returns
        -------
        values : ndarray of shape (2, n_columns, n_rows)
            The marginal expectations, then those conditional on the other sensors, in the original
            units. NaN for columns that are not sensors.
        stds : ndarray of shape (2, n_columns)
            The median standard deviation around each expectation.
        """
        segment, readings, residuals, inverse_scale, rounding_variance, _ = self.preprocess(
            segment, segment.values.shape[1]
        )
        views = self.compute_views(residuals, segment.rows_since_outage, rounding_variance).values
        row = views[ROW_VIEW]
        units = self.scale[:, None] / inverse_scale
        durations = np.diff(segment.elapsed, prepend=np.nan) if self.per_unit_time else 1.0
        rate_to_increment = np.where(
            self.counter_directions[:, None], self.counter_directions[:, None] * durations, 1
        )
        asinh_scales = self.asinh_scales[self._asinh_indices, None]

        def compute_shifted_values(offsets: np.ndarray) -> np.ndarray:
            """Return the raw values whose residuals are lower by `offsets`."""
            changes = offsets * units
            asinh_readings = readings[self._asinh_indices]
            transformed = np.arcsinh(asinh_readings / asinh_scales) - changes[self._asinh_indices]
            changes[self._asinh_indices] = asinh_readings - asinh_scales * np.sinh(transformed)
            return segment.values[self.sensors] - changes * rate_to_increment

        values = np.full((2, *segment.values.shape), np.nan)
        stds = np.ones((2, len(segment.values)))
        for k, matrix in enumerate(self._z_score_matrices[ROW_VIEW]):
            std = 1 / np.diag(matrix)[:, None]
            deviations = std * (matrix @ row)
            values[k, self.sensors] = compute_shifted_values(deviations)
            widths = np.abs(values[k, self.sensors] - compute_shifted_values(deviations + std))
            stds[k, self.sensors] = np.ma.median(np.ma.masked_invalid(widths), axis=1).filled(1)
        return values, stds
