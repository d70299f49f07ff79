"""Every backend of every kernel, against a float64 reference, at unaligned batch sizes."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA
from gpu_anomaly.baselines import RNSA
from gpu_anomaly.kernels import dispatch
from gpu_anomaly.kernels.numba import neighbors, scan, spheres, tree
from gpu_anomaly.kernels.specs import NeighborsSpec, Scaling
from gpu_anomaly.stats.moments import compute_batch_moments
from tests.helpers import (
    compute_reference_knn_scores,
    compute_reference_margins,
    ignore_small_sample_warnings,
    make_gaussian_rows,
    parametrize_backends_with_emulator,
)

BATCH_SIZES = (1, 31, 33, 128, 129, 300)
TOLERANCES = {"f4": 2e-5, "f8": 1e-11}


def assert_matches_reference(model, xp, X, compute_reference, dtype):
    """Check scores, labels, overflow handling and the error for NaN."""
    X = X.astype(dtype)
    expected = compute_reference(X.astype(float))
    model.threshold_ = np.median(expected) + 1e-3
    for n in BATCH_SIZES:
        scores = xp.get(model.decision_function(xp.put(X[:n])))
        assert_allclose(scores, expected[:n], rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
        assert_array_equal(xp.get(model.predict(xp.put(X[:n]))), scores > model.threshold_)
    X[7] = np.finfo(dtype).max * (-1) ** np.arange(X.shape[1])
    assert xp.get(model.decision_function(xp.put(X)))[7] > 1e30
    for row in (40, -1):
        invalid = X.copy()
        invalid[row, -1] = np.nan
        for method in (model.predict, model.decision_function):
            with pytest.raises(ValueError, match=f"row {row % len(X)}, column {X.shape[1] - 1}"):
                method(xp.put(invalid))


@parametrize_backends_with_emulator
@pytest.mark.parametrize(
    ("covariance", "d", "dtype"),
    [
        ("full", 1, "f8"),
        ("full", 3, "f4"),
        ("full", 18, "f4"),
        ("full", 32, "f8"),
        ("full", 45, "f4"),
        ("full", 130, "f8"),
        ("diagonal", 3, "f4"),
        ("diagonal", 32, "f8"),
        ("diagonal", 70, "f4"),
    ],
)
def test_whitening_matches_gaussian_log_density(xp, covariance, d, dtype):
    train = make_gaussian_rows(300, d) + 100
    model = GaussianDetector(covariance=covariance).fit(train)
    matrix = np.cov(train.T, bias=True) if covariance == "full" else train.var(axis=0)
    distribution = multivariate_normal(train.mean(axis=0), matrix)
    assert_matches_reference(
        model, xp, make_gaussian_rows(300, d, 1) + 100, lambda X: -distribution.logpdf(X), dtype
    )


@parametrize_backends_with_emulator
@pytest.mark.parametrize("use_grid", [False, True])
@pytest.mark.parametrize(("d", "dtype"), [(1, "f8"), (2, "f4"), (3, "f4"), (4, "f8"), (6, "f4")])
def test_sphere_margins_match_brute_force(xp, monkeypatch, rng, use_grid, d, dtype):
    monkeypatch.setattr(spheres, "GRID_MIN_ROWS", 0 if use_grid else np.inf)
    train = rng.uniform(0.2, 0.8, ({4: 200, 6: 12}.get(d, 40), d))
    model = VorNSA(self_radius=0.003, bounds=(0, 1)).fit(train)

    def compute_reference(X):
        projected = np.clip(X, 0, 1)
        box_distances = np.abs(X - projected).sum(axis=1)
        margins = compute_reference_margins(model, projected)
        return np.where(box_distances > 0, np.maximum(margins, 0) + box_distances, margins)

    X = rng.uniform(-0.03, 1.03, (300, d))
    X[10:20] = rng.integers(0, 2, (10, d))
    assert_matches_reference(model, xp, X, compute_reference, dtype)
    if xp.name == "numpy":
        assert uses_grid_lookup(model, X.astype(dtype)) == (use_grid and d <= 4)


@parametrize_backends_with_emulator
@pytest.mark.parametrize(("d", "dtype"), [(5, "f8"), (40, "f4")])
def test_high_dimensional_spheres_with_constant_column(xp, rng, d, dtype):
    train, X = (np.insert(rng.uniform(0.2, 0.8, (n, d)), 2, 7, axis=1) for n in (50, 300))
    model = RNSA(max_spheres=77, self_radius=0.01).fit(np.vstack([train, X]))
    assert_matches_reference(model, xp, X, lambda X: compute_reference_margins(model, X), dtype)


def uses_grid_lookup(model, X):
    return vars(model._scorer.get_kernel(X)).get("_lookup") is not None


def test_grid_with_overfull_cells_is_not_used(monkeypatch, rng):
    monkeypatch.setattr(spheres, "GRID_MIN_ROWS", 0)
    train, X = (0.5 + rng.random((n, 3)) / 300 for n in (1000, 200))
    model = VorNSA(self_radius=1e-5, bounds=(0, 1)).fit(train)
    assert_allclose(model.decision_function(X), compute_reference_margins(model, X), atol=1e-12)
    assert not uses_grid_lookup(model, X)


@parametrize_backends_with_emulator
def test_sphere_grid_with_constant_column(xp, monkeypatch):
    monkeypatch.setattr(spheres, "GRID_MIN_ROWS", 0)
    train, X = (
        np.insert(make_gaussian_rows(300, 2, seed) / (1 + seed), 1, 7, axis=1) for seed in (0, 1)
    )
    model = VorNSA().fit(train)
    assert_matches_reference(model, xp, X, lambda X: compute_reference_margins(model, X), "f4")


@parametrize_backends_with_emulator
@pytest.mark.parametrize(
    ("n", "d", "k", "dtype"),
    [
        (5, 2, 5, "f8"),
        (9000, 2, 3, "f4"),
        (1100, 32, 1, "f8"),
        (333, 45, 3, "f4"),
        (2100, 3, 40, "f4"),
        (333, 70, 3, "f4"),
        (70, 33, 70, "f8"),
    ],
)
@ignore_small_sample_warnings
def test_neighbor_distances_match_brute_force(xp, n, d, k, dtype):
    train = make_gaussian_rows(n, d) + 100
    model = NearestSelf(n_neighbors=k).fit(train)
    assert_matches_reference(
        model,
        xp,
        make_gaussian_rows(300, d, 1) + 100,
        lambda X: compute_reference_knn_scores(train, X, k),
        dtype,
    )


@parametrize_backends_with_emulator
@pytest.mark.parametrize(("d", "k"), [(45, 3), (70, 3), (3, 40)])
def test_neighbors_are_exact_in_tight_distant_clusters(xp, rng, d, k):
    """On these data, float32 distances from the dot-product expansion have no correct digit."""
    train, X = (np.sign(rng.normal(size=(n, 1))) + rng.normal(size=(n, d)) / 1e4 for n in (400, 50))
    X = X.astype("f4")
    scores = xp.get(NearestSelf(n_neighbors=k).fit(train).decision_function(xp.put(X)))
    assert_allclose(scores, compute_reference_knn_scores(train, X.astype(float), k), rtol=1e-3)


@parametrize_backends_with_emulator
@pytest.mark.parametrize("k", [3, 1001])
def test_high_dimensional_neighbors_with_ties_across_tiles(xp, monkeypatch, rng, k):
    sites, rows = (rng.integers(0, 2, (n, 70)).astype("f4") for n in (1100, 9))
    sites[500:900] = rows[0]
    if xp.name in ("emulator", "cupy"):
        monkeypatch.setattr(xp.device, "memory_budget", 4 * 549 * 4)
        # This gives two full tiles of sites, and a last tile of 2.
        monkeypatch.setattr("gpu_anomaly.kernels.cuda.neighbors._SITES_IN_PRODUCT", 549)
    unscaled = Scaling(np.zeros(70), np.ones(70), np.zeros(70, bool))
    spec = NeighborsSpec(unscaled, sites.astype(float))
    kernel = dispatch.get_kernel(NeighborsSpec, xp.device, np.float32, lambda: spec)
    distances, indices = map(xp.get, kernel.query(xp.put(rows), k))
    expected = cdist(rows, sites)
    assert_allclose(distances, np.sort(expected)[:, :k], 1e-6)
    assert_allclose(distances, np.take_along_axis(expected, indices, 1), 1e-6)
    assert all(len(set(row_indices)) == k for row_indices in indices)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 16, 17, 33, 513, 5000])
def test_tree_and_scan_are_bit_identical(rng, dtype, n):
    points = np.round(make_gaussian_rows(n, 3), 1)
    radii = rng.random(n)
    queries = make_gaussian_rows(131, 3, 1).astype(dtype)
    k = min(n, 5)
    expected = cdist(queries, points) - radii
    results = []
    for module, search in ((tree, tree.search_tree), (scan, scan.scan_points)):
        values = np.full((131, k), np.inf, dtype)
        indices = np.zeros((131, k), int)
        no_early_exit = [dtype(-np.inf)] * (module is tree)
        search(
            queries,
            tuple(module.build_search_data(points, radii, dtype)),
            values,
            indices,
            *no_early_exit,
        )
        assert_allclose(values, np.sort(expected)[:, :k], atol=1e-5)
        assert_allclose(values, np.take_along_axis(expected, indices, 1), atol=1e-5)
        results.append(values)
    assert_array_equal(*results)


@pytest.mark.parametrize(("d", "search"), [(2, tree.search_tree), (20, scan.scan_points)])
def test_tree_is_selected_only_if_it_prunes(d, search):
    points = make_gaussian_rows(5000, d)
    assert (
        neighbors.SphereSearchIndex(points, np.zeros(5000), points, 3, np.float32)._search is search
    )


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize(("n", "d"), [(1, 1), (65, 3), (200, 17), (300, 130)])
def test_moments_match_numpy(xp, n, d, full):
    X = (make_gaussian_rows(n, d) + 1e3).astype("f4")
    mean, scatter = map(xp.get, compute_batch_moments(xp.put(X), full))
    centered = X - X.mean(axis=0, dtype=float)
    assert_allclose(mean, X.mean(axis=0, dtype=float), rtol=1e-14)
    assert_allclose(
        scatter, centered.T @ centered if full else (centered**2).sum(axis=0), atol=1e-9
    )


def test_environment_variable_selects_backend(monkeypatch):
    model = GaussianDetector().fit(make_gaussian_rows(300))
    X = make_gaussian_rows(1)
    assert "numba" in type(model._scorer.get_kernel(X)).__module__
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")
    assert "array_api" in type(model._scorer.get_kernel(X)).__module__
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "fast")
    with pytest.raises(ValueError, match="GPU_ANOMALY_KERNELS"):
        model.predict(X)


@pytest.mark.parametrize("setting", ["fused", "portable"])
def test_full_distance_matrix_is_never_allocated(make, monkeypatch, setting):
    model = make().fit(make_gaussian_rows(1000))
    X = make_gaussian_rows(20_000, seed=1)
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", setting)
    monkeypatch.setattr("gpu_anomaly.execution.batching.get_thread_count", lambda: 1)
    model.decision_function(X[:1])
    tracemalloc.start()
    model.decision_function(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6  # 20,000 x 1,000 float64 would be 160 MB


def test_portable_kernels_fit_and_score_without_numba():
    code = (
        "import sys; sys.modules['numba'] = None\n"
        "from tests.helpers import DETECTORS, make_gaussian_rows\n"
        "for make in DETECTORS.values(): print(make().fit(make_gaussian_rows(200)).predict([[99, "
        "9, 9]])[0])"
    )
    environment = os.environ | {"GPU_ANOMALY_KERNELS": "portable"}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=root)
    assert set(output.split()) == {b"1"}


def test_moments_keep_precision_when_initial_mean_estimate_is_poor():
    X = make_gaussian_rows(64 * 1000, 2)
    X[::1000] += 1e6  # exactly the rows from which the mean is first estimated
    centered = (X - X.mean(axis=0, dtype=np.longdouble)).T
    assert_allclose(
        compute_batch_moments(X, True)[1],
        (centered @ centered.T).astype(float),
        rtol=5e-15,
    )
