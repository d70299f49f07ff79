"""Synthetic mixtures and batches, and a slow, independent reference implementation."""

import numpy as np
from scipy.special import logsumexp

from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.algorithms.stack import ScorerStack
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch, FeatureLayout
from gpu_anomaly.utils.devices import CPU


def make_layout(*level_counts):
    """Return a layout with one column per argument: 0 if numeric, or else its number of levels."""
    categories = np.cumsum(np.array(level_counts) > 0) - 1
    categories = np.repeat(np.where(level_counts, categories, -1), np.maximum(level_counts, 1))
    return FeatureLayout(
        category_indices=categories,
        prescaled_mask=categories >= 0,
        missing_indicator_mask=np.zeros(len(categories), bool),
    )


def make_mixture_scorer(random, layout: FeatureLayout, k, sum_precision=0.0):
    """Return a random mixture of `k` components.

    If `sum_precision` is nonzero, the first three scaled numbers sum to 0 to within its inverse.
    """
    d = len(layout.category_indices)
    is_indicator = layout.category_indices >= 0
    factors = np.eye(d) + random.normal(size=(k, d, d)) / (2 * d**0.5)
    factors *= random.uniform(1, 3, (k, 1, 1))
    centers = random.normal(size=(k, d)) * np.where(is_indicator, 0.1, 1)
    if sum_precision:
        in_sum = np.isin(np.arange(d), layout.numeric_indices[:3])
        factors[:, 0] = sum_precision * in_sum
        centers[:, in_sum] -= centers[:, in_sum].mean(axis=1, keepdims=True)
    n_indicators = is_indicator.sum()
    penalties = np.triu(random.choice([0, 0, 0, 7.0], (n_indicators, n_indicators)))
    penalties *= (
        layout.category_indices[is_indicator, None] != layout.category_indices[is_indicator]
    )
    return MixtureScorer(
        shift=np.where(is_indicator, 0.2, random.normal(size=d) * 3),
        scale=np.where(is_indicator, 1, random.uniform(0.5, 4, d)),
        constant=np.zeros(d, bool),
        centers=centers,
        whitenings=np.linalg.qr(factors, mode="r"),
        counts=random.integers(5, 400, k),
        prior_weight=4.0,
        category_indices=np.where(is_indicator, 3 * layout.category_indices + 1, -1),
        pair_penalties=penalties + penalties.T,
    )


def make_encoded_batch(
    random, layout: FeatureLayout, n_rows, missing_rate=0.0, missing_code_rate=0.0
):
    numbers = random.normal(size=(n_rows, len(layout.numeric_indices))) * 4
    codes = random.integers(layout.level_counts, size=(n_rows, len(layout.level_counts))).astype(
        np.int32
    )
    numbers[random.random(numbers.shape) < missing_rate] = np.nan
    codes[random.random(codes.shape) < missing_code_rate] = NO_CODE
    return EncodedBatch(numbers, codes)


def run_stack(stack: ScorerStack, operation, rows: EncodedBatch, scorer_indices=None, device=CPU):
    """Run one `operation` of `stack` on `device`, and return the result on the host.

    `operation` is "scores", "loo_scores", "explain", "expected" or "components".
    """
    dtype = rows.numbers.dtype
    shape = (len(rows), stack.layout.n_inputs) if operation == "explain" else (len(rows),)
    if device is not CPU:
        rows = EncodedBatch(device.put(rows.numbers), device.put(rows.codes))
    if scorer_indices is not None:
        scorer_indices = device.put(scorer_indices, np.int32)
    if operation == "expected":
        return [device.get(array) for array in stack.compute_expected_inputs(rows, scorer_indices)]
    if operation == "components":
        return device.get(stack.predict_components(rows, scorer_indices))
    methods = {
        "scores": stack.compute_scores,
        "loo_scores": stack.compute_loo_scores,
        "explain": stack.explain,
    }
    out = device.empty(shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # as during batched execution
        methods[operation](rows, scorer_indices, out)
    return device.get(out)


def score_components(scorer: MixtureScorer, point):
    whitened = np.einsum("kij,kj->ki", scorer.whitenings, point - scorer.centers)
    log_determinants = np.linalg.slogdet(scorer.whitenings / scorer.scale / np.sqrt(2 * np.pi))[1]
    log_weights = np.log(scorer.counts / scorer.counts.sum())
    return np.sum(whitened**2, axis=1) / 2 - log_determinants - log_weights


def minimize_score(scorer: MixtureScorer, point, free_mask):
    """Minimize over the components and the features in `free_mask`.

    Returns the score, the component's index, and the minimizing point.
    """
    candidates = []
    for index, whitening in enumerate(scorer.whitenings):
        center = scorer.centers[index]
        best = np.where(free_mask, center, point)
        best[free_mask] -= np.linalg.lstsq(whitening[:, free_mask], whitening @ (best - center))[0]
        candidates.append((score_components(scorer, best)[index], index, best))
    return min(candidates, key=lambda candidate: candidate[0])


def compute_reference(scorer: MixtureScorer, layout: FeatureLayout, row):
    """Return the score, component, imputed features and attributions of one one-hot `row`."""
    missing = np.isnan(row)
    is_indicator = layout.category_indices >= 0
    scaled_row = (row - scorer.shift) / scorer.scale
    min_score, component, point = minimize_score(scorer, scaled_row, missing)
    is_set = row[is_indicator] == 1
    penalties = is_set * (scorer.pair_penalties @ is_set)
    missing_cost = np.sum(missing & ~is_indicator) / 2
    score = -logsumexp(-score_components(scorer, point)) + penalties.sum() / 2 + missing_cost

    column_masks = [np.arange(len(row)) == feature for feature in layout.numeric_indices]
    column_masks += [
        layout.category_indices == category for category in range(len(layout.level_counts))
    ]
    attributions = []
    for mask in column_masks:
        decrease = min_score - minimize_score(scorer, point, mask)[0]
        decrease += penalties[mask[is_indicator]].sum()
        attributions.append(2 * decrease * ~missing[mask].any())
    return score, component, scorer.shift + point * scorer.scale, attributions
