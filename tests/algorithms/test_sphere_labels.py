"""CPU fast paths for sphere labels: the per-threshold label grid, and the sphere cover."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpu_anomaly import VorNSA
from gpu_anomaly.kernels.numba import label_grid, spheres

DISTRIBUTIONS = {
    "uniform": lambda rng, size: rng.random(size),
    "lognormal": lambda rng, size: rng.lognormal(0, 2, size),
    "negative lognormal": lambda rng, size: -rng.lognormal(0, 1, size),
    "student t": lambda rng, size: rng.standard_t(2, size),
    "sparse poisson": lambda rng, size: rng.poisson(0.2, size).astype(float),
}


def make_edge_case_rows(model, distribution, random, threshold):
    """Return in-distribution rows, rows on sphere surfaces, and rows in and around the box."""
    indices = random.integers(len(model.radii_), size=200)
    offsets = random.normal(size=model.centers_[indices].shape)
    offsets *= ((model.radii_[indices] - threshold) / np.linalg.norm(offsets, axis=1))[:, None]
    scaled = np.vstack(
        [model.centers_[indices] + offsets, random.uniform(-0.3, 1.3, offsets.shape)]
    )
    return np.vstack(
        [DISTRIBUTIONS[distribution](random, offsets.shape), model.shift_ + model.scale_ * scaled]
    )


@pytest.mark.filterwarnings("ignore:.*spans beyond")
@settings(max_examples=40)
@given(
    st.sampled_from(list(DISTRIBUTIONS)),
    st.integers(1, 5),
    st.sampled_from([0, 0, -0.01, 0.004, 0.2]),
    st.sampled_from(["f4", "f8"]),
    st.integers(0, 99),
)
def test_labels_match_portable_scores_exactly(distribution, n_columns, threshold, dtype, seed):
    random = np.random.default_rng(seed)
    model = VorNSA(self_radius=0.005, max_sites=12).fit(
        DISTRIBUTIONS[distribution](random, (60, n_columns))
    )
    model.threshold_ = threshold
    X = make_edge_case_rows(model, distribution, random, threshold).astype(dtype)
    with mock.patch.dict("os.environ", GPU_ANOMALY_KERNELS="portable"):
        scores = model.decision_function(X)
    assert_array_equal(model.decision_function(X), scores)
    for grid_min_rows in (np.inf, 0):
        with mock.patch.multiple(spheres, GRID_MIN_ROWS=grid_min_rows, is_bulk_job=bool):
            assert_array_equal(model.predict(X), scores > model.threshold_)
    kernel = model._scorer.get_kernel(X)
    assert (kernel.label_state.lookup is not None, "_cover" in vars(kernel)) == (
        n_columns <= 4,
        n_columns >= 4,
    )


def test_label_grid_is_rebuilt_when_threshold_changes(monkeypatch, rng):
    monkeypatch.setattr(spheres, "GRID_MIN_ROWS", 0)
    model, X = VorNSA().fit(rng.normal(size=(100, 2))), rng.normal(size=(500, 2)) * 2
    for model.threshold_ in (0, np.inf, 0.05, -np.inf, -0.05):
        assert_array_equal(model.predict(X), model.decision_function(X) > model.threshold_)


@pytest.mark.filterwarnings("ignore:.*spans beyond")
def test_skewed_rows_mostly_fall_in_cells_with_precomputed_normal_label(rng):
    spec = VorNSA().fit(rng.lognormal(0, 2, (2000, 3)))._scorer._build_spec()
    grid = label_grid.build_label_grid(spec, 0.0)
    assert (
        grid.states[label_grid.find_label_cells(grid, spec.sample_points)]
        == label_grid.CELL_UNCOVERED
    ).mean() > 0.9
