"""Time common calls on tables, each against a lower bound or a common alternative."""

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from joblib import parallel_config
from sklearn.ensemble import IsolationForest

from bench.common import (
    describe_environment,
    format_markdown_table,
    make_mixed_table,
    measure_min_time,
    parse_args,
    publish_results,
    report_target,
)
from gpu_anomaly import MixtureDetector, TableDetector, detect
from gpu_anomaly.samples import payments

SINGLE_ROW_CALLS = 500  # per timing


class TableJob(NamedTuple):
    name: str
    function: Callable
    baseline_name: str
    baseline: Callable
    max_ratio: float | None = None
    """Target for the time of `function` divided by the time of `baseline`."""
    n_calls: int = 1
    """Number of library calls in one run of `function` or `baseline`."""


def make_frame_and_array(n_rows, seed):
    """Return a mixed-type pandas frame, and its numeric columns as a C-contiguous array."""
    frame = make_mixed_table(n_rows, seed).to_pandas()
    return frame, np.ascontiguousarray(frame.select_dtypes("number"))


def add_missing_values(frame):
    """Return a copy of `frame` with 3% of the numeric values replaced by NaN."""
    numeric_frame = frame.select_dtypes("number")
    missing_mask = np.random.default_rng(0).random(numeric_frame.shape) < 0.03
    return frame.assign(**numeric_frame.mask(missing_mask))


def run_isolation_forest(X):
    with parallel_config("threading", n_jobs=-1):  # Otherwise scoring uses one core.
        return IsolationForest(n_jobs=-1, random_state=0).fit(X).score_samples(X)


def build_repeated_call(function, *arguments):
    return lambda: [function(*arguments) for _ in range(SINGLE_ROW_CALLS)]


def iter_scoring_jobs(n_rows):
    train, X_train = make_frame_and_array(n_rows // 5, 0)
    frame, X = make_frame_and_array(n_rows, 1)
    numeric_frame = frame.select_dtypes("number")
    incomplete_frame = add_missing_values(frame)
    mixture = MixtureDetector(device="cpu").fit(X_train)
    numeric_model = TableDetector(device="cpu").fit(train[list(numeric_frame)])
    model = TableDetector(device="cpu").fit(train)
    baseline = (
        f"`MixtureDetector` on the numeric columns of {n_rows:,} rows",
        lambda: mixture.decision_function(X),
    )
    yield TableJob(
        "score a frame of the numeric columns",
        lambda: numeric_model.decision_function(numeric_frame),
        *baseline,
        max_ratio=1.3,
    )
    yield TableJob(
        "score numeric and categorical columns",
        lambda: model.decision_function(frame),
        *baseline,
        max_ratio=3,
    )
    yield TableJob(
        "the same with 3% of numeric values missing",
        lambda: model.decision_function(incomplete_frame),
        *baseline,
        max_ratio=5,
    )
    yield TableJob(
        f"`reasons` for {n_rows // 50:,} rows",
        lambda: model.reasons(frame[: n_rows // 50]),
        *baseline,
        max_ratio=2,
    )
    baseline = "one row through `MixtureDetector`", build_repeated_call(mixture.predict, X[:1])
    record = frame.iloc[0].to_dict()
    yield TableJob(
        "one row as a pandas frame",
        build_repeated_call(model.predict, frame[:1]),
        *baseline,
        max_ratio=4,
        n_calls=SINGLE_ROW_CALLS,
    )
    yield TableJob(
        "one row as a mapping",
        build_repeated_call(model.predict, record),
        *baseline,
        max_ratio=2,
        n_calls=SINGLE_ROW_CALLS,
    )


def iter_fitting_jobs(n_rows):
    frame, X = make_frame_and_array(n_rows // 5, 0)
    incomplete_frame = add_missing_values(frame)
    baseline = "`MixtureDetector.fit` on the numeric columns", lambda: MixtureDetector().fit(X)
    yield TableJob(
        f"fit {n_rows // 5:,} rows", lambda: TableDetector().fit(frame), *baseline, max_ratio=4
    )
    yield TableJob(
        "the same fit with missing values",
        lambda: TableDetector().fit(incomplete_frame),
        *baseline,
        max_ratio=4,
    )
    n_groups = max(n_rows // 1000, 10)
    ungrouped_frame = frame[: 60 * n_groups]
    grouped_frame = ungrouped_frame.assign(site=np.arange(len(ungrouped_frame)) % n_groups)
    yield TableJob(
        f"`by=` with {n_groups:,} groups of 60 rows",
        lambda: TableDetector(by="site").fit(grouped_frame),
        "the same fit without `by=`",
        lambda: TableDetector().fit(ungrouped_frame),
        max_ratio=5,
    )
    small_frame = frame[:2000]
    baseline = "`IsolationForest` on the numeric columns", lambda: run_isolation_forest(X[:2000])
    yield TableJob(
        "fit and predict on 2,000 rows",
        lambda: TableDetector().fit(small_frame).predict(small_frame),
        *baseline,
        max_ratio=2,
    )
    rng = np.random.default_rng(0)
    n_categorical = 50 if n_rows > 10**5 else 5
    categorical_columns = {
        f"w{index}": rng.choice(list("abcdefgh"), len(small_frame))
        for index in range(n_categorical)
    }
    wide_frame = small_frame.assign(**categorical_columns)
    yield TableJob(
        f"with {n_categorical} more categorical columns",
        lambda: TableDetector().fit(wide_frame).predict(wide_frame),
        *baseline,
    )


def iter_detect_jobs(n_rows):
    frame, X = make_frame_and_array(n_rows, 0)
    numeric_frame = frame.select_dtypes("number")
    baseline_name = "`IsolationForest`'s fit and scores"
    yield TableJob(
        f"`detect` on {n_rows:,} x 12",
        lambda: detect(numeric_frame),
        baseline_name,
        lambda: run_isolation_forest(X),
        max_ratio=0.25,
    )
    X_wide = np.random.default_rng(0).normal(size=(200, 9 * n_rows // 1000))
    yield TableJob(
        f"`detect` on 200 x {X_wide.shape[1]:,}",
        lambda: detect(X_wide),
        baseline_name,
        lambda: run_isolation_forest(X_wide),
    )


def score_with_groupby(frame):
    """Fit and score payments in pandas, with one group-by per conditional distribution.

    The three distributions are those that the model learns: amount, time of day and country,
    each given the customer.
    """
    angle = (frame["time"] - frame["time"].dt.normalize()).dt.seconds * (2 * np.pi / 86_400)
    features = frame.assign(
        log_amount=np.log(frame["amount"]), cos=np.cos(angle), sin=np.sin(angle)
    )
    amount_stats = features.groupby("customer_id")["log_amount"].agg(["mean", "std"])
    time_means = features.groupby("customer_id")[["cos", "sin"]].mean()
    country_counts = features.groupby(["customer_id", "country"]).size().rename("country_count")
    features = features.join(amount_stats, on="customer_id")
    features = features.join(time_means, on="customer_id", rsuffix="_mean")
    features = features.join(country_counts, on=["customer_id", "country"])
    time_score = 1 - features["cos"] * features["cos_mean"] - features["sin"] * features["sin_mean"]
    amount_score = ((features["log_amount"] - features["mean"]) / features["std"]).abs()
    return amount_score + time_score + 1 / features["country_count"]


def iter_key_jobs(n_rows):
    def prepare_payments(n_payments, n_customers):
        """Return a frame of payments, and a callable that fits and scores it."""
        frame = payments(n_payments, n_customers).drop(columns=["fraud", "kind"])
        return frame, lambda: TableDetector().fit(frame).decision_function(frame)

    n_customers = n_rows // 10
    frame, fit_and_score = prepare_payments(n_rows, n_customers)
    yield TableJob(
        f"fit and score {n_rows:,} payments of {n_customers:,} customers",
        fit_and_score,
        "pandas, one group-by per conditional distribution",
        lambda: score_with_groupby(frame),
        max_ratio=3,
    )
    baseline = f"{n_rows:,} payments", fit_and_score
    yield TableJob(
        "ten times the payments",
        prepare_payments(10 * n_rows, n_customers)[1],
        *baseline,
        max_ratio=12,
    )
    yield TableJob(
        "and ten times the customers", prepare_payments(10 * n_rows, n_rows)[1], *baseline
    )


SECTIONS = {
    "scoring": iter_scoring_jobs,
    "fitting": iter_fitting_jobs,
    "ranking": iter_detect_jobs,
    "keys": iter_key_jobs,
}


def format_duration(seconds):
    return f"{1e6 * seconds:,.0f} µs" if seconds < 1e-3 else f"{1e3 * seconds:,.0f} ms"


def run_job(job, repeats):
    """Time `job`, report its target, and return its table row."""
    seconds = measure_min_time(job.function, repeats) / job.n_calls
    baseline_seconds = measure_min_time(job.baseline, repeats) / job.n_calls
    ratio = seconds / baseline_seconds
    if job.max_ratio:
        report_target(job.name, f"{ratio:.2f}x", f"{job.max_ratio}x", ratio <= job.max_ratio)
    return [
        job.name,
        format_duration(seconds),
        job.baseline_name,
        format_duration(baseline_seconds),
        f"{ratio:.2f}x",
    ]


def main():
    args = parse_args(__doc__)
    warnings.simplefilter("ignore")  # The smallest tables have too few rows for the rate.
    os.environ["GPU_ANOMALY_KERNELS"] = "portable" if args.quick else "fused"
    n_rows, repeats = (5000, 1) if args.quick else (1_000_000, 7)
    rows = []
    for name, iter_jobs in SECTIONS.items():
        if args.only not in name:
            continue
        for job in iter_jobs(n_rows):
            if name != "keys":  # Warm-up. Earlier sections compile the kernels that "keys" uses.
                job.function()
            rows.append(run_job(job, repeats))
    text = format_markdown_table(["job", "time", "baseline", "baseline time", "time ratio"], rows)
    publish_results(
        args, "table-speed", f"{describe_environment('pandas', 'scikit-learn')}\n\n{text}"
    )


if __name__ == "__main__":
    main()
