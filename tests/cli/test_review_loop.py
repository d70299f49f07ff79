"""Score, review some of the alerts in the scored file, and fit again."""

import json

import numpy as np
import pandas as pd
import pytest

from gpu_anomaly import GuidedDetector, TableDetector, io, load
from tests.cli.helpers import read_column, run_cli

FEATURE_NAMES = list("abcd")


def make_rows(n_rows, seed, fraud=False):
    values = np.random.default_rng(seed).normal(size=(n_rows, 4))
    if fraud:
        values = 0.5 * values + [2, 2, 2, 0]
    return pd.DataFrame(values.round(3), columns=FEATURE_NAMES)


@pytest.fixture
def reviewed():
    """The scored table. Its first 20 rows are fraud, and only flagged rows have a label."""
    make_rows(1000, 0).to_csv("normal.csv", index=False)
    pd.concat([make_rows(20, 1, fraud=True), make_rows(1000, 2)]).to_csv("week.csv", index=False)
    run_cli("fit", "normal.csv", "-o", "first.model")
    run_cli("score", "first.model", "week.csv", "-o", "scored.csv")
    scored = pd.read_csv("scored.csv")
    scored["fraud"] = pd.Series(scored.index < 20, dtype="Int8").where(scored["is_anomaly"] == 1)
    return scored


def test_guided_fit_learns_from_reviewed_output(reviewed):
    reviewed.to_csv("reviewed.csv", index=False)
    files = ["normal.csv", "reviewed.csv"]
    stdout = run_cli(
        "fit", *files, "--label=fraud", "--detector=guided", "-o", "model", "--report=fit.html"
    ).out
    assert f"learned from {reviewed['fraud'].sum()} confirmed" in stdout
    assert "holds no training rows" not in run_cli("info", "model").out

    stdout = run_cli("score", "model", "week.csv", "-o", "again.csv").out
    assert "like the confirmed case" in stdout
    flags = read_column("again.csv", "is_anomaly")
    assert not flags[(reviewed["fraud"] == 0).fillna(False)].any()

    new_fraud = make_rows(300, 3, fraud=True)
    model = load("model")
    assert model.predict(new_fraud).mean() > load("first.model").predict(new_fraud).mean() + 0.05
    first_confirmed = reviewed.index[reviewed["fraud"] == 1][0]
    (reason,) = model.reasons(reviewed.loc[[first_confirmed], FEATURE_NAMES])
    assert reason.startswith(
        f"like the confirmed case at line {first_confirmed + 2} of reviewed.csv"
    )

    python_model = TableDetector(GuidedDetector()).fit(io.read_table(files, label="fraud"))
    np.testing.assert_array_equal(
        python_model.decision_function(new_fraud), model.decision_function(new_fraud)
    )


def test_string_labels_with_comment_column(reviewed):
    reviewed["fraud"] = reviewed["fraud"].map({1: "yes", 0: "no"})
    reviewed["comment"] = "called the bank"
    reviewed.dropna(subset="fraud").to_csv("reviewed.csv", index=False)
    command = ["fit", "normal.csv", "reviewed.csv", "--label=fraud", "-o", "model"]
    guided = [*command, "--detector=guided", "--anomaly-label=yes"]
    assert "only one of them has comment" in run_cli(*guided, fails=True).err
    run_cli(*guided, "--exclude=comment")
    assert len(load("model").confirmed_) == sum(reviewed["fraud"] == "yes")
    mixture = [*command, "--anomaly-label=yes", "--exclude=comment"]
    assert "the label is missing" in run_cli(*mixture, fails=True).err


def test_compare_includes_guided_and_invalid_usage_is_rejected():
    table = pd.concat([make_rows(600, 0).assign(y=0), make_rows(60, 1, fraud=True).assign(y=1)])
    table.to_csv("in.csv", index=False)
    metrics = json.loads(run_cli("compare", "in.csv", "--label=y", "--json", "--columns=a,b,c").out)
    assert metrics["guided"]["roc_auc"] > metrics["mixture"]["roc_auc"]
    assert (
        "needs --label" in run_cli("fit", "in.csv", "--detector=guided", "-o", "m", fails=True).err
    )
    assert (
        "Use fit" in run_cli("detect", "in.csv", "--detector=guided", "-o", "o.csv", fails=True).err
    )
