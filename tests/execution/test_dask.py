"""Map and reduce on Dask collections, under the threaded scheduler."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import (
    GaussianDetector,
    MixtureDetector,
    NearestSelf,
    TableDetector,
    VorNSA,
    evaluate,
    split_one_class,
)
from gpu_anomaly.execution import sampling
from tests.helpers import (
    make_gaussian_rows,
    make_labelled_rows,
    parametrize_any_dimension_detectors,
)

da, dd = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")
METHODS = ("predict", "decision_function", "p_value", "explain", "log_density")


def to_unknown_chunks(X):
    lazy = da.from_array(np.concatenate([X[:100], X[:100], X[100:]]), chunks=(100, 2)[: X.ndim])
    return lazy[da.from_array(np.arange(len(lazy)) // 100 != 1, chunks=100)]


def to_dask_frame(X):
    table = pd.Series(X) if X.ndim == 1 else pd.DataFrame(X).add_prefix("x")
    return dd.from_pandas(table, npartitions=4)


DASK_CONVERTERS = {
    "plain": lambda X: da.from_array(X, chunks=(77, -1)[: X.ndim]),
    "empty chunks": lambda X: da.from_array(X, chunks=((0, 200, 0, len(X) - 200), 1)[: X.ndim]),
    "unknown chunks": to_unknown_chunks,
    "frame": to_dask_frame,
}
parametrize_dask_inputs = pytest.mark.parametrize(
    "to_dask", DASK_CONVERTERS.values(), ids=DASK_CONVERTERS
)


class ReadCounter:
    """Creates Dask arrays, and counts the reads of their blocks."""

    def __init__(self):
        self.reads = 0

    def __call__(self, X):
        def read(block):
            self.reads += 1
            return block

        return da.from_array(X, chunks=(len(X) // 5, -1)).map_blocks(read, meta=X[:0])


@parametrize_dask_inputs
def test_scoring_matches_numpy(make, to_dask):
    model, X = (
        make().fit(make_gaussian_rows(300)).calibrate(make_gaussian_rows(99, seed=2)),
        make_labelled_rows()[0].astype("f4"),
    )
    for method in (getattr(model, name) for name in METHODS if hasattr(model, name)):
        result, expected = method(to_dask(X)), method(X)
        assert isinstance(result, da.Array)
        assert (result.dtype, result.shape[1:]) == (expected.dtype, expected.shape[1:])
        assert_array_equal(result.compute(), expected, strict=True)


@parametrize_dask_inputs
@pytest.mark.parametrize(
    "convert_labels",
    [np.asarray, DASK_CONVERTERS["plain"], None],
    ids=["numpy", "dask", "same as X"],
)
def test_fitting_and_tuning_match_numpy(make, to_dask, convert_labels):
    X, y = make_labelled_rows()
    rows, labels = to_dask(X), (convert_labels or to_dask)(y)
    model, expected = make().fit(rows, labels), make().fit(X, y)
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-9)
    assert model.threshold_ == pytest.approx(expected.threshold_)
    assert model.calibrate(rows).threshold_ == pytest.approx(expected.calibrate(X).threshold_)
    model.tune_threshold(rows, labels)
    assert evaluate(labels, model.predict(rows)) == evaluate(
        y, expected.tune_threshold(X, y).predict(X)
    )


@parametrize_any_dimension_detectors
def test_fit_predict_is_lazy_and_matches_numpy(make):
    (X, y), model = make_labelled_rows(), make()
    labels = model.fit_predict(DASK_CONVERTERS["plain"](X), y)
    assert isinstance(labels, da.Array)
    assert_array_equal(labels, make().fit_predict(X, y))
    assert labels[y == 0].sum().compute() == 6


def test_number_of_passes_per_method(make):
    (X, y), counter = make_labelled_rows(), ReadCounter()
    combined = counter(np.column_stack([X, y]))
    rows, labels, model = combined[:, :3], combined[:, 3], make()
    model.fit(rows, labels)
    # A sample that is independent of the chunking needs an extra pass to count the rows.
    assert counter.reads == (10 if isinstance(model, MixtureDetector) else 5)
    for call in (
        lambda: model.tune_threshold(rows, labels),
        lambda: model.calibrate(rows),
        lambda: evaluate(labels, model.predict(rows)),
        lambda: model.p_value(rows).compute(),
    ):
        counter.reads = 0
        call()
        assert counter.reads == 5
    for name in METHODS[:4]:
        getattr(model, name)(rows)
    with pytest.raises(ValueError, match="expecting 3"):
        model.predict(combined)
    assert counter.reads == 5


@pytest.mark.parametrize(("trim", "passes"), [(0, 1), (0.25, 2)])
def test_large_gaussian_fit_passes_and_accuracy(trim, passes):
    X, counter = make_gaussian_rows(200_000), ReadCounter()
    model, expected = (GaussianDetector(trim=trim).fit(rows) for rows in (counter(X), X))
    assert counter.reads == 5 * passes
    assert_allclose(model.covariance_, expected.covariance_, atol=0.05 if trim else 1e-12)
    assert model.predict(make_gaussian_rows(100_000, seed=1)).mean() == pytest.approx(
        0.01, abs=0.002
    )


@pytest.mark.parametrize("cls", [VorNSA, NearestSelf])
def test_neighbor_detectors_fit_on_bounded_uniform_sample(cls, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_COLLECTED_ROWS", 3000)
    X = make_gaussian_rows(60_000, 2)
    X = X[np.argsort(X[:, 0])]
    model = cls().fit(da.from_array(X, chunks=((100, 50_000, 900, 9000), 2)))
    assert len(model._scorer.rows) == 3000
    assert_allclose(model._scorer.rows.mean(axis=0), 0, atol=0.08)
    assert model.predict(make_gaussian_rows(20_000, 2, seed=1)).mean() < 0.02


def test_non_finite_value_error_names_block_and_offset(make):
    X = make_gaussian_rows(300)
    model = make().fit(X)
    X[160, 2] = np.nan
    result = model.predict(DASK_CONVERTERS["plain"](X))
    for call in (result.compute, lambda: make().fit(DASK_CONVERTERS["plain"](X))):
        with pytest.raises(ValueError, match="block 2, row 6, column 2"):
            call()


def test_lazy_result_uses_model_state_at_call_time(make):
    X, y = make_labelled_rows()
    rows, model, lazy, expected = DASK_CONVERTERS["plain"](X), make(), [], []
    for update_model in (
        lambda: model.fit(make_gaussian_rows(300)),
        lambda: model.tune_threshold(X, y),
        lambda: model.fit(make_gaussian_rows(300) + 2),
    ):
        update_model()
        lazy += [model.predict(rows), model.decision_function(rows)]
        expected += [model.predict(X), model.decision_function(X)]
    assert_array_equal(da.compute(*lazy), expected)


def test_columns_of_parquet_directory_stay_aligned(tmp_path):
    """Dask may fuse small files differently for each choice of columns."""
    X, y = make_labelled_rows(1200)
    table = pd.DataFrame(X).add_prefix("x").assign(label=y)
    for index in range(12):
        table[100 * index : 100 * index + 100].to_parquet(
            tmp_path / f"{index:02}.parquet", index=False
        )
    stored, features = dd.read_parquet(tmp_path), ["x0", "x1", "x2"]
    model = GaussianDetector().fit(stored[features], stored["label"])
    assert_allclose(model.mean_, X[y == 0].mean(axis=0))
    assert evaluate(stored["label"], model.predict(stored[features])) == evaluate(
        y, model.predict(X)
    )
    scored = stored.assign(flag=model.predict(stored[features]))
    assert_array_equal(scored.compute()["flag"], model.predict(X))


def test_table_fit_takes_at_most_two_passes_and_reasons_are_lazy():
    table = pd.DataFrame(make_gaussian_rows(1200), columns=list("abc")).assign(
        kind=["x", "y"] * 600
    )
    reads = []

    def read(start):
        reads.append(start)
        return table[start : start + 300]

    lazy = dd.from_map(read, range(0, 1200, 300), meta=table[:0])
    model = TableDetector(GaussianDetector()).fit(lazy)
    assert 4 <= len(reads) <= 2 * 4
    reads.clear()
    reasons = model.reasons(lazy)
    assert not reads
    assert reasons.compute().tolist() == model.reasons(table)


def test_split_one_class_matches_numpy():
    X, y = make_labelled_rows()
    for lazy, eager in zip(
        split_one_class(DASK_CONVERTERS["plain"](X), y), split_one_class(X, y), strict=True
    ):
        assert_array_equal(lazy, eager)
    with pytest.raises(TypeError, match="known number of rows"):
        split_one_class(to_dask_frame(X), y)
