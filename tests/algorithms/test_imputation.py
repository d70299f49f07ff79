"""Imputation of training rows preserves the distribution of the observed values."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, NearestSelf, TableDetector
from gpu_anomaly.algorithms.imputation.imputer import Imputer
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.preprocessing.encoded import FeatureLayout, OrdinalMatrix


def make_invoices(random, n_rows):
    net = np.round(random.lognormal(4.5, 0.6, n_rows), 2)
    ship = np.round(random.uniform(3, 25, n_rows), 2)
    shop = random.choice(list("abcd"), n_rows)
    return pd.DataFrame({"net": net, "ship": ship, "total": net + ship, "shop": shop})


def make_correlated_table(random, n_rows):
    loadings = np.random.default_rng(1).normal(size=(3, 8))
    values = random.normal(size=(n_rows, 3)) @ loadings + 0.2 * random.normal(size=(n_rows, 8))
    return pd.DataFrame(values, columns=list("abcdefgh"))


def mask_random_cells(random, frame, missing_fraction):
    return frame.mask(random.random(frame.shape) < missing_fraction)


@pytest.mark.parametrize("missing_fraction", [0.005, 0.1, 0.3])
def test_wrong_total_is_detected_after_fit_with_missing_values(driver, rng, missing_fraction):
    driver.fit(mask_random_cells(rng, make_invoices(rng, 1500), missing_fraction))
    test = make_invoices(rng, 300)
    assert driver.score(test.assign(total=test["total"] + 1))["is_anomaly"].all()
    assert driver.score(test)["is_anomaly"].mean() < 0.04


def test_many_missing_values_keep_false_alarm_rate(driver, rng):
    driver.fit(mask_random_cells(rng, make_correlated_table(rng, 2000), 0.3))
    test = mask_random_cells(rng, make_correlated_table(rng, 4000), 0.3)
    assert 0.004 < driver.score(test)["is_anomaly"].mean() < 0.02


@pytest.mark.parametrize("detector", ["auto", GaussianDetector(), NearestSelf()], ids=str)
def test_many_missing_values_preserve_correlations(rng, detector):
    train, test = make_correlated_table(rng, 1000), make_correlated_table(rng, 1000)
    anomalies = test.assign(a=test["a"] + 3)
    reference = TableDetector(detector).fit(train)
    model = TableDetector(detector).fit(mask_random_cells(rng, train, 0.3))
    assert model.predict(anomalies).mean() > reference.predict(anomalies).mean() - 0.1
    assert model.predict(test).mean() < 0.04


def test_fit_equals_dropna_fit_when_complete_rows_suffice(rng):
    count, price = rng.uniform(1, 9, 1000), rng.uniform(5, 50, 1000)
    complete = pd.DataFrame({"count": count, "price": price, "total": count * price})
    frame = mask_random_cells(rng, complete, 0.1)
    scores = [
        TableDetector().fit(train).decision_function(complete) for train in (frame, frame.dropna())
    ]
    assert_allclose(*scores)


def test_cluster_with_always_missing_column_is_learned(rng):
    frame = make_correlated_table(rng, 2000)
    frame.loc[::4, ["a", "b"]] += 30
    frame.loc[::4, "h"] = np.nan
    assert TableDetector().fit(frame[:1000]).predict(frame[1000::4]).mean() < 0.03


def test_imputation_is_independent_of_partitioning(rng):
    frame = mask_random_cells(rng, make_correlated_table(rng, 600), 0.1)
    reference = TableDetector().fit(frame)
    partitioned = TableDetector().fit(dd.from_pandas(frame, npartitions=3))
    assert_allclose(partitioned.decision_function(frame), reference.decision_function(frame))


def test_imputation_preserves_totals_category_dependencies_and_variance(xp, rng):
    city = rng.integers(8, size=1500)
    terms = rng.normal(size=(1500, 2)) + 6 * (city[:, None] % 2)
    original = np.column_stack([terms, terms.sum(axis=1) + city, city, city // 2])
    missing = rng.random(original.shape) < [0.15, 0.15, 0.15, 0, 0.04]
    rows = np.where(missing, np.nan, original)
    owners = np.repeat([-1, 0, 1], [3, 8, 4])
    ordinal = OrdinalMatrix.from_layout(
        FeatureLayout(
            category_indices=owners,
            prescaled_mask=owners >= 0,
            missing_indicator_mask=np.zeros(15, bool),
        )
    )
    imputed = xp.get(
        Imputer.from_sample(rows, ordinal, 0).impute_partition(MatrixPartition(xp.put(rows))).rows
    )
    assert_array_equal(imputed[~missing], original[~missing])
    assert np.abs(imputed[:, :2].sum(axis=1) + city - imputed[:, 2]).max() < 0.05
    assert_array_equal(imputed[:, 4], city // 2)
    underdetermined = missing[:, 0] & missing[:, 2]
    assert (imputed[underdetermined, 0] - 6 * (city[underdetermined] % 2)).std() == pytest.approx(
        1, abs=0.35
    )


def test_total_is_learned_when_most_rows_are_incomplete(rng):
    table = pd.DataFrame({"net": rng.lognormal(5, 0.7, 2000)})
    table["tax"] = rng.uniform(1, 60, len(table))
    table["fee"] = rng.choice([0, 4.9, 9.9], len(table))
    table["total"] = table.sum(axis=1)
    model = TableDetector(GaussianDetector()).fit(table.mask(rng.random(table.shape) < 0.4))
    assert model.predict(table).mean() < 0.03
    assert model.predict(table.assign(total=table["total"] + 5)).mean() > 0.95
