"""Degenerate, extreme and invalid inputs, with default parameters."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA, load
from gpu_anomaly.baselines import BIORVNSA, RNSA, VDetector
from tests.helpers import (
    assert_same_labels,
    ignore_small_sample_warnings,
    make_gaussian_rows,
    make_labelled_rows,
    parametrize_any_dimension_detectors,
    parametrize_sphere_detectors,
)


def append_column(X, value):
    return np.column_stack([X, np.broadcast_to(value, len(X))])


@pytest.mark.parametrize(("value", "changed"), [(5, [5.1, 1e6]), (0, [0.1, -1e6])])
def test_change_in_constant_column_is_flagged(make, xp, value, changed):
    model = make().fit(xp.put(append_column(make_gaussian_rows(300, 2), value)))
    X = append_column(np.zeros((3, 2)), [value, *changed])
    assert_array_equal(xp.get(model.predict(xp.put(X))), [0, 1, 1])
    assert_array_equal(xp.get(model.explain(xp.put(X))).argmax(axis=1)[1:], 2)


@pytest.mark.parametrize(("fit_dtype", "score_dtype"), [("f8", "f4"), ("f4", "f8")])
@ignore_small_sample_warnings
def test_rounding_of_constant_column_is_not_flagged(make, xp, fit_dtype, score_dtype):
    train, X = make_gaussian_rows(2000, 1), make_gaussian_rows(300, 1, seed=1)
    model = make().fit(append_column(train, 14.62).astype(fit_dtype))
    labels = xp.get(model.predict(xp.put(append_column(X, 14.62).astype(score_dtype))))
    assert np.sum(labels != model.predict(append_column(X, 14.62).astype(fit_dtype))) <= 1
    assert labels.mean() < 0.04


@pytest.mark.parametrize(
    ("factor", "offset", "dtype"),
    [
        ([1e6, 1, 1e-3], 0, "f8"),
        ([1e6, 1, 1e-3], 0, "f4"),
        (1e-6, 0, "f8"),
        (1e-33, 0, "f4"),
        (1e100, 0, "f8"),
        (1, 1e4, "f4"),
        (1, 1.7e9, "f8"),
    ],
)
def test_labels_are_invariant_to_scale_and_offset(make, xp, factor, offset, dtype):
    train, X = (
        (rows * factor + offset).astype(dtype)
        for rows in (make_gaussian_rows(300), make_labelled_rows()[0])
    )
    unscaled_train, unscaled_X = ((rows.astype(float) - offset) / factor for rows in (train, X))
    reference = make().fit(unscaled_train)
    labels = xp.get(make().fit(xp.put(train)).predict(xp.put(X)))
    assert_same_labels(reference, labels, reference.decision_function(unscaled_X))


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f8", 0), ("f4", 1e3), ("f8", 1.7e9)])
def test_linearly_dependent_column(make, xp, dtype, offset):
    train, X = (
        append_column(rows, rows.sum(1)) + offset
        for rows in (make_gaussian_rows(1000, 2), make_gaussian_rows(1000, 2, seed=1))
    )
    model = make().fit(xp.put(train if offset > 1e4 else train.astype(dtype)))
    assert xp.get(model.predict(xp.put(X.astype(dtype)))).mean() < 0.03
    if offset < 1e4:
        assert xp.get(make().fit(train).predict(xp.put(X.astype(dtype)))).mean() < 0.03
    off_plane = xp.get(model.predict(xp.put((np.array([[1, 1, -1.5]]) + offset).astype(dtype))))
    assert off_plane[0] == (getattr(model, "covariance", "") != "diagonal")


@parametrize_any_dimension_detectors
def test_800_columns(make, xp):
    model = make().fit(xp.put(make_gaussian_rows(2000, 800)))
    X = make_gaussian_rows(600, 800, seed=1)
    X[500:] *= 3
    assert np.isfinite(xp.get(model.decision_function(xp.put(X.astype("f4"))))).all()
    labels = xp.get(model.predict(xp.put(X)))
    assert labels[:500].mean() < 0.04
    assert labels[500:].all()


@parametrize_any_dimension_detectors
@pytest.mark.parametrize("n_rows", [2, 20, 51])
@ignore_small_sample_warnings
def test_fewer_rows_than_columns(make, xp, n_rows):
    with pytest.warns(UserWarning, match="too few"):
        model = make().fit(xp.put(make_gaussian_rows(n_rows, 50)))
    assert model.predict(make_gaussian_rows(500, 50, seed=1)).mean() < max(4 / (n_rows + 1), 0.15)
    assert model.predict(make_gaussian_rows(10, 50) + 1e4).all()


@ignore_small_sample_warnings
def test_single_training_row(make, xp):
    row = np.array([[14.62, 0, -3]])
    with pytest.warns(UserWarning, match="too few"):
        model = make().fit(xp.put(row))
    for dtype in ("f4", "f8"):
        X = np.vstack([row, row + 0.01 * np.eye(3)]).astype(dtype)
        assert_array_equal(xp.get(model.predict(xp.put(X))), [0, 1, 1, 1])


def test_empty_input(make, xp):
    empty = xp.put(np.empty((0, 3)))
    with pytest.raises(ValueError, match="no normal rows"):
        make().fit(empty)
    with pytest.raises(ValueError, match="no normal rows"):
        make().fit(xp.put(make_gaussian_rows(5)), np.ones(5))
    model = make().fit(make_gaussian_rows(300)).calibrate(make_gaussian_rows(99))
    for method in (model.predict, model.decision_function, model.p_value):
        assert xp.get(method(empty)).shape == (0,)
    assert xp.get(model.explain(empty)).shape == (0, 3)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_fifty_million_float32_rows(covariance, rng):
    block = rng.standard_normal((1_000_000, 2), np.float32) + np.float32(1000)
    block[:, 1] += block[:, 0]
    model = GaussianDetector(covariance=covariance).fit(np.tile(block, (50, 1)))
    expected = np.cov(block.astype(float).T, bias=True)
    assert_allclose(model.mean_, block.astype(np.longdouble).mean(axis=0), rtol=1e-12)
    assert_allclose(
        model.covariance_, expected if covariance == "full" else np.diag(expected), 1e-9
    )


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e19, "f4"), (3e38, "f4"), (1e308, "f8"), (50, "f8")]
)
def test_extreme_values_are_flagged_and_never_nan(make, xp, value, dtype):
    model = make().fit(make_gaussian_rows(300) / 100)
    X = xp.put((value * np.array([[1, 0, 0], [0, -1, 0], [1, -1, 1], [-1, -1, -1]])).astype(dtype))
    assert (xp.get(model.decision_function(X)) > 100).all()
    assert xp.get(model.predict(X)).all()
    assert np.isfinite(xp.get(model.explain(X))).all()
    assert xp.get(
        model.tune_threshold(make_labelled_rows()[0] / 100, make_labelled_rows()[1]).predict(X)
    ).all()


@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("row", [0, 170, 299])
def test_non_finite_value_error_names_row_and_column(make, xp, value, description, row):
    X = make_gaussian_rows(300).astype("f4")
    model = make().fit(X).calibrate(X)
    X[row, 1] = X[-1, 2] = value
    methods = [model.predict, model.decision_function, model.explain, model.p_value]
    for method in (*methods, model.calibrate, make().fit):
        with pytest.raises(ValueError, match=f"{description}.* row {row}, column 1"):
            method(xp.put(X))


def test_masked_and_nullable_values_are_rejected(make):
    pd = pytest.importorskip("pandas")
    X = make_gaussian_rows(300)
    model, mask = make().fit(X), np.zeros(X.shape, bool)
    mask[7, 2] = True
    nullable = pd.DataFrame(X, columns=list("abc")).astype("Float64").mask(mask)
    nested_list = np.where(mask, None, X).tolist()
    for invalid in (np.ma.masked_array(X, mask), nullable, nullable.astype(object), nested_list):
        for method in (model.predict, make().fit):
            with pytest.raises(ValueError, match="row 7, column 2"):
                method(invalid)
    with pytest.raises(ValueError, match=r"column 2 \('c'\)"):
        model.predict(nullable)


def test_non_numeric_input_error_names_cause():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1.0, 2], "when": pd.to_datetime([0, 1]), "who": ["x", "y"]})
    for X, message in [
        (frame, "'when'"),
        ([[1, 2], [3, "4"]], "has '4' at row 1, column 1"),
        ([[1, 2], [3]], "same length"),
        (np.ones((3, 2), complex), "Complex"),
        (np.ones((3, 2), "datetime64[s]"), "not numeric"),
    ]:
        with pytest.raises(ValueError, match=message):
            GaussianDetector().fit(X)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool])
def test_small_integers_do_not_overflow(make, xp, dtype, rng):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    train, X = rng.integers(low, high, (2, 100, 2), endpoint=True).astype(dtype)
    scores = xp.get(make().fit(xp.put(train)).decision_function(xp.put(X)))
    assert scores.dtype == np.float64
    expected = make().fit(train.astype(float)).decision_function(X.astype(float))
    assert_allclose(scores, expected, atol=1e-9)


def test_column_names_are_checked(make, tmp_path):
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame(make_gaussian_rows(300), columns=["a", "b", "c"])
    make().fit(frame).save(tmp_path / "model")
    for model in (make().fit(frame), load(tmp_path / "model")):
        assert list(model.feature_names_in_) == ["a", "b", "c"]
        assert isinstance(model.predict(frame), np.ndarray)
        for mismatched, message in [
            (frame[["b", "a", "c"]], r"order is \['b', 'a', 'c'\]"),
            (frame.rename(columns={"b": "x"}), r"missing \['b'\], unexpected \['x'\]"),
            (frame[["a", "b"]], r"missing \['c'\]"),
        ]:
            for X in (mismatched, dd.from_pandas(mismatched, npartitions=2)):
                with pytest.raises(ValueError, match=message):
                    model.predict(X)
    with pytest.raises(ValueError, match="order"):
        make().fit(pd.DataFrame(make_gaussian_rows(300))).predict(
            pd.DataFrame(make_gaussian_rows(300))[[2, 1, 0]]
        )


def test_scoring_is_batch_independent_and_does_not_mutate_model(make, xp):
    model, X = make().fit(make_gaussian_rows(300)), make_labelled_rows(100)[0]
    before = pickle.dumps(model)
    single_row_scores = [
        xp.get(model.decision_function(xp.put(X[i : i + 1])))[0] for i in range(100)
    ]
    assert_allclose(
        single_row_scores, xp.get(model.decision_function(xp.put(X))), rtol=1e-12, atol=1e-12
    )
    assert pickle.dumps(model) == before


def test_thresholds_lie_between_tied_scores(make, rng):
    train = np.round(make_gaussian_rows(3000, 2)) / 10
    X = np.round(make_gaussian_rows(3000, 2, seed=1) * 1.3) / 10
    y = (np.abs(X).sum(axis=1) > 0.35) ^ (rng.random(3000) < 0.02)
    model = make(false_alarm_rate=0.1).fit(train)
    scores = model.decision_function(X)
    for step in (lambda: model, lambda: model.calibrate(X), lambda: model.tune_threshold(X, y)):
        assert scores.min() < step().threshold_ < scores.max()
        assert not (scores == model.threshold_).any()
        assert_array_equal(model.predict(X.astype("f4")), model.predict(X))


@pytest.mark.parametrize("pair", [(-1, 1), (1, 2), ("no", "yes"), (0, np.nan), (0, 0.5)])
def test_non_binary_label_encodings_are_rejected(make, pair):
    X, y = make_labelled_rows()
    model = make().fit(X)
    for method in (model.tune_threshold, model.fit):
        with pytest.raises(ValueError, match="0/1 labels, with 1 for an anomaly"):
            method(X, np.array(pair)[y])


@pytest.mark.parametrize("label", [0, 1])
def test_tuning_on_one_class_is_rejected(make, label):
    with pytest.raises(ValueError, match="both classes"):
        make().fit(make_gaussian_rows(300)).tune_threshold(
            make_gaussian_rows(50), np.full(50, label)
        )


UNIT_INTERVAL_GRID = np.linspace(0, 1, 120, endpoint=False)
DEGENERATE_SITES = {
    "collinear": np.outer(UNIT_INTERVAL_GRID, [1, 2, -3]),
    "coplanar": append_column(make_gaussian_rows(200, 2), make_gaussian_rows(200, 2) @ [1, -2]),
    "cocircular": np.column_stack(
        [np.cos(2 * np.pi * UNIT_INTERVAL_GRID), np.sin(2 * np.pi * UNIT_INTERVAL_GRID)]
    ),
    "lattice": np.indices((6, 6, 6)).reshape(3, -1).T / 7,
    "repeated": np.repeat(make_gaussian_rows(10, 2), 30, axis=0),
    "close": 40 + 1e-5 * np.indices((12, 12)).reshape(2, -1).T,
    "close and repeated": 40 + 1e-5 * np.repeat(np.indices((6, 6)).reshape(2, -1).T, 5, axis=0),
    "close pairs": np.vstack(
        [40 + make_gaussian_rows(100, 2), 40 + 1e-5 + make_gaussian_rows(100, 2)]
    ),
    "one column": make_gaussian_rows(200, 1),
}


@parametrize_sphere_detectors
@pytest.mark.parametrize("X", DEGENERATE_SITES.values(), ids=DEGENERATE_SITES)
@pytest.mark.filterwarnings("ignore:No sphere")
def test_degenerate_sites_are_not_flagged(make, xp, X):
    for fit_dtype in ("f8", "f4"):
        model = make().fit(xp.put(X.astype(fit_dtype)))
        assert not xp.get(model.predict(xp.put(X.astype(fit_dtype)))).any()
        assert not xp.get(model.predict(xp.put(X.astype("f4")))).any()


def test_vornsa_rejects_30_columns_before_reading_all_rows():
    X = make_gaussian_rows(10_000, 30)
    X[-1, 0] = np.nan
    for model in (VorNSA(), VorNSA(bounds=(-9, 9))):
        with pytest.raises(ValueError, match=r"limited to 8 varying columns.*NearestSelf"):
            model.fit(X)


@parametrize_sphere_detectors
def test_self_radius_that_removes_all_spheres(make, xp, rng):
    with pytest.warns(UserWarning, match="No sphere survives"):
        model = make(self_radius=2, bounds=(0, 1)).fit(rng.random((50, 2)))
    X = rng.uniform(-0.5, 1.5, (300, 2))
    assert_array_equal(xp.get(model.predict(xp.put(X))), ((X < 0) | (X > 1)).any(axis=1))
    assert np.isfinite(xp.get(model.decision_function(xp.put(X)))).all()


@pytest.mark.parametrize(
    ("cls", "name", "values"),
    [
        (GaussianDetector, "covariance", ["Full", "diag", None]),
        (GaussianDetector, "trim", [-0.1, 0.9, "0.25", True]),
        (GaussianDetector, "false_alarm_rate", [5, 0, 1, np.nan, "auto"]),
        (GaussianDetector, "device", ["gpu", "cuda:x", "cuda:-1", 0, None]),
        (GaussianDetector, "random_state", [-1, 0.5, "seed"]),
        (NearestSelf, "n_neighbors", [0, 2.5, True, 10**6]),
        (VorNSA, "self_radius", [-1, np.inf, "Auto", None]),
        (VorNSA, "min_radius", [-1, np.nan]),
        (VorNSA, "max_sites", [0, 1.5, 10**9]),
        (VorNSA, "bounds", [5, (1, 0), (0, 0), (0, np.inf), ([0, 0], [1, 1]), "ab", (0, 1, 2)]),
        (RNSA, "radius", [0]),
        (RNSA, "max_candidates", [0]),
        (VDetector, "coverage", [1]),
        (BIORVNSA, "edge_inhibition", [0, 1.5]),
    ],
)
def test_invalid_parameters_are_rejected(cls, name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must"):
            cls(**{name: value}).fit(make_gaussian_rows(300))


@pytest.mark.parametrize("cls", [VorNSA, NearestSelf])
@pytest.mark.parametrize("duplication", ["twice", "held", "resampled"])
@pytest.mark.parametrize("n_features", [1, 3])
def test_duplicate_rows_cause_no_extra_false_alarms(rng, cls, duplication, n_features):
    counts = {"twice": 2, "held": 40, "resampled": rng.poisson(4, 1000)}[duplication]
    model = cls().fit(np.repeat(make_gaussian_rows(1000, n_features), counts, axis=0))
    assert model.predict(make_gaussian_rows(20_000, n_features, 1)).mean() < 0.02


def test_repeated_values_keep_self_radius_small():
    lattice = np.indices((10, 10)).reshape(2, -1).T
    assert VorNSA().fit(np.repeat(lattice, 4, axis=0)).predict([[4.5, 4.5]]) == 1
    states = np.repeat([[20, 0], [0, 20], [20, 20]], 15, axis=0)
    assert VorNSA().fit(np.vstack([make_gaussian_rows(2000, 2), states])).predict([[17, 17]]) == 1


def test_date_column_error_names_column():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1.0, 2.0], "day": pd.date_range("2024", periods=2).date})
    with pytest.raises(ValueError, match=r"row 0, column 1 \('day'"):
        GaussianDetector().fit(frame)
