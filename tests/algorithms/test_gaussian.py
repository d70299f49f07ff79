"""Batch, incremental, trimmed and low-rank fits of `GaussianDetector`."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf

from gpu_anomaly import GaussianDetector, load
from tests.helpers import ignore_small_sample_warnings, make_gaussian_rows

each_covariance_type = pytest.mark.parametrize("covariance", ["full", "diagonal"])


def compute_covariance(X, covariance):
    return np.cov(X.T, bias=True) if covariance == "full" else X.var(axis=0)


@each_covariance_type
def test_density_matches_scipy(xp, covariance):
    train, X = make_gaussian_rows(300, 5), make_gaussian_rows(50, 5, seed=1)
    model = GaussianDetector(covariance=covariance).fit(xp.put(train))
    assert_allclose(model.mean_, train.mean(axis=0))
    assert_allclose(model.covariance_, compute_covariance(train, covariance))
    expected = multivariate_normal(model.mean_, model.covariance_).logpdf(X)
    assert_allclose(xp.get(model.log_density(xp.put(X))), expected)
    assert model.log_epsilon_ == -model.threshold_


@each_covariance_type
def test_threshold_is_quantile_of_exact_leave_one_out_distances(covariance):
    X, squared_distances = make_gaussian_rows(120, 4), []
    for i, row in enumerate(X):
        other_rows = np.delete(X, i, axis=0)
        distribution = multivariate_normal(
            other_rows.mean(axis=0), compute_covariance(other_rows, covariance)
        )
        squared_distances.append(
            2 * (distribution.logpdf(distribution.mean) - distribution.logpdf(row))
        )
    model = GaussianDetector(covariance=covariance, false_alarm_rate=0.05).fit(X)
    score_at_mean = model.decision_function([model.mean_])[0]
    assert_allclose(2 * (model.left_out_scores(X) - score_at_mean), squared_distances)
    assert 2 * (model.threshold_ - score_at_mean) == pytest.approx(
        sorted(squared_distances)[115 - 1]
    )


@each_covariance_type
@pytest.mark.parametrize("rate", [0.01, 0.7])
def test_threshold_is_exact_for_table_larger_than_sample(xp, covariance, rate):
    X = (make_gaussian_rows(100_000) ** 3).astype("f4")
    model = GaussianDetector(covariance=covariance, false_alarm_rate=rate).fit(xp.put(X))
    rank = int(np.ceil(100_001 * (1 - rate)))
    assert model.threshold_ == pytest.approx(np.sort(model.left_out_scores(X))[rank - 1], 1e-9)


def test_explain_matches_conditional_residual_formula():
    train, X = make_gaussian_rows(300, 5) * [1, 10, 100, 1, 1], make_gaussian_rows(20, 5, seed=1)
    precision = np.linalg.inv(np.cov(train.T, bias=True))
    expected = ((X - train.mean(axis=0)) @ precision) ** 2 / np.diag(precision)
    assert_allclose(GaussianDetector().fit(train).explain(X), expected)


@ignore_small_sample_warnings
def test_shrinkage_matches_sklearn_ledoit_wolf(rng):
    X = make_gaussian_rows(20, 30) + rng.normal(size=(20, 1))
    with pytest.warns(UserWarning, match="Ledoit-Wolf"):
        model = GaussianDetector().fit(X)
    std = X.std(axis=0)
    assert_allclose(model.covariance_, ledoit_wolf(X / std)[0] * np.outer(std, std))
    assert_allclose(
        model.log_density(X), multivariate_normal(X.mean(0), model.covariance_).logpdf(X)
    )


def test_single_occurrence_indicators_do_not_inflate_threshold():
    X = np.hstack([make_gaussian_rows(150), np.eye(150, 5)])
    assert GaussianDetector().fit(X).predict([[30, 0, 0, 0, 0, 0, 0, 0]])[0] == 1


@each_covariance_type
@ignore_small_sample_warnings
def test_partial_fit_equals_fit_across_save_and_load(xp, covariance, tmp_path):
    X = make_gaussian_rows(1000) + 1e6
    model = GaussianDetector(covariance=covariance)
    for batch in np.split(X, [1, 2, 2, 40, 700]):
        model.partial_fit(xp.put(batch))
    batch_model = GaussianDetector(covariance=covariance).fit(X)
    assert model.threshold_ == pytest.approx(batch_model.threshold_)
    GaussianDetector(covariance=covariance).fit(X[:999]).calibrate(X).save(tmp_path / "model")
    resumed = load(tmp_path / "model").partial_fit(xp.put(X[999:]))
    assert resumed.threshold_ == pytest.approx(batch_model.threshold_, rel=0.01)
    assert resumed.threshold_source_ == "training"
    assert not hasattr(resumed, "calibration_scores_")
    for incremental_model in (model, resumed):
        assert_allclose(incremental_model.mean_, X.mean(axis=0), rtol=1e-14)
        assert_allclose(incremental_model.covariance_, compute_covariance(X, covariance), atol=1e-9)


def test_partial_fit_keeps_bounded_uniform_sample():
    model = GaussianDetector()
    for seed in range(12):  # the halves differ in variance, which exposes a biased sample
        model.partial_fit(make_gaussian_rows(50_000, seed=seed) * (3 if seed < 6 else 1))
    assert len(model._training_state.summary.sample.rows) == 2**15
    test_rows = np.vstack(
        [make_gaussian_rows(100_000, seed=20) * 3, make_gaussian_rows(100_000, seed=21)]
    )
    assert model.predict(test_rows).mean() == pytest.approx(0.01, abs=0.002)


def test_partial_fit_rejects_trim_and_changed_parameters_or_columns():
    with pytest.raises(ValueError, match="trim=0"):
        GaussianDetector(trim=0.1).partial_fit(make_gaussian_rows(300))
    with pytest.raises(ValueError, match="has changed"):
        GaussianDetector().fit(make_gaussian_rows(300)).set_params(
            covariance="diagonal"
        ).partial_fit(make_gaussian_rows(9))
    with pytest.raises(ValueError, match="expecting 3"):
        GaussianDetector().fit(make_gaussian_rows(300)).partial_fit(make_gaussian_rows(9, 2))


@each_covariance_type
@pytest.mark.parametrize("n_rows", [4000, 60_000])
def test_trim_is_robust_to_clustered_anomalies(xp, covariance, n_rows):
    X = make_gaussian_rows(n_rows)
    X[: n_rows // 5] = X[: n_rows // 5] / 10 + 8
    model = GaussianDetector(covariance=covariance, trim=0.25).fit(xp.put(X))
    assert_allclose(model.mean_, 0, atol=0.1)
    scores = model.decision_function(X)
    assert scores[: n_rows // 5].min() > scores[n_rows // 5 :].max()


def test_trim_preserves_covariance_of_clean_data():
    X = make_gaussian_rows(20_000)
    assert_allclose(GaussianDetector(trim=0.25).fit(X).covariance_, np.cov(X.T), atol=0.05)


@pytest.mark.parametrize("is_oblique", [False, True])
def test_trim_detects_anomalies_despite_mostly_zero_direction(rng, is_oblique):
    X = np.column_stack([make_gaussian_rows(2000), (rng.random(2000) < 0.1) * rng.random(2000)])
    X[:10, 0] += 25
    X[:, 3] += X[:, 2] * is_oblique  # the near-singular direction is then not axis-aligned
    assert GaussianDetector(trim=0.25).fit_predict(X)[:10].all()


def test_full_covariance_rejects_too_many_columns():
    with pytest.raises(ValueError, match=r"limited to 10,000 columns.*diagonal"):
        GaussianDetector().fit(np.zeros((2, 10_001)))


@pytest.mark.parametrize(("n_columns", "n_initial"), [(100, 200), (100, 250), (30, 35)])
def test_partial_fit_after_loading_small_model_keeps_false_alarm_rate(
    tmp_path, n_columns, n_initial
):
    X, path = make_gaussian_rows(4000, n_columns), tmp_path / "model"
    GaussianDetector(false_alarm_rate=0.03).fit(X[:n_initial]).save(path)
    load(path).partial_fit(X[n_initial:1000]).save(path)
    model = load(path).partial_fit(X[1000:])
    assert model.predict(make_gaussian_rows(20_000, n_columns, 1)).mean() == pytest.approx(
        0.03, abs=0.008
    )


@each_covariance_type
@pytest.mark.parametrize(("factor", "shift"), [(0.3, 0), (3, 0), (1, 4)])
def test_partial_fit_after_load_adapts_to_distribution_shift(tmp_path, covariance, factor, shift):
    def make_periods(seed):
        return make_gaussian_rows(10_000, seed=seed), make_gaussian_rows(
            10_000, seed=seed + 1
        ) * factor + shift

    first, second = make_periods(0)
    GaussianDetector(covariance=covariance).fit(first).save(tmp_path / "model")
    model = load(tmp_path / "model").partial_fit(second)
    min_rate = 0.007 if covariance == "full" else 0.002  # a diagonal model ignores correlations
    assert min_rate < model.predict(np.vstack(make_periods(2))).mean() < 0.014


@each_covariance_type
def test_extreme_outlier_in_sparse_column_does_not_mask_other_outliers(rng, covariance):
    X = make_gaussian_rows(3000)
    X[:, 0] = rng.exponential(10, 3000) * (rng.random(3000) < 0.4)
    X[:10, 0], X[10, 0] = 2000, 1e6
    assert GaussianDetector(covariance=covariance, trim=0.25).fit_predict(X)[:11].all()


@ignore_small_sample_warnings
def test_wide_model_matches_dense_formulas(xp, rng, tmp_path):
    X = make_gaussian_rows(70, 300) + rng.normal(size=(70, 4)) @ rng.normal(size=(4, 300))
    train, X = X[:60], X[60:]
    std = train.std(axis=0)
    covariance = ledoit_wolf(train / std)[0] * np.outer(std, std)
    distribution, precision = (
        multivariate_normal(train.mean(0), covariance),
        np.linalg.inv(covariance),
    )
    GaussianDetector().fit(train[:25]).save(tmp_path / "model")
    resumed = load(tmp_path / "model").partial_fit(train[25:])
    assert_allclose(np.diag(resumed.covariance_), std**2)
    model = GaussianDetector().partial_fit(xp.put(train[:25])).partial_fit(xp.put(train[25:]))
    assert_allclose(model.covariance_, covariance, atol=1e-12)
    assert_allclose(xp.get(model.log_density(xp.put(X))), distribution.logpdf(X))
    expected = ((X - distribution.mean) @ precision) ** 2 / np.diag(precision)
    assert_allclose(xp.get(model.explain(xp.put(X))), expected, atol=1e-9)
    incomplete = np.where(np.arange(300) < 5, np.nan, X)
    expected = (
        np.linalg.solve(covariance[5:, 5:], (X - distribution.mean)[:, 5:].T).T @ covariance[5:, :5]
    )
    assert_allclose(
        xp.get(model._scorer.impute(xp.put(incomplete))[0])[:, :5],
        distribution.mean[:5] + expected,
    )
    all_rows = np.vstack([train, new_rows := make_gaussian_rows(400, 300)])
    assert_allclose(
        model.partial_fit(new_rows).covariance_, compute_covariance(all_rows, "full"), atol=1e-12
    )


@pytest.mark.parametrize("trim", [0, 0.25])
@ignore_small_sample_warnings
def test_wide_table_uses_memory_proportional_to_input(rng, trim):
    X = rng.normal(size=(100, 5)) @ rng.normal(size=(5, 9000)) + rng.normal(size=(100, 9000))
    X[7] += rng.normal(0, 2, 9000)
    GaussianDetector(trim=trim).fit_predict(X[:, :300])  # warm up imports and kernels
    tracemalloc.start()
    try:
        assert np.flatnonzero(GaussianDetector(trim=trim).fit_predict(X)).tolist() == [7]
        assert tracemalloc.get_traced_memory()[1] < 16 * X.nbytes
    finally:
        tracemalloc.stop()
