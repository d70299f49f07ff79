"""The paper's skin experiment: 50 skin pixels as self, all 245,057 pixels tested, 20 trials."""

import warnings
from collections import defaultdict
from functools import partial

import dask.array as da
import numpy as np
from sklearn.svm import OneClassSVM

from bench.common import (
    describe_environment,
    format_markdown_table,
    load_skin,
    parse_args,
    publish_results,
    time_call,
)
from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA, evaluate
from gpu_anomaly.baselines import BIORVNSA, RNSA, VDetector
from gpu_anomaly.utils.warnings import TooFewRowsWarning

SPHERE_PARAMS = {"self_radius": 0.1, "bounds": (0, 255), "device": "cpu"}
SPHERE_DETECTORS = {
    "RNSA": partial(RNSA, **SPHERE_PARAMS),
    "V-Detector": partial(VDetector, **SPHERE_PARAMS),
    "BIORV-NSA": partial(BIORVNSA, **SPHERE_PARAMS),
    "VorNSA": partial(VorNSA, min_radius=0.005, **SPHERE_PARAMS),
}
METRICS = ("detection", "false alarms", "spheres", "training time", "testing time")
PAPER_RESULTS = {
    "OC-SVM": "false alarms 51.2%",
    "BIORV-NSA": "99.42%, 3.29%, 1,000 spheres",
    "VorNSA": "99.2%, 1.48%, 172.25 spheres",
}
# (method, metric, baseline, relative reduction that the paper reports)
PAPER_CLAIMS = [
    ("VorNSA", "spheres", "V-Detector", 0.633),
    ("VorNSA", "spheres", "BIORV-NSA", 0.828),
    ("VorNSA", "training time", "RNSA", 0.78),
    ("VorNSA", "training time", "V-Detector", 0.941),
    ("VorNSA", "training time", "BIORV-NSA", 0.905),
    ("VorNSA/MR", "testing time", "VorNSA", 0.364),
    ("VorNSA/MR", "testing time", "V-Detector", 0.55),
    ("VorNSA/MR", "testing time", "BIORV-NSA", 0.778),
    ("VorNSA/MR", "testing time", "RNSA", 0.943),
]


class OneClassSvmAdapter:
    """`OneClassSVM` on pixels scaled to [0, 1], with True as the anomaly label."""

    def __init__(self, random_state):
        self.model = OneClassSVM(nu=0.5, gamma=0.33)

    def fit(self, X):
        self.model.fit(X / 255)
        return self

    def predict(self, X):
        return self.model.predict(X / 255) == -1


METHODS = {
    "OC-SVM": OneClassSvmAdapter,
    **SPHERE_DETECTORS,
    "VorNSA/MR": SPHERE_DETECTORS["VorNSA"],
    "full Gaussian": partial(GaussianDetector, device="cpu"),
    "diagonal Gaussian": partial(GaussianDetector, covariance="diagonal", device="cpu"),
    "NearestSelf": partial(NearestSelf, device="cpu"),
}


def sample_training_rows(X, y, seed):
    return np.random.default_rng(seed).choice(X[y == 0], 50, replace=False)


def run_trial(method, X, y, seed):
    """Return one value for each of `METRICS`.

    Each trial fits a new model, so the testing time includes building the search structure.
    """
    model = METHODS[method](random_state=seed)
    fit_seconds, _ = time_call(partial(model.fit, sample_training_rows(X, y, seed)))
    X_test = X
    if "MR" in method:  # The MapReduce variant scores 4 Dask chunks.
        X_test = da.from_array(X, chunks=(-(-len(X) // 4), 3), name=False)
    predict_seconds, labels = time_call(lambda: np.asarray(model.predict(X_test)))
    result = evaluate(y, labels)
    n_spheres = len(getattr(model, "radii_", ()))
    return result.detection_rate, result.false_alarm_rate, n_spheres, fit_seconds, predict_seconds


def evaluate_claim(means, method, metric, baseline, claimed_reduction):
    """Return a table row that compares `claimed_reduction` with the measured reduction."""
    reduction = 1 - means[method][metric] / means[baseline][metric]
    if reduction >= claimed_reduction - 0.05:
        outcome = "yes"
    elif reduction > 0.05:
        outcome = "in direction only"
    else:
        outcome = "no"
    measured = f"{reduction:.0%} less" if reduction >= 0 else f"{1 - reduction:.1f}x as much"
    name = f"{metric}: {method} against {baseline}"
    return [name, f"{claimed_reduction:.1%} less", measured, outcome]


def main():
    args = parse_args(__doc__, required_datasets=["Skin_NonSkin.txt"])
    warnings.simplefilter("ignore", TooFewRowsWarning)  # 50 rows cannot guarantee 1% false alarms.
    X, y = load_skin(args.data)
    trials = defaultdict(list)
    for seed in range(1 if args.quick else 20):
        for method in METHODS:
            # Repeats differ only in their timings, so the minimum leaves other metrics unchanged.
            repeats = [run_trial(method, X, y, seed) for _ in range(3)]
            trials[method].append(np.min(repeats, axis=0))
    means = {}
    rows = []
    for method, results in trials.items():
        mean, std = np.mean(results, axis=0), np.std(results, axis=0)
        means[method] = dict(zip(METRICS, mean, strict=True))
        rates = [f"{100 * mean[index]:.2f} ± {100 * std[index]:.2f}" for index in (0, 1)]
        sphere_count = f"{mean[2]:,.0f}" if mean[2] else ""
        times = [f"{1e3 * seconds:.1f}" for seconds in mean[3:]]
        rows.append([method, *rates, sphere_count, *times, PAPER_RESULTS.get(method, "")])
    header = ["method", "detection, %", "false alarms, %", "spheres", "training, ms", "testing, ms"]
    claim_rows = [evaluate_claim(means, *claim) for claim in PAPER_CLAIMS]
    publish_results(
        args,
        "skin",
        f"{describe_environment('scipy', 'scikit-learn')}\n\n"
        f"{format_markdown_table([*header, 'the paper'], rows)}\n\n"
        + format_markdown_table(
            ["claim", "the paper", "here", "reproduced (within 5 points)"], claim_rows
        ),
    )


if __name__ == "__main__":
    main()
