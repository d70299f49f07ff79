"""The scorer of a log, which runs one model per entity over the rows in time order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import SequenceScorer
from gpu_anomaly.algorithms.scoring import get_score_dtype
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.execution.threads import get_thread_count, thread_map
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import ViewScoresSpec
from gpu_anomaly.monitoring.features import Segment
from gpu_anomaly.monitoring.historical_limits import STATISTICS_PER_SENSOR, HistoricalLimits
from gpu_anomaly.monitoring.series import SeriesModel
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.log_conversion import build_wide_log_batch
from gpu_anomaly.preprocessing.time_order import LogBatch, RowOrder, find_lookback_ranks
from gpu_anomaly.utils.devices import CPU, Device, get_device, move_to_device, select_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.warnings import warn

SegmentFunction = Callable[..., Array]
"""Takes a `SeriesModel`, a `Segment` and `last_count`, the number of trailing rows to return."""

_CPU_BATCH_VALUES = 2**16  # Keeps the temporaries of a batch in the CPU cache.


@dataclass(frozen=True, eq=False, kw_only=True)
class EntityModel(FrozenState):
    """The state of a `LogScorer` for one entity."""

    series: SeriesModel
    outage_threshold: float
    limits: HistoricalLimits


@dataclass(frozen=True, eq=False, kw_only=True)
class LogScorer(SequenceScorer):
    """Scores a log with one `SeriesModel` per entity."""

    ARRAYS: ClassVar[ArraySpecs] = {"outage_thresholds": ("float64", ("g",))}

    series: tuple[SeriesModel, ...]
    outage_thresholds: np.ndarray
    """For each entity, the longest time between rows that a window may span."""
    limits: tuple[HistoricalLimits, ...]
    column_count: int

    @classmethod
    def from_entity_models(cls, entities: Sequence[EntityModel]) -> "LogScorer":
        return cls(
            series=tuple(entity.series for entity in entities),
            outage_thresholds=np.array([entity.outage_threshold for entity in entities]),
            limits=tuple(entity.limits for entity in entities),
            column_count=len(entities[0].limits.missing_run_limits),
        )

    def get_entity_model(self, group: int) -> EntityModel:
        outage = float(self.outage_thresholds[group])
        return EntityModel(
            series=self.series[group], outage_threshold=outage, limits=self.limits[group]
        )

    def check_consistency(self) -> None:
        if not 0 < len(self.series) == len(self.outage_thresholds) == len(self.limits):
            raise ValueError(
                "series, outage_thresholds and limits must have the same nonzero length, "
                f"got {len(self.series)}, {len(self.outage_thresholds)} and {len(self.limits)}"
            )
        for series, limits in zip(self.series, self.limits, strict=True):
            n_statistics = STATISTICS_PER_SENSOR * len(series.sensors)
            if (
                len(limits.missing_run_limits) != self.column_count
                or len(limits.noise_bounds) != n_statistics
            ):
                raise ValueError(
                    f"limits must cover {self.column_count} columns and {n_statistics} statistics, "
                    f"got {len(limits.missing_run_limits)} and {len(limits.noise_bounds)}"
                )
            columns = np.r_[series.sensors, series.state_columns]
            if not ((columns >= 0) & (columns < self.column_count)).all():
                raise ValueError(
                    f"sensors and state_columns must be in [0, {self.column_count}), "
                    f"got indices from {columns.min()} to {columns.max()}"
                )

    def check_schema(self, schema: Any) -> None:
        if (len(schema.sensors), schema.n_entities) != (self.column_count, len(self.series)):
            raise ValueError(
                f"the schema must have the scorer's {self.column_count} columns and "
                f"{len(self.series)} "
                f"entities, got {len(schema.sensors)} and {schema.n_entities}"
            )

    @property
    def supports_float32(self) -> bool:
        """Always true: windows are summed in float64, and only the scores are rounded."""
        return True

    @property
    def n_columns(self) -> int:
        return self.column_count

    @property
    def cost(self) -> RowCost:
        return RowCost(
            cpu_ns=self.column_count * (30 + self.column_count / 4),
            scratch_bytes=120 * self.column_count,
        )

    @property
    def lookback(self) -> int:
        return self.get_cached(
            "lookback", CPU, lambda: max(series.lookback for series in self.series)
        )

    def score_partition(self, partition: EncodedBatch) -> Array:
        log = build_wide_log_batch(partition)
        return self.score_log(log, partition)[log.own_rows]

    def label_partition(self, partition: EncodedBatch, threshold: float) -> Array:
        xp = partition.device.xp
        scores = self.score_partition(partition)
        with partition.device.activate():
            return xp.astype(scores > threshold, xp.int8)

    def explain_partition(self, partition: EncodedBatch) -> Array:
        log = build_wide_log_batch(partition)
        attributions = self.explain_log(log, np.arange(log.order.offsets[-1]), partition)
        dtype = get_score_dtype(self, partition)
        # Rescale rows that would overflow `dtype`, which preserves the ranking of their columns.
        with partition.device.activate():
            xp = partition.device.xp
            excess = xp.max(attributions, axis=1, keepdims=True) * (2 / float(np.finfo(dtype).max))
            attributions = attributions / xp.maximum(excess, 1.0)
        return _restore_input_order(attributions, log, 0.0, dtype)[log.own_rows, :]

    def score_log(self, log: LogBatch, partition: EncodedBatch) -> Array:
        """Score every row of `log` in input order, including the lookback rows of `partition`.

        The score is NaN for a row with no time or with an unknown entity.
        """
        order = log.order
        rows_since_outage = log.count_rows_since_outage(self.outage_thresholds)
        n_transitions = len(rows_since_outage) - len(order.groups)
        if n_transitions > 2 * np.count_nonzero(rows_since_outage) + self.lookback:
            warn(
                "Most rows are much further apart than in training, so each is scored without "
                "history, as after an outage. Fit on a log with the same sampling interval."
            )

        def get_score_function(device: Device) -> SegmentFunction:
            portable_ns = len(rows_since_outage) * self.cost.cpu_ns
            kernel = get_kernel(ViewScoresSpec, device, portable_ns=portable_ns)
            return partial(SeriesModel.compute_scores, fused=kernel)

        scores = self._run_with_fallback(
            get_score_function, (), log, order, rows_since_outage, partition
        )
        return _restore_input_order(scores, log, np.nan, get_score_dtype(self, partition))

    def explain_log(self, log: LogBatch, ranks: np.ndarray, partition: EncodedBatch) -> Array:
        """Return attributions of shape (len(ranks), n_columns).

        `ranks` holds ascending indices into the time order of `log`.
        """
        order = log.order
        needed = np.union1d(ranks, find_lookback_ranks(ranks, self.lookback)[0])
        subset_order = RowOrder(
            order.indices[needed], order.groups, np.searchsorted(needed, order.offsets)
        )
        rows_since_outage = log.count_rows_since_outage(self.outage_thresholds)[needed]
        attributions = self._run_with_fallback(
            lambda _: SeriesModel.compute_attributions,
            (self.column_count,),
            log,
            subset_order,
            rows_since_outage,
            partition,
        )
        return partition.device.take(attributions.T, np.searchsorted(needed, ranks))

    def _run_with_fallback(
        self,
        get_function: Callable[[Device], SegmentFunction],
        shape: tuple[int, ...],
        log: LogBatch,
        order: RowOrder,
        rows_since_outage: np.ndarray,
        partition: EncodedBatch,
    ) -> Array:
        """Run on the selected device, falling back to the CPU if "auto" chose a GPU that is full.

        Entities run sequentially, so the longest one determines whether a GPU is worthwhile.
        """
        n_threads = 1 if partition.shares_cores else get_thread_count()
        n_rows = order.max_group_size
        estimated_ns = n_rows * self.cost.cpu_ns / n_threads
        device = select_device(
            partition.requested_device,
            partition.device,
            estimated_ns,
            8 * n_rows * self.column_count,
        )
        try:
            return self._run_batches(
                get_function(device), shape, log, order, rows_since_outage, device, n_threads
            )
        except MemoryError:
            if device is CPU or partition.requested_device != "auto":
                raise
        return self._run_batches(
            get_function(CPU), shape, log, order, rows_since_outage, CPU, n_threads
        )

    def _run_batches(
        self,
        function: SegmentFunction,
        shape: tuple[int, ...],
        log: LogBatch,
        order: RowOrder,
        rows_since_outage: np.ndarray,
        device: Device,
        n_threads: int,
    ) -> Array:
        """Apply `function` to batches of one entity's rows, each preceded by its lookback rows."""
        source_device = get_device(log.values)
        batch_values = _CPU_BATCH_VALUES if device is CPU else device.memory_budget // 32
        batch_rows = max(batch_values // self.column_count, 8 * self.lookback)
        result = source_device.empty((*shape, len(rows_since_outage)), np.float64)

        def run_batch(job: tuple[SeriesModel, int, int, int]) -> None:
            series, lookback_start, start, stop = job
            rows = (
                slice(lookback_start, stop)
                if order.sorted_rows is None
                else order.sorted_rows[lookback_start:stop]
            )
            with source_device.activate():
                values = log.values[:, rows] if isinstance(rows, slice) else log.take(rows).values
            with device.activate(), np.errstate(all="ignore"):
                batch_rows_since_outage = (
                    None
                    if rows_since_outage[lookback_start + 1 : stop].all()
                    else device.put(rows_since_outage[lookback_start:stop])
                )
                values = device.xp.astype(
                    move_to_device(values, device), device.xp.float64, copy=False
                )
                segment = Segment(
                    values,
                    device.put(log.wall_clock[rows]),
                    batch_rows_since_outage,
                    device.put(log.time[rows]),
                )
                batch_result = function(series, segment, last_count=stop - start)
            with source_device.activate():
                result[..., start:stop] = move_to_device(batch_result, source_device)

        jobs = [
            (
                self.series[group],
                max(batch_start - self.series[group].lookback, start),
                batch_start,
                min(batch_start + batch_rows, stop),
            )
            for group, start, stop in order.get_spans()
            for batch_start in range(start, stop, batch_rows)
        ]
        n_workers = n_threads if device is CPU and order.max_group_size > batch_rows else 1
        for _ in thread_map(run_batch, jobs, n_workers):
            pass
        return result


def _restore_input_order(values: Array, log: LogBatch, fill_value: float, dtype: type) -> Array:
    """Reorder `values` from time order to input order, with `fill_value` for unordered rows."""
    source_device = get_device(values)
    rows = log.order.sorted_rows
    xp = source_device.xp
    with source_device.activate(), np.errstate(over="ignore"):
        if rows is not None:
            ranks = np.full(len(log.time), len(rows))
            ranks[rows] = np.arange(len(rows))
            ranks = log.broadcast_time_steps(ranks)
            fill_row = source_device.put(np.full((1, *values.shape[1:]), fill_value))
            values = source_device.take(xp.concat([values, fill_row]), ranks)
        return xp.astype(values, source_device.get_dtype(dtype), copy=False)
