"""Ranking of one unlabelled table by `SubsampleDetector`."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import hmean
from sklearn.metrics import roc_auc_score

from gpu_anomaly import TableDetector, load
from gpu_anomaly.algorithms.scoring import score_partition, score_partition_loo
from gpu_anomaly.detectors import SubsampleDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.utils import devices
from tests.helpers import ignore_small_sample_warnings, make_gaussian_rows


def fit_and_rank(X):
    model = SubsampleDetector().fit(X)
    return model, np.argsort(-model.left_out_scores(X))


@pytest.mark.parametrize("n_rows", [128, 1000])
def test_subsample_distances_match_brute_force(n_rows):
    X = make_gaussian_rows(n_rows) ** 3
    distance_scorer = SubsampleDetector().fit(X).model_.scorer.distance_scorer
    points, references = (
        np.arcsinh((rows - distance_scorer.shift) / distance_scorer.scale)
        for rows in (X, distance_scorer.rows)
    )
    nearest = np.array(
        [
            cdist(points, subsample).min(axis=1)
            for subsample in references[distance_scorer.subsample_indices.T]
        ]
    )
    assert_allclose(score_partition(distance_scorer, MatrixPartition(X)), nearest.mean(axis=0))
    assert_allclose(
        score_partition_loo(distance_scorer, MatrixPartition(X)),
        nearest.mean(axis=0, where=nearest > 0),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loaded_model_matches_reference_on_every_backend(xp, dtype, tmp_path):
    X = np.column_stack([make_gaussian_rows(400), np.full(400, 14.62)]).astype(dtype)
    X[:2, 1] = 30, 1e30
    model, reference = SubsampleDetector().fit(xp.put(X)), SubsampleDetector().fit(X.astype(float))
    model.save(tmp_path / "model")
    for method in ("decision_function", "left_out_scores", "explain"):
        actual = xp.get(getattr(load(tmp_path / "model"), method)(xp.put(X)))
        expected = getattr(reference, method)(X.astype(float))
        assert_allclose(actual[2:], expected[2:], rtol=1e-4, atol=1e-4)
    assert_array_equal(xp.get(model.explain(xp.put(X)))[:2].argmax(axis=1), 1)
    assert xp.get(model.fit_predict(xp.put(X)))[:2].all()


def test_ranking_is_independent_of_partitioning_and_units():
    da = pytest.importorskip("dask.array")
    X = np.round(make_gaussian_rows(40_000), 1)
    partitioned = SubsampleDetector().fit(da.from_array(X * [1e6, 1, 0.3], chunks=(17_000, 3)))
    actual = partitioned.left_out_scores(X[:2000] * [1e6, 1, 0.3])
    assert_allclose(actual, SubsampleDetector().fit(X).left_out_scores(X[:2000]), rtol=1e-6)


@pytest.mark.parametrize("cluster_size", [4, 11, 80])
def test_cluster_of_identical_anomalies_is_not_masked(cluster_size):
    X = make_gaussian_rows(1000) * [2, 0.1, 30] + [70, 4, 1200]
    X[:cluster_size] = [70, 50, 1200]
    model, order = fit_and_rank(X)
    assert set(order[:cluster_size]) == set(range(cluster_size))
    assert model.explain(X[:1]).argmax() == 1
    detector = SubsampleDetector(false_alarm_rate=max(cluster_size - 1, 10) / 1000)
    assert detector.fit_predict(X)[:cluster_size].all()


@settings(max_examples=10)
@given(st.integers(100, 600), st.integers(2, 100), st.integers(0, 2), st.booleans())
def test_more_extreme_row_ranks_higher(n_rows, exponent, column, is_sparse):
    X = make_gaussian_rows(n_rows, seed=n_rows)
    X[n_rows // 3 :, 0] *= not is_sparse
    X[0, column], X[1, column] = 10.0**exponent, 25
    assert_array_equal(fit_and_rank(X)[1][:2], [0, 1])


@ignore_small_sample_warnings
@pytest.mark.parametrize("n_rows", [60, 3000])
def test_violated_linear_relation_ranks_first_despite_typical_values(n_rows, rng):
    X = rng.normal(size=(n_rows, 5))
    X[0] = [0, 0, 0, 0.5, 0.5]
    X[1:, 0] = X[1:, 3] + X[1:, 4] + rng.normal(0, 0.02, n_rows - 1)
    model, order = fit_and_rank(X)
    assert order[0] == 0
    assert set(np.argsort(model.explain(X[:1])[0])[-3:]) == {0, 3, 4}
    expected = model.model_.scorer.compute_expected_values(X[:1] * [np.nan, 1, 1, 1, 1])
    assert expected[0, 0] == pytest.approx(1, abs=0.05)


def test_single_outlying_value_among_many_columns_ranks_first(rng):
    X = rng.normal(size=(3000, 40))
    X[range(10), range(10)] = 10
    model, order = fit_and_rank(X)
    assert set(order[:10]) == set(range(10))
    assert_array_equal(model.explain(X[:10]).argmax(axis=1), range(10))


@ignore_small_sample_warnings
@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (5, 2), (20, 50), (30, 9000)])
def test_tiny_and_wide_tables_give_finite_scores(shape, xp, rng, tmp_path):
    X = rng.normal(size=shape)
    SubsampleDetector().fit(X).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert np.isfinite(model.left_out_scores(X)).all()
    assert xp.get(model.predict(xp.put(X + 1e3, np.float32))).all()


def test_non_finite_error_names_row_and_column():
    X = make_gaussian_rows(200)
    model = SubsampleDetector().fit(X)
    X[7, 2] = np.nan
    for method in (model.fit, model.predict, model.explain):
        with pytest.raises(ValueError, match="row 7, column 2"):
            method(X)


@ignore_small_sample_warnings
def test_reason_reports_expected_value_from_linear_relation(rng):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(rng.normal([20, 30], 1, (60, 2)), columns=["left", "right"])
    frame["draw"] = (frame.left + frame.right) / 10
    frame.loc[59] = [21, 31, 4.9]
    (reason,) = TableDetector(SubsampleDetector()).fit(frame).reasons(frame[59:])
    assert "draw = 4.9 (expected about 5.2)" in reason


@ignore_small_sample_warnings
@given(st.integers(1, 90), st.integers(1, 19), st.integers(0, 300))
def test_fused_and_portable_kernels_agree(n_rows, n_columns, exponent):
    train = np.round(make_gaussian_rows(10 * n_columns + 7, n_columns, seed=n_rows), 2)
    train[:, -1] *= (np.arange(len(train)) % 5 == 0) | (n_columns < 3)
    X = np.vstack([train, make_gaussian_rows(n_rows, n_columns)])[-n_rows - 3 :]
    X[-1, 0] = -(10.0**exponent)
    model = SubsampleDetector().fit(train)
    with mock.patch.dict(os.environ, GPU_ANOMALY_KERNELS="portable"):
        expected = model.left_out_scores(X)
    assert_allclose(model.left_out_scores(X), expected, rtol=1e-7)


def test_score_matches_documented_formula(rng):
    X = make_gaussian_rows(3000, 5)
    X[:20, 0] += rng.uniform(1, 8, 20)
    scorer = SubsampleDetector().fit(X).model_.scorer
    mixture, densities = scorer.mixture, scorer.densities

    def compute_surprisal(values, tail):
        return -np.log(0.05) * (np.maximum(values, 0) / tail[0]) ** tail[1]

    def compute_scores(sub_scorer):
        return score_partition(sub_scorer, MatrixPartition(X))

    row_surprisals = [
        compute_surprisal(compute_scores(scorer.distance_scorer), scorer.distance_tail),
        compute_surprisal(
            compute_scores(densities.gaussian) - densities.gaussian.offset, densities.gaussian_tail
        ),
        compute_surprisal(compute_scores(mixture) - mixture.offsets.min(), densities.mixture_tail),
    ]
    components = mixture.predict_components(X)
    precisions = (mixture.whitenings.mT @ mixture.whitenings)[components]
    gradients = np.einsum("nij,nj->ni", precisions, (X - mixture.means[components]) / mixture.scale)
    squares = gradients**2 / np.einsum("nii->ni", precisions)
    residual_surprisal = (
        compute_surprisal(squares, scorer.residual_tails).max(axis=1) - 4 - np.log(5)
    )
    expected = np.sqrt(2 * np.maximum(hmean(np.add(row_surprisals, 1)) - 1, residual_surprisal))
    assert_allclose(compute_scores(scorer), expected, rtol=1e-8)


def test_densities_detect_deviations_in_low_variance_directions(rng):
    mixing = np.linalg.qr(rng.normal(size=(30, 30))).Q
    X = rng.normal(size=(3000, 30)) * np.repeat([1, 0.05], [10, 20])
    X[:15, 10:] *= 2.2
    scorer = SubsampleDetector().fit(X @ mixing).model_.scorer
    auc_with_densities, auc_without_densities = (
        roc_auc_score(
            np.arange(3000) < 15, score_partition_loo(variant, MatrixPartition(X @ mixing))
        )
        for variant in (scorer, replace(scorer, densities=None))
    )
    assert auc_with_densities > max(0.97, auc_without_densities + 0.03)


def test_gpu_ranking_copies_no_rows_to_host(emulator):
    X = make_gaussian_rows(400)
    model, rows = SubsampleDetector().fit(X), devices.get_gpu().put(X, np.float32)
    with mock.patch.object(emulator, "asnumpy", wraps=emulator.asnumpy) as download:
        results = model.decision_function(rows), model.explain(rows)
    assert {call.args[0].size for call in download.call_args_list} == {
        1
    }  # only a kernel's error flag
    assert all(result.dtype == rows.dtype for result in results)
