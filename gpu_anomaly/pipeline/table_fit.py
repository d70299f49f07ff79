"""Fit any algorithm to a table, with its groups, missing values and keys."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import exp, log, sqrt
from operator import add, or_
from typing import NamedTuple

import numpy as np

from gpu_anomaly.algorithms.base import FitResult, find_scorer
from gpu_anomaly.algorithms.conditional.group_fitting import fit_grouped_scorer
from gpu_anomaly.algorithms.conditional.key_distributions import (
    ConditionalDistribution,
    LinkSource,
    SurprisalTail,
    TargetScaler,
)
from gpu_anomaly.algorithms.conditional.key_fitting import (
    KeyFitSpec,
    KeyTargetSpec,
    fit_key_distributions,
    score_temporal_holdout,
)
from gpu_anomaly.algorithms.conditional.key_scorer import (
    QUANTILE_STEP,
    KeyDistributions,
    KeyedScorer,
)
from gpu_anomaly.algorithms.imputation.imputer import (
    Imputer,
    has_missing_values,
    mask_incomplete_rows,
)
from gpu_anomaly.algorithms.scoring import score_partition, score_partition_loo
from gpu_anomaly.algorithms.table_scorers import EncodedScorer, MissingValueScorer
from gpu_anomaly.calibration.thresholds import Calibration
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.inference.association import sample_row_pairs
from gpu_anomaly.inference.schema import InferredSchema
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import (
    MIN_PRESENT_FRACTION,
    build_table_scorer,
    compute_max_missing,
    get_schema,
    mask_sparse_rows,
)
from gpu_anomaly.preprocessing.columns import HOUR, KeyTargetLink, NumericColumn
from gpu_anomaly.preprocessing.encoded import EncodedBatch, OrdinalMatrix
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.hashing import NO_KEY
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.stats.sampling import compute_index_keys, compute_threshold_sample_size
from gpu_anomaly.utils.frozen import FrozenState
from gpu_anomaly.utils.warnings import capture_warnings, warn

_LOG_UNIT_FACTORS = (0.0, 3.0, 1.0, 0.3, 0.03, 0.001)
"""Candidates for `TargetScaler.log_unit`, in median absolute values. 0 is a linear scale."""
_MIN_TAIL_ROWS = 5  # beyond a quantile, for its estimate to be reliable
_TAIL_SLOPE_RANGE = 2  # trailing nats of a tail, over which the extrapolated slope is measured
_HOLDOUT_TOLERANCE = 3  # standard errors by which the holdout may exceed the allowed count
_CONTAMINATION_FACTOR = 3  # times the rate: the top fraction of a ranked table to distrust

# The number of sample rows whose scores determine the score offset for an unseen value.
_UNSEEN_OFFSET_SAMPLE_ROWS = 2000
# A fit on complete rows alone needs half of the sample, clipped to this range of row counts.
_COMPLETE_ROW_COUNT_BOUNDS = (500, 4000)
# The extra false alarms that incomplete rows may cause if the fit excludes them, as a fraction of
# the requested number.
_MAX_EXTRA_ALARM_FRACTION = 0.25


def fit_keyed_scorer(
    fit: FitResult,
    calibration: Calibration,
    dataset: PartitionedDataset[EncodedBatch],
    inferred: InferredSchema,
    is_ranking: bool,
) -> tuple[FitResult, Calibration]:
    """Wrap the scorer of `fit` in a `KeyedScorer`, if the table has keys.

    Parameters
    ----------
    fit : FitResult
        The fit to the normal rows of `dataset`.
    calibration : Calibration
        The calibration of `fit`.
    dataset : PartitionedDataset of EncodedBatch
    inferred : InferredSchema
    is_ranking : bool
        Whether the model will score its own training rows, which may contain anomalies.

    Returns
    -------
    fit : FitResult
    calibration : Calibration
    """
    schema = inferred.schema
    scorer = fit.scorer
    rate = calibration.flag_rate
    assert isinstance(scorer, EncodedScorer)
    if not schema.key_indices:
        return fit, calibration
    keyed = KeyedScorer(
        scorer=scorer, n_keys=len(schema.key_indices), keys=(), quantile_table=np.zeros(2)
    )
    if not inferred.links:
        return replace(fit, scorer=keyed), calibration

    sample_fraction = compute_threshold_sample_size(rate, scorer.n_attributions) / schema.n_rows
    sample = EncodedBatch.concatenate(
        dataset.reduce(partial(_sample_normal_rows, sample_fraction), add)
    )
    tail_fraction = rate * (_CONTAMINATION_FACTOR if is_ranking else 0.5)
    tail_fraction = min(max(tail_fraction, _MIN_TAIL_ROWS / len(sample)), 0.25)

    specs = _build_key_specs(inferred)
    keys = fit_key_distributions(dataset, specs)
    keys = tuple(_fit_key_tails(key, sample, tail_fraction) for key in keys)
    if is_ranking:
        scores = score_partition_loo(scorer, sample)
    else:
        holdout_scores = score_temporal_holdout(dataset, specs, keys, sample_fraction)
        keys = tuple(map(partial(_refit_tails_on_holdout, tail_fraction), keys, holdout_scores))
        scores = _estimate_out_of_sample_scores(scorer, sample, calibration)

    quantile_table = _build_quantile_table(scores, tail_fraction)
    keyed = replace(keyed, keys=keys, quantile_table=quantile_table, in_sample=is_ranking)
    surprisals = keyed.compute_max_surprisals(sample, leave_one_out=True)
    discount = max(float(np.quantile(surprisals, 1 - tail_fraction)) + log(tail_fraction), 0)
    keyed = replace(keyed, discount=discount)
    scores = np.maximum(scores, keyed.interpolate_scores(sample, surprisals - discount))
    fit = replace(fit, scores=scores, n_rows=0, min_threshold=calibration.threshold)
    joint_calibration = Calibration.from_fit_result(fit, rate)
    keyed = replace(keyed, thresholds=(calibration.threshold, joint_calibration.threshold))
    return replace(fit, scorer=keyed), joint_calibration


def _estimate_out_of_sample_scores(
    scorer: EncodedScorer, sample: EncodedBatch, calibration: Calibration
) -> np.ndarray:
    """Return scores of training rows that are distributed like the scores of new rows.

    In-sample scores can be too low. Leave-one-out scores can be too high, because a mixture leaves
    out a small distant cluster entirely. This selects the set whose quantile is closer to the
    fitted threshold, and shifts it to match.
    """
    candidates = [score_partition_loo(scorer, sample), score_partition(scorer, sample)]
    thresholds = np.quantile(candidates, 1 - calibration.flag_rate, axis=1, method="higher")
    errors = calibration.threshold - thresholds
    best = int(np.abs(errors).argmin())
    return candidates[best] + errors[best]


def update_keyed_scorer(
    model: Model,
    scorer: EncodedScorer,
    calibration: Calibration,
    dataset: PartitionedDataset[EncodedBatch],
) -> tuple[EncodedScorer, Calibration]:
    """Update the keys of `model` with `dataset`, and wrap `scorer` in them.

    `scorer` and `calibration` must already be updated with `dataset`. The tails are not refitted,
    and the quantile table and the joint threshold shift with the threshold of `calibration`.
    """
    schema = get_schema(model)
    keyed = find_scorer(model.scorer, KeyedScorer)
    if keyed is None:
        return scorer, calibration
    specs = [
        KeyFitSpec(
            schema.names[schema.key_indices[key.column_index]],
            key.column_index,
            tuple(map(KeyTargetSpec.from_distribution, key.distributions)),
        )
        for key in keyed.keys
    ]
    keys = tuple(map(_copy_tails, fit_key_distributions(dataset, specs, keyed.keys), keyed.keys))
    inner_threshold, joint_threshold = keyed.thresholds
    shift = calibration.threshold - inner_threshold
    thresholds = (calibration.threshold, joint_threshold + shift)
    keyed = replace(
        keyed,
        scorer=scorer,
        keys=keys,
        quantile_table=keyed.quantile_table + shift,
        thresholds=thresholds,
    )
    return keyed, replace(calibration, threshold=thresholds[1])


def _copy_tails(key: KeyDistributions, previous: KeyDistributions) -> KeyDistributions:
    """Return `key` with the tails of `previous`."""
    pairs = zip(key.distributions, previous.distributions, strict=True)
    return replace(key, distributions=tuple(replace(new, tails=old.tails) for new, old in pairs))


def _sample_normal_rows(sample_fraction: float, partition: EncodedBatch) -> list[EncodedBatch]:
    """Copy a sample of the normal rows to the host. It is independent of partitioning."""
    is_sampled = compute_index_keys(partition.start or 0, len(partition)) < sample_fraction
    if partition.normal_mask is not None:
        is_sampled &= partition.normal_mask
    return [partition.take(np.flatnonzero(is_sampled)).to_host()]


def _build_key_specs(inferred: InferredSchema) -> list[KeyFitSpec]:
    schema = inferred.schema
    specs = []
    for name in dict.fromkeys(link.key for link in inferred.links):
        key_index = schema.key_indices.index(schema.names.index(name))
        links = [link for link in inferred.links if link.key == name]
        targets = tuple(_build_target_spec(inferred, link, key_index) for link in links)
        specs.append(KeyFitSpec(name, key_index, targets))
    return specs


def _build_target_spec(
    inferred: InferredSchema, link: KeyTargetLink, key_index: int
) -> KeyTargetSpec:
    schema = inferred.schema
    sample = inferred.sample
    target_index = schema.names.index(link.target)
    input_index = schema.input_slices[target_index].start
    column = schema.used_columns[target_index]

    def build_source(array_name: str, column_index: int) -> LinkSource:
        return LinkSource(
            array_name=array_name,
            column_index=column_index,
            aspect=link.aspect,
            attribution_index=input_index,
        )

    if isinstance(column, NumericColumn):
        assert sample.keys is not None
        scaler = _fit_target_scaler(
            column, sample.numbers[:, input_index], sample.keys[:, key_index]
        )
        return KeyTargetSpec(build_source("numbers", input_index), scaler)
    if target_index in schema.key_indices:
        source = build_source("keys", schema.key_indices.index(target_index))
        return KeyTargetSpec(source, TargetScaler() if link.aspect == HOUR.name else None)
    return KeyTargetSpec(
        build_source("codes", input_index - len(schema.layout.numeric_indices)), None
    )


def _fit_target_scaler(
    column: NumericColumn, features: np.ndarray, key_hashes: np.ndarray
) -> TargetScaler:
    """Select the scale that maximizes the likelihood of a value, given another of the same key."""
    is_observed = ~np.isnan(features) & (key_hashes != NO_KEY)
    features = features[is_observed]
    values = column.inverse_transform(features)
    first, second = sample_row_pairs(np.unique(key_hashes[is_observed], return_inverse=True)[1])
    median_magnitude = float(np.median(np.abs(values[values != 0])))

    def build_scaler(log_unit: float) -> TargetScaler:
        scaler = TargetScaler(
            median=column.median, asinh_scale=column.asinh_scale, log_unit=log_unit
        )
        scaled = scaler.transform(features)
        low, high = np.quantile(scaled, [0.005, 0.995])
        spread = float(np.clip(scaled, low, high).std() or scaled.std() or 1)
        return replace(scaler, center=float(np.median(scaled)), spread=spread)

    def compute_log_likelihood(scaler: TargetScaler) -> float:
        scaled = scaler.transform(features)
        distance = np.mean(np.abs(scaled[first] - scaled[second])) * scaler.spread
        log_jacobian = (
            -np.mean(np.log(np.hypot(values, scaler.log_unit))) if scaler.log_unit else 0.0
        )
        return float(log_jacobian - np.log(distance)) if distance else 0.0

    candidates = (build_scaler(factor * median_magnitude) for factor in _LOG_UNIT_FACTORS)
    return max(candidates, key=compute_log_likelihood)


def _fit_key_tails(
    key: KeyDistributions, sample: EncodedBatch, tail_fraction: float
) -> KeyDistributions:
    """Fit the tails of each distribution to the leave-one-out deviation scores of `sample`."""
    hashes, slots = key.look_up_rows(sample)

    def fit_tails(distribution: ConditionalDistribution) -> ConditionalDistribution:
        scores = distribution.compute_deviation_scores(sample, hashes, slots, leave_one_out=True)
        signs = (1.0, -1.0) if distribution.source.array_name == "numbers" else (1.0,)
        tails = (_fit_surprisal_tail(distribution, sign, scores, tail_fraction) for sign in signs)
        return replace(distribution, tails=tuple(tails))

    return replace(key, distributions=tuple(map(fit_tails, key.distributions)))


def _refit_tails_on_holdout(
    tail_fraction: float, key: KeyDistributions, holdout_scores: list[np.ndarray]
) -> KeyDistributions:
    """Refit to the temporal holdout the tails that it exceeds too often.

    These tails divide one `tail_fraction` among them. Leave-one-out scores rarely reach them, so
    the multiple-comparison correction that is fitted to those scores does not cover them.
    """
    distributions = list(key.distributions)
    miscalibrated = [
        index
        for index, distribution in enumerate(distributions)
        if _is_miscalibrated(distribution, holdout_scores[index], tail_fraction)
    ]
    for index in miscalibrated:
        distribution = distributions[index]
        scores = holdout_scores[index]
        n_tails = len(miscalibrated) * len(distribution.tails)
        tails = (
            _fit_surprisal_tail(distribution, tail.sign, scores, tail_fraction, n_tails)
            for tail in distribution.tails
        )
        distributions[index] = replace(distribution, tails=tuple(tails))
    return replace(key, distributions=tuple(distributions))


def _is_miscalibrated(
    distribution: ConditionalDistribution, holdout_scores: np.ndarray, tail_fraction: float
) -> bool:
    """Test whether the holdout exceeds the knots at significantly over twice the nominal rate."""
    tails = distribution.tails
    n_exceeding = sum(np.count_nonzero(tail.sign * holdout_scores > tail.knot) for tail in tails)
    n_allowed = 2 * tail_fraction * len(holdout_scores) * len(tails)
    return bool(n_exceeding > n_allowed + _HOLDOUT_TOLERANCE * sqrt(n_allowed))


def _fit_surprisal_tail(
    distribution: ConditionalDistribution,
    sign: float,
    deviation_scores: np.ndarray,
    tail_fraction: float,
    n_tails: int = 1,
) -> SurprisalTail:
    """Fit a tail whose knot is exceeded by `tail_fraction` of the deviation scores.

    A deviation score already approximates a surprisal, so the outer slope is at least 1. It is
    larger for a light tail. If `n_tails` tails divide `tail_fraction` among them, the knot moves
    outward by the equivalent of log(`n_tails`) nats.
    """
    min_distance = distribution.MIN_KNOT_DISTANCE
    inner_fraction = min(tail_fraction * exp(_TAIL_SLOPE_RANGE), 0.5)
    levels = [0.5, 1 - inner_fraction, 1 - tail_fraction]
    baseline, inner_quantile, knot = np.quantile(sign * deviation_scores, levels).tolist()
    baseline = max(baseline, 0)
    knot = max(knot, baseline + min_distance)
    slope = log(inner_fraction / tail_fraction) / max(knot - inner_quantile, min_distance / 2)
    knot += (knot - inner_quantile) * log(n_tails) / _TAIL_SLOPE_RANGE
    return SurprisalTail(
        sign=sign,
        baseline=baseline,
        knot=knot,
        knot_surprisal=-log(tail_fraction),
        outer_slope=max(slope, 1),
    )


def _build_quantile_table(scores: np.ndarray, tail_fraction: float) -> np.ndarray:
    """Return the quantiles of `scores` up to 1 - `tail_fraction`, and one extrapolated entry."""
    scores = scores[np.isfinite(scores)]
    surprisals = np.arange(0, -log(tail_fraction) + QUANTILE_STEP, QUANTILE_STEP)
    quantiles = np.quantile(scores, -np.expm1(-surprisals))
    trailing = quantiles[-1 - int(_TAIL_SLOPE_RANGE / QUANTILE_STEP) :]
    mean_increment = (quantiles[-1] - quantiles[0]) / len(quantiles)
    # Tied scores have increments of 0, but a larger surprisal must still give a larger score.
    increment = max(np.mean(np.diff(trailing)), mean_increment) or QUANTILE_STEP
    return np.append(quantiles, quantiles[-1] + increment)


class TableFitConfig(NamedTuple):
    """What `fit_table` needs from a matrix detector."""

    fit_ordinal: Callable[[PartitionedDataset[MatrixPartition], OrdinalMatrix], FitResult]
    """Fits an ordinal matrix that has no missing values."""
    false_alarm_rate: float
    seed: int
    fit_guidance: (
        Callable[[FitResult, Calibration, PartitionedDataset[EncodedBatch], int], FitResult | None]
        | None
    ) = None
    """Extends a fit with reviewed labels, or returns None if they add no information."""


class TableFitResult(NamedTuple):
    model: Model
    training_state: FrozenState | None
    """The state that `partial_fit` needs."""
    dataset: PartitionedDataset[EncodedBatch]
    """The encoded training table, cached so that another pass is cheap."""


def fit_table(
    raw_dataset: PartitionedDataset[RawBatch],
    inferred: InferredSchema,
    config: TableFitConfig,
    all_normal: bool,
) -> TableFitResult:
    """Encode `raw_dataset` with the `inferred` schema, and fit a scorer and its calibration.

    With `all_normal`, rows that are labelled as anomalies are used for fitting too.
    """
    schema, profile, sample, _ = inferred
    dataset = schema.encode_dataset(raw_dataset)
    if all_normal:
        dataset = dataset.convert_partitions(_drop_labels, dataset.columns)
    dataset = dataset.persist(profile.n_rows)
    max_missing = _estimate_max_missing(schema, sample)
    training_dataset = dataset.convert_partitions(
        partial(mask_sparse_rows, max_missing), dataset.columns
    )

    result = _fit_encoded_dataset(training_dataset, inferred, config)
    calibration = Calibration.from_fit_result(result, config.false_alarm_rate)
    result, calibration = fit_keyed_scorer(
        result, calibration, training_dataset, inferred, all_normal
    )
    inner_scorer = result.scorer
    if config.fit_guidance and (
        guided_result := config.fit_guidance(result, calibration, dataset, max_missing)
    ):
        inner_scorer = guided_result.scorer
        calibration = Calibration.from_fit_result(guided_result, config.false_alarm_rate)
    assert isinstance(inner_scorer, EncodedScorer)

    stride = -(-len(sample) // _UNSEEN_OFFSET_SAMPLE_ROWS)
    subsample = sample.take(np.arange(0, len(sample), stride))
    scorer = build_table_scorer(schema, inner_scorer, max_missing)
    scorer = scorer.with_unseen_offset(subsample, calibration.threshold)
    model = Model(schema=schema, scorer=scorer, calibration=calibration)
    return TableFitResult(model, result.training_state, dataset)


def _fit_encoded_dataset(
    dataset: PartitionedDataset[EncodedBatch], inferred: InferredSchema, config: TableFitConfig
) -> FitResult:
    """Fit a scorer of encoded batches. It holds thresholds only if the table has groups."""
    schema, profile, sample, _ = inferred
    ordinal = OrdinalMatrix.from_layout(schema.layout, schema.features.names)
    fit_dataset = partial(_fit_with_missing_values, config, ordinal)
    pooled = fit_dataset(
        dataset.convert_partitions(ordinal.pack_batch, ordinal.columns),
        ordinal.pack_batch(sample).take_normal_rows(),
    )
    if not schema.group_columns:
        return replace(
            pooled, scorer=MissingValueScorer(layout=schema.layout, scorer=pooled.scorer)
        )
    group_sizes = np.array([count for _, count in sorted(profile.group_counts.items())], int)
    scorer = fit_grouped_scorer(
        dataset,
        ordinal,
        group_sizes,
        pooled,
        fit_dataset,
        _compute_fit_threshold,
        config.false_alarm_rate,
        config.seed,
    )
    return FitResult(scorer, None)


def _compute_fit_threshold(result: FitResult, false_alarm_rate: float) -> float:
    return Calibration.from_fit_result(result, false_alarm_rate).threshold


def _fit_with_missing_values(
    config: TableFitConfig,
    ordinal: OrdinalMatrix,
    dataset: PartitionedDataset[MatrixPartition],
    sample: np.ndarray,
) -> FitResult:
    """Fit an ordinal `dataset` that may have missing values. `sample` holds some normal rows.

    Imputation cannot preserve every dependency between columns, so the complete rows alone are used
    if they are sufficient.
    """
    if not dataset.reduce(has_missing_values, or_):
        return config.fit_ordinal(dataset, ordinal)
    if result := _fit_complete_rows(config, ordinal, dataset, sample):
        return result
    imputer = Imputer.from_sample(sample, ordinal, config.seed)
    return config.fit_ordinal(
        dataset.convert_partitions(imputer.impute_partition, dataset.columns), ordinal
    )


def _fit_complete_rows(
    config: TableFitConfig,
    ordinal: OrdinalMatrix,
    dataset: PartitionedDataset[MatrixPartition],
    sample: np.ndarray,
) -> FitResult | None:
    """Fit only the rows without missing values.

    Returns None if there are too few of them, or if the fit flags too many incomplete rows.
    """
    is_incomplete = np.isnan(sample).any(axis=1)
    if np.sum(~is_incomplete) < np.clip(len(sample) / 2, *_COMPLETE_ROW_COUNT_BOUNDS):
        return None
    with capture_warnings() as messages:
        result = config.fit_ordinal(
            dataset.convert_partitions(mask_incomplete_rows, dataset.columns), ordinal
        )
    with capture_warnings():  # these are emitted again when the final threshold is computed
        threshold = _compute_fit_threshold(result, config.false_alarm_rate)
    scorer = MissingValueScorer(layout=ordinal.layout, scorer=result.scorer)
    n_flagged = np.sum(
        score_partition(scorer, ordinal.unpack_rows(sample[is_incomplete])) > threshold
    )
    max_flagged = config.false_alarm_rate * (
        is_incomplete.sum() + _MAX_EXTRA_ALARM_FRACTION * len(sample)
    )
    if n_flagged > max_flagged:
        return None
    for message in messages:
        warn(message)
    return result


def _estimate_max_missing(schema: TableSchema, sample: EncodedBatch) -> int:
    """Return the largest number of missing values that a scored row may have.

    A row is scored if it has `MIN_PRESENT_FRACTION` of the median number of values, or at least as
    many values as some non-empty row of `sample`.
    """
    n_columns = max(schema.n_counted_columns, 1)
    missing_counts = np.zeros(1, int) if sample.missing_counts is None else sample.missing_counts
    median_present_fraction = 1 - float(np.median(missing_counts)) / n_columns
    limit = compute_max_missing(schema, MIN_PRESENT_FRACTION * median_present_fraction)
    return max(limit, int(missing_counts[missing_counts < n_columns].max(initial=0)))


def _drop_labels(batch: EncodedBatch) -> EncodedBatch:
    return replace(batch, normal_mask=None)
