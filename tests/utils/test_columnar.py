"""Tall frames are scored column by column, with the same results as the equivalent array."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA
from gpu_anomaly.kernels.numba import spheres
from gpu_anomaly.utils import validation
from tests.helpers import make_gaussian_rows

pl = pytest.importorskip("polars")


def make_chunked_table(columns):
    table = pa.table(columns)
    return pa.concat_tables([table.slice(0, 77), table.slice(77)])


FRAME_FACTORIES = {
    "pandas": lambda columns: pd.DataFrame(columns, copy=False),
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": make_chunked_table,
    "chunks": lambda columns: pl.from_arrow(make_chunked_table(columns), rechunk=False),
    "fortran": lambda columns: np.array(list(columns.values())).T,
}
parametrize_frames = pytest.mark.parametrize(
    "make_frame", FRAME_FACTORIES.values(), ids=FRAME_FACTORIES
)


def split_columns(X):
    return {f"x{index}": column.copy() for index, column in enumerate(X.T)}


@pytest.fixture(scope="module")
def models():
    detectors = [
        GaussianDetector(),
        GaussianDetector(covariance="diagonal"),
        VorNSA(),
        NearestSelf(),
    ]
    return [
        model.fit(make_gaussian_rows(200, n_columns)).calibrate(
            make_gaussian_rows(200, n_columns, 2)
        )
        for model, n_columns in zip(detectors, (5, 19, 3, 3), strict=True)
    ]


@parametrize_frames
@pytest.mark.parametrize("kernel_mode", ["fused", "portable"])
@pytest.mark.parametrize("dtypes", ["f4", "f8", "mixed"])
def test_frame_scores_match_array_scores(monkeypatch, models, make_frame, kernel_mode, dtypes):
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", kernel_mode)
    monkeypatch.setattr(validation, "_MIN_COLUMNAR_ROWS", 0)
    monkeypatch.setattr(spheres, "GRID_MIN_ROWS", 0)
    for model in models:
        X = make_gaussian_rows(163, model.n_features_in_, 1) * 2
        columns = split_columns(X.astype("f4") if dtypes == "f4" else X)
        if dtypes == "mixed":
            columns |= {"x0": X[:, 0].astype(int), "x1": X[:, 1] > 0, "x2": X[:, 2].astype("f4")}
        X, table = np.column_stack(list(columns.values())), make_frame(columns)
        scores = model.decision_function(table)
        assert scores.dtype == X.dtype
        assert_allclose(scores, model.decision_function(X), rtol=10 * np.finfo(X.dtype).eps)
        assert_array_equal(model.predict(table), model.predict(X))
        assert_allclose(model.p_value(table), model.p_value(X))
        assert_allclose(model.explain(table), model.explain(X))
        for row in (40, 162):
            invalid_column = columns["x2"].copy()
            invalid_column[row] = np.nan
            with pytest.raises(ValueError, match=f"NaN .* row {row}, column 2"):
                model.predict(make_frame(columns | {"x2": invalid_column}))


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pa.table])
def test_null_in_integer_column_error_names_row_and_column(make_frame):
    table = make_frame({"a": [1] * 30_000 + [None], "b": [0.5] * 30_001})
    with pytest.raises(ValueError, match=r"row 30000, column 0 \('a'\)"):
        GaussianDetector().fit(make_gaussian_rows(100, 2)).predict(table)


def test_partial_fit_accepts_tall_frame():
    X = make_gaussian_rows(30_000)
    model = GaussianDetector().fit(X[:100]).partial_fit(pl.DataFrame(split_columns(X[100:])))
    assert_allclose(model.covariance_, np.cov(X.T, bias=True))


def test_predict_does_not_copy_frame(models):
    X = make_gaussian_rows(200_000, 19)
    table = pd.DataFrame(split_columns(X), copy=False)
    models[1].predict(table)
    tracemalloc.start()
    models[1].predict(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 10
