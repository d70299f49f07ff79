"""Generators of synthetic logs with injected faults."""

import numpy as np
import pandas as pd

START_TIME = pd.Timestamp("2031-01-06")


def make_log(n_rows, seed=1, hosts=()):
    """Return three sensors with unit noise, sampled once a minute, with `n_rows` rows per host."""
    total_rows = n_rows * max(len(hosts), 1)
    values = np.random.default_rng(seed).normal(size=(total_rows, 3)) + np.array([20, 50, 5])
    log = pd.DataFrame(values, columns=["flow", "heat", "level"])
    log.insert(0, "time", get_row_time(np.arange(total_rows) // max(len(hosts), 1)))
    return log.assign(host=list(hosts) * n_rows) if hosts else log


def get_row_time(row):
    return START_TIME + pd.to_timedelta(row, "min")


def summarize_incidents(incidents, *fields):
    """Return (start row, top column, *fields) for each incident."""
    start_rows = (incidents["start"] - START_TIME) // pd.Timedelta("1min")
    top_columns = [columns[0] for columns in incidents["columns"]]
    return list(zip(start_rows, top_columns, *(incidents[name] for name in fields), strict=True))


def make_incident_log():
    """Return a log of two trained hosts and an unseen one, with every kind of incident."""
    log = make_log(1500, 3, ["a", "b", "new"])
    row = np.arange(len(log)) // 3
    is_a, is_b, is_new = (log["host"] == name for name in ("a", "b", "new"))
    log.loc[is_a & (row >= 60), "flow"] += 12
    log.loc[is_a & (row == 200), "heat"] += 40
    log.loc[is_a & (row == 1300), "flow"] -= 9
    log.loc[is_b & (row >= 100) & (row < 180), "level"] = np.nan
    log.loc[is_b & np.isin(row, [300, 500]), "heat"] += [15, 13]
    log.loc[is_new & (row >= 900) & (row < 940), "level"] += 10
    is_dropped = (is_b & (row >= 700) & (row < 760)) | ((row >= 1400) & (row < 1440))
    return log[~is_dropped].reset_index(drop=True)
