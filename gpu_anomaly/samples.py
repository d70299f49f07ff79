"""Synthetic datasets for examples and tests."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

_COUNTRIES = ["AT", "BE", "CH", "DE", "DK", "ES", "FR", "GB", "IT", "NL", "PL", "SE"]


def pump_log(seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Generate a sensor log of three pumps, sampled every five minutes.

    Parameters
    ----------
    seed : int, default=0
        Seed of the random number generator.

    Returns
    -------
    train : pandas.DataFrame
        Four weeks without faults.
    test : pandas.DataFrame
        The following week, with four faults: a leak, a worn bearing, a stuck gauge and a power
        surge. The column `fault` is 1 in their rows.
    """
    rng = np.random.default_rng(seed)
    rows_per_week = 7 * 288
    time = pd.date_range("2025-02-03", periods=5 * rows_per_week, freq="5min")
    daytime = np.maximum(np.sin((np.arange(len(time)) % 288 - 60) / 216 * np.pi), 0)
    weekday_factor = np.where(time.day_of_week < 5, 1, 0.4)
    pump_frames = []
    for pump_index, name in enumerate(("north", "south", "east")):
        demand, *noise, drift = lfilter([0.7], [1, -0.7], rng.normal(size=(5, len(time))))
        flow = 60 + 25 * pump_index + 30 * daytime * weekday_factor + 3 * demand
        columns = {
            "flow": flow,
            "power": 4 + 0.2 * flow + 0.15 * noise[0],
            "pressure": 6 - 0.01 * flow + 0.05 * noise[1],
            "vibration": 2 + 0.1 * noise[2],
            "temperature": 45 + 0.02 * np.cumsum(drift),
        }
        pump_frames.append(pd.DataFrame({"time": time, "pump": name, **columns, "fault": 0}))
    faults = [
        (0, 400, 70, "pressure", lambda x: x - np.linspace(0.2, 0.45, len(x))),
        (2, 760, 1, "power", lambda x: x + 2),
        (1, 1020, 150, "vibration", lambda x: x + 0.35),
        (2, 1600, 110, "pressure", lambda x: 0 * x + x.iloc[0]),
    ]
    for pump_index, start, length, column, apply_fault in faults:
        frame = pump_frames[pump_index]
        rows = frame.index[4 * rows_per_week + start :][:length]
        frame.loc[rows, column] = apply_fault(frame.loc[rows, column])
        frame.loc[rows, "fault"] = 1
    log = pd.concat(pump_frames).sort_values("time", kind="stable", ignore_index=True)
    log[list(columns)] = log[list(columns)].round(4)
    n_train_rows = 3 * 4 * rows_per_week
    return log[:n_train_rows], log[n_train_rows:].reset_index(drop=True)


def payments(
    n_rows: int = 40_000, n_customers: int = 400, fraud: float = 0.0, seed: int = 0
) -> pd.DataFrame:
    """Generate 90 days of card payments. Each customer has a typical amount, hour and country.

    Parameters
    ----------
    n_rows : int, default=40_000
        Number of payments.
    n_customers : int, default=400
        Number of customers.
    fraud : float, default=0.0
        Expected fraction of payments that deviate from the customer's profile in one attribute.
    seed : int, default=0
        Seed of the random number generator. It also determines the customers' profiles.

    Returns
    -------
    pandas.DataFrame
        The payments in time order. In a fraudulent row, the column `fraud` is 1 and the column
        `kind` names the attribute: "amount", "hour" or "country".
    """
    rng = np.random.default_rng(seed)
    typical_amount = rng.lognormal(3.5, 0.9, n_customers)
    typical_hour = rng.uniform(0, 24, n_customers)
    home_country = rng.integers(len(_COUNTRIES), size=n_customers)

    customer = rng.integers(n_customers, size=n_rows)
    kinds = ["", "amount", "hour", "country"]
    kind = rng.choice(kinds, n_rows, p=[1 - fraud, *[fraud / 3] * 3])
    amount = typical_amount[customer] * rng.lognormal(0, 0.3, n_rows)
    amount[kind == "amount"] *= 8
    hour = rng.normal(typical_hour[customer], 1.5) + 12 * (kind == "hour")
    country_offset = rng.integers(1, len(_COUNTRIES), n_rows) * (kind == "country")
    seconds = rng.integers(90, size=n_rows) * 86_400 + (hour % 24 * 3600).astype(int)
    table = pd.DataFrame(
        {
            "time": pd.Timestamp("2025-01-06") + pd.to_timedelta(seconds, unit="s"),
            "customer_id": np.char.add("C", (10_000 + customer).astype(str)),
            "amount": amount.round(2),
            "country": np.take(_COUNTRIES, home_country[customer] + country_offset, mode="wrap"),
            "channel": rng.choice(["shop", "web", "phone"], n_rows, p=[0.6, 0.3, 0.1]),
            "fraud": (kind != "").astype(int),
            "kind": kind,
        }
    ).sort_values("time", ignore_index=True)
    table.insert(0, "payment_id", np.arange(1, n_rows + 1))
    return table
