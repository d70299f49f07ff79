"""Compare the gpu_anomaly detectors with PyOD's on ADBench, on identical splits, over 3 seeds."""

import os
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from pyod.models.ecod import ECOD
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from pyod.models.lof import LOF
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from bench.common import (
    describe_environment,
    format_markdown_table,
    format_target_status,
    parse_args,
    publish_results,
    time_call,
)
from gpu_anomaly import (
    GaussianDetector,
    MixtureDetector,
    NearestSelf,
    TableDetector,
    VorNSA,
    detect,
)

FALSE_ALARM_RATE = 0.01
MAX_ROWS = 20_000
MAX_VORNSA_FEATURES = 6
PER_DATASET_METHODS = ("VorNSA", "MixtureDetector", "NearestSelf", "full Gaussian")
DETECTORS = {
    "MixtureDetector": MixtureDetector,
    "TableDetector": TableDetector,
    "full Gaussian": GaussianDetector,
    "trimmed Gaussian (0.25)": partial(GaussianDetector, trim=0.25),
    "diagonal Gaussian": partial(GaussianDetector, covariance="diagonal"),
    "NearestSelf": NearestSelf,
    "VorNSA": VorNSA,
}
BASELINES = {
    "PyOD KNN": lambda seed: KNN(contamination=FALSE_ALARM_RATE, n_jobs=-1),
    "PyOD LOF": lambda seed: LOF(contamination=FALSE_ALARM_RATE, n_jobs=-1),
    "PyOD IForest": lambda seed: IForest(contamination=FALSE_ALARM_RATE, random_state=seed),
    "PyOD ECOD": lambda seed: ECOD(contamination=FALSE_ALARM_RATE),
}
ONE_CLASS_METHODS = [*DETECTORS, *BASELINES]
UNSUPERVISED_METHODS = [
    "detect",
    "full Gaussian",
    "trimmed Gaussian (0.25)",
    "NearestSelf",
    "PyOD KNN",
    "PyOD IForest",
    "PyOD ECOD",
]


def fit_and_score(method, seed, X_train, X_test):
    """Return the scores and boolean labels of `X_test`, or of `X_train` if `X_test` is None."""
    if method in BASELINES:
        scaler = StandardScaler().fit(X_train)
        model = BASELINES[method](seed).fit(scaler.transform(X_train))
        if X_test is None:
            scores = model.decision_scores_
        else:
            scores = model.decision_function(scaler.transform(X_test))
        return scores, scores > model.threshold_
    if method == "detect":
        result = detect(pd.DataFrame(X_train), FALSE_ALARM_RATE, random_state=seed, device="cpu")
        return result["anomaly_score"].to_numpy(), result["is_anomaly"].to_numpy() == 1
    model = DETECTORS[method](false_alarm_rate=FALSE_ALARM_RATE, random_state=seed, device="cpu")
    model.fit(X_train)
    scores = model.left_out_scores(X_train) if X_test is None else model.decision_function(X_test)
    return scores, scores > model.threshold_


def run_trial(method, seed, X_train, X_test, y):
    """Return (ROC AUC, average precision, false alarm rate, seconds)."""
    seconds, (scores, labels) = time_call(partial(fit_and_score, method, seed, X_train, X_test))
    return (
        roc_auc_score(y, scores),
        average_precision_score(y, scores),
        labels[y == 0].mean(),
        seconds,
    )


def sample_stratified(y, max_rows, rng):
    """Return shuffled indices of the normal and of the anomalous rows, about `max_rows` in total.

    Class proportions are preserved, except that each class keeps at least 20 rows.
    """
    class_indices = [rng.permutation(np.flatnonzero(y == label)) for label in (0, 1)]
    return [indices[: max(max_rows * len(indices) // len(y), 20)] for indices in class_indices]


def format_summary(results, datasets):
    """Return a table with one row for each method that has results on all of `datasets`."""
    rows = []
    for method, trials in results.items():
        if datasets and all(dataset in trials for dataset in datasets):
            means = np.array([np.mean(trials[dataset], axis=0) for dataset in datasets])
            auc, precision, false_alarm_rates, seconds = means.T
            rows.append(
                [
                    method,
                    f"{100 * auc.mean():.1f}",
                    f"{100 * precision.mean():.1f}",
                    f"{np.median(false_alarm_rates):.2%} / {false_alarm_rates.max():.2%}",
                    f"{seconds.sum():.2f} / {seconds.max():.2f}",
                ]
            )
    header = ["detector", "ROC AUC", "average precision", "false alarms: median / worst set"]
    return format_markdown_table([*header, "seconds: all / slowest set"], rows)


def format_auc_by_dataset(results, datasets):
    rows = []
    for dataset in datasets:
        aucs = [np.mean(results[method][dataset], axis=0)[0] for method in PER_DATASET_METHODS]
        rows.append([dataset, *(f"{100 * auc:.1f}" for auc in aucs)])
    return format_markdown_table(["ROC AUC", *PER_DATASET_METHODS], rows)


def main():
    os.environ["GPU_ANOMALY_KERNELS"] = "fused"  # Keeps compilation out of the timed calls.
    args = parse_args(__doc__, required_datasets=["adbench"])
    warnings.simplefilter("ignore")  # The smallest datasets have too few rows for the rate.
    paths = sorted((args.data / "adbench").glob("*.npz"))[: 4 if args.quick else None]
    max_rows = 400 if args.quick else MAX_ROWS
    # Both map method -> dataset -> one trial per seed.
    one_class_results = defaultdict(lambda: defaultdict(list))
    unsupervised_results = defaultdict(lambda: defaultdict(list))
    low_dimensional_datasets = []
    for method in [*ONE_CLASS_METHODS, "detect"]:  # Warm-up: compiles the kernels.
        fit_and_score(method, 0, *np.random.default_rng(0).normal(size=(2, 1100, 2)))
    for path in paths:
        dataset = path.stem
        with np.load(path) as arrays:
            X, y = arrays["X"].astype(float), arrays["y"]
        if X.shape[1] <= MAX_VORNSA_FEATURES:
            low_dimensional_datasets.append(dataset)
        for seed in range(1 if args.quick else 3):
            normal, anomalous = sample_stratified(y, max_rows, np.random.default_rng(seed))
            train, held_out = np.array_split(normal, 2)
            test = np.append(held_out, anomalous)
            sampled = np.sort(np.append(normal, anomalous))
            for method in ONE_CLASS_METHODS:
                if method != "VorNSA" or dataset in low_dimensional_datasets:
                    metrics = run_trial(method, seed, X[train], X[test], y[test])
                    one_class_results[method][dataset].append(metrics)
            for method in UNSUPERVISED_METHODS:
                metrics = run_trial(method, seed, X[sampled], None, y[sampled])
                unsupervised_results[method][dataset].append(metrics)
        print(dataset, flush=True)
    datasets = [path.stem for path in paths]
    paragraphs = [
        describe_environment("pyod", "scikit-learn"),
        f"Fitted on half the normal rows, {len(datasets)} sets:",
        format_summary(one_class_results, datasets),
        f"The same, on the {len(low_dimensional_datasets)} sets "
        f"of up to {MAX_VORNSA_FEATURES} columns:",
        format_summary(one_class_results, low_dimensional_datasets),
        format_auc_by_dataset(one_class_results, low_dimensional_datasets),
        f"Unlabelled, fitted and scored on all rows, {len(datasets)} sets:",
        format_summary(unsupervised_results, datasets),
    ]
    publish_results(args, "adbench", "\n\n".join(paragraphs))
    for results, method, baseline in [
        (one_class_results, "MixtureDetector", "PyOD KNN"),
        (unsupervised_results, "detect", "PyOD IForest"),
    ]:
        metrics, baseline_metrics = (
            np.mean(list(results[name].values()), axis=(0, 1))[:2] for name in (method, baseline)
        )
        is_met = (metrics >= baseline_metrics).all()
        print(
            f"{method} >= {baseline} in ROC AUC and average precision: "
            f"{format_target_status(is_met)}"
        )


if __name__ == "__main__":
    main()
