"""Compare RNSA and V-Detector with the aisp package, on the skin experiment's training samples."""

import sys
from functools import partial

import numpy as np
from aisp.nsa import RNSA as AispRNSA

from bench.common import (
    describe_environment,
    format_markdown_table,
    load_skin,
    parse_args,
    publish_results,
    time_call,
)
from bench.skin import SPHERE_DETECTORS, sample_training_rows
from gpu_anomaly import evaluate

AISP_ALGORITHMS = {"RNSA": "default-NSA", "V-Detector": "V-detector"}


def run_trial(method, X, y, test_indices, seed, max_spheres):
    """Return [detection rate, false alarm rate, fit seconds] for gpu_anomaly and for aisp.

    aisp has no coverage-based stopping rule, so it is given the sphere count of our fitted model.
    """
    X_train = sample_training_rows(X, y, seed)
    model = SPHERE_DETECTORS[method](random_state=seed, max_spheres=max_spheres)
    fit_seconds, _ = time_call(partial(model.fit, X_train))
    # For V-Detector, aisp's r is the minimum radius.
    radius = 0.1 if method == "RNSA" else 1e-9
    reference = AispRNSA(
        N=len(model.radii_), r=radius, r_s=0.1, algorithm=AISP_ALGORITHMS[method], seed=seed
    )
    reference_seconds, _ = time_call(
        partial(reference.fit, X_train / 255, np.array(["self"] * 50), verbose=False)
    )
    results = []
    for labels, seconds in (
        (model.predict(X[test_indices]), fit_seconds),
        (reference.predict(X[test_indices] / 255) != "self", reference_seconds),
    ):
        metrics = evaluate(y[test_indices], labels)
        results.append([metrics.detection_rate, metrics.false_alarm_rate, seconds])
    # Every aisp sphere must also satisfy our acceptance criterion.
    spheres = reference.detectors["self"]
    centers = np.array([sphere.position for sphere in spheres])
    clearances = np.linalg.norm(centers[:, None] - model.sites_, axis=2).min(axis=1) - 0.1
    if method == "RNSA":
        assert (clearances > 0.1).all()
    else:
        np.testing.assert_allclose([sphere.radius for sphere in spheres], clearances, atol=1e-9)
    return results


def main():
    args = parse_args(__doc__, required_datasets=["Skin_NonSkin.txt"])
    X, y = load_skin(args.data)
    n_trials, n_test, max_spheres = (1, 300, 300) if args.quick else (10, 2000, 3000)
    test_indices = np.random.default_rng(0).choice(len(X), n_test, replace=False)
    rows = []
    rates_match = True
    for method in AISP_ALGORITHMS:
        SPHERE_DETECTORS[method]().fit(sample_training_rows(X, y, 0))  # Compiles the kernels.
        trials = [
            run_trial(method, X, y, test_indices, seed, max_spheres) for seed in range(n_trials)
        ]
        means = np.mean(trials, axis=0)
        rates_match &= bool(np.abs(means[0] - means[1])[:2].max() < 0.03)
        for library, metrics in zip(("ours", "aisp"), means, strict=True):
            detection_rate, false_alarm_rate, seconds = metrics
            rows.append(
                [
                    f"{method}, {library}",
                    f"{detection_rate:.1%}",
                    f"{false_alarm_rate:.1%}",
                    f"{1e3 * seconds:,.1f}",
                ]
            )
    header = ["method", "detection", "false alarms", "training, ms"]
    publish_results(
        args,
        "cross-check",
        f"{describe_environment('aisp')} {n_trials} draws, {n_test:,} test "
        f"rows.\n\n{format_markdown_table(header, rows)}",
    )
    if not (rates_match or args.quick):
        sys.exit("A detection or false alarm rate differs from aisp's by over 3 percentage points.")


if __name__ == "__main__":
    main()
