"""Property-based tests, with a derandomized Hypothesis profile."""

from itertools import combinations
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import f1_score

from gpu_anomaly import GaussianDetector, VorNSA
from gpu_anomaly.calibration import thresholds
from gpu_anomaly.kernels.numba import spheres
from tests.helpers import (
    assert_same_labels,
    compute_reference_margins,
    make_gaussian_rows,
    make_labelled_rows,
    parametrize_sphere_detectors,
)

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeds = st.integers(0, 2**32 - 1)
limit_examples = hypothesis.settings(max_examples=6)


@st.composite
def draw_unit_cube_points(draw, max_rows):
    """Draw points in the unit cube, in 1 to 4 dimensions.

    Some examples are rounded to a coarse lattice, which produces cospherical points, duplicates
    and points on the faces of the cube.
    """
    shape = draw(st.integers(1, max_rows)), draw(st.integers(1, 4))
    points = np.random.default_rng(draw(seeds)).random(shape)
    lattice_steps = draw(st.sampled_from([0, 0, 2, 5]))
    return np.round(points * lattice_steps) / lattice_steps if lattice_steps else points


def enumerate_voronoi_vertices(points):
    """Return the vertices of the Voronoi diagram clipped to the unit cube, by brute force.

    Solves every combination of d + 1 constraints, each of which is either equidistance to a site
    or membership of a face of the cube.
    """
    points = np.unique(points, axis=0)
    n, d = points.shape
    site_planes = np.column_stack([2 * points, -np.ones(n), (points**2).sum(axis=1)])
    faces = np.column_stack([np.tile(np.eye(d), (2, 1)), np.zeros(2 * d), np.repeat([0, 1], d)])
    systems = np.vstack([site_planes, faces])[list(combinations(range(n + 2 * d), d + 1))]
    systems = systems[np.abs(np.linalg.det(systems[..., :-1])) > 1e-9]
    solutions = np.linalg.solve(systems[..., :-1], systems[..., -1:])[..., 0]
    candidates, heights = solutions[:, :d], solutions[:, d]
    envelope = (candidates @ site_planes[:, :d].T - site_planes[:, -1]).max(axis=1)
    has_no_nearer_site = heights >= envelope - 1e-9
    is_in_cube = ((candidates > -1e-9) & (candidates < 1 + 1e-9)).all(axis=1)
    return candidates[has_no_nearer_site & is_in_cube]


@hypothesis.settings(max_examples=150)
@given(draw_unit_cube_points(12))
def test_centers_equal_clipped_voronoi_vertices(points):
    model = VorNSA(self_radius=0.01, min_radius=0, bounds=(0, 1)).fit(points)
    expected = enumerate_voronoi_vertices(points)
    clearance = cdist(expected, points).min(axis=1)
    distances = cdist(model.centers_, expected)
    assert distances.min(axis=0)[clearance > 0.0101].max() < 1e-6, "a vertex is missing"
    assert distances.min(axis=1).max() < 1e-6, "a center is not a vertex"
    assert_allclose(model.radii_, cdist(model.centers_, points).min(axis=1) - 0.01)


@parametrize_sphere_detectors
@given(
    points=draw_unit_cube_points(150),
    self_radius=st.sampled_from(["auto", 0, 0.05]),
    has_bounds=st.booleans(),
)
def test_no_training_row_is_inside_a_sphere(make, points, self_radius, has_bounds):
    model = make(self_radius=self_radius, bounds=(0, 1) if has_bounds else None).fit(points)
    assert not model.predict(points).any()
    if has_bounds:
        assert not model.predict(points.astype("f4")).any()
    if len(model.radii_):
        assert compute_reference_margins(model, points).max() < 0


@given(draw_unit_cube_points(60), st.floats(-0.3, 0.6), seeds, st.sampled_from(["f4", "f8"]))
def test_grid_index_matches_brute_force_at_any_threshold(points, threshold, seed, dtype):
    model = VorNSA(self_radius=0.02, bounds=(0, 1)).fit(points)
    X = np.random.default_rng(seed).random((3000, points.shape[1])).astype(dtype)
    X[:200] = np.round(X[:200] * 16) / 16  # Rows on the boundaries of grid cells.
    model.threshold_ = np.float64(threshold)
    scores = []
    for grid_min_rows in (np.inf, 0):
        with mock.patch.object(spheres, "GRID_MIN_ROWS", grid_min_rows):
            scores.append(model.decision_function(X))
            assert_array_equal(model.predict(X), scores[-1] > model.threshold_)
    assert_array_equal(*scores)
    assert_allclose(scores[0], compute_reference_margins(model, X), atol=1e-6)


@limit_examples
@given(
    seed=seeds,
    exponents=st.lists(st.integers(-12, 12), min_size=3, max_size=3),
    shift=st.floats(-1e3, 1e3),
)
def test_labels_are_invariant_to_scale_shift_and_row_order(make, seed, exponents, shift):
    X_train = make_gaussian_rows(150, seed=seed)
    X = make_labelled_rows(200)[0]
    scales = 10.0 ** np.array(exponents)
    model = make().fit(X_train)
    X_shuffled = np.random.default_rng(seed).permutation(X_train)
    labels = make().fit((X_shuffled + shift) * scales).predict((X + shift) * scales)
    assert_same_labels(model, labels, model.decision_function(X))


@limit_examples
@given(seed=seeds, budget_bytes=st.integers(1, 20_000))
def test_scores_are_invariant_to_batch_size_and_backend(make, xp, seed, budget_bytes):
    model = make().fit(make_gaussian_rows(100, 2, seed))
    X = make_labelled_rows(300, 2)[0]
    expected = model.decision_function(X)
    if xp.name != "numpy":
        budget_bytes += 300_000
    with mock.patch.object(type(xp.device), "memory_budget", budget_bytes):
        assert_allclose(xp.get(model.decision_function(xp.put(X))), expected, atol=1e-10)


@given(st.lists(st.integers(1, 200), max_size=6), seeds)
def test_partial_fit_covariance_is_invariant_to_batching(split_indices, seed):
    X = make_gaussian_rows(200, seed=seed) + 1e5
    model = GaussianDetector()
    for batch in np.split(X, sorted(split_indices)):
        model.partial_fit(batch)
    assert_allclose(model.covariance_, np.cov(X.T, bias=True), atol=1e-9)


@hypothesis.settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from([-1, 0, 1, 1 + 1e-9, 7, np.inf]), st.booleans())))
def test_f1_threshold_is_optimal(score_label_pairs):
    scores, labels = np.array([*score_label_pairs, (0, True), (1, False)], float).T
    threshold = thresholds.find_best_f1_threshold(scores, labels == 1)
    max_f1 = max(f1_score(labels, scores >= value) for value in np.unique(scores))
    assert f1_score(labels, scores > threshold) == pytest.approx(max_f1)


@hypothesis.settings(max_examples=200)
@given(st.floats(-1e300, 1e300), st.floats(width=32, allow_nan=False))
def test_rounding_threshold_to_float32_preserves_labels(threshold, score):
    rounded = thresholds.round_threshold_down(threshold, np.float32)
    with np.errstate(over="ignore"):
        nearest_float32 = float(np.float32(threshold))
    for value in (score, nearest_float32):
        assert (value > rounded) == (value > threshold)
