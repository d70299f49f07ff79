"""Tests of MixtureDetector beyond the shared detector contract."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from gpu_anomaly import MixtureDetector, load
from gpu_anomaly.algorithms.mixture.fitting import fit_mixture
from gpu_anomaly.execution.dataset import ColumnInfo, build_array_dataset
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from tests.helpers import ignore_small_sample_warnings, make_gaussian_rows


def make_ring_rows(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, n_rows)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.03, (n_rows, 2))


def compute_component_log_densities(model, X):
    components = zip(model.weights_, model.means_, model.covariances_, strict=True)
    return np.array(
        [
            np.log(weight) + multivariate_normal(mean, covariance).logpdf(X)
            for weight, mean, covariance in components
        ]
    )


def test_scores_and_explanations_match_component_densities(xp):
    model, X = (
        MixtureDetector(5).fit(make_gaussian_rows(500) ** 3),
        2 * make_gaussian_rows(40, seed=1),
    )
    log_densities = compute_component_log_densities(model, X)
    assert_allclose(xp.get(model.decision_function(xp.put(X))), -logsumexp(log_densities, axis=0))
    attributions, grid = xp.get(model.explain(xp.put(X))), np.sinh(np.linspace(-7, 7, 20_000))
    for row, column in np.ndindex(6, 3):
        perturbed = np.where(np.arange(3) == column, grid[:, None], X[row])
        reduction = (
            compute_component_log_densities(model, perturbed).max() - log_densities[:, row].max()
        )
        assert attributions[row, column] == pytest.approx(2 * reduction, abs=0.01)


def test_fit_recovers_generating_components():
    first, second = (
        make_gaussian_rows(30_000),
        make_gaussian_rows(10_000, seed=1) * [1, 2, 0.5] + 12,
    )
    model = MixtureDetector(2).fit(np.vstack([first, second]))  # More rows than the sample size.
    order = np.argsort(model.means_[:, 0])
    assert_allclose(model.weights_[order], [0.75, 0.25])
    assert_allclose(model.means_[order], [first.mean(axis=0), second.mean(axis=0)])
    assert_allclose(model.covariances_[order], [np.cov(first.T), np.cov(second.T)], atol=0.04)


def test_ring_is_modeled_and_missing_values_are_imputed_on_it():
    model = MixtureDetector().fit(make_ring_rows(3000))
    assert_array_equal(model.predict([[0, 0], [0.5, 0.5], [0.6, 0.8]]), [1, 1, 0])
    imputed, _ = model.model_.scorer.impute(np.array([[0.6, np.nan], [np.nan, 0.0]]))
    assert_allclose(np.abs(imputed), [[0.6, 0.8], [1, 0]], atol=0.05)


@pytest.mark.parametrize("is_autocorrelated", [False, True])
def test_model_is_invariant_to_partitioning(is_autocorrelated, rng):
    da = pytest.importorskip("dask.array")
    # Rounding produces many ties.
    X = np.round(lfilter([1], [1, -0.99 * is_autocorrelated], make_gaussian_rows(40_000), axis=0))
    y = rng.random(len(X)) < 0.02
    in_memory = MixtureDetector(8).fit(X[~y])
    rows = da.from_array(X * [1e6, 1, 0.3], chunks=((7, 0, 19_993, 20_000), 3))
    partitioned = MixtureDetector(8).fit(rows, y)
    assert_array_equal(partitioned.weights_, in_memory.weights_)
    assert_allclose(partitioned.means_, in_memory.means_ * [1e6, 1, 0.3], atol=1e-9)
    assert partitioned.threshold_ == pytest.approx(in_memory.threshold_ + np.log(0.3e6), abs=1e-3)


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_copies"), [(3000, 3, 1), (1000, 60, 1), (1500, 3, 4)]
)
def test_false_alarm_rate_is_calibrated(n_rows, n_columns, n_copies, rng):
    model = MixtureDetector().fit(
        rng.permutation(np.repeat(make_gaussian_rows(n_rows, n_columns), n_copies, axis=0))
    )
    assert 0.002 < model.predict(make_gaussian_rows(10_000, n_columns, seed=1)).mean() < 0.02


def test_false_alarm_rate_is_bounded_on_autocorrelated_rows(rng):
    X = lfilter([1], [1, -0.99], rng.normal(size=(40_000, 6)), axis=0)
    assert MixtureDetector().fit(X[:10_000]).predict(X[10_000:]).mean() < 0.03


def test_sum_violation_far_below_ridge_is_flagged():
    train, X = (
        np.column_stack([rows, rows.sum(axis=1)])
        for rows in (make_ring_rows(2000), make_ring_rows(500, seed=1))
    )
    model = MixtureDetector().fit(train)
    assert model.predict(X).mean() < 0.03
    assert model.predict(X + np.array([0, 0, 1e-3])).all()


@pytest.mark.filterwarnings("ignore:.*extreme outliers")
def test_model_with_sum_of_skewed_columns_is_scale_invariant(rng):
    summands = rng.normal(size=(1500, 5))
    summands[:, 3:] = np.exp(4 * summands[:, 3:])
    X = np.column_stack([summands, summands.sum(axis=1)])
    model, rescaled = MixtureDetector().fit(X), MixtureDetector().fit(X * 0.3)
    assert_array_equal(model.weights_, rescaled.weights_)
    scores = rescaled.decision_function(X * 0.3) - 6 * np.log(0.3)
    assert_allclose(scores, model.decision_function(X), atol=0.02, rtol=1e-3)


def test_extreme_outliers_are_excluded_from_fit():
    train = make_gaussian_rows(40_000)
    train[::700, 1] = 9999
    with pytest.warns(UserWarning, match="extreme outliers in column 1"):
        model = MixtureDetector(4).fit(train)
    assert_allclose(model.weights_ @ model.means_, np.delete(train, np.s_[::700], 0).mean(axis=0))
    assert model.predict([[0, 9999, 0], [0, 10, 0]]).all()


def test_left_out_scores_approximate_refit_scores(xp):
    X = make_gaussian_rows(120, 5)
    model = MixtureDetector(1).fit(X)
    top_indices = np.argsort(model.decision_function(X))[-5:]
    refits = [
        MixtureDetector(1).fit(np.delete(X, i, 0)).decision_function(X[[i]]) for i in top_indices
    ]
    in_sample = model.decision_function(X[top_indices])
    increases = xp.get(model.left_out_scores(xp.put(X[top_indices]))) - in_sample
    assert_allclose(increases, np.ravel(refits) - in_sample, rtol=0.2)


def test_indicator_violations_get_high_but_bounded_scores(rng):
    def encode_rows(city, country, unseen=0):
        numbers = rng.normal(size=(len(city), 2))
        return np.column_stack([numbers, np.eye(8)[city], np.eye(4)[country], 0 * city + unseen])

    city = rng.integers(8, size=2000)
    dataset = build_array_dataset(
        encode_rows(city, city // 2), ColumnInfo(15, prescaled_mask=np.arange(15) >= 2)
    )
    result = fit_mixture(
        dataset, OrdinalMatrix.from_numeric_columns(dataset.columns), None, 0.01, 0
    )
    threshold, scores = np.quantile(result.scores, 0.99), np.empty(len(city))
    for anomalies in (
        encode_rows(city, (city // 2 + 1) % 4),
        encode_rows(city, city // 2, unseen=1),
    ):
        result.scorer.compute_scores(anomalies, scores)
        assert threshold < scores.min() < scores.max() < threshold + 1000


def test_n_components_is_validated_and_capped_by_row_count():
    for n_components in (0, 2.5, "Auto", None, 10**6):
        with pytest.raises(ValueError, match=r"^n_components must"):
            MixtureDetector(n_components).fit(make_gaussian_rows(300))
    with pytest.raises(ValueError, match="at most 16 for 1,000 columns"):
        MixtureDetector(17).fit(np.zeros((2, 1000)))
    assert MixtureDetector(1000).fit(make_gaussian_rows(200)).weights_.min() >= 4 / 200


@ignore_small_sample_warnings
@pytest.mark.parametrize("n_columns", [600, 9000])
def test_wide_data_falls_back_to_single_gaussian(n_columns, rng, tmp_path):
    X = rng.normal(size=(40, n_columns))
    MixtureDetector().fit(X).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 4 * X.nbytes
    assert_allclose(model.weights_ @ model.means_, X.mean(axis=0))
    assert_array_equal(model.predict(rng.normal(size=(2, n_columns)) * [[0.5], [2]]), [0, 1])


@pytest.mark.parametrize(("cluster_size", "jitter"), [(11, 0), (4, 0.01)])
def test_small_outlier_cluster_is_flagged_by_fit_predict(cluster_size, jitter, rng):
    X = rng.normal(size=(1000, 3))
    X[:cluster_size] = jitter * X[:cluster_size] + [0, 15, 0]
    assert MixtureDetector().fit_predict(X)[:cluster_size].all()
