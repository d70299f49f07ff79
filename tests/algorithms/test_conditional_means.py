"""Missing values are imputed by conditional means, on the device that holds the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector
from gpu_anomaly.algorithms.imputation.regression import impute_conditional_means
from tests.algorithms.mixture_helpers import make_layout, make_mixture_scorer, minimize_score
from tests.helpers import (
    ignore_small_sample_warnings,
    make_gaussian_rows,
    parametrize_backends_with_emulator,
)


def add_missing_values(random, rows):
    """Add random NaNs, one pattern that half the rows share, and one row of only NaNs."""
    rows = np.where(random.random(rows.shape) < 0.2, np.nan, rows)
    rows[: len(rows) // 2] = np.where(np.arange(rows.shape[1]) % 3, np.nan, 1.0)
    rows[-1] = np.nan
    return rows


@parametrize_backends_with_emulator
def test_mixture_imputes_with_most_likely_component(xp, rng):
    scorer = make_mixture_scorer(rng, make_layout(*[0] * 12), 9)
    rows = add_missing_values(rng, 3 * make_gaussian_rows(40, 12))
    points = scorer.scaling.apply(rows)
    expected = np.array([minimize_score(scorer, point, np.isnan(point))[2] for point in points])
    imputed, missing_costs = map(xp.get, scorer.impute(xp.put(rows)))
    assert_allclose(scorer.scaling.apply(imputed), expected, atol=1e-9)
    assert_array_equal(missing_costs, np.isnan(rows) / 2)
    precisions = scorer.whitenings.mT @ scorer.whitenings
    actual = impute_conditional_means(xp.put(points), scorer.centers, precisions, scorer.offsets)
    assert_allclose(xp.get(actual), expected, atol=1e-9)


@ignore_small_sample_warnings
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "covariance_type"),
    [(99, 5, "full"), (99, 5, "diagonal"), (9, 260, "full")],
)
def test_gaussian_imputes_by_linear_regression(xp, n_rows, n_columns, covariance_type, rng):
    model = GaussianDetector(covariance=covariance_type).fit(
        make_gaussian_rows(n_rows, n_columns) * 3 + 5
    )
    covariance = model.covariance_ if covariance_type == "full" else np.diag(model.covariance_)
    rows = add_missing_values(rng, make_gaussian_rows(8, n_columns, 1))
    for row, imputed in zip(
        rows, xp.get(model._scorer.compute_expected_values(xp.put(rows))), strict=True
    ):
        observed = ~np.isnan(row)
        deviations = (row - model.mean_)[observed]
        weights = np.linalg.solve(covariance[np.ix_(observed, observed)], deviations)
        assert_allclose(imputed, model.mean_ + covariance[:, observed] @ weights, atol=1e-8)
