"""Benchmark Monitor's incidents by their opening times, on NAB, server logs and healthy noise."""

import json

import numpy as np
import pandas as pd

from bench import common
from bench.monitoring import make_ar1_series, print_target
from gpu_anomaly import Monitor
from gpu_anomaly.results.summary import ScoringSummary

FALSE_ALARM_COST = 0.11
"""In NAB's standard profile, where a detected window scores up to 1, and a missed one -1."""
ROWS_PER_DAY = 288


def compute_nab_sigmoid(relative_position):
    """Return NAB's weight for a detection, from its offset past a window's end in window widths."""
    return -1.0 if relative_position > 3 else 2 / (1 + np.exp(5 * relative_position)) - 1


def compute_nab_raw_score(detection_rows, windows):
    """Score one series, from ascending `detection_rows` and the (first, last) rows of `windows`."""
    window_scores = [-1.0] * len(windows)
    penalty = 0.0
    for row in detection_rows:
        started = [index for index, (first, _) in enumerate(windows) if first <= row]
        if not started:
            penalty += FALSE_ALARM_COST
            continue
        index = started[-1]
        first, last = windows[index]
        if row <= last:
            relative_position = -(last - row + 1) / (last - first + 1)
            score = compute_nab_sigmoid(relative_position) / compute_nab_sigmoid(-1)
            window_scores[index] = max(window_scores[index], score)
        else:
            penalty -= FALSE_ALARM_COST * compute_nab_sigmoid((row - last) / (last - first))
    return sum(window_scores) - penalty


def evaluate_nab(data_directory, quick=False):
    """Return the standard score of the high-priority incidents, and the high and low counts."""
    labels = json.loads((data_directory / "logs/nab/windows.json").read_text())
    raw_score = n_windows = n_high = n_low = 0
    for name, time_ranges in list(labels.items())[: 5 if quick else None]:
        log = pd.read_csv(data_directory / f"logs/nab/{name}.gz", parse_dates=["timestamp"])
        n_training_rows = min(int(0.15 * len(log)), 750)
        incidents = Monitor().fit(log[:n_training_rows]).incidents(log[n_training_rows:])
        alert_times = incidents["opened"][incidents["priority"] == "high"].sort_values()
        times = log["timestamp"]
        windows = [times.searchsorted(pd.to_datetime(bounds)).tolist() for bounds in time_ranges]
        raw_score += compute_nab_raw_score(times.searchsorted(alert_times), windows)
        n_windows += len(windows)
        n_high += len(alert_times)
        n_low += len(incidents) - len(alert_times)
    return 100 * (raw_score + n_windows) / (2 * n_windows), n_high, n_low


def evaluate_servers(data_directory, quick=False):
    """Return the numbers of faults, of faults detected within 16 rows, and of false incidents."""
    names = ("faults", "faults_found", "false_incidents")
    counts = []
    for path in sorted((data_directory / "logs").glob("smd_*.npz"))[: 1 if quick else None]:
        server = np.load(path)
        metrics = ScoringSummary.from_table(
            Monitor().fit(server["train"]), server["test"], server["y"]
        ).metrics
        counts.append([metrics[name] for name in names])
    return np.sum(counts, axis=0).tolist()


def count_noise_incidents(n_series):
    """Return the high and low incident counts of one healthy day, after a week of training."""
    n_rows = 8 * ROWS_PER_DAY
    times = pd.date_range("2024", periods=n_rows, freq="5min")
    values = [
        make_ar1_series(n_rows, 1, (0, 0.5, 0.9)[host % 3], host)[:, 0] for host in range(n_series)
    ]
    hosts = np.repeat(np.arange(n_series), n_rows)
    log = pd.DataFrame({"time": np.tile(times, n_series), "host": hosts, "load": np.hstack(values)})
    is_training = log["time"] < times[-ROWS_PER_DAY]
    priorities = Monitor(by="host").fit(log[is_training]).incidents(log[~is_training])["priority"]
    return int(np.sum(priorities == "high")), int(np.sum(priorities == "low"))


def main():
    args = common.parse_args(__doc__, ["logs"])
    score, nab_high, nab_low = evaluate_nab(args.data, args.quick)
    n_faults, n_detected, n_false = evaluate_servers(args.data, args.quick)
    n_series = 30 if args.quick else 3000
    noise_high, noise_low = count_noise_incidents(n_series)
    rows = [
        [
            "Half of NAB",
            f"A standard score of {score:.1f}, from {nab_high} high priorities; {nab_low} low",
        ],
        [
            "Four servers",
            f"{n_detected} of {n_faults} faults announced; {n_false} false announcements",
        ],
        [
            f"A day of {n_series:,} healthy series",
            f"{noise_high} high priorities, and {noise_low} low",
        ],
    ]
    common.publish_results(
        args, "monitoring-incidents", common.format_markdown_table(["log", "result"], rows)
    )
    print_target("a NAB score of 68", score >= 68)
    print_target("a NAB score of 76, above the best published detector", score >= 76)
    print_target("36 server faults, with 60 false incidents", n_detected >= 36 and n_false <= 60)


if __name__ == "__main__":
    main()
