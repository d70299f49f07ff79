"""Fit the conditional distributions of each key, and score a temporal holdout.

Leave-one-out scores are too low for serially correlated rows, such as the rows of one session or
an account's daily balances. The adjacent rows stay in the fit, whereas a future row has none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from gpu_anomaly.algorithms.conditional.key_distributions import (
    MAX_LEARNED_VALUE,
    ConditionalDistribution,
    ConditionalFrequency,
    ConditionalMean,
    HashAggregate,
    HashIndex,
    LinkSource,
    TargetScaler,
    compute_target_coordinates,
    hash_key_value_pairs,
    merge_pending_aggregates,
    to_slot_array,
)
from gpu_anomaly.algorithms.conditional.key_scorer import KeyDistributions
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.threads import get_thread_count, thread_map
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.hashing import NO_KEY
from gpu_anomaly.stats.sampling import compute_index_keys

MAX_KEY_VALUES = 20_000_000
MAX_KEY_VALUE_PAIRS = 100_000_000

# Relative to the variance of the whole table. It keeps float32 rounding from flagging a value that
# is constant per key, such as a fixed price.
_MIN_POOLED_VARIANCE = 1e-6
_MIN_KEY_PRIOR_WEIGHT = 1e-3  # in rows
_MAX_KEY_PRIOR_WEIGHT = 1e4

# At least this many values of a key are sampled, if it has as many. To keep the sample size, their
# rows are then subsampled.
_MIN_HOLDOUT_KEY_VALUES = 512


class KeyTargetSpec(NamedTuple):
    """A target column, whose distribution is fitted conditionally on a key."""

    source: LinkSource
    scaler: TargetScaler | None
    """None for a categorical target."""

    @classmethod
    def from_distribution(cls, distribution: ConditionalDistribution) -> "KeyTargetSpec":
        scaler = distribution.scaler if isinstance(distribution, ConditionalMean) else None
        return cls(distribution.source, scaler)


@dataclass(frozen=True)
class KeyFitSpec:
    """A key column and its targets."""

    name: str
    column_index: int
    targets: tuple[KeyTargetSpec, ...]


_KeyAggregates = list[list[HashAggregate]]
"""The statistics of one key: its sums by key hash, followed by the pair counts and the value counts
of each categorical target. Each entry is a list of aggregates whose merge is pending."""


def fit_key_distributions(
    dataset: PartitionedDataset[EncodedBatch],
    specs: Sequence[KeyFitSpec],
    previous: Sequence[KeyDistributions] = (),
) -> tuple[KeyDistributions, ...]:
    """Fit the distributions of each key in `specs`, in one pass over the normal rows.

    The statistics of `previous`, an earlier result for the same specs, are added to the new ones.
    The results have no tails yet.
    """
    aggregates = dataset.reduce(
        partial(_aggregate_partition, specs), partial(_merge_key_aggregates, specs)
    )
    if previous:
        previous_aggregates = list(map(_recover_key_aggregates, previous))
        aggregates = _merge_key_aggregates(specs, previous_aggregates, aggregates)
    jobs = list(zip(specs, aggregates, strict=True))
    return tuple(thread_map(lambda job: _build_key_distributions(*job), jobs, get_thread_count()))


def _fit_key_in_memory(rows: EncodedBatch, spec: KeyFitSpec) -> KeyDistributions:
    """Fit the distributions of one key to all of `rows`, ignoring their labels."""
    return _build_key_distributions(spec, _aggregate_by_key(rows, spec))


def _aggregate_partition(
    specs: Sequence[KeyFitSpec], partition: EncodedBatch
) -> list[_KeyAggregates]:
    if partition.normal_mask is not None:
        partition = partition.take(np.flatnonzero(partition.normal_mask))
    n_threads = 1 if partition.shares_cores else get_thread_count()
    return list(thread_map(partial(_aggregate_by_key, partition), specs, n_threads))


def _aggregate_by_key(partition: EncodedBatch, spec: KeyFitSpec) -> _KeyAggregates:
    """Read the targets on the partition's device, and aggregate them on the host."""
    assert partition.keys is not None
    device = partition.device
    summands: list[np.ndarray] = []
    frequencies: list[HashAggregate] = []
    with device.activate():
        key_hashes = np.ascontiguousarray(device.get(partition.keys[:, spec.column_index]))
        has_key = key_hashes != NO_KEY
        for source, scaler in spec.targets:
            if scaler is None:
                values = device.get(source.read_discrete_values(partition))
                is_observed = has_key & (values != NO_KEY)
                summands.append(is_observed)
                pair_hashes = hash_key_value_pairs(key_hashes, values)
                frequencies.append(HashAggregate.from_columns(pair_hashes, [is_observed]))
                frequencies.append(HashAggregate.from_columns(values, [is_observed]))
            else:
                coordinates = [
                    device.get(axis)
                    for axis in compute_target_coordinates(source, scaler, partition)
                ]
                is_observed = has_key & ~np.isnan(coordinates[0])
                coordinates = [
                    np.where(is_observed, np.clip(axis, -MAX_LEARNED_VALUE, MAX_LEARNED_VALUE), 0)
                    for axis in coordinates
                ]
                summands += [is_observed, *coordinates, np.sum(np.square(coordinates), axis=0)]
    key_sums = HashAggregate.from_columns(key_hashes, summands)
    return [[aggregate] for aggregate in (key_sums, *frequencies)]


def _recover_key_aggregates(key: KeyDistributions) -> _KeyAggregates:
    """Reconstruct the aggregates that `key` was fitted from."""
    sums: list[np.ndarray] = []
    frequencies: list[HashAggregate] = []
    for distribution in key.distributions:
        counts = distribution.counts[1:].astype(np.float64)
        sums.append(counts)
        if isinstance(distribution, ConditionalFrequency):
            frequencies += [
                HashAggregate(distribution.pair_index.hashes, distribution.pair_counts[None, 1:]),
                HashAggregate(distribution.value_index.hashes, distribution.value_counts[None, 1:]),
            ]
        elif isinstance(distribution, ConditionalMean):
            means = distribution.means[1:].T.astype(np.float64)
            square_sums = distribution.scatters[1:] + counts * np.sum(means**2, axis=0)
            sums += [*(counts * means), square_sums]
    key_sums = HashAggregate(key.hash_index.hashes, np.array(sums))
    return [[aggregate] for aggregate in (key_sums, *frequencies)]


def _merge_key_aggregates(
    specs: Sequence[KeyFitSpec], first: list[_KeyAggregates], second: list[_KeyAggregates]
) -> list[_KeyAggregates]:
    merged = [
        list(map(merge_pending_aggregates, *pair)) for pair in zip(first, second, strict=True)
    ]
    for spec, aggregates in zip(specs, merged, strict=True):
        _check_key_cardinality(spec, [pending[0] for pending in aggregates])
    return merged


def _check_key_cardinality(spec: KeyFitSpec, aggregates: list[HashAggregate]) -> None:
    n_values, *pair_counts = (len(aggregate.hashes) for aggregate in aggregates)
    n_pairs = max(pair_counts, default=0)
    if n_values > MAX_KEY_VALUES or n_pairs > MAX_KEY_VALUE_PAIRS:
        excess = f"{n_values:,} values" if n_values > MAX_KEY_VALUES else f"{n_pairs:,} pairs"
        raise ValueError(
            f"A key may have up to {MAX_KEY_VALUES:,} values, and {MAX_KEY_VALUE_PAIRS:,} pairs "
            f"with the values of another column, but {spec.name!r} has at least {excess}. "
            "Fit on a subset of its values, or drop it with exclude= or --exclude."
        )


def _build_key_distributions(spec: KeyFitSpec, aggregates: _KeyAggregates) -> KeyDistributions:
    merged = [HashAggregate.from_aggregates(pending) for pending in aggregates]
    _check_key_cardinality(spec, merged)
    sums = iter(merged[0].sums)
    frequencies = iter(merged[1:])
    distributions: list[ConditionalDistribution] = []
    for source, scaler in spec.targets:
        counts = next(sums)
        if scaler is None:
            pairs, values = next(frequencies), next(frequencies)
            distributions.append(_build_conditional_frequency(source, counts, pairs, values))
        else:
            n_axes = 1 if source.array_name == "numbers" else 2
            coordinate_sums = np.array([next(sums) for _ in range(n_axes)])
            distributions.append(
                _build_conditional_mean(source, scaler, counts, coordinate_sums, next(sums))
            )
    return KeyDistributions(
        column_index=spec.column_index,
        hash_index=HashIndex(hashes=merged[0].hashes),
        distributions=tuple(distributions),
    )


def _build_conditional_mean(
    source: LinkSource,
    scaler: TargetScaler,
    counts: np.ndarray,
    sums: np.ndarray,
    square_sums: np.ndarray,
) -> ConditionalMean:
    """Estimate the within-key and between-key variances by one-way analysis of variance."""
    n_rows = max(counts.sum(), 1)
    means = sums / np.maximum(counts, 1)
    scatters = np.maximum(square_sums - np.sum(means * sums, axis=0), 0)
    grand_mean = sums.sum(axis=1) / n_rows
    total_variance = square_sums.sum() / n_rows - grand_mean @ grand_mean
    within_dof = max(n_rows - np.count_nonzero(counts), 1)
    within_variance = max(scatters.sum() / within_dof, _MIN_POOLED_VARIANCE)
    between_variance = max(
        total_variance - within_variance, within_variance / _MAX_KEY_PRIOR_WEIGHT
    )
    return ConditionalMean(
        source=source,
        scaler=scaler,
        counts=to_slot_array(counts),
        means=to_slot_array(means.T),
        scatters=to_slot_array(scatters),
        prior_means=grand_mean,
        prior_weight=float(within_variance / between_variance),
        pooled_variance=float(within_variance),
    )


def _build_conditional_frequency(
    source: LinkSource, counts: np.ndarray, pairs: HashAggregate, values: HashAggregate
) -> ConditionalFrequency:
    (pair_counts,) = pairs.sums
    (value_counts,) = values.sums
    return ConditionalFrequency(
        source=source,
        counts=to_slot_array(counts),
        pair_index=HashIndex(hashes=pairs.hashes),
        pair_counts=to_slot_array(pair_counts),
        value_index=HashIndex(hashes=values.hashes),
        value_counts=to_slot_array(value_counts),
        prior_weight=_estimate_frequency_prior_weight(counts, int(np.sum(pair_counts == 1))),
    )


def _estimate_frequency_prior_weight(counts: np.ndarray, n_singleton_pairs: int) -> float:
    """Solve for the prior weight that predicts the observed number of novel rows.

    A row is novel if no other row of its key has its value. `counts` holds each key's number of
    rows, and `n_singleton_pairs` is the number of (key, value) pairs that occur once. One
    pseudo-count is added, so that a novel row stays possible if none was observed.
    """
    key_sizes, multiplicities = np.unique(counts[counts > 1], return_counts=True)
    n_novel = n_singleton_pairs - np.count_nonzero(counts == 1) + 1

    def compute_excess(weight: float) -> float:
        expected = np.sum(multiplicities * key_sizes * weight / (key_sizes - 1 + weight))
        return float(expected - n_novel)

    if compute_excess(_MIN_KEY_PRIOR_WEIGHT) >= 0:
        return _MIN_KEY_PRIOR_WEIGHT
    if compute_excess(_MAX_KEY_PRIOR_WEIGHT) <= 0:
        return _MAX_KEY_PRIOR_WEIGHT
    return float(brentq(compute_excess, _MIN_KEY_PRIOR_WEIGHT, _MAX_KEY_PRIOR_WEIGHT))


def score_temporal_holdout(
    dataset: PartitionedDataset[EncodedBatch],
    specs: Sequence[KeyFitSpec],
    keys: Sequence[KeyDistributions],
    sample_fraction: float,
) -> list[list[np.ndarray]]:
    """Score the second half of each key value's rows under a fit to the first half.

    About `sample_fraction` of the rows are used. Returns deviation scores: one list per key, with
    one array per distribution.
    """
    samples = dataset.reduce(
        partial(_sample_by_key_value, keys, sample_fraction), _concatenate_key_samples
    )
    return [
        _score_later_rows(spec, EncodedBatch.concatenate(batches))
        for spec, batches in zip(specs, samples, strict=True)
    ]


def _sample_by_key_value(
    keys: Sequence[KeyDistributions], sample_fraction: float, partition: EncodedBatch
) -> list[list[EncodedBatch]]:
    """For each key, sample the normal rows of some of its values, independently of partitioning."""
    assert partition.keys is not None
    priorities = compute_index_keys(partition.start or 0, len(partition))
    samples = []
    for key in keys:
        min_value_fraction = _MIN_HOLDOUT_KEY_VALUES / key.hash_index.n_slots
        value_fraction = min(max(sample_fraction, min_value_fraction), 1)
        hashes = partition.device.get(partition.keys[:, key.column_index])
        is_sampled = np.abs(hashes / 2.0**63) < value_fraction
        is_sampled &= priorities < sample_fraction / value_fraction
        is_sampled &= hashes != NO_KEY
        if partition.normal_mask is not None:
            is_sampled &= partition.normal_mask
        samples.append([partition.take(np.flatnonzero(is_sampled)).to_host()])
    return samples


def _concatenate_key_samples(
    first: list[list[EncodedBatch]], second: list[list[EncodedBatch]]
) -> list[list[EncodedBatch]]:
    return [left + right for left, right in zip(first, second, strict=True)]


def _score_later_rows(spec: KeyFitSpec, rows: EncodedBatch) -> list[np.ndarray]:
    assert rows.keys is not None
    hashes = rows.keys[:, spec.column_index]
    order = np.argsort(hashes, kind="stable")
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    is_early = np.arange(len(order)) < np.repeat(starts + counts / 2, counts)
    key = _fit_key_in_memory(rows.take(order[is_early]), spec)
    holdout = rows.take(order[~is_early])
    hashes, slots = key.look_up_rows(holdout)
    return [
        distribution.compute_deviation_scores(holdout, hashes, slots, leave_one_out=False)
        for distribution in key.distributions
    ]
