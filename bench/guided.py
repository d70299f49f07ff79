"""Compare GuidedDetector with two tree ensembles: few-label accuracy, unseen attacks and speed."""

import os
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score, roc_auc_score

from bench.common import (
    describe_environment,
    format_markdown_table,
    measure_min_time,
    parse_args,
    publish_results,
    report_target,
)
from gpu_anomaly import GuidedDetector, MixtureDetector, TableDetector

LABEL_COUNTS = (5, 20, 50)
GUIDED = "`GuidedDetector`"
UNGUIDED = "`MixtureDetector`, without labels"
BASELINES = {
    "`HistGradientBoostingClassifier`, balanced": partial(
        HistGradientBoostingClassifier, class_weight="balanced"
    ),
    "`ExtraTreesClassifier`": partial(ExtraTreesClassifier, n_jobs=-1),
}
MIN_MARGINS = {5: (4, 6), 20: (1, 1), 50: (0, 0)}
"""Label count -> target (ROC AUC, average precision) margin over the best baseline, in points."""
N_ATTACK_LABELS = 20
N_SCORED_ROWS = 100_000


def iter_splits(args):
    """Yield (dataset name, seed, X_normal, X_anomalous, X_test, y_test) per dataset and seed."""
    max_labels = max(LABEL_COUNTS)
    for path in sorted((args.data / "adbench").glob("*.npz"))[: 2 if args.quick else None]:
        with np.load(path) as arrays:
            X = arrays["X"].astype(float)
            y = arrays["y"]
        if y.sum() < 90 or X.shape[1] > 200:
            continue
        for seed in range(1 if args.quick else 3):
            rng = np.random.default_rng(seed)
            normal = rng.permutation(np.flatnonzero(y == 0))
            anomalous = rng.permutation(np.flatnonzero(y == 1))
            n_train = min(len(normal) // 2, 300 if args.quick else 4000)
            test = np.append(normal[n_train : n_train + 2500], anomalous[max_labels:])
            yield path.stem, seed, X[normal[:n_train]], X[anomalous[:max_labels]], X[test], y[test]


def build_training_set(X_normal, X_anomalous, normal_label=np.nan):
    """Return (X, y), with y = 1 for the anomalies. A `normal_label` of NaN means unlabelled."""
    y = np.append(np.full(len(X_normal), normal_label), np.ones(len(X_anomalous)))
    return np.vstack([X_normal, X_anomalous]), y


def compute_metrics(y, scores):
    """Return (ROC AUC, average precision), in percent."""
    return 100 * roc_auc_score(y, scores), 100 * average_precision_score(y, scores)


def benchmark_few_labels(args):
    metrics = defaultdict(lambda: defaultdict(list))  # (method, n_labels) -> dataset -> trials
    false_alarm_rates = defaultdict(lambda: defaultdict(list))  # n_labels -> dataset -> trials
    for dataset, seed, X_normal, X_anomalous, X_test, y_test in iter_splits(args):
        mixture = MixtureDetector(random_state=seed).fit(X_normal)
        unguided_metrics = compute_metrics(y_test, mixture.decision_function(X_test))
        for n_labels in LABEL_COUNTS:
            X_labelled = X_anomalous[:n_labels]
            metrics[UNGUIDED, n_labels][dataset].append(unguided_metrics)
            for method, make_baseline in BASELINES.items():
                model = make_baseline(random_state=seed)
                model.fit(*build_training_set(X_normal, X_labelled, normal_label=0))
                scores = model.predict_proba(X_test)[:, 1]
                metrics[method, n_labels][dataset].append(compute_metrics(y_test, scores))
            model = GuidedDetector(random_state=seed).fit(*build_training_set(X_normal, X_labelled))
            scores = model.decision_function(X_test)
            metrics[GUIDED, n_labels][dataset].append(compute_metrics(y_test, scores))
            rate = np.mean(scores[y_test == 0] > model.threshold_)
            false_alarm_rates[n_labels][dataset].append(rate)
    report_few_labels(args, average_over_seeds(metrics), average_over_seeds(false_alarm_rates))


def average_over_seeds(results):
    """Convert key -> dataset -> trials to key -> array with one mean per dataset."""
    return {key: np.mean(list(trials.values()), axis=1) for key, trials in results.items()}


def report_few_labels(args, metrics, false_alarm_rates):
    means = {key: values.mean(axis=0) for key, values in metrics.items()}
    regression_counts = {
        n: np.sum(metrics[UNGUIDED, n][:, 1] - metrics[GUIDED, n][:, 1] > 2) for n in LABEL_COUNTS
    }
    rows = [
        [method, *("{:.1f} / {:.1f}".format(*means[method, n]) for n in LABEL_COUNTS)]
        for method in (UNGUIDED, *BASELINES, GUIDED)
    ]
    rates_by_label_count = [false_alarm_rates[n] for n in LABEL_COUNTS]
    rows.append(
        [
            "its false alarms: median / worst set",
            *(f"{np.median(rates):.2%} / {rates.max():.2%}" for rates in rates_by_label_count),
        ]
    )
    rows.append(
        [
            "sets on which its average precision is over 2 points below the mixture's",
            *regression_counts.values(),
        ]
    )
    title = f"{len(false_alarm_rates[5])} sets, ROC AUC / average precision"
    publish_results(
        args,
        "guided-labels",
        format_markdown_table([title, *(f"{n} labels" for n in LABEL_COUNTS)], rows),
    )
    for n_labels, min_margin in MIN_MARGINS.items():
        best_baseline = np.max([means[method, n_labels] for method in BASELINES], axis=0)
        margin = means[GUIDED, n_labels] - best_baseline
        is_met = (margin >= min_margin).all()
        report_target(f"Margin with {n_labels} labels", margin.round(1), min_margin, is_met)
        rate = np.median(false_alarm_rates[n_labels])
        is_met = 0.005 <= rate <= 0.015
        report_target(f"False alarms with {n_labels} labels", f"{rate:.2%}", "0.5-1.5%", is_met)
    n_regressions = regression_counts[5]
    report_target(
        "Datasets that regress with 5 labels", n_regressions, "at most 2", n_regressions <= 2
    )


def pop_attack_types(frame):
    """Remove the label column from `frame`, and return each row's attack type (NaN if normal).

    The file has no attack names, so the service and flag columns are a proxy for the type.
    """
    attack_types = frame["service"] + " " + frame["flag"]
    return attack_types.where(frame.pop("label") == 1)


def benchmark_attack_types(args):
    """Label one attack type, and measure the recall on that type and on all other types."""
    frame = pd.read_csv(args.data / "mixed/nsl_kdd.csv.gz")
    attack_types = pop_attack_types(frame)
    counts = attack_types.value_counts()
    frequent_types = sorted(counts.index[counts >= 500])[: 1 if args.quick else None]
    trials = defaultdict(list)
    for seed in range(1 if args.quick else 3):
        rng = np.random.default_rng(seed)
        normal = rng.permutation(np.flatnonzero(attack_types.isna()))
        train, held_out = np.array_split(normal[: 1000 if args.quick else None], 2)
        unguided_labels = TableDetector(random_state=seed).fit(frame.iloc[train]).predict(frame)
        for attack_type in frequent_types:
            attacks = rng.permutation(np.flatnonzero(attack_types == attack_type))
            labelled, same_type = np.split(attacks, [N_ATTACK_LABELS])
            other_types = np.flatnonzero(attack_types.notna() & (attack_types != attack_type))
            y = np.append(np.full(len(train), np.nan), np.ones(len(labelled)))
            model = TableDetector(GuidedDetector(), random_state=seed)
            guided_labels = model.fit(frame.iloc[np.append(train, labelled)], y).predict(frame)
            recalls = [
                labels[indices].mean()
                for indices in (same_type, other_types)
                for labels in (unguided_labels, guided_labels)
            ]
            trials[attack_type].append([*recalls, guided_labels[held_out].mean()])
    means = {attack_type: np.mean(rates, axis=0) for attack_type, rates in trials.items()}
    rows = [
        [
            attack_type,
            f"{rates[0]:.0%} / {rates[1]:.0%}",
            f"{rates[2]:.0%} / {rates[3]:.0%}",
            f"{rates[4]:.2%}",
        ]
        for attack_type, rates in means.items()
    ]
    header = ["labelled type", "recall, unguided / guided", "recall on other types", "false alarms"]
    publish_results(args, "guided-kinds", format_markdown_table(header, rows))
    for attack_type, (_, recall, unguided_other_recall, other_recall, _) in means.items():
        report_target(f"{attack_type}: recall", f"{recall:.1%}", "over 90%", recall > 0.9)
        ratio = other_recall / unguided_other_recall
        report_target(
            f"{attack_type}: recall ratio on other types", f"{ratio:.2f}", "2/3", ratio >= 2 / 3
        )


def make_clustered_rows(n_rows, n_features, rng):
    centers = 3 * np.random.default_rng(0).normal(size=(5, n_features))
    return centers[rng.integers(len(centers), size=n_rows)] + rng.normal(size=(n_rows, n_features))


def time_models(models, n_normal, n_features, n_labels):
    """Return two lists with each model's seconds: to fit, and to score `N_SCORED_ROWS` rows."""
    rng = np.random.default_rng(n_features)
    X_normal = make_clustered_rows(n_normal, n_features, rng)
    X_anomalous = make_clustered_rows(n_labels, n_features, rng) + 2.0 * (np.arange(n_features) < 3)
    X_test = make_clustered_rows(N_SCORED_ROWS, n_features, rng)
    fit_seconds = []
    score_seconds = []
    for model in models:
        is_guided = isinstance(model, GuidedDetector)
        X, y = build_training_set(X_normal, X_anomalous, np.nan if is_guided else 0)
        fit_seconds.append(measure_min_time(partial(model.fit, X, y)))
        score_rows = model.decision_function if is_guided else model.predict_proba
        score_rows(X_test)  # Warm-up: compiles the kernels.
        score_seconds.append(measure_min_time(partial(score_rows, X_test), timeout=1))
    return fit_seconds, score_seconds


def benchmark_speed(args):
    rows = []
    for n_rows in (500,) if args.quick else (4000, 100_000):
        for n_features, n_labels in ((10, 20), (30, 200))[: 1 if args.quick else None]:
            boosting, extra_trees = (make(random_state=0) for make in BASELINES.values())
            models = [GuidedDetector(device="cpu"), boosting, extra_trees]
            fit_seconds, score_seconds = time_models(models, n_rows, n_features, n_labels)
            cells = (
                " / ".join(f"{seconds:.3f}" for seconds in durations)
                for durations in (fit_seconds, score_seconds)
            )
            rows.append([f"{n_rows:,} x {n_features}", n_labels, *cells, boosting.n_iter_])
            case = f"{n_rows:,} x {n_features}, {n_labels} labels"
            ratio = fit_seconds[0] / min(fit_seconds[1:])
            report_target(f"Fit, {case}", f"{ratio:.2f}", "at most 1", ratio <= 1)
            ratio = score_seconds[0] / min(score_seconds[1:])
            report_target(f"Scores, {case}", f"{ratio:.2f}", "at most 0.5", ratio <= 0.5)
    header = ["fitted on", "labels", "seconds to fit: guided / boosting / extra trees"]
    header += [f"to score {N_SCORED_ROWS:,} rows", "boosted trees"]
    publish_results(
        args,
        "guided-speed",
        f"{describe_environment('scikit-learn')}\n\n{format_markdown_table(header, rows)}",
    )


SECTIONS = {
    "few_labels": benchmark_few_labels,
    "one_kind_labelled": benchmark_attack_types,
    "speed": benchmark_speed,
}


def main():
    os.environ["GPU_ANOMALY_KERNELS"] = "fused"  # Keeps compilation out of the timed calls.
    args = parse_args(__doc__, required_datasets=["adbench", "mixed"])
    warnings.simplefilter("ignore")  # The smallest datasets have too few rows for the rate.
    for name, run_section in SECTIONS.items():
        if args.only in name:
            run_section(args)


if __name__ == "__main__":
    main()
