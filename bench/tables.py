"""Accuracy on real tables against PyOD, and the speed of `MixtureDetector` and `detect`.

The accuracy benchmarks use the default parameters.
"""

import os
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler

from bench.adbench import sample_stratified
from bench.command_line import CLI_SCRIPT, measure_script
from bench.common import (
    describe_environment,
    format_markdown_table,
    format_target_status,
    measure_min_time,
    parse_args,
    publish_results,
)
from gpu_anomaly import MixtureDetector, TableDetector, detect

N_COMPONENTS = 32
make_one_hot_encoder = partial(OneHotEncoder, handle_unknown="ignore", sparse_output=False)
# name -> factory of (scaler of the numeric columns, encoder of the categorical columns)
PREPROCESSORS = {
    "standardised numbers, one-hot": lambda: (StandardScaler(), make_one_hot_encoder()),
    "all standardised": lambda: (
        StandardScaler(),
        make_pipeline(make_one_hot_encoder(), StandardScaler()),
    ),
    "numbers in [0, 1], one-hot": lambda: (MinMaxScaler(), make_one_hot_encoder()),
    "standardised numbers, integer codes": lambda: (
        StandardScaler(),
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ),
}


def preprocess_frames(preprocessor_name, train, *frames):
    """Fit a preprocessor to `train`, and return the arrays of `train` and of each of `frames`.

    Missing numeric values are imputed with the median. Missing categories form a separate level.
    """
    numeric_columns = [name for name in train.select_dtypes("number") if train[name].notna().any()]
    categorical_columns = list(train.select_dtypes(exclude="number"))
    scaler, encoder = PREPROCESSORS[preprocessor_name]()
    transformer = ColumnTransformer(
        [
            ("numeric", make_pipeline(SimpleImputer(strategy="median"), scaler), numeric_columns),
            ("categorical", encoder, categorical_columns),
        ]
    )
    fill_values = dict.fromkeys(categorical_columns, "")
    train, *frames = (frame.fillna(fill_values) for frame in (train, *frames))
    transformer.fit(train)
    return [transformer.transform(frame) for frame in (train, *frames)]


def load_labelled_csv(path, label_column="label"):
    """Return the frame without `to_label_vector`, and that column as an integer array."""
    frame = pd.read_csv(path)
    return frame, frame.pop(label_column).to_numpy().astype(int)


def benchmark_one_class(args):
    aucs = defaultdict(lambda: defaultdict(list))  # method -> dataset -> one value per seed
    false_alarm_rates = defaultdict(list)  # dataset -> one value per seed
    max_rows = 400 if args.quick else 10_000
    for path in sorted((args.data / "mixed").glob("*.csv.gz"))[: 2 if args.quick else None]:
        frame, y = load_labelled_csv(path)
        dataset = path.name.split(".")[0]
        for seed in range(1 if args.quick else 3):
            normal, anomalous = sample_stratified(y, max_rows, np.random.default_rng(seed))
            train_indices, held_out = np.array_split(normal, 2)
            test_indices = [*held_out, *anomalous]
            train, test = frame.iloc[train_indices], frame.iloc[test_indices]
            model = TableDetector(device="cpu", random_state=seed).fit(train)
            scores_by_method = {"`TableDetector()`": model.decision_function(test)}
            false_alarm_rates[dataset].append(model.predict(frame.iloc[held_out]).mean())
            for preprocessor_name in PREPROCESSORS:
                X_train, X_test = preprocess_frames(preprocessor_name, train, test)
                baselines = [KNN(algorithm="brute")]
                # Trees are scale-invariant, so one scaling per encoding is sufficient.
                if preprocessor_name.startswith("standardised"):
                    baselines.append(IForest(random_state=seed))
                for baseline in baselines:
                    method = f"PyOD {type(baseline).__name__}: {preprocessor_name}"
                    scores_by_method[method] = baseline.fit(X_train).decision_function(X_test)
            for method, scores in scores_by_method.items():
                # A row with too few observed values has a NaN score and is never flagged.
                scores = np.nan_to_num(scores, nan=np.nanmin(scores))
                aucs[method][dataset].append(100 * roc_auc_score(y[test_indices], scores))
    mean_aucs = {method: np.mean(list(trials.values()), axis=1) for method, trials in aucs.items()}
    rows = [
        [method, *(f"{auc:.1f}" for auc in [*values, values.mean()])]
        for method, values in sorted(mean_aucs.items())
    ]
    rates = np.mean(list(false_alarm_rates.values()), axis=1)
    rows.append(["false alarms of `TableDetector()`", *(f"{rate:.2%}" for rate in rates), ""])
    text = format_markdown_table(["ROC AUC", *false_alarm_rates, "mean"], rows)
    publish_results(
        args, "tables-one-class", f"{describe_environment('pyod', 'scikit-learn')}\n\n{text}"
    )
    auc, *baseline_aucs = (values.mean() for values in mean_aucs.values())
    print(f"Mean ROC AUC >= the best baseline's: {format_target_status(auc >= max(baseline_aucs))}")
    print(
        "Median false alarm rate of 0.5-1.5%: "
        f"{format_target_status(0.005 <= np.median(rates) <= 0.015)}"
    )


def benchmark_unsupervised(args):
    kdd_frame, kdd_labels = load_labelled_csv(args.data / "mixed/nsl_kdd.csv.gz")
    credit_cards = load_labelled_csv(args.data / "csv/creditcard_sample.csv", "Class")
    results = defaultdict(list)
    for seed in range(1 if args.quick else 5):
        rng = np.random.default_rng(seed)
        normal = np.flatnonzero(kdd_labels == 0)[: 1000 if args.quick else None]
        attacks = rng.choice(np.flatnonzero(kdd_labels), len(normal) // 49, replace=False)
        indices = np.sort([*normal, *attacks])
        datasets = {
            "NSL-KDD, 2% attacks": (kdd_frame.iloc[indices], kdd_labels[indices]),
            "credit cards": credit_cards,
        }
        for dataset, (frame, y) in datasets.items():
            (X,) = preprocess_frames("standardised numbers, one-hot", frame)
            result = detect(frame, device="cpu", random_state=seed)
            scores_by_method = {
                "`detect`": result["anomaly_score"].to_numpy(),
                "PyOD IForest": IForest(random_state=seed).fit(X).decision_scores_,
            }
            numeric_frame = frame.select_dtypes("number")
            if numeric_frame.shape != frame.shape:
                forest = IForest(random_state=seed).fit(numeric_frame.to_numpy())
                scores_by_method["PyOD IForest, numeric columns only"] = forest.decision_scores_
            for method, scores in scores_by_method.items():
                precision_at_100 = y[np.argsort(-scores)[:100]].mean()
                results[dataset, method].append(
                    (roc_auc_score(y, scores), average_precision_score(y, scores), precision_at_100)
                )
    means = {key: 100 * np.mean(trials, axis=0) for key, trials in results.items()}
    rows = [[*key, *(f"{value:.1f}" for value in values)] for key, values in means.items()]
    header = ["table", "method", "ROC AUC", "average precision", "anomalies in the top 100"]
    publish_results(args, "tables-unlabelled", format_markdown_table(header, rows))
    metrics, *baseline_metrics = (
        values[:2] for (dataset, _), values in means.items() if "KDD" in dataset
    )
    margins = metrics - np.max(baseline_metrics, axis=0)
    for metric, margin in zip(header[2:4], margins, strict=True):
        print(
            f"NSL-KDD {metric}, margin {margin:+.1f} (target -1): "
            f"{format_target_status(margin >= -1)}"
        )
    print(
        "Credit cards, ROC AUC above 95: "
        f"{format_target_status(means['credit cards', '`detect`'][0] > 95)}"
    )


def benchmark_transactions(args):
    frame = pd.read_parquet(args.data / "transactions.parquet")[:: 20 if args.quick else 1]
    is_fraud = frame.pop("TX_FRAUD") == 1
    scenario = frame.pop("TX_FRAUD_SCENARIO")
    is_training_period = frame["TX_DATETIME"] < "2018-05-16"
    is_test = ~is_training_period & scenario.isin([0, 3])
    train = frame[is_training_period & ~is_fraud]
    test, y = frame[is_test], is_fraud[is_test].to_numpy()
    rows = []
    for name, exclude in (("`TableDetector()`", None), ("without `CUSTOMER_ID`", "CUSTOMER_ID")):
        model = TableDetector(exclude=exclude).fit(train)
        precision = average_precision_score(y, model.decision_function(test))
        rows.append([name, f"{precision:.2f}", f"{model.predict(test[~y]).mean():.2%}"])
    mean_amounts = test["CUSTOMER_ID"].map(train.groupby("CUSTOMER_ID")["TX_AMOUNT"].mean())
    precision = average_precision_score(y, (test["TX_AMOUNT"] / mean_amounts).fillna(1))
    rows.append(["amount divided by the customer's mean", f"{precision:.2f}", ""])
    publish_results(
        args,
        "transactions",
        format_markdown_table(["method", "average precision", "false alarms"], rows),
    )
    print(f"Average precision >= 0.85: {format_target_status(float(rows[0][1]) >= 0.85)}")


def make_mixture_rows(n_rows, n_features, seed):
    """Sample overlapping correlated clusters. The distribution does not depend on `seed`."""
    parameter_rng = np.random.default_rng(n_features)
    centers = parameter_rng.normal(size=(N_COMPONENTS, n_features)) * 8 / np.sqrt(n_features)
    noise = parameter_rng.normal(size=(n_features, n_features))
    mixing = np.eye(n_features) + noise / (2 * np.sqrt(n_features))
    rng = np.random.default_rng([seed, 1])
    components = rng.integers(N_COMPONENTS, size=n_rows)
    return centers[components] + rng.standard_normal((n_rows, n_features)) @ mixing


def build_sklearn_mixture(model, dtype):
    """Return a `GaussianMixture` with the parameters of the fitted `model`, cast to `dtype`."""
    mixture = GaussianMixture(model.n_components_)
    mixture.weights_ = model.weights_.astype(dtype)
    mixture.means_ = model.means_.astype(dtype)
    precisions = np.linalg.inv(model.covariances_)
    mixture.precisions_cholesky_ = np.linalg.cholesky(precisions).astype(dtype)
    return mixture


def benchmark_mixture_speed(args):
    timings = {}  # job name -> (seconds, baseline seconds, target speedup)
    n_train, n_test = (2000, 2000) if args.quick else (100_000, 250_000)
    for n_features in (8, 32):
        X_train = make_mixture_rows(n_train, n_features, 0)
        X_test = make_mixture_rows(n_test, n_features, 1)
        model = MixtureDetector(N_COMPONENTS, device="cpu").fit(X_train)
        baseline = GaussianMixture(N_COMPONENTS, random_state=0)
        timings[f"fit {n_train:,} x {n_features}"] = (
            measure_min_time(partial(model.fit, X_train)),
            measure_min_time(partial(baseline.fit, X_train)),
            3,
        )
        for dtype in (np.float64, np.float32):
            X = X_test.astype(dtype)
            score_model = partial(model.decision_function, X)
            score_baseline = partial(build_sklearn_mixture(model, dtype).score_samples, X)
            np.testing.assert_allclose(score_model(), -score_baseline(), rtol=1e-4)
            name = f"score {n_test:,} x {n_features}, {dtype.__name__}"
            timings[name] = measure_min_time(score_model), measure_min_time(score_baseline), 5
    rows = [
        [
            name,
            f"{seconds:.3f} s",
            f"{baseline_seconds:.3f} s",
            f"{baseline_seconds / seconds:.1f}x",
        ]
        for name, (seconds, baseline_seconds, _) in timings.items()
    ]
    text = format_markdown_table(["job", "`MixtureDetector`", "`GaussianMixture`", "speedup"], rows)
    publish_results(args, "mixture-speed", f"{describe_environment('scikit-learn')}\n\n{text}")
    for name, (seconds, baseline_seconds, min_speedup) in timings.items():
        is_met = baseline_seconds >= min_speedup * seconds
        print(f"{name}, at least {min_speedup}x: {format_target_status(is_met)}")


def write_mixture_parquet(path, n_batches, batch_rows):
    frames = (
        pd.DataFrame(make_mixture_rows(batch_rows, 16, seed)).add_prefix("x")
        for seed in range(n_batches)
    )
    batches = map(pa.Table.from_pandas, frames)
    first_batch = next(batches)
    with pq.ParquetWriter(path, first_batch.schema) as writer:
        writer.write_table(first_batch)
        for batch in batches:
            writer.write_table(batch)


def benchmark_detect_scaling(args):
    batch_rows = 2000 if args.quick else 250_000
    runs = {}  # row count -> (seconds, peak bytes)
    with tempfile.TemporaryDirectory(dir=args.out) as directory_name:
        directory = Path(directory_name)
        for n_batches in (1, 2) if args.quick else (1, 2, 4, 8):
            write_mixture_parquet(directory / "data.parquet", n_batches, batch_rows)
            runs[batch_rows * n_batches] = measure_script(
                directory, CLI_SCRIPT, "detect", "data.parquet", "-o", "out.parquet"
            )
    rows = [
        [f"{n_rows:,}", f"{seconds:.1f} s", f"{peak_bytes / 1e6:,.0f} MB"]
        for n_rows, (seconds, peak_bytes) in runs.items()
    ]
    text = format_markdown_table(["rows of 16 numeric columns", "time", "peak memory"], rows)
    publish_results(args, "detect-scale", f"{describe_environment('pyarrow')}\n\n{text}")
    (seconds, peak_bytes), (doubled_seconds, doubled_bytes) = list(runs.values())[-2:]
    print(
        "2x the rows, at most 2.2x the time: "
        f"{format_target_status(doubled_seconds <= 2.2 * seconds)}"
    )
    print(
        "2x the rows, at most 1.2x the memory: "
        f"{format_target_status(doubled_bytes <= 1.2 * peak_bytes)}"
    )


SECTIONS = {
    "one_class": benchmark_one_class,
    "unlabelled": benchmark_unsupervised,
    "transactions": benchmark_transactions,
    "mixture_speed": benchmark_mixture_speed,
    "detect_scale": benchmark_detect_scaling,
}


def main():
    required_datasets = ["mixed", "csv/creditcard_sample.csv", "transactions.parquet"]
    args = parse_args(__doc__, required_datasets)
    warnings.simplefilter("ignore")  # The smallest tables have too few rows for the rate.
    os.environ["GPU_ANOMALY_KERNELS"] = "fused"  # Keeps compilation out of the timed calls.
    for name, run_section in SECTIONS.items():
        if args.only in name:
            run_section(args)


if __name__ == "__main__":
    main()
