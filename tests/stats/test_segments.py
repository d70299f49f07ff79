"""Vectorized segment reductions and batched precision factors, against reference code."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly.stats.covariance import compute_precision_cholesky
from gpu_anomaly.stats.segments import RowSegments


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(0, 99))
def test_segment_reductions_match_per_segment_loop(labels, seed):
    rng = np.random.default_rng(seed)
    segments = RowSegments(np.array(labels), 7)
    rows = rng.normal(size=(len(labels), 3))
    permutation = segments.draw_derangement(rng)
    for label in set(labels):
        indices = np.flatnonzero(segments.labels == label)
        assert_allclose(segments.compute_means(rows)[label], rows[indices].mean(axis=0))
        assert_allclose(
            segments.compute_gram_matrices(rows)[label], rows[indices].T @ rows[indices]
        )
        assert segments.compute_medians(rows[:, 0])[label] == np.quantile(
            rows[indices, 0], 0.5, method="lower"
        )
        assert_array_equal(segments.ranks[indices], np.arange(len(indices)))
        assert_array_equal(np.sort(permutation[indices]), indices)
        assert len(indices) == 1 or (permutation[indices] != indices).all()


@given(st.integers(1, 40), st.sampled_from([1, 3, 200]))
def test_precision_cholesky_is_upper_triangular_factor_of_inverse(n_columns, n_matrices):
    rows = np.random.default_rng(n_columns).normal(size=(n_matrices, n_columns + 5, n_columns))
    covariances = rows.mT @ rows
    factors = compute_precision_cholesky(covariances)
    assert_array_equal(factors, np.triu(factors))
    assert_allclose(factors.mT @ factors, np.linalg.inv(covariances), atol=1e-9)
