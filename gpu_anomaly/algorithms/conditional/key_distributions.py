"""Distributions of a column conditional on a key, and the hash aggregates behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import pi
from typing import ClassVar

import numpy as np
import pandas as pd

from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.preprocessing.columns import WEEKDAY
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.hashing import NO_KEY
from gpu_anomaly.preprocessing.time_order import DAY
from gpu_anomaly.stats.interpolation import PiecewiseLinear
from gpu_anomaly.stats.sampling import hash_splitmix64
from gpu_anomaly.utils.devices import CPU, get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

_MIN_HASH_TABLE_QUERIES = 512  # for fewer hashes, binary search is faster on the host

MAX_LEARNED_VALUE = 10.0
"""Training values are clipped to this many standard deviations of the whole table."""

POOLED_ROWS = 16.0  # weight of the pooled variance in each key's variance, in rows
MAX_SCALED_VALUE = 1e12  # keeps the square of a scaled value finite


@dataclass(frozen=True)
class HashAggregate:
    """One or more sums for each distinct hash."""

    hashes: np.ndarray
    """Strictly increasing."""
    sums: np.ndarray
    """Shape (n_sums, n_hashes)."""

    @classmethod
    def from_columns(cls, hashes: np.ndarray, columns: Sequence[np.ndarray]) -> "HashAggregate":
        """Sum each of `columns` over the rows that have the same hash."""
        return cls._sum_by_hash(hashes, columns, np.argsort(hashes))

    @classmethod
    def from_aggregates(cls, aggregates: Sequence["HashAggregate"]) -> "HashAggregate":
        """Merge `aggregates` into one, adding the sums of equal hashes."""
        if len(aggregates) == 1:
            return aggregates[0]
        hashes = np.concatenate([aggregate.hashes for aggregate in aggregates])
        columns = list(np.hstack([aggregate.sums for aggregate in aggregates]))
        # A stable sort merges the sorted runs and, unlike a hash table, reads memory sequentially.
        return cls._sum_by_hash(hashes, columns, np.argsort(hashes, kind="stable"))

    @classmethod
    def _sum_by_hash(
        cls, hashes: np.ndarray, columns: Sequence[np.ndarray], sort_order: np.ndarray
    ) -> "HashAggregate":
        hashes = hashes[sort_order]
        is_first = np.ones(len(hashes), bool)
        is_first[1:] = hashes[1:] != hashes[:-1]
        labels = np.cumsum(is_first) - 1
        sums = [np.bincount(labels, column[sort_order]) for column in columns]
        return cls(hashes[is_first], np.array(sums))


def merge_pending_aggregates(
    first: list[HashAggregate], second: list[HashAggregate]
) -> list[HashAggregate]:
    """Concatenate two lists of aggregates, and merge them once the rest are as large as the first.

    Deferring the merge keeps the total cost of many partitions close to that of one.
    """
    head, *rest = first + second
    if sum(len(aggregate.hashes) for aggregate in rest) < len(head.hashes):
        return [head, *rest]
    return [HashAggregate.from_aggregates([head, *rest])]


@dataclass(frozen=True, eq=False, kw_only=True)
class HashIndex(FrozenState):
    """Maps each hash in the training data to a slot, from 1, and every other hash to slot 0."""

    ARRAYS: ClassVar[ArraySpecs] = {"hashes": ("int64", ("n",))}

    hashes: np.ndarray

    def check_consistency(self) -> None:
        if not len(self.hashes):
            raise ValueError("hashes must have at least 1 entry, got 0")
        if n_unordered := np.count_nonzero(self.hashes[1:] <= self.hashes[:-1]):
            raise ValueError(f"hashes must be strictly increasing, got {n_unordered} out of order")

    @property
    def n_slots(self) -> int:
        return len(self.hashes) + 1

    def find_slots(self, hashes: Array) -> Array:
        device = get_device(hashes)
        if device is CPU and len(hashes) >= _MIN_HASH_TABLE_QUERIES:
            return self._hash_table.get_indexer(hashes) + 1
        xp = device.xp
        known_hashes = self.get_cached("hashes", device, lambda: device.put(self.hashes))
        indices = xp.minimum(xp.searchsorted(known_hashes, hashes), len(self.hashes) - 1)
        return xp.where(xp.take(known_hashes, indices) == hashes, indices + 1, 0)

    @cached_property
    def _hash_table(self) -> pd.Index:
        index = pd.Index(self.hashes)
        index.get_indexer(self.hashes[:1])  # builds the hash table before threads share it
        return index


def to_slot_array(values: np.ndarray) -> np.ndarray:
    """Convert one row per hash to one float32 row per slot, by prepending zeros for slot 0."""
    return np.insert(values.astype(np.float32), 0, 0, axis=0)


@dataclass(frozen=True, eq=False, kw_only=True)
class LinkSource(FrozenState):
    """Location of a conditional distribution's target column in an encoded batch."""

    array_name: str
    """One of "numbers", "codes" and "keys"."""
    column_index: int
    aspect: str
    """One of "number", "value", "hour" and "weekday"."""
    attribution_index: int
    """Index of the attribution that this column's surprisal contributes to."""

    def read_column(self, rows: EncodedBatch) -> Array:
        arrays: dict[str, Array] = {"numbers": rows.numbers, "codes": rows.codes, "keys": rows.keys}
        return arrays[self.array_name][:, self.column_index : self.column_index + 1][:, 0]

    def read_discrete_values(self, rows: EncodedBatch) -> Array:
        """Return a categorical target as int64, with `NO_KEY` for a missing value."""
        xp = rows.device.xp
        values = self.read_column(rows)
        if self.array_name == "codes":
            return xp.astype(values, xp.int64) + 1
        if self.aspect == WEEKDAY.name:
            return xp.where(values == NO_KEY, values, WEEKDAY.compute_step_indices(values) + 1)
        return values


@dataclass(frozen=True, eq=False, kw_only=True)
class TargetScaler(FrozenState):
    """Standardizes a numeric feature, on a scale where all keys have a similar variance."""

    median: float = 0.0
    asinh_scale: float = 0.0
    """If nonzero, the scale of the column's asinh transform, which is inverted first."""
    log_unit: float = 0.0
    """If positive, the magnitude above which the scale is approximately logarithmic."""
    center: float = 0.0
    spread: float = 1.0

    def transform(self, features: Array) -> Array:
        """Return the scaled values, as float64."""
        xp = get_device(features).xp
        values = xp.astype(features, xp.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.asinh_scale:
                values = self.median + self.asinh_scale * xp.sinh(values)
            if self.log_unit:
                values = xp.asinh(values / self.log_unit)
            return clamp((values - self.center) / self.spread, -MAX_SCALED_VALUE, MAX_SCALED_VALUE)

    def to_original_units(self, scaled_values: np.ndarray) -> np.ndarray:
        """Convert scaled values to the units of the input column."""
        values = self.center + self.spread * scaled_values
        return self.log_unit * np.sinh(values) if self.log_unit else values


def compute_target_coordinates(
    source: LinkSource, scaler: TargetScaler, rows: EncodedBatch
) -> list[Array]:
    """Return one float64 array for a number, or the cosine and sine for a time of day.

    A missing value is NaN.
    """
    xp = rows.device.xp
    values = source.read_column(rows)
    if source.array_name == "numbers":
        return [scaler.transform(values)]
    seconds = xp.astype((values - 1) % int(DAY), xp.float32)
    angles = xp.where(values == NO_KEY, xp.nan, seconds * (2 * pi / DAY))
    return [xp.astype(function(angles), xp.float64) for function in (xp.cos, xp.sin)]


@dataclass(frozen=True, eq=False, kw_only=True)
class SurprisalTail(FrozenState):
    """Maps deviation scores of one sign to surprisals, by two lines that meet at `knot`."""

    sign: float
    baseline: float
    """The deviation score whose surprisal is 0."""
    knot: float
    """The deviation score at which the slope changes."""
    knot_surprisal: float
    outer_slope: float
    """Nats per unit of deviation score beyond `knot`."""

    @property
    def inner_slope(self) -> float:
        """Nats per unit of deviation score between `baseline` and `knot`."""
        return self.knot_surprisal / (self.knot - self.baseline)

    def compute_surprisals(self, deviation_scores: Array) -> Array:
        xp = get_device(deviation_scores).xp
        return xp.maximum(self._function(self.sign * deviation_scores), 0.0)

    @cached_property
    def _function(self) -> PiecewiseLinear:
        knots = [self.baseline, self.knot, self.knot + 1]
        surprisals = [0.0, self.knot_surprisal, self.knot_surprisal + self.outer_slope]
        return PiecewiseLinear(np.array(knots), np.array(surprisals))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalDistribution(FrozenState):
    """Distribution of one target column, conditional on the value of one key.

    Its arrays have one row per slot of the key's `HashIndex`. Its methods take a batch, and each
    row's key hash and slot. With `leave_one_out`, the rows must be training rows, and each row's
    own contribution is removed from the statistics that it is compared with.
    """

    MIN_KNOT_DISTANCE: ClassVar[float] = 1.0
    """Lower bound on a tail's knot minus its baseline, for normal rows that barely vary."""

    source: LinkSource
    counts: np.ndarray
    """Number of each key's rows in which the target is not missing."""
    tails: tuple[SurprisalTail, ...] = ()
    """The upper tail and, for a numeric target, the lower tail."""

    def compute_deviation_scores(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        """Return each row's signed deviation score, which is 0 if its key or value is unknown."""
        raise NotImplementedError

    def compute_expected_values(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        """Return the statistic that explains each row's score.

        It is the key's mean for a number, its mean time in seconds since midnight for a time of
        day, and the number of its training rows with the row's value for a categorical target.
        """
        raise NotImplementedError

    def _gather_slots(self, field_name: str, slots: Array) -> Array:
        """Return the rows at `slots` of the array `field_name`, as float64 on their device."""
        device = get_device(slots)
        xp = device.xp
        array = self.get_cached(field_name, device, lambda: device.put(getattr(self, field_name)))
        return xp.astype(xp.take(array, slots, axis=0), xp.float64)

    def compute_surprisals(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        """Return the approximate -log of the fraction of normal rows that deviate as much."""
        deviation_scores = self.compute_deviation_scores(rows, key_hashes, slots, leave_one_out)
        surprisals = (tail.compute_surprisals(deviation_scores) for tail in self.tails)
        return reduce(rows.device.xp.maximum, surprisals)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalMean(ConditionalDistribution):
    """Student t distribution around each key's mean, for a number or a time of day.

    The mean and variance of a key with few rows are shrunk toward those of the whole table.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "counts": ("float32", ("slots",)),
        "means": ("float32", ("slots", "d")),
        "scatters": ("float32", ("slots",)),
        "prior_means": ("float64", ("d",)),
    }

    scaler: TargetScaler
    means: np.ndarray
    scatters: np.ndarray
    """Each key's sum of squared distances from its mean."""
    prior_means: np.ndarray
    """Mean of the whole table."""
    prior_weight: float
    """Weight of `prior_means` in each key's mean, in rows."""
    pooled_variance: float
    """Within-key variance, pooled over all keys."""

    def check_consistency(self) -> None:
        n_axes = 2 if self.source.array_name == "keys" else 1
        if len(self.prior_means) != n_axes:
            raise ValueError(
                f"prior_means must have length {n_axes} for a column of "
                f"{self.source.array_name!r}, "
                f"got {len(self.prior_means)}"
            )

    def compute_deviation_scores(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        xp = rows.device.xp
        coordinates = compute_target_coordinates(self.source, self.scaler, rows)
        counts, means, scatters = self._gather_statistics(coordinates, slots, leave_one_out)
        offsets = _compute_offsets_from_means(coordinates, means)
        dof = xp.maximum(counts - 1, 0.0) + POOLED_ROWS
        variances = (scatters + POOLED_ROWS * self.pooled_variance) / dof
        variances += self.pooled_variance / (counts + self.prior_weight)
        deviations = (dof + 1) / 2 * xp.log1p(offsets * offsets / (variances * dof))
        deviations = xp.copysign(deviations, offsets)
        return xp.where((counts > 0) & ~xp.isnan(deviations), deviations, 0.0)

    def compute_expected_values(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        coordinates = compute_target_coordinates(self.source, self.scaler, rows)
        _, means, _ = self._gather_statistics(coordinates, slots, leave_one_out)
        if len(means) == 1:
            return self.scaler.to_original_units(means[0])
        return np.arctan2(means[1], means[0]) / (2 * pi) % 1 * DAY

    def _gather_statistics(
        self, coordinates: list[Array], slots: Array, leave_one_out: bool
    ) -> tuple[Array, list[Array], Array]:
        """Return the count, the shrunken mean (one array per axis) and the scatter of each slot."""
        xp = get_device(slots).xp
        counts = self._gather_slots("counts", slots)
        scatters = self._gather_slots("scatters", slots)
        mean_matrix = self._gather_slots("means", slots)
        means = [mean_matrix[:, axis] for axis in range(len(coordinates))]
        if leave_one_out:
            other_counts = xp.maximum(counts - 1, 1.0)
            for axis, values in enumerate(coordinates):
                offsets = clamp(values, -MAX_LEARNED_VALUE, MAX_LEARNED_VALUE) - means[axis]
                means[axis] = means[axis] - offsets / other_counts
                scatters = xp.maximum(scatters - offsets * offsets * (counts / other_counts), 0.0)
            counts = xp.maximum(counts - 1, 0.0)
        shrinkage = self.prior_weight / (counts + self.prior_weight)
        shrunken_means = [
            mean + shrinkage * (prior_mean - mean)
            for mean, prior_mean in zip(means, self.prior_means.tolist(), strict=True)
        ]
        return counts, shrunken_means, scatters


def _compute_offsets_from_means(coordinates: list[Array], means: list[Array]) -> Array:
    """Return the signed difference for a number, or the absolute angle for a time of day.

    The angle is weighted by the square root of the mean's length, which is near 0 for a key whose
    times are uniform over the day.
    """
    if len(coordinates) == 1:
        return coordinates[0] - means[0]
    xp = get_device(coordinates[0]).xp
    dot = coordinates[0] * means[0] + coordinates[1] * means[1]
    cross = coordinates[0] * means[1] - coordinates[1] * means[0]
    return xp.abs(xp.atan2(cross, dot)) * xp.sqrt(xp.sqrt(dot * dot + cross * cross))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalFrequency(ConditionalDistribution):
    """Smoothed frequency of each value per key, for a category, a weekday or another key."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "counts": ("float32", ("slots",)),
        "pair_counts": ("float32", ("pairs",)),
        "value_counts": ("float32", ("values",)),
    }

    MIN_KNOT_DISTANCE = 3.0  # a probability of 1 in 20

    pair_index: HashIndex
    pair_counts: np.ndarray
    """Number of rows with each (key, value) pair."""
    value_index: HashIndex
    value_counts: np.ndarray
    """Number of rows with each value."""
    prior_weight: float
    """Weight of the whole table's frequencies in each key's, in rows."""

    def check_consistency(self) -> None:
        if len(self.pair_counts) != self.pair_index.n_slots:
            raise ValueError(
                f"pair_counts must have length {self.pair_index.n_slots}, got "
                f"{len(self.pair_counts)}"
            )
        if len(self.value_counts) != self.value_index.n_slots:
            raise ValueError(
                f"value_counts must have length {self.value_index.n_slots}, got "
                f"{len(self.value_counts)}"
            )

    @cached_property
    def rarities(self) -> np.ndarray:
        """For each value, the fraction of all rows whose value is at most as frequent."""
        sorted_counts = np.sort(self.value_counts).astype(np.float64)
        ranks = np.searchsorted(sorted_counts, self.value_counts, side="right") - 1
        return np.cumsum(sorted_counts)[ranks] / max(sorted_counts.sum(), 1)

    def compute_deviation_scores(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        xp = rows.device.xp
        value_slots = self.value_index.find_slots(self.source.read_discrete_values(rows))
        rarities = self._gather_slots("rarities", value_slots)
        counts = self._gather_slots("counts", slots)
        counts = xp.maximum(counts - float(leave_one_out), 0.0)
        pair_counts = self.compute_expected_values(rows, key_hashes, slots, leave_one_out)
        probabilities = (pair_counts + self.prior_weight * rarities) / (counts + self.prior_weight)
        return -xp.log(xp.where((counts > 0) & (rarities > 0), probabilities, 1.0))

    def compute_expected_values(
        self, rows: EncodedBatch, key_hashes: Array, slots: Array, leave_one_out: bool
    ) -> Array:
        pair_hashes = hash_key_value_pairs(key_hashes, self.source.read_discrete_values(rows))
        pair_slots = self.pair_index.find_slots(pair_hashes)
        pair_counts = self._gather_slots("pair_counts", pair_slots)
        return rows.device.xp.maximum(pair_counts - float(leave_one_out), 0.0)


def hash_key_value_pairs(key_hashes: Array, values: Array) -> Array:
    return key_hashes ^ hash_splitmix64(values)
