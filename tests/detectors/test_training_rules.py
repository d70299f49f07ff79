"""Detection of extreme outliers and of serial dependence in training data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.signal import lfilter

from gpu_anomaly.stats.autocorrelation import estimate_block_length
from gpu_anomaly.stats.outliers import fit_outlier_fences

# Distributions whose samples must not be classified as outliers.
INLIER_SAMPLERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "Cauchy": lambda rng, size: rng.standard_cauchy(size),
    "lognormal": lambda rng, size: rng.lognormal(0, 3, size),
    "rare flag": lambda rng, size: 1000.0 * (rng.random(size) < 0.002),
    "sparse amounts": lambda rng, size: rng.lognormal(0, 2, size) * (rng.random(size) < 0.02),
    "sparse counts": lambda rng, size: (
        1.0 * rng.geometric(0.9, size) ** 3 * (rng.random(size) < 0.01)
    ),
    "second cluster": lambda rng, size: rng.normal(size=size) + 1e6 * (rng.random(size) < 0.1),
    "small second cluster": lambda rng, size: (
        rng.normal(size=size) + 30 * (rng.random(size) < 0.03)
    ),
}


@pytest.mark.parametrize("draw_sample", INLIER_SAMPLERS.values(), ids=INLIER_SAMPLERS)
def test_uncontaminated_distributions_have_no_outliers(draw_sample, rng):
    X = draw_sample(rng, (3000, 50))
    assert not fit_outlier_fences(X).flag_rows(X).any()


def test_fences_fitted_on_sample_cover_population_tails(rng):
    X = rng.standard_cauchy((200_000, 5))
    assert not fit_outlier_fences(X[:1000], len(X)).flag_rows(X).any()


@given(
    n_rows=st.integers(30, 3000),
    outlier_fraction=st.floats(0, 0.04),
    exponent=st.floats(3.5, 300),
    scale=st.sampled_from([1e-9, -1, 1e6]),
)
def test_outliers_are_detected_at_any_count_magnitude_and_scale(
    n_rows, outlier_fraction, exponent, scale
):
    rng = np.random.default_rng(n_rows)
    X = rng.normal(size=(n_rows, 3))
    is_outlier = rng.permutation(n_rows) <= outlier_fraction * n_rows - 1
    X[is_outlier, 1] = 10**exponent * rng.choice([-1, 1, 7], is_outlier.sum())
    assert_array_equal(fit_outlier_fences(X * scale).flag_rows(X * scale), is_outlier)
    assert not fit_outlier_fences(X, exempt=np.arange(3) == 1).flag_rows(X).any()


@pytest.mark.parametrize(
    ("autocorrelation", "min_length", "max_length"),
    [(0, 1, 1), (0.9, 100, 700), (0.99, 1000, 2000)],
)
def test_block_length_increases_with_autocorrelation(rng, autocorrelation, min_length, max_length):
    X = rng.normal(size=(10_000, 4))
    X[:, 2] = lfilter([1], [1, -autocorrelation], X[:, 2])
    assert min_length <= estimate_block_length(X) <= max_length
    assert (
        min_length <= estimate_block_length(np.column_stack([np.arange(10_000), X])) <= max_length
    )


def test_block_length_is_one_for_sorted_or_grouped_rows(rng):
    X = rng.normal(size=(3000, 3))
    X[:, 1] = X[:, 0] ** 2
    X_sorted = X[np.argsort(-X[:, 0])]
    assert estimate_block_length(X_sorted) == 1
    assert estimate_block_length(np.column_stack([X_sorted[:, 0].round(1), X_sorted[:, 2]])) == 1
    assert estimate_block_length(np.sort(rng.lognormal(0, 3, (50, 1)), axis=0)) == 1
    assert estimate_block_length(np.indices((30, 30)).reshape(2, -1).T) == 1
    assert estimate_block_length(np.vstack([X_sorted, X[:2]])) == 1
    assert estimate_block_length(np.unique(X.round(1), axis=0)) == 1
    assert estimate_block_length(X[np.argsort(X[:, 0] + X[:, 2] + rng.normal(size=3000))]) == 1
    assert estimate_block_length(X + np.repeat(20 * rng.normal(size=(6, 3)), 500, axis=0)) == 1


def test_block_length_is_one_for_real_tables_sorted_by_any_column(data_directory, rng):
    for name in ("2_annthyroid", "30_satellite", "6_cardio"):
        with np.load(data_directory / "adbench" / f"{name}.npz") as arrays:
            X = rng.permutation(arrays["X"].astype(float))
        assert {estimate_block_length(X[np.argsort(key, kind="stable")]) for key in X.T[:6]} == {1}
