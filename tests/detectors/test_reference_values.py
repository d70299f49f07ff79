"""Published reference values, and the documented accuracy on real data."""

import numpy as np
import pytest
from scipy.io import loadmat
from sklearn.datasets import load_iris
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA, evaluate, split_one_class


def select_epsilon(density, y, n_steps):
    """Return the density threshold with the highest F1 on a uniform grid (the textbook method)."""
    grid = np.arange(density.min(), density.max(), np.ptp(density) / n_steps)
    return max(grid, key=lambda epsilon: evaluate(y, density < epsilon).f1)


@pytest.mark.parametrize(
    ("covariance", "expected_f1", "n_correct"), [("diagonal", 0.9388, 40), ("full", 0.9057, 36)]
)
def test_gaussian_matches_reference_on_iris(covariance, expected_f1, n_correct):
    X, species = load_iris(return_X_y=True)
    X_train, X_val, y_val, X_test, y_test = split_one_class(X, species == 2, random_state=26)
    model = GaussianDetector(covariance=covariance, false_alarm_rate=0.05).fit(X_train)
    model.tune_threshold(X_val, y_val)
    assert evaluate(y_val, model.predict(X_val)).f1 == pytest.approx(expected_f1, abs=5e-5)
    assert evaluate(y_test, model.predict(X_test)).accuracy == n_correct / 45


def test_gaussian_matches_reference_on_ex8data1(data_directory):
    arrays = loadmat(data_directory / "ex8data1.mat")
    X, y = arrays["Xval"], arrays["yval"]
    model = GaussianDetector(covariance="diagonal").fit(arrays["X"])
    epsilon = select_epsilon(np.exp(model.log_density(X)), y, 1000)
    assert epsilon == pytest.approx(8.99e-05, rel=1e-3)
    assert evaluate(y, model.tune_threshold(X, y).predict(X)).f1 >= 0.875


@pytest.mark.parametrize(
    ("n_train", "detection_rate", "false_alarm_rate", "n_spheres"),
    [(50, 0.959, 0.35, 77), (200, 0.898, 0.021, 85), (1000, 0.847, 0, 116)],
)
def test_vornsa_matches_reference_on_ring_mid(
    data_directory, rng, n_train, detection_rate, false_alarm_rate, n_spheres
):
    train = np.loadtxt(data_directory / "Ring-mid_train.txt", skiprows=1)
    test = np.loadtxt(data_directory / "Ring-mid_test.txt", skiprows=1)
    trials = []
    for _ in range(25):
        model = VorNSA(self_radius=0.04, min_radius=0.005, bounds=(0, 1))
        model.fit(rng.choice(train, n_train, replace=False))
        result = evaluate(test[:, 2] == 0, model.predict(test[:, :2]))
        trials.append([result.detection_rate, result.false_alarm_rate, len(model.radii_)])
    means = np.mean(trials, axis=0)
    # The reference is also a rounded mean of 25 trials: allow three standard errors plus rounding.
    tolerance = 3 * np.std(trials, axis=0) * np.sqrt(2 / 25) + [0.0005, 0.0005, 0.5]
    expected = [detection_rate, false_alarm_rate, n_spheres]
    assert (np.abs(means - expected) <= tolerance).all(), means


def test_vornsa_matches_reference_on_skin(data_directory, rng):
    rows = np.loadtxt(data_directory / "Skin_NonSkin.txt")
    X, y = rows[:, :3], rows[:, 3] == 2
    trials = []
    for _ in range(20):
        model = VorNSA(self_radius=0.1, min_radius=0.005, bounds=(0, 255))
        result = evaluate(y, model.fit(rng.choice(X[~y], 50, replace=False)).predict(X))
        trials.append([result.detection_rate, result.false_alarm_rate, len(model.radii_)])
    detection_rate, false_alarm_rate, n_spheres = np.mean(trials, axis=0)
    assert detection_rate == pytest.approx(0.992, abs=0.0015)
    assert false_alarm_rate < 0.022
    assert n_spheres == pytest.approx(172, abs=5)


@pytest.fixture(scope="module")
def adbench_splits(data_directory):
    """(X_train, X_test, y_test) per dataset, with up to 5,000 normal rows and 10,000 test rows."""
    splits = []
    for path in sorted((data_directory / "adbench").glob("*.npz")):
        with np.load(path) as arrays:
            X, y = arrays["X"], arrays["y"]
        rng = np.random.default_rng(0)
        train, held_out = np.array_split(rng.permutation(np.flatnonzero(y == 0)), 2)
        test = np.append(held_out[:8000], rng.permutation(np.flatnonzero(y == 1))[:2000])
        splits.append((X[train[:5000]], X[test], y[test]))
    return splits


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nearest_self_is_at_least_as_accurate_as_knn_on_adbench(adbench_splits):
    aucs, knn_aucs, false_alarm_rates = [], [], []
    for X_train, X, y in adbench_splits:
        model = NearestSelf().fit(X_train)
        scores = model.decision_function(X)
        aucs.append(roc_auc_score(y, scores))
        false_alarm_rates.append(np.mean(scores[y == 0] > model.threshold_))
        # PyOD's default KNN score: the distance to the fifth nearest neighbor.
        scaler = StandardScaler().fit(X_train)
        knn = NearestNeighbors(n_neighbors=5).fit(scaler.transform(X_train))
        knn_aucs.append(roc_auc_score(y, knn.kneighbors(scaler.transform(X))[0][:, -1]))
    assert np.mean(aucs) >= np.mean(knn_aucs)
    assert 0.005 <= np.median(false_alarm_rates) <= 0.015


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_false_alarm_rates_on_adbench(adbench_splits):
    def measure_false_alarm_rates(model, max_features=np.inf):
        return [
            model.fit(X_train).predict(X[y == 0]).mean()
            for X_train, X, y in adbench_splits
            if X_train.shape[1] <= max_features
        ]

    for covariance in ("full", "diagonal"):
        rates = measure_false_alarm_rates(GaussianDetector(covariance=covariance))
        assert 0.005 <= np.median(rates) <= 0.015
    assert max(measure_false_alarm_rates(VorNSA(), max_features=6)) <= 0.015
