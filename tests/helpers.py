"""Detector factories, synthetic data and independent reference implementations for the tests."""

import os
from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_anomaly import GaussianDetector, MixtureDetector, NearestSelf, VorNSA
from gpu_anomaly.baselines import BIORVNSA, RNSA, VDetector

# Detectors that support any number of features.
ANY_DIMENSION_DETECTORS = {
    "full": GaussianDetector,
    "diagonal": partial(GaussianDetector, covariance="diagonal"),
    "trimmed": partial(GaussianDetector, trim=0.25),
    "nearest": NearestSelf,
    "mixture": MixtureDetector,
}
SPHERE_DETECTORS = {"vornsa": VorNSA, "rnsa": RNSA, "vdetector": VDetector, "biorv": BIORVNSA}
DETECTORS = ANY_DIMENSION_DETECTORS | SPHERE_DETECTORS


def parametrize_detectors(factories):
    """Return a mark that parametrizes `make` over `factories`, a dict of test ID -> factory."""
    return pytest.mark.parametrize("make", factories.values(), ids=factories)


parametrize_any_dimension_detectors = parametrize_detectors(ANY_DIMENSION_DETECTORS)
parametrize_sphere_detectors = parametrize_detectors(SPHERE_DETECTORS)
parametrize_gpu_backends = pytest.mark.parametrize(
    "xp", ["emulator", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True
)
ignore_small_sample_warnings = pytest.mark.filterwarnings(
    "ignore:.*too few", "ignore:No sphere", "ignore:n_neighbors"
)
parametrize_backends_with_emulator = pytest.mark.parametrize(
    "xp",
    ["numpy", "portable", "strict", "emulator", pytest.param("cupy", marks=pytest.mark.gpu)],
    indirect=True,
)


def require_tool(is_available, tool_name):
    """Skip the test unless `is_available`.

    Fails instead if GPU_ANOMALY_NO_SKIPS is set, as it is by .ci/run, which installs every tool.
    """
    if not is_available:
        abort_test = pytest.fail if os.environ.get("GPU_ANOMALY_NO_SKIPS") else pytest.skip
        abort_test(f"requires {tool_name}")


def make_gaussian_rows(n_rows, n_features=3, seed=0):
    """Return correlated Gaussian rows. The distribution does not depend on `seed`."""
    noise = np.random.default_rng(n_features).normal(size=(n_features, n_features))
    mixing = np.eye(n_features) + noise / (3 * np.sqrt(n_features))
    return np.random.default_rng([seed, 1]).normal(size=(n_rows, n_features)) @ mixing


def make_labelled_rows(n_rows=600, n_features=3, seed=1):
    """Return (X, y), where every tenth row is an anomaly: it is scaled by 4 and has y = 1."""
    X = make_gaussian_rows(n_rows, n_features, seed)
    y = (np.arange(n_rows) % 10 == 0).astype(int)
    X[y == 1] *= 4
    return X, y


def scale_rows(model, X):
    """Map the non-constant columns of `X` to the coordinates of the sphere detector `model`."""
    return ((X - model.shift_) / model.scale_)[:, model.varying_]


def compute_reference_margins(model, X):
    """Return each row's maximum of radius minus distance over all spheres, by brute force."""
    return (model.radii_ - cdist(scale_rows(model, X), model.centers_)).max(axis=1)


def compute_reference_knn_scores(X_train, X, k=3):
    """Return each row's mean standardized distance to its `k` nearest unique training rows."""
    mean, std = X_train.mean(axis=0), X_train.std(axis=0)
    distances = cdist((X - mean) / std, (np.unique(X_train, axis=0) - mean) / std)
    return np.sort(distances, axis=1)[:, :k].mean(axis=1)


def assert_same_labels(model, labels, scores, tolerance=1e-4):
    """Assert that `labels` equals `scores > model.threshold_`.

    Scores within `tolerance` of the threshold are excluded, since rounding may flip their labels.
    They must be under 10% of the rows.
    """
    is_unambiguous = np.abs(scores - model.threshold_) > tolerance * max(1, abs(model.threshold_))
    assert is_unambiguous.mean() > 0.9
    expected = scores > model.threshold_
    np.testing.assert_array_equal(labels[is_unambiguous], expected[is_unambiguous])
