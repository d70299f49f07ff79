import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import metrics

from gpu_anomaly import evaluate, split_one_class


def test_evaluate_matches_scikit_learn(xp, rng):
    y_true, y_pred = rng.random((2, 500)) < 0.3
    result = evaluate(xp.put(y_true), xp.put(y_pred.astype(np.int8)))
    counts = [result.tn, result.fp, result.fn, result.tp]
    assert counts == metrics.confusion_matrix(y_true, y_pred).ravel().tolist()
    assert result.detection_rate == pytest.approx(metrics.recall_score(y_true, y_pred))
    assert result.false_alarm_rate == pytest.approx(y_pred[~y_true].mean())
    assert result.precision == pytest.approx(metrics.precision_score(y_true, y_pred))
    assert result.f1 == pytest.approx(metrics.f1_score(y_true, y_pred))
    assert result.accuracy == pytest.approx(metrics.accuracy_score(y_true, y_pred))


def test_rates_with_zero_denominators():
    result = evaluate([0, 0], [0, 0])
    assert np.isnan(result.detection_rate)
    assert (result.precision, result.f1, result.false_alarm_rate) == (0, 0, 0)


def test_evaluate_rejects_invalid_labels():
    with pytest.raises(ValueError, match="y_pred must hold booleans or 0/1"):
        evaluate([0, 1], [-1, 1])
    with pytest.raises(ValueError, match="y_true has 2 labels but y_pred has 1"):
        evaluate([0, 1], [1])


def test_split_is_a_partition_with_documented_proportions(xp):
    X, y = np.arange(240.0).reshape(120, 2), np.arange(120) % 6 == 0
    train, X_val, y_val, X_test, y_test = split_one_class(xp.put(X), y, random_state=1)
    train, val, test = ((xp.get(subset)[:, 0] / 2).astype(int) for subset in (train, X_val, X_test))
    assert_array_equal(np.sort(np.concatenate([train, val, test])), np.arange(120))
    assert (len(train), y[train].sum(), len(val), y_val.sum(), y_test.sum()) == (60, 0, 30, 10, 10)
    assert_array_equal(y_val, y[val])
    assert_array_equal(y_test, y[test])


def test_split_preserves_frames_and_requires_both_classes():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": range(20), "label": [0] * 16 + [1] * 4}, index=range(100, 120))
    _, X_val, y_val, _, _ = split_one_class(frame, frame["label"])
    assert_array_equal(X_val["label"], y_val)
    with pytest.raises(ValueError, match="3 normal rows and 2 anomalies"):
        split_one_class(frame, np.zeros(20))
