"""Polars and Arrow inputs behave like pandas DataFrames."""

from datetime import datetime

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_anomaly import GaussianDetector, split_one_class
from tests.helpers import make_labelled_rows

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
FRAME_CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}
parametrize_frame_types = pytest.mark.parametrize(
    "make_frame", FRAME_CONSTRUCTORS.values(), ids=FRAME_CONSTRUCTORS
)
X, Y = make_labelled_rows()
COLUMNS = dict(zip("abc", X.T, strict=True))


@parametrize_frame_types
def test_columns_are_checked_by_name(make_frame):
    model = GaussianDetector().fit(make_frame(COLUMNS), pl.Series(Y))
    expected = GaussianDetector().fit(X, Y).decision_function(X)
    assert_array_equal(model.decision_function(make_frame(COLUMNS)), expected)
    float32_frame = make_frame({name: values.astype("f4") for name, values in COLUMNS.items()})
    assert model.decision_function(float32_frame).dtype == np.float32
    with pytest.raises(ValueError, match=r"order is \['c', 'b', 'a'\]"):
        model.predict(make_frame({name: COLUMNS[name] for name in "cba"}))


@parametrize_frame_types
def test_datetime_and_missing_value_errors_name_column(make_frame):
    with pytest.raises(ValueError, match=r"not numeric: 'when'.*TableDetector"):
        GaussianDetector().fit(make_frame(COLUMNS | {"when": [datetime(2024, 1, 1)] * len(X)}))
    with pytest.raises(ValueError, match=r"row 1, column 1 \('n'\)"):
        GaussianDetector().fit(make_frame({"a": [1.0, 2.0], "n": [1, None]}))


@parametrize_frame_types
def test_split_preserves_names_and_rows(make_frame):
    train, X_val, y_val, *_ = split_one_class(make_frame(COLUMNS), Y)
    model = GaussianDetector().fit(train).tune_threshold(X_val, y_val)
    train, X_val, y_val, *_ = split_one_class(X, Y)
    assert model.threshold_ == GaussianDetector().fit(train).tune_threshold(X_val, y_val).threshold_
    assert list(model.feature_names_in_) == list("abc")


@pytest.mark.parametrize("series_type", [pd.Series, pl.Series])
def test_series_error_suggests_working_conversion(series_type):
    with pytest.raises(ValueError, match=r"X\.to_frame\(\)"):
        GaussianDetector().fit(series_type(X[:, 0]))
    assert GaussianDetector().fit(series_type(X[:, 0]).to_frame()).n_features_in_ == 1


def test_name_columns_on_model_fitted_on_array():
    model = GaussianDetector().fit(X).name_columns("abc")
    assert_array_equal(model.predict(pd.DataFrame(COLUMNS)), model.predict(X))
    with pytest.raises(ValueError, match="order"):
        model.predict(pd.DataFrame(COLUMNS)[["b", "a", "c"]])
