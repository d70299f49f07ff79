import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, TableDetector, VorNSA, load
from gpu_anomaly.persistence.migrations import build_version_2_node, build_version_3_node
from gpu_anomaly.results.context_columns import ContextColumns
from tests.helpers import make_gaussian_rows, make_labelled_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_loaded_model_is_identical(make, tmp_path):
    X, y = make_labelled_rows()
    model = (
        make(false_alarm_rate=np.float32(0.25))
        .fit(make_gaussian_rows(300))
        .calibrate(X)
        .tune_threshold(X, y)
    )
    model.metadata_["note"] = ["any", "JSON"]
    model.save(tmp_path / "no-suffix")
    assert os.listdir(tmp_path) == ["no-suffix"]
    loaded = load(tmp_path / "no-suffix")
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert (loaded.threshold_, loaded.threshold_source_) == (model.threshold_, "f1")
    assert loaded.metadata_ == model.metadata_
    for method in ("decision_function", "predict", "p_value", "explain"):
        for rows in (X, X.astype("f4")):
            assert_array_equal(getattr(loaded, method)(rows), getattr(model, method)(rows))


@pytest.mark.parametrize("bounds", [(-9, 9), np.array([[-9] * 3, [9] * 3]), (range(-9, -6), 9)])
def test_bounds_round_trip(tmp_path, bounds):
    model = VorNSA(bounds=bounds).fit(make_gaussian_rows(300))
    model.save(tmp_path / "model")
    assert_array_equal(
        load(tmp_path / "model").fit(make_gaussian_rows(300)).centers_, model.centers_
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("format-1/[!p]*.npz")))
def test_format_1_fixture_gives_expected_results(name):
    """Never regenerate these files: they represent the models that users have saved."""
    expected = json.loads((FIXTURES / "format-1/expected.json").read_text())
    model = load(FIXTURES / f"format-1/{name}.npz")
    assert list(model.feature_names_in_) == ["a", "b"]
    assert (model.threshold_source_, model.false_alarm_rate) == ("calibration", 0.05)
    for method, values in expected[name].items():
        assert_allclose(getattr(model, method)(expected["rows"]), values, atol=1e-9)
    if name in ("full", "diagonal"):
        assert_allclose(
            model.partial_fit(expected["rows"]).covariance_, expected[f"{name} resumed"]
        )


@pytest.mark.parametrize("name", ["gaussian", "nearest", "vornsa"])
def test_format_1_cli_fixture_loads_as_table_detector(name, tmp_path):
    """Written by `gpu-anomaly fit` of release 0.1.0, which left the last rows unscored."""
    expected = json.loads((FIXTURES / "format-1/plan-expected.json").read_text())
    frame = pytest.importorskip("pandas").DataFrame(expected["rows"])
    load(FIXTURES / f"format-1/plan-{name}.npz").save(tmp_path / "resaved")
    for model in (load(FIXTURES / f"format-1/plan-{name}.npz"), load(tmp_path / "resaved")):
        assert isinstance(model, TableDetector)
        assert (model.columns_, model.plan_["kind"].why) == (["temp", "flow"], "the label")
        assert model.model_.schema.anomaly_label == ("leak",)
        assert model.threshold_source_ == ("f1" if name == "nearest" else "training")
        for rows in (frame, frame[["temp", "flow"]].to_numpy()):
            assert_allclose(model.decision_function(rows)[:7], expected[name]["scores"], atol=1e-9)
            assert_array_equal(model.predict(rows)[:7], expected[name]["flags"])
        assert set(model.annotate(frame)["anomaly_status"][7:]) == {"partial"}
    if name == "gaussian":
        assert model.partial_fit(frame[2:]).mean_ == pytest.approx([70, 4], rel=0.01)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-[234]*/*.npz")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_format_2_to_4_fixture_gives_expected_results(path, tmp_path):
    """Never regenerate these files. Release 0.2.0 wrote format 2, and 0.3.0 wrote format 3."""
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    rows = pytest.importorskip("pandas").DataFrame(expected["rows"])
    load(path).save(tmp_path / "resaved")
    for model in (load(path), load(tmp_path / "resaved")):
        for method, values in expected["results"].items():
            assert_allclose(getattr(model, method)(rows), values, 1e-7, 1e-9)


def read_archive_members(path):
    with zipfile.ZipFile(path) as archive:
        return [(name, archive.read(name)) for name in archive.namelist()]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-4/*.npz")), ids=lambda p: p.stem)
def test_resaved_format_4_fixture_is_byte_identical(path, tmp_path):
    load(path).save(tmp_path / "resaved")
    assert read_archive_members(tmp_path / "resaved") == read_archive_members(path)


def read_header_text(path):
    with np.load(path) as archive:
        return str(archive["header"])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-3*/*.npz")), ids=lambda p: p.stem)
def test_resaved_format_3_fixture_differs_only_in_version_and_content(path, tmp_path):
    load(path).save(resaved := tmp_path / "resaved")
    header = read_header_text(resaved).replace('"version": 4', '"version": 3')
    assert re.sub(r', "content": (null|"\w+")', "", header) == read_header_text(path)
    assert read_archive_members(resaved)[1:] == read_archive_members(path)[1:]


@pytest.mark.parametrize(
    ("why", "expected"),
    [
        ("an id", "id"),
        ("a row counter", "row_counter"),
        ("free text or ids", "free_text"),
        ("a date or time", "datetime"),
        ("an id, by its name", "id"),  # version 2
        ("an id (whole numbers with leading zeros)", "id"),  # version 2
        ("row counter or id (unique increasing integers)", "row_counter"),  # version 1
        ("text or dates", None),  # version 1
        ("part of the date", None),
        ("an index or a partition key", None),
        ("excluded", None),
    ],
)
def test_migration_derives_content_from_why(why, expected):
    values = {"name": "x", "role": "skipped", "why": why}
    for build_node in (build_version_2_node, build_version_3_node):
        column = build_node("Column", values)
        assert (column.content, column.why) == (expected, why)


def read_context_columns(detector):
    return ContextColumns.from_schema(detector.model_.schema, detector.plan_)


def test_format_1_id_column_is_a_context_column():
    assert read_context_columns(load(FIXTURES / "format-1/plan-gaussian.npz")).ids == ("id",)


def test_format_3_pickle_state_is_migrated():
    path = FIXTURES / "format-3/keys.npz"
    detector = TableDetector()
    detector.__setstate__({"_fitted_state": path.read_bytes()})
    assert read_context_columns(detector).ids == read_context_columns(load(path)).ids != ()


def test_context_columns_do_not_depend_on_why(tmp_path):
    path = shutil.copy(FIXTURES / "format-4/skipped.npz", tmp_path / "model.npz")
    header = json.loads(re.sub(r'"why": "[^"]*"', '"why": "an id"', read_header_text(path)))
    context_columns = read_context_columns(load(write_modified_copy(path, header)))
    assert context_columns.ids == ("order_id", "line", "note")
    assert context_columns.times == ("t (s)",)


def test_unknown_content_is_rejected(tmp_path):
    path = shutil.copy(FIXTURES / "format-4/skipped.npz", tmp_path / "model.npz")
    header = json.loads(read_header_text(path).replace('"free_text"', '"other"'))
    with pytest.raises(ValueError, match="content must be None or one of"):
        load(write_modified_copy(path, header))


def test_gaussian_file_contains_no_training_row(tmp_path):
    X = make_gaussian_rows(300)
    GaussianDetector().fit(X).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert not any(value.tobytes() in content for value in X.ravel())


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    path = tmp_path / "model"
    GaussianDetector().fit(make_gaussian_rows(200)).save(path)
    original_content = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        GaussianDetector().fit(make_gaussian_rows(300)).save(path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model"], original_content)


def write_modified_copy(path, header=(), **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    arrays["header"] = json.dumps(json.loads(str(arrays["header"])) | dict(header))
    target = path.with_name("changed.npz")
    np.savez(target, **{k: v for k, v in (arrays | changes).items() if v is not None})
    return target


def test_damaged_file_is_rejected(make, tmp_path):
    path = tmp_path / "model.npz"
    make().fit(make_gaussian_rows(300)).save(path)
    with pytest.raises(ValueError, match=r"format version 5.*upgrade"):
        load(write_modified_copy(path, {"version": 5}))
    for header in ({"detector": "os.system"}, {"model": None}, {"parameters": {"x": 1}}):
        with pytest.raises(ValueError, match="damaged"):
            load(write_modified_copy(path, header))
    with np.load(path) as archive:
        names = set(archive.files) - {"header"}
    for name in names:
        for invalid_array in (None, np.ones((2, 7))):
            with pytest.raises(ValueError, match="damaged"):
                load(write_modified_copy(path, **{name: invalid_array}))
    content = path.read_bytes()
    for length in (0, 10, len(content) // 2, len(content) - 30):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            load(path)


def test_decompression_bomb_is_rejected(tmp_path):
    GaussianDetector().fit(make_gaussian_rows(300)).save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as archive:
        np.savez_compressed(tmp_path / "compressed.npz", **archive)
        noise = np.random.default_rng(0).random(50_000)  # so that it expands only 200 times
        np.savez_compressed(tmp_path / "bomb.npz", **archive, a=noise, b=np.zeros(12_000_000))
    assert load(tmp_path / "compressed.npz").predict([[9, 9, 9]]) == 1
    with pytest.raises(ValueError, match="uncompressed size must be at most"):
        load(tmp_path / "bomb.npz")


class PicklePayload:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


def test_other_formats_are_rejected_without_running_code(tmp_path):
    payload, path = np.array([PicklePayload(tmp_path / "ran")]), tmp_path / "model.npz"
    GaussianDetector().fit(make_gaussian_rows(300)).save(path)
    np.savez(tmp_path / "other.npz", X=np.zeros(3))
    np.save(tmp_path / "array.npy", payload)
    (tmp_path / "text").write_text("a,b\n1,2\n")
    for name in (
        write_modified_copy(path, **{"model.scorer.shift": payload}),
        "other.npz",
        "array.npy",
        "text",
    ):
        with pytest.raises(ValueError, match="not a gpu_anomaly model"):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
