"""Benchmark Monitor: accuracy on public and generated logs, and speed against pandas and stumpy."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import average_precision_score

from bench import common
from gpu_anomaly import Monitor
from gpu_anomaly.monitoring.scorer import LogScorer
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.results.summary import ScoringSummary

TAXI_EVENTS = {
    "marathon": ("2014-11-01", "2014-11-03"),
    "Thanksgiving": ("2014-11-27", "2014-11-28"),
    "Christmas": ("2014-12-25", "2014-12-26"),
    "New Year": ("2015-01-01", "2015-01-02"),
    "snowstorm": ("2015-01-27", "2015-01-28"),
}


def print_target(description, is_met):
    print(f"Target: {description}: {common.format_target_status(is_met)}")


def make_ar1_series(n_rows, n_columns, phi, seed):
    """Return independent AR(1) columns with coefficient `phi`, after a burn-in of 1,000 rows."""
    noise = np.random.default_rng(seed).normal(size=(n_rows + 1000, n_columns))
    return lfilter([1], [1, -phi], noise, axis=0)[1000:]


def evaluate_skab(data_directory, quick=False):
    """Follow SKAB's protocol: fit on each file's first 400 rows, and pool the rest's counts."""
    names = ["tp", "fp", "fn", "tn", "faults", "faults_found", "incidents", "false_incidents"]
    file_counts = []
    for path in sorted((data_directory / "skab").glob("*.csv"))[: 2 if quick else None]:
        log = pd.read_csv(path, sep=";")
        y = log.pop("anomaly")[400:]
        log = log.drop(columns="changepoint")
        metrics = ScoringSummary.from_table(Monitor().fit(log[:400]), log[400:], y).metrics
        file_counts.append([metrics[name] for name in names])
    counts = dict(zip(names, np.sum(file_counts, axis=0).astype(int).tolist(), strict=True))
    tp, fp, fn, tn = (counts[name] for name in names[:4])
    return counts | {"f1": 2 * tp / (2 * tp + fp + fn), "false_alarms": fp / (fp + tn)}


def evaluate_anomaly_free_run(data_directory):
    """Return the flag rate on the second half of SKAB's anomaly-free run."""
    log = pd.read_csv(data_directory / "csv/skab_anomaly-free.csv", sep=";")
    half = len(log) // 2
    return Monitor().fit(log[:half]).predict(log[half:]).mean()


def evaluate_tennessee_eastman(data_directory):
    """Return the detection rate from row 160, where faults start, and the false alarm rate."""
    runs = np.load(data_directory / "tennessee_eastman.npz")
    model = Monitor().fit(runs["train"])
    rates = [model.predict(runs[name])[160:].mean() for name in runs if name.startswith("fault")]
    return np.mean(rates), model.predict(runs["healthy"]).mean()


def evaluate_taxi(data_directory):
    """Return the incident count, and the known events that the top 10 incidents overlap."""
    log = pd.read_csv(data_directory / "csv/nyc_taxi.csv", parse_dates=["timestamp"])
    is_training = log["timestamp"] < "2014-11-01"
    incidents = Monitor().fit(log[is_training]).incidents(log[~is_training])
    top_incidents = incidents.nlargest(10, "peak_score")
    return len(incidents), [
        name
        for name, (start, stop) in TAXI_EVENTS.items()
        if ((top_incidents["start"] < stop) & (top_incidents["end"] >= start)).any()
    ]


def evaluate_ecg(data_directory):
    """Return the average precision and the false alarm rate."""
    record = np.load(data_directory / "logs/ecg.npz")
    model = Monitor().fit(record["train"])
    scores = model.decision_function(record["test"])
    false_alarm_rate = np.mean(scores[record["y"] == 0] > model.threshold_)
    return average_precision_score(record["y"], scores), false_alarm_rate


def run_public_logs(args):
    metrics = evaluate_skab(args.data, args.quick)
    skab_f1 = metrics["f1"]
    skab_false_alarms = metrics["false_alarms"]
    anomaly_free_rate = evaluate_anomaly_free_run(args.data)
    plant_detection, plant_false_alarms = evaluate_tennessee_eastman(args.data)
    n_incidents, events = evaluate_taxi(args.data)
    ecg_precision, ecg_false_alarms = evaluate_ecg(args.data)
    rows = [
        ["SKAB, rows", f"F1 {skab_f1:.3f}, with {skab_false_alarms:.1%} false alarms"],
        [
            "SKAB, incidents",
            f"{metrics['faults_found']} of {metrics['faults']} faults found; "
            f"{metrics['false_incidents']} of {metrics['incidents']} incidents are false",
        ],
        ["SKAB's anomaly-free run", f"{anomaly_free_rate:.1%} of the second half flagged"],
        [
            "Tennessee Eastman",
            f"{plant_detection:.1%} detection, with {plant_false_alarms:.1%} false alarms",
        ],
        [
            "New York taxis",
            f"{len(events)} of 5 known events are among the 10 worst of {n_incidents} incidents",
        ],
        [
            "Heartbeats",
            f"Average precision {ecg_precision:.2f}, with {ecg_false_alarms:.1%} false alarms",
        ],
    ]
    common.publish_results(
        args, "monitoring-accuracy", common.format_markdown_table(["log", "result"], rows)
    )
    print_target("SKAB F1 0.81 at 17% false alarms", skab_f1 >= 0.81 and skab_false_alarms <= 0.17)
    print_target("SKAB F1 0.83 at 13.5%", skab_f1 >= 0.83 and skab_false_alarms <= 0.135)
    print_target(
        "31 faults, 12 false incidents",
        metrics["faults_found"] >= 31 and metrics["false_incidents"] <= 12,
    )
    print_target("at most 5% of the anomaly-free run", anomaly_free_rate <= 0.05)
    print_target(
        "Tennessee Eastman, 96% at 1.5%", plant_detection >= 0.96 and plant_false_alarms <= 0.015
    )
    print_target("heartbeats, 0.8 at 10%", ecg_precision >= 0.8 and ecg_false_alarms <= 0.1)
    print_target("4 taxi events", len(events) >= 4)


def run_generated(args):
    n_train = 10_000
    n_seeds = 1 if args.quick else 10
    rows = []
    stationary_rates = []
    for phi, name in ((0, "independent"), (0.9, "AR(0.9)"), (0.99, "AR(0.99)"), (1, "random walk")):
        rows.append([name])
        for n_columns in (1, 6):
            logs = (make_ar1_series(4 * n_train, n_columns, phi, seed) for seed in range(n_seeds))
            rates = [Monitor().fit(X[:n_train]).predict(X[n_train:]).mean() for X in logs]
            rows[-1].append(f"{np.mean(rates):.1%} ({min(rates):.1%} to {max(rates):.1%})")
            if phi < 1:
                stationary_rates += rates
    common.publish_results(
        args,
        "monitoring-rates",
        common.format_markdown_table(["series", "1 column", "6 columns"], rows),
    )
    in_range = np.mean([0.003 <= rate <= 0.02 for rate in stationary_rates])
    print_target(
        f"0.3% to 2% false alarms on stationary series ({in_range:.0%} of runs)", in_range == 1
    )


def compute_pandas_views(frame):
    """Return Monitor's four feature sets: changes, values, and rolling means of 4 and 16 rows."""
    change = frame - frame.rolling(8).mean().shift()
    means = [frame.rolling(window, min_periods=1).mean() for window in (4, 16)]
    return [change.fillna(0), frame, *means]


def compute_pandas_scores(frame, gaussians):
    """Compute Monitor's four Mahalanobis distances and its stuck-sensor check with pandas."""
    views = compute_pandas_views(frame)
    distances = [
        gaussian.mahalanobis(view) for gaussian, view in zip(gaussians, views, strict=True)
    ]
    is_stuck = (frame.diff() == 0).rolling(8).sum().to_numpy() == 8
    return np.maximum(np.max(distances, axis=0), 4 * is_stuck.any(axis=1))


def make_sensor_log(rows_per_entity, n_sensors, n_entities=1):
    values = make_ar1_series(rows_per_entity * n_entities, n_sensors, 0.7, 0)
    frame = pd.DataFrame(values).add_prefix("sensor ")
    time = np.tile(pd.date_range("2024", periods=rows_per_entity, freq="s"), n_entities)
    return frame.assign(time=time, machine=np.repeat(np.arange(n_entities), rows_per_entity))


def measure_batch_speed(args, n_sensors, missing_fraction):
    n_rows = 10_000 if args.quick else 8_000_000 // n_sensors
    log = make_sensor_log(n_rows, n_sensors).drop(columns="machine")
    values = log.drop(columns="time")
    model = Monitor(device="cpu").fit(log[:5000])
    gaussians = [EmpiricalCovariance().fit(view) for view in compute_pandas_views(values[:5000])]
    values = values.mask(np.random.default_rng(0).random(values.shape) < missing_fraction)
    log = values.assign(time=log["time"])
    for _ in range(3):  # warm-up: the kernel is loaded only after enough accumulated work
        model.decision_function(log)
    seconds = common.measure_min_time(lambda: model.decision_function(log))
    pandas_seconds = common.measure_min_time(
        lambda: compute_pandas_scores(values.fillna(0) if missing_fraction else values, gaussians)
    )
    speedup = pandas_seconds / seconds
    job = f"{len(log):,} rows of {n_sensors} sensors"
    if missing_fraction:
        job += f", {missing_fraction:.0%} empty"
    print_target(f"5x pandas on {job}", speedup >= 5)
    text = f"{len(log) / seconds / 1e6:.1f} million rows a second, {speedup:.1f}x pandas"
    return [f"Scores of {job}", text]


def measure_subsequence_speed(args):
    """Time fitting and scoring, against a matrix profile with the same rows and window length."""
    import stumpy

    record = np.load(args.data / "logs/ecg.npz")
    train = record["train"].astype(float)
    test = record["test"][: 2000 if args.quick else None].astype(float)
    model: Model = Monitor().fit(train).model_
    assert isinstance(model.scorer, LogScorer)
    (subsequence_model,) = model.scorer.series[0].subsequence_detectors
    window = subsequence_model.block_size * subsequence_model.nearest.n_columns

    def compute_matrix_profile(rows):
        return stumpy.stump(rows.ravel(), window, train.ravel(), ignore_trivial=False)

    compute_matrix_profile(test[: 2 * window])  # warm-up: JIT compilation
    seconds = common.measure_min_time(
        lambda: Monitor(device="cpu").fit(train).decision_function(test)
    )
    speedup = common.measure_min_time(lambda: compute_matrix_profile(test)) / seconds
    print_target("subsequence scoring at twice stumpy's speed", speedup >= 2)
    return [f"Fit and scores of {len(test):,} heartbeat samples", f"{speedup:.1f}x stumpy"]


def run_speed(args):
    rows = [
        measure_batch_speed(args, n_sensors, missing_fraction)
        for n_sensors, missing_fraction in ((8, 0), (8, 0.01), (32, 0))
    ]
    if args.data and (args.data / "logs/ecg.npz").exists() and find_spec("stumpy"):
        rows.append(measure_subsequence_speed(args))

    log = make_sensor_log(6000, 8).drop(columns="machine")
    model = Monitor().fit(log[:5000])
    n_updates = 50 if args.quick else 1000
    inputs_by_type = {
        "a mapping": log[-n_updates:].to_dict("records"),
        "a mapping of text": log[-n_updates:].astype(str).to_dict("records"),
        "a pandas frame": [log[-offset - 1 :][:1] for offset in range(n_updates)][::-1],
    }
    for input_type, inputs in inputs_by_type.items():
        seconds = common.measure_min_time(
            lambda inputs=inputs: list(map(model.watch().update, inputs))
        )
        seconds /= n_updates
        job = f"`update` with one row of 8 sensors, as {input_type}"
        rows.append([job, f"{seconds * 1e6:.0f} µs"])
        print_target(f"an update with {input_type} in 200 µs", seconds < 200e-6)

    fit_seconds = []
    for n_entities in (2, 20) if args.quick else (100, 1000):
        log = make_sensor_log(500, 8, n_entities).sort_values("time", kind="stable")
        fit_seconds.append(common.measure_min_time(lambda log=log: Monitor(by="machine").fit(log)))
        rows.append([f"Fit of {n_entities:,} machines, 500 rows each", f"{fit_seconds[-1]:.2f} s"])
    print_target("10x the entities in at most 12x the time", fit_seconds[1] <= 12 * fit_seconds[0])
    text = (
        common.format_markdown_table(["job", "speed"], rows)
        + "\n\n"
        + common.describe_environment("pandas", "scikit-learn")
    )
    common.publish_results(args, "monitoring-speed", text)


def main():
    args = common.parse_args(__doc__)
    sections = {"public_logs": run_public_logs, "generated": run_generated, "speed": run_speed}
    for name, run_section in sections.items():
        if name == "public_logs" and not (args.data and (args.data / "skab").exists()):
            print("Skipping the public logs: pass the directory that contains them as --data.")
        elif args.only in name:
            run_section(args)


if __name__ == "__main__":
    main()
