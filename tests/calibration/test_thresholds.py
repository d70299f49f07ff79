"""Threshold tuning requires normal rows that score below the threshold."""

import numpy as np
import pandas as pd
import pytest

from gpu_anomaly import TableDetector
from tests.cli.helpers import run_cli


def test_tuning_rejects_threshold_that_flags_every_normal_row(rng, tmp_path):
    train, test = (pd.DataFrame(rows, columns=["a", "b"]) for rows in rng.normal(size=(2, 999, 2)))
    model = TableDetector().fit(train)
    threshold = model.threshold_
    top_rows = test.iloc[np.argsort(model.decision_function(test))[-20:]]
    reviewed = pd.concat([top_rows.assign(label=0), (test[:100] + 2).assign(label=1)])
    with pytest.raises(ValueError, match="flagging all 20 rows labelled normal"):
        model.tune_threshold(reviewed[["a", "b"]], reviewed["label"])
    assert model.threshold_ == threshold

    train.assign(label=0).to_csv(tmp_path / "train.csv", index=False)
    reviewed.to_csv(tmp_path / "reviewed.csv", index=False)
    options = ["--label", "label", "--validation", tmp_path / "reviewed.csv", "-o", tmp_path / "m"]
    assert "random sample" in run_cli("fit", tmp_path / "train.csv", *options, fails=True).err
