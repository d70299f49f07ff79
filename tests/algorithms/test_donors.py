"""Hot-deck imputation, against a brute-force search for each row."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import NearestSelf, TableDetector, VorNSA
from gpu_anomaly.algorithms.imputation.donors import DonorImputer
from gpu_anomaly.kernels.specs import Scaling
from tests.helpers import make_gaussian_rows, parametrize_backends_with_emulator

SCALING = Scaling(np.full(4, 0.5), np.array([1, 2, 3, 4.0]), np.zeros(4, bool))


def make_incomplete_rows(n_rows, seed):
    rows = make_gaussian_rows(n_rows, 4, seed)
    rows[np.random.default_rng(seed).random(rows.shape) < 0.2] = np.nan
    return rows[~np.isnan(rows[:, :3]).all(axis=1)]


def sort_donors_by_distance(row, donors):
    point, donor_points = SCALING.apply(row), SCALING.apply(donors)
    squares = np.where(np.isnan(donor_points), point**2 + 1, (donor_points - point) ** 2)
    return donors[np.argsort(np.nansum(squares, axis=1))]


@parametrize_backends_with_emulator
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_missing_value_is_imputed_from_nearest_observed_value(xp, dtype):
    rows, donors = make_incomplete_rows(80, 1), make_incomplete_rows(50, 2)
    rows[:, 3] = donors[:, 3] = np.nan
    expected = rows.copy()
    expected[:, 3] = 0.5
    for row, column in np.argwhere(np.isnan(expected)):
        values = sort_donors_by_distance(rows[row], donors)[:, column]
        expected[row, column] = values[~np.isnan(values)][0]
    imputed = xp.get(DonorImputer(donors, SCALING, xp.device).impute_nearest(xp.put(rows, dtype)))
    assert imputed.dtype == dtype
    assert_allclose(imputed, expected, rtol=1e-6)


@parametrize_backends_with_emulator
@pytest.mark.parametrize("n_donors", [4, 50])
def test_expected_value_is_median_of_nearest_rows(xp, n_donors):
    rows, donors = make_incomplete_rows(80, 1), make_gaussian_rows(n_donors, 4)
    medians = [np.median(sort_donors_by_distance(row, donors)[:9], axis=0) for row in rows]
    imputed = xp.get(DonorImputer(donors, SCALING, xp.device).impute_median(xp.put(rows)))
    assert_allclose(imputed, np.where(np.isnan(rows), medians, rows))


@pytest.mark.parametrize("detector_class", [NearestSelf, VorNSA])
def test_donor_scorers_impute_on_device_of_input(detector_class, xp):
    scorer, rows = (
        detector_class().fit(make_gaussian_rows(120)).model_.scorer,
        make_incomplete_rows(20, 1)[:, :3],
    )
    assert_allclose(xp.get(scorer.impute(xp.put(rows))[0]), scorer.impute(rows)[0])
    assert_allclose(
        xp.get(scorer.compute_expected_values(xp.put(rows))), scorer.compute_expected_values(rows)
    )


def test_row_with_only_constant_column_gets_central_donor(rng):
    table = pd.DataFrame(rng.normal(size=(1000, 3)), columns=list("abc")).assign(version=3)
    model = TableDetector(NearestSelf()).fit(table)
    rows = [{"a": None, "b": None, "c": None, "version": version} for version in (3, 4)]
    assert model.predict(rows).tolist() == [0, 1]
