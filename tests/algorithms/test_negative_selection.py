"""Sphere generation by VorNSA and its baselines."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpu_anomaly import VorNSA
from gpu_anomaly.algorithms.negative_selection import placement
from gpu_anomaly.baselines import BIORVNSA, RNSA, VDetector
from gpu_anomaly.stats.site_selection import downsample_by_voxel
from tests.helpers import make_gaussian_rows, parametrize_sphere_detectors, scale_rows


def test_single_site_gives_spheres_at_corners():
    model = VorNSA(self_radius=0.1, bounds=([0, 0], [10, 20])).fit([[5, 10]])
    assert_allclose(model.centers_, [[0, 0], [0, 1], [1, 0], [1, 1]], atol=1e-7)
    assert_allclose(model.radii_, np.sqrt(0.5) - 0.1)


def test_min_radius_drops_smaller_spheres(rng):
    X = rng.random((200, 2))
    all_radii, large_radii = (
        VorNSA(self_radius=0.01, min_radius=r).fit(X).radii_ for r in (0, 0.05)
    )
    assert_array_equal(large_radii, all_radii[all_radii >= 0.05])
    assert 0 < len(large_radii) < len(all_radii)


def test_auto_self_radius_is_quantile_of_neighbor_distances():
    X = np.vstack([make_gaussian_rows(300), *[make_gaussian_rows(20)] * 5])
    model = VorNSA(false_alarm_rate=0.05).fit(X)
    distances = np.sort(cdist(scale_rows(model, X), scale_rows(model, X)), axis=1)[:, 1]
    assert model.self_radius_ == pytest.approx(np.sort(distances)[381 - 1], rel=2e-5)
    assert model.radii_.min() >= model.self_radius_ / 4
    assert model.centers_.min() == pytest.approx(-model.self_radius_)


@pytest.mark.parametrize(("n_rows", "n_columns"), [(200_000, 1), (100_000, 3), (5000, 5), (300, 8)])
@pytest.mark.filterwarnings("ignore:In 8 columns")
def test_default_parameters_handle_unscaled_columns(n_rows, n_columns):
    units = 10.0 ** np.arange(n_columns)
    X = make_gaussian_rows(n_rows, n_columns) * units
    model = VorNSA().fit(X)
    assert len(model.sites_) <= placement.MAX_AUTO_SITES
    assert len(model.radii_) <= 1.5 * placement.MAX_AUTO_VERTICES
    assert not model.predict(X).any()
    assert model.predict(make_gaussian_rows(5000, n_columns, seed=1) * units).mean() < 0.02
    assert model.predict(np.diag(units) * 15).all()


def test_vornsa_warns_for_seven_columns():
    with pytest.warns(UserWarning, match="NearestSelf"):
        VorNSA(max_sites=10).fit(make_gaussian_rows(200, 7))


def test_column_limit_ignores_constant_columns():
    model = VorNSA().fit(np.hstack([make_gaussian_rows(200, 2), np.ones((200, 20))]))
    assert model.centers_.shape[1] == model.varying_.sum() == 2


def test_radii_use_all_rows_when_sites_are_downsampled():
    X = make_gaussian_rows(3000, 2)
    model = VorNSA(max_sites=40).fit(X)
    assert len(model.sites_) == 40
    nearest = cdist(model.centers_, scale_rows(model, X)).min(axis=1)
    assert_allclose(model.radii_, nearest - model.self_radius_)


@pytest.mark.slow
def test_max_sites_above_vertex_budget_raises(rng):
    with pytest.raises(ValueError, match="Voronoi vertices"), pytest.warns(UserWarning):
        VorNSA(max_sites=5000).fit(rng.random((5000, 8)))


def test_voxel_downsampling_keeps_sparse_regions(rng):
    points = np.vstack([rng.random((50_000, 2)) / 100, rng.random((20, 2))])
    indices = downsample_by_voxel(points, 1000)
    assert 250 < len(indices) <= 1000
    assert set(range(50_000, 50_020)) <= set(indices)


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("n_rows", [50, 2000])
def test_extreme_outlier_does_not_affect_scaling(n_rows):
    X = make_gaussian_rows(n_rows, 2)
    X[0, 1] = 1e9
    with pytest.warns(UserWarning, match="^1 of .* extreme outliers in column 1"):
        model = VorNSA().fit(X)
    assert_array_equal(model.predict([X[0], [0, 9], [0, 0]]), [1, 1, 0])


@parametrize_sphere_detectors
def test_bounds_allow_float32_rounding_and_reject_outside_values(make):
    X = np.array([[0, 0], [0.1, 0.1], [0.05, 0.1]])
    for dtype in ("f4", "f8"):  # float32 rounds 0.1 up, past the bound
        model = make(self_radius=0.05, bounds=(0, 0.1)).fit(X.astype(dtype))
        assert not model.predict(X.astype("f4")).any()
    scores = model.decision_function([[0.1 + 1e-9, 0.1], [0.2, 0.1], [5, 0.1]])
    assert 0 < scores[0] < scores[1] < scores[2]
    with pytest.raises(ValueError, match=r"0.1 in column 1 is outside bounds"):
        make(bounds=(0, [1, 0.09])).fit(X)


@parametrize_sphere_detectors
def test_explain_is_squared_offset_from_nearest_row(make):
    train, X = make_gaussian_rows(300), make_gaussian_rows(20, seed=1)
    model = make().fit(train)
    sites, points = scale_rows(model, train), scale_rows(model, X)
    assert_allclose(model.explain(X), (points - sites[cdist(points, sites).argmin(axis=1)]) ** 2)


@pytest.fixture
def training_cluster(rng):
    return rng.uniform(0.3, 0.6, (60, 2))


def test_rnsa_spheres_have_fixed_radius_and_avoid_self_region(training_cluster):
    model = RNSA(self_radius=0.05, bounds=(0, 1)).fit(training_cluster)
    assert_array_equal(model.radii_, np.full(3000, 0.1))
    assert 0.15 < cdist(model.centers_, training_cluster).min() < 0.152


def test_vdetector_matches_sequential_reference(training_cluster):
    model = VDetector(self_radius=0.05, bounds=(0, 1), random_state=3).fit(training_cluster)
    rng = np.random.default_rng(3)
    spheres = []
    covered = 0
    while covered < 100:
        point = rng.random(2)
        radius = np.linalg.norm(training_cluster - point, axis=1).min() - 0.05
        if any(np.linalg.norm(point - s[:2]) < s[2] for s in spheres):
            covered += 1
        elif radius > 0:
            spheres.append(np.append(point, radius))
            covered = 0
    assert_allclose(np.column_stack([model.centers_, model.radii_]), spheres)


def test_biorv_reduces_edge_self_radius_and_drops_inhibited_spheres(training_cluster):
    model = BIORVNSA(self_radius=0.05, bounds=(0, 1)).fit(training_cluster)
    assert (
        cdist(model.centers_, training_cluster).min(axis=1) - model.radii_
    ).min() == pytest.approx(0.04)
    depths = model.radii_ - cdist(model.centers_, model.centers_)
    np.fill_diagonal(depths, 0)
    assert (model.radii_ > 1.2 * depths.max(axis=1)).all()
    assert len(BIORVNSA(self_radius=0.05, max_spheres=7).fit(training_cluster).radii_) == 7


@pytest.mark.parametrize("detector_class", [RNSA, VDetector, BIORVNSA])
def test_random_state_determines_spheres(detector_class, training_cluster):
    first, same_seed, other_seed = (
        detector_class(self_radius=0.05, bounds=(0, 1), random_state=seed).fit(training_cluster)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first.centers_, same_seed.centers_)
    assert not np.array_equal(first.centers_, other_seed.centers_)


@pytest.mark.parametrize("detector_class", [VDetector, BIORVNSA])
def test_compiled_rules_match_portable_rules(detector_class, training_cluster, monkeypatch):
    compiled = detector_class(self_radius=0.05, bounds=(0, 1)).fit(training_cluster)
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")
    assert_array_equal(
        detector_class(self_radius=0.05, bounds=(0, 1)).fit(training_cluster).centers_,
        compiled.centers_,
    )
