"""Tests of mixture scores and attributions for categorical columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import TableDetector, load
from gpu_anomaly.algorithms.scoring import explain_partition, score_partition


def make_noise_frame(random, n_rows):
    return pd.DataFrame(random.normal(size=(n_rows, 2)), columns=["x", "y"])


def make_census_frame(random, n_rows):
    """Return five independent long-tailed categories, a one-way implication and a bijection."""
    frame, grade = make_noise_frame(random, n_rows), random.integers(12, size=n_rows)
    for name in "abcde":
        frame[name] = [f"v{level}" for level in np.minimum(random.zipf(2, n_rows), 30)]
    frame["role"] = random.choice(["husband", "child", "other"], n_rows)
    frame["sex"] = np.where((frame["role"] == "husband") | (random.random(n_rows) < 0.4), "m", "f")
    return frame.assign(school=[f"s{value}" for value in grade], years=grade + 5)


@pytest.fixture(scope="module")
def model():
    return TableDetector().fit(make_census_frame(np.random.default_rng(1), 4000))


@pytest.mark.parametrize(
    ("sample_normal", "rare_value"),
    [
        (lambda rng, n_rows: rng.choice(["a", "b", "z"], n_rows, p=[0.6, 0.398, 0.002]), "z"),
        (lambda rng, n_rows: rng.random(n_rows) < 0.002, True),
        (lambda rng, n_rows: rng.lognormal(3, 1.5, n_rows), -200.5),
    ],
)
def test_rare_value_is_top_feature_over_noise_columns(sample_normal, rare_value, rng):
    model = TableDetector().fit(make_noise_frame(rng, 4000).assign(k=sample_normal(rng, 4000)))
    rows = make_noise_frame(rng, 300).assign(k=rare_value)
    assert (model.annotate(rows)["anomaly_top_feature"] == "k").mean() > 0.95
    assert model.reasons(rows[:1].assign(x=0.0, y=0.0))[0].startswith("k = ")


@pytest.mark.parametrize(
    ("overrides", "expected_features"),
    [
        ({"x": 8.0}, ["x"]),
        ({"role": "husband", "sex": "f"}, ["role", "sex"]),
        ({"school": "s3", "years": 14}, ["school", "years"]),
    ],
)
def test_anomalous_value_is_top_feature_despite_rare_levels(
    model, overrides, expected_features, rng
):
    result = model.annotate(make_census_frame(rng, 500).assign(**overrides))
    assert result["anomaly_top_feature"].isin(expected_features).mean() > 0.9


@pytest.mark.parametrize(
    "missing_columns", [[], ["sex"], ["role", "x"], ["school"], ["years", "a"]]
)
def test_false_alarm_rate_is_calibrated_with_and_without_missing_values(
    model, missing_columns, rng
):
    rows = make_census_frame(rng, 3000).assign(**dict.fromkeys(missing_columns))
    assert 0.001 < model.predict(rows).mean() < 0.02


def test_level_conflict_scores_match_across_backends_and_after_loading(model, xp, rng, tmp_path):
    rows = make_census_frame(rng, 20).assign(role="husband", sex="f")
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_allclose(loaded.decision_function(rows), model.decision_function(rows))
    schema, scorer = loaded.model_.schema, loaded.model_.scorer
    encoded = schema.open_dataset(rows, None, "cpu", "").get_first_partition()
    encoded = replace(
        encoded,
        numbers=xp.put(encoded.numbers),
        codes=xp.put(encoded.codes),
        requested_device="auto",
    )
    assert_allclose(xp.get(score_partition(scorer, encoded)), model.decision_function(rows))
    assert_allclose(xp.get(explain_partition(scorer, encoded)), model.explain(rows))


def test_missing_value_does_not_conflict_with_other_levels(rng):
    job = rng.choice(["cook", "nurse", "pilot", None], 4000)
    frame = make_noise_frame(rng, 4000).assign(job=job, firm=rng.choice(["big", "small"], 4000))
    # In training, `job` and `firm` are always missing together.
    frame.loc[frame["job"].isna(), "firm"] = None
    model = TableDetector().fit(frame[:3000])
    assert model.predict(frame[3000:].assign(firm=None)).mean() < 0.08


def test_level_unseen_in_its_group_is_flagged(rng):
    site = rng.integers(4, size=1600)
    crew = [f"c{crew_id}" for crew_id in site + rng.integers(3, size=1600)]
    frame = make_noise_frame(rng, 1600).assign(site=[f"s{site_id}" for site_id in site], crew=crew)
    model = TableDetector(by="site").fit(frame)
    assert model.predict(frame[site == 0].assign(crew="c4")).all()
