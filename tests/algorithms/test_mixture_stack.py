"""Mixture kernels with codes, missing values and groups, against a least-squares reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly.algorithms.column_blocks import build_stack
from gpu_anomaly.algorithms.mixture.stack import MixtureStack
from gpu_anomaly.algorithms.stack import ScorerStack
from gpu_anomaly.kernels.numba import imputation
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import CPU, get_gpu
from tests.algorithms.mixture_helpers import (
    compute_reference,
    make_encoded_batch,
    make_layout,
    make_mixture_scorer,
    run_stack,
)
from tests.helpers import parametrize_backends_with_emulator

MIXED_LAYOUT = make_layout(0, 3, 0, 0, 5, 2, 0)


def assert_stack_matches_reference(scorers, layout, rows, scorer_indices, device=CPU):
    stack = build_stack(scorers, layout)
    assert isinstance(stack, MixtureStack)

    def run_operation(operation):
        return run_stack(stack, operation, rows, scorer_indices, device)

    indices = np.zeros(len(rows), int) if scorer_indices is None else scorer_indices
    references = [
        compute_reference(scorers[index], layout, row)
        for index, row in zip(indices, layout.expand_codes(rows), strict=True)
    ]
    scores, components, imputed, attributions = map(np.array, zip(*references, strict=True))
    assert_allclose(run_operation("scores"), scores, 1e-10)
    assert_array_equal(run_operation("components"), components)
    assert_allclose(run_operation("explain"), attributions, 1e-8, 1e-8)
    numbers, codes = run_operation("expected")
    assert_allclose(numbers, imputed[:, layout.numeric_indices], 1e-9, 1e-9)
    for column, indicator_slice in enumerate(layout.indicator_slices):
        assert_array_equal(codes[:, column], imputed[:, indicator_slice].argmax(axis=1))
    loo_scores = run_stack(ScorerStack(scorers, layout), "loo_scores", rows, scorer_indices)
    assert_allclose(run_operation("loo_scores"), loo_scores, 1e-9)


@parametrize_backends_with_emulator
@pytest.mark.parametrize("component_counts", [[11], [3, 1, 9, 2]])
def test_every_backend_matches_reference(xp, component_counts, rng):
    scorers = [make_mixture_scorer(rng, MIXED_LAYOUT, k) for k in component_counts]
    scorer_indices = rng.integers(len(scorers), size=25) if len(scorers) > 1 else None
    rows = make_encoded_batch(rng, MIXED_LAYOUT, 25, 0.3, 0.1)
    assert_stack_matches_reference(scorers, MIXED_LAYOUT, rows, scorer_indices, xp.device)


@pytest.mark.parametrize("setting", ["fused", "portable"])
@given(
    st.lists(st.sampled_from([0, 0, 0, 1, 2, 6]), min_size=1, max_size=10),
    st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=1, max_size=3),
    st.sampled_from([0, 0.2, 0.9]),
    st.integers(0, 99),
)
def test_any_layout_matches_reference(setting, level_counts, component_counts, missing_rate, seed):
    random = np.random.default_rng(seed)
    layout = make_layout(*level_counts)
    scorers = [make_mixture_scorer(random, layout, k) for k in component_counts]
    rows = make_encoded_batch(random, layout, 5, missing_rate, missing_rate / 4)
    scorer_indices = random.integers(len(scorers), size=5) if seed % 3 else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_ANOMALY_KERNELS", setting)
        assert_stack_matches_reference(scorers, layout, rows, scorer_indices)


@pytest.mark.parametrize(
    ("n_numeric", "component_counts"), [(12, [32]), (37, [1]), (21, [2, 4, 1]), (5, [40, 3])]
)
def test_large_batches_agree_across_backends_dtypes_and_memory_layouts(
    n_numeric, component_counts, rng, monkeypatch
):
    monkeypatch.setattr(imputation, "_MAX_MISSING_PER_ROW", 6)
    layout = make_layout(4, *[0] * n_numeric, 7)
    stack = build_stack([make_mixture_scorer(rng, layout, k) for k in component_counts], layout)
    rows = make_encoded_batch(rng, layout, 701, 0.05, 0.01)
    scorer_indices = rng.integers(len(component_counts), size=701)
    rows.numbers[300:600, 1:8] = np.nan
    scores = run_stack(stack, "scores", rows, scorer_indices)
    columnar_rows = replace(rows, numbers=ColumnarArray(list(rows.numbers.T.copy()), np.float64))
    assert_array_equal(run_stack(stack, "scores", columnar_rows, scorer_indices), scores)
    float32_rows = replace(rows, numbers=rows.numbers.astype("f4"))
    assert_allclose(run_stack(stack, "scores", float32_rows, scorer_indices), scores, 1e-4)
    attributions = run_stack(stack, "explain", rows, scorer_indices)
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")
    assert_allclose(run_stack(stack, "scores", rows, scorer_indices), scores, 1e-11)
    assert_allclose(run_stack(stack, "explain", rows, scorer_indices), attributions, 1e-8, 1e-8)


@parametrize_backends_with_emulator
@pytest.mark.parametrize(("dtype", "sum_precision"), [("f4", 1e5), ("f8", 1e5), ("f8", 3e6)])
def test_missing_terms_of_exact_sum_do_not_inflate_scores(xp, dtype, sum_precision, rng):
    layout = MIXED_LAYOUT
    scorer = make_mixture_scorer(rng, layout, 6, sum_precision)
    rows = make_encoded_batch(rng, layout, 24)
    points = rng.normal(size=(24, 4))
    points[:, :3] -= points[:, :3].mean(axis=1, keepdims=True)
    numbers = scorer.shift[layout.numeric_indices] + points * scorer.scale[layout.numeric_indices]
    numbers[np.arange(24)[:, None] >> np.arange(4) & 1 == 1] = np.nan
    rows = replace(rows, numbers=numbers.astype(dtype))
    features = layout.expand_codes(rows).astype(float)
    expected = [compute_reference(scorer, layout, row)[0] for row in features]
    scores = run_stack(build_stack([scorer], layout), "scores", rows, device=xp.device)
    assert_allclose(scores, expected, atol=0.25)


@parametrize_backends_with_emulator
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_extreme_values_get_high_scores_and_top_attribution(xp, dtype, rng):
    stack = build_stack([make_mixture_scorer(rng, MIXED_LAYOUT, 3)], MIXED_LAYOUT)
    rows = make_encoded_batch(rng, MIXED_LAYOUT, 4)
    rows = replace(rows, numbers=rows.numbers.astype(dtype))
    rows.numbers[:, 1] = np.array([1, -1, 1e-20, 1]) * np.finfo(dtype).max
    rows.numbers[2:, 0] = np.nan
    assert (run_stack(stack, "scores", rows, device=xp.device) > 1e30).all()
    assert_array_equal(run_stack(stack, "explain", rows, device=xp.device).argmax(axis=1), 1)


def test_vector_fitted_as_indicators_uses_generic_stack(rng):
    scorer = make_mixture_scorer(rng, make_layout(0, 3), 2)
    assert type(build_stack([scorer], make_layout(0, 0, 0, 0))) is ScorerStack


def test_gpu_synchronizes_once_per_batch(emulator, rng):
    stack = build_stack([make_mixture_scorer(rng, MIXED_LAYOUT, k) for k in (32, 5)], MIXED_LAYOUT)
    device = get_gpu()
    rows = make_encoded_batch(rng, MIXED_LAYOUT, 30, 0.1, 0.1)
    rows = EncodedBatch(device.put(rows.numbers), device.put(rows.codes))
    scorer_indices = device.put(np.arange(30) % 2, np.int32)
    out = device.empty((30,), np.float64)
    stack.compute_scores(rows, scorer_indices, out)
    emulator.counts.clear()
    stack.compute_scores(rows, scorer_indices, out)
    assert emulator.counts["waits"] == 1
