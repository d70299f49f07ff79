"""The CUDA kernels of a table's pipeline against the array API code, which runs on the host."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GuidedDetector, MixtureDetector, TableDetector
from gpu_anomaly.algorithms.base import find_scorer
from gpu_anomaly.algorithms.column_blocks import build_stack
from gpu_anomaly.algorithms.conditional.key_scorer import KeyedScorer
from gpu_anomaly.kernels.cuda import guided, imputation
from gpu_anomaly.kernels.table_specs import LinkKind
from gpu_anomaly.preprocessing.batch_adapters import ArrayBatch
from gpu_anomaly.preprocessing.columns import ConstantColumn, NumericColumn
from gpu_anomaly.preprocessing.encoders import NumericEncoder
from gpu_anomaly.utils import devices
from tests.algorithms.mixture_helpers import (
    make_encoded_batch,
    make_layout,
    make_mixture_scorer,
    run_stack,
)
from tests.helpers import parametrize_gpu_backends

TOLERANCES = {"f4": 2e-4, "f8": 1e-8}


def make_number_encoder(with_transforms):
    quantiles = {"low": -2, "median": 1, "high": 2}
    columns = [
        NumericColumn(name="strict", infinity_is_missing=False, **quantiles),
        NumericColumn(name="lenient", **quantiles),
        NumericColumn(name="heavy", asinh_scale=0.5 * with_transforms, **quantiles),
        NumericColumn(name="coded", sentinels=(-999.9, 7.0) * with_transforms, **quantiles),
        ConstantColumn(name="constant", constant=3.0, infinity_is_missing=False),
    ]
    return NumericEncoder(columns, ())


def encode_numbers(encoder, rows):
    """Return the values, the missing counts and the unseen mask, on the host."""
    indices = {column.name: index for index, column in enumerate(encoder.columns)}
    block = encoder.encode_batch(ArrayBatch(rows, indices, np.arange(rows.shape[0])))
    values = devices.to_host(block.values)
    empty, unseen = (
        np.zeros(values.shape) if mask is None else devices.to_host(mask) for mask in block[1:]
    )
    return values, empty.sum(axis=1), unseen


def make_special_rows(random, special_values, dtype, row_count=300):
    rows = np.column_stack([random.normal(size=(row_count, 4)), np.full(row_count, 3)])
    for value in special_values:
        rows[random.random(rows.shape) < 0.03] = value
    return rows.astype(dtype)


@parametrize_gpu_backends
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("with_transforms", [False, True])
@pytest.mark.parametrize(
    "special_values", [[], [np.nan], [np.inf], [3.1], [np.nan, -np.inf, -999.9, 7, 3e38, -3e38]]
)
def test_encoding_matches_the_host(xp, rng, dtype, with_transforms, special_values):
    encoder = make_number_encoder(with_transforms)
    rows = make_special_rows(rng, special_values, dtype)
    device_rows = xp.put(rows)
    for actual, expected in zip(
        encode_numbers(encoder, device_rows), encode_numbers(encoder, rows), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-6)
    assert_array_equal(xp.get(device_rows), rows)


@parametrize_gpu_backends
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("columns", [[0] * 12, [0] * 70, [3, *[0] * 21, 4]], ids=len)
@pytest.mark.slow
def test_mixture_kernels_match_the_host_for_any_count_of_missing_values(xp, rng, columns, dtype):
    layout = make_layout(*columns)
    stack = build_stack([make_mixture_scorer(rng, layout, 5)], layout)
    rows = make_encoded_batch(rng, layout, 530, 0.03)
    for missing_count in range(len(layout.numeric_indices)):
        rows.numbers[missing_count, :missing_count] = np.nan
    rows = replace(rows, numbers=rows.numbers.astype(dtype))
    for method in ("scores", "explain"):
        actual = run_stack(stack, method, rows, device=xp.device)
        assert_allclose(actual, run_stack(stack, method, rows), *[TOLERANCES[dtype]] * 2)


@parametrize_gpu_backends
def test_imputation_needs_float64_under_an_exact_total(xp, rng, monkeypatch):
    layout = make_layout(0, 0, 0, 0)
    scorer = make_mixture_scorer(rng, layout, 6, sum_precision=1e4)
    rows = make_encoded_batch(rng, layout, 200)
    rows = replace(rows, numbers=rows.numbers.astype("f4"))
    rows.numbers[:, [0, 3]] = np.nan
    expected = run_stack(build_stack([scorer], layout), "expected", rows)[0]

    def compute_error():
        kernel = imputation.ImputationKernel(
            build_stack([scorer], layout).coded_components.imputation_spec, xp.device, np.float32
        )
        imputed, _ = kernel.impute(imputation.MixtureBatch(xp.put(rows.numbers)))
        return np.abs(xp.get(imputed) - expected).max()

    assert compute_error() < 1e-4
    monkeypatch.setattr(imputation, "_MAX_FLOAT32_PRECISION", np.inf)
    assert compute_error() > 0.1


@parametrize_gpu_backends
@pytest.mark.parametrize("offset", [0, 1e6])
def test_attributions_ignore_the_rounding_of_imputed_values(xp, rng, offset):
    rows = rng.normal(size=(1000, 3))
    rows[:, 1] = rows[:, 0] + 0.01 * rows[:, 1] + offset
    rows = rows.astype("f4")
    model = TableDetector(MixtureDetector(2)).fit(rows)
    rows[:, 1] = np.nan
    assert_allclose(xp.get(model.explain(xp.put(rows))), model.explain(rows), 2e-4, 2e-4)


def make_reviewed_rows(random, column_count):
    """Return rows and labels with confirmed cases, and a cluster of reviewed false alarms."""
    rows = random.normal(size=(1500, column_count))
    labels = np.full(len(rows), np.nan)
    rows[:12, :2] = 2 + 0.1 * rows[:12, :2]
    labels[:12] = 1
    rows[12:18] = -4 + 0.05 * rows[12:18]
    labels[12:18] = 0
    return rows, labels


@parametrize_gpu_backends
@pytest.mark.parametrize(("column_count", "dtype"), [(5, "f4"), (5, "f8"), (40, "f4")])
@pytest.mark.parametrize("has_cases", [True, False])
def test_guided_scores_match_the_host(xp, rng, column_count, dtype, has_cases):
    rows, labels = make_reviewed_rows(rng, column_count)
    if not has_cases:
        rows, labels = rows[12:], labels[12:]
    model = GuidedDetector(MixtureDetector(1)).fit(rows, labels)
    guidance = model.model_.scorer.guidance
    assert (guidance.case_model is not None, guidance.suppression is not None) == (has_cases, True)
    rows = np.vstack([rows[:200], 1e6 * rows[:5], 1e30 * rows[:5]]).astype(dtype)
    expected = model.decision_function(rows)
    assert np.isclose(expected, guidance.suppression.suppressed_score).any()
    assert_allclose(
        xp.get(model.decision_function(xp.put(rows))), expected, *[TOLERANCES[dtype]] * 2
    )


@parametrize_gpu_backends
def test_guidance_needs_float64_if_its_weights_cancel(xp, rng, monkeypatch):
    rows, labels = make_reviewed_rows(rng, 5)
    scorer = GuidedDetector(MixtureDetector(1)).fit(rows, labels).model_.scorer
    spec = scorer.guidance.build_spec(scorer._locate_features())
    terms = spec.similarity
    cancelling_terms = replace(  # The same function, with one center added and subtracted.
        terms,
        centers=np.vstack([terms.centers[:1], terms.centers, terms.centers[:1]]),
        weights=np.concatenate([[1e6], terms.weights, [-1e6]]),
    )

    def compute_scores(similarity):
        kernel = guided.GuidanceKernel(replace(spec, similarity=similarity), xp.device, np.float32)
        scores = xp.put(np.zeros(100), np.float32)
        kernel.correct_scores(scores, xp.put(rows[:100], np.float32), None, None)
        return xp.get(scores)

    expected = compute_scores(terms)
    assert_allclose(compute_scores(cancelling_terms), expected, atol=1e-4)
    monkeypatch.setattr(guided, "_MAX_FLOAT32_WEIGHT", np.inf)
    assert np.abs(compute_scores(cancelling_terms) - expected).max() > 1e-2


def make_payments(row_count, customer_count=120, seed=0):
    """Each customer has a usual amount, hour, weekday, channel and terminal."""
    random = np.random.default_rng(seed)
    customers = random.integers(customer_count, size=row_count)

    def draw_usual(count):
        is_usual = random.random(row_count) < 0.97
        return np.where(is_usual, customers % count, random.integers(count, size=row_count))

    days = 7 * random.integers(8, size=row_count) + draw_usual(7)
    hours = 24 * days + (customers * 5 + random.normal(size=row_count)) % 24
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2030-01-07") + pd.to_timedelta(hours, unit="h").round("s"),
            "customer": [f"C{customer:04}" for customer in customers],
            "terminal": [f"T{terminal:04}" for terminal in draw_usual(111)],
            "amount": random.lognormal(customers % 13 / 2, 0.2),
            "distance": random.normal(size=row_count),
            "channel": np.array(["web", "shop", "phone"])[draw_usual(3)],
        }
    )


@cache
def fit_keyed_model():
    train = make_payments(4000)
    labels = np.where(np.arange(len(train)) < 10, 1, np.nan)
    train.loc[:9, "amount"] *= 8
    return TableDetector(GuidedDetector(), device="cpu").fit(train, labels), train


def make_incomplete_payments(random):
    rows = make_payments(300, customer_count=130, seed=1)
    rows.loc[::17, "amount"] *= 30
    return rows.mask(random.random(rows.shape) < 0.03)


@parametrize_gpu_backends
def test_keys_and_guidance_match_the_host(xp, rng):
    model, train = fit_keyed_model()
    links = find_scorer(model.model_.scorer, KeyedScorer)._build_spec().links
    assert set(links["kind"]) == set(LinkKind)
    rows = make_incomplete_payments(rng)
    for method, frame in [
        ("decision_function", rows),
        ("explain", rows),
        ("left_out_scores", train[:300]),
    ]:
        expected = getattr(model.set_params(device="cpu"), method)(frame)
        actual = getattr(model.set_params(device="cuda"), method)(frame)
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def count_work(emulator, call, rows):
    call(rows)
    before = Counter(emulator.counts)
    call(rows)
    counts = emulator.counts - before
    return counts["launches"], counts["waits"]


def test_launches_do_not_grow_with_keys_or_links(emulator):
    rows = make_payments(4000)
    few = TableDetector(columns=["customer", "amount"], device="cpu").fit(rows)
    many = TableDetector(device="cpu").fit(rows)
    assert few.model_.scorer.n_evidence == 1 and many.model_.scorer.n_evidence > 4
    work = [
        count_work(emulator, m.set_params(device="cuda").predict, rows[:200]) for m in (few, many)
    ]
    assert max(launches for launches, _ in work) <= 6


def test_launches_do_not_grow_with_groups(emulator):
    work = []
    for group_count in (20, 200):
        rows = make_payments(12 * group_count, group_count)[["customer", "amount", "distance"]]
        model = TableDetector(by="customer", device="cpu").fit(rows).set_params(device="cuda")
        work.append(count_work(emulator, model.predict, rows))
    assert np.abs(np.subtract(*work)).max() <= 2
