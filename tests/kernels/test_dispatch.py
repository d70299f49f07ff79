"""The CPU's choice between portable and fused kernels, which other tests switch off."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA, load
from gpu_anomaly.algorithms.negative_selection import censoring
from gpu_anomaly.kernels import compile_budget
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import MomentsSpec
from gpu_anomaly.kernels.table_specs import KeyLinks
from gpu_anomaly.utils.devices import CPU
from tests.helpers import make_gaussian_rows

WITHOUT_NUMBA = """
import sys
from pathlib import Path
sys.modules["numba"] = sys.modules["llvmlite"] = None  # importing them now fails
from gpu_anomaly.kernels import compile_budget
compile_budget.NUMBA_LOAD_NS *= {budget_factor}
compile_budget._INITIAL_ALLOWANCE_NS *= {budget_factor}
from tests.helpers import DETECTORS, make_gaussian_rows

X = make_gaussian_rows(1000)
for make in DETECTORS.values():
    model = make().fit(X)
    assert model.predict(X[:300] + 20).all() and model.predict(X[:300]).mean() < 0.05
    assert not any(model.predict(X[:1] * 0) for _ in range(200))
    assert model.explain(X[:9] + [0, 20, 0]).argmax(axis=1).tolist() == [1] * 9

import gpu_anomaly
for model in (gpu_anomaly.TableDetector(), gpu_anomaly.Monitor()):
    assert model.fit(X).predict(X[:300] + 20).mean() > 0.9
assert len(gpu_anomaly.detect(X)) == len(X)
"""


@pytest.mark.parametrize(("setting", "budget_factor"), [("portable", 0), ("auto", 1)])
def test_no_numba_when_portable_or_for_a_small_job(setting, budget_factor):
    command = [sys.executable, "-c", WITHOUT_NUMBA.format(budget_factor=budget_factor)]
    root, environment = Path(__file__).parents[2], os.environ.copy()
    environment["GPU_ANOMALY_KERNELS"] = setting
    subprocess.run(command, env=environment, cwd=root, check=True, timeout=300)


@pytest.fixture
def new_process(monkeypatch):
    monkeypatch.delenv("GPU_ANOMALY_KERNELS")
    monkeypatch.setattr(compile_budget, "_portable_ns_by_key", defaultdict(float))
    monkeypatch.setattr(compile_budget, "_fused_keys", set())


def get_built_backends(model, X):
    return {
        type(k).__module__.split(".")[2]
        for k in model._scorer.get_kernel(X).implementations.values()
    }


def test_no_loop_of_small_calls_loads_a_kernel(make, new_process, monkeypatch):
    X = make_gaussian_rows(100)
    model = make().fit(X)
    monkeypatch.setattr(compile_budget, "NUMBA_LOAD_NS", 1)
    monkeypatch.setattr(compile_budget, "_INITIAL_ALLOWANCE_NS", 0)
    before = set(compile_budget._fused_keys)
    for _ in range(30):
        model.predict(X[:1])
        model.decision_function(X)
    assert compile_budget._fused_keys == before


def test_small_calls_take_the_kernel_that_bulk_jobs_left_ready(new_process, monkeypatch):
    monkeypatch.setattr(compile_budget, "NUMBA_LOAD_NS", 1e7)
    X = make_gaussian_rows(5000)
    model = GaussianDetector().fit(X)
    early = model.decision_function(X[:1])
    assert get_built_backends(model, X) == {"array_api"}
    for _ in range(100):
        model.decision_function(X)
    assert get_built_backends(model, X) == {"array_api", "numba"}
    model._scorer.get_kernel(X).implementations[False] = None
    assert_allclose(model.decision_function(X[:1]), early, rtol=1e-13)


def test_small_calls_never_build_a_lookup_grid(monkeypatch):
    monkeypatch.setattr("gpu_anomaly.kernels.numba.spheres.GRID_MIN_ROWS", 50)
    X = make_gaussian_rows(100)
    model = VorNSA().fit(X)
    model.decision_function(X)
    model.predict(X)
    kernel = model._scorer.get_kernel(X)
    assert "_lookup" not in vars(kernel) and not kernel.label_state.is_built


def test_a_large_job_is_fused_from_its_first_batch_to_its_last(new_process):
    model, X = (
        GaussianDetector().fit(make_gaussian_rows(100, 1)),
        np.zeros((20_000_000 + 7, 1), "f4"),
    )
    assert not model.predict(X).any()
    assert get_built_backends(model, X) == {"numba"}


@pytest.mark.parametrize("starts", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 0, 3, 2)])
@pytest.mark.parametrize(("cost_ratio", "expected"), [(1.01, True), (0.99, False)])
def test_kernel_selection_is_independent_of_batch_order(new_process, starts, cost_ratio, expected):
    budget, batch_ns = (
        compile_budget.CompileBudget("kind"),
        cost_ratio * compile_budget.NUMBA_LOAD_NS / 4,
    )
    run_batch = compile_budget.wrap_job(4, lambda batch, span: budget.should_fuse(batch_ns))
    assert [run_batch(None, slice(start, start + 1)) for start in starts] == [expected] * 4


def test_small_results_do_not_depend_on_what_the_process_did(new_process, tmp_path):
    train, X = make_gaussian_rows(200, 5), make_gaussian_rows(200, 5, 1).astype("f4")
    model = NearestSelf().fit(train)
    before, threshold = model.decision_function(X), model.threshold_
    model.predict(np.tile(X, (3000, 1)))
    assert "numba" in get_built_backends(model, X)
    model.save(tmp_path / "model")
    for copy in (model, load(tmp_path / "model"), NearestSelf().fit(train)):
        assert_array_equal(copy.decision_function(X), before)
        assert copy.threshold_ == threshold


def test_ties_keep_their_labels_and_p_values_across_the_change(make, new_process, monkeypatch):
    rows = np.round(make_gaussian_rows(600, 2) / 2).astype("f4")
    model = make(false_alarm_rate=0.1).fit(rows[:300]).calibrate(rows[300:])
    common = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]], "f4")
    before = model.predict(common), model.p_value(common)
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "fused")
    assert_array_equal((model.predict(common), model.p_value(common)), before)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 80), st.floats(1, 3))
def test_the_batched_rules_are_the_sequential_ones(seed, d, limit, factor):
    draws = list(np.random.default_rng(seed).random((2, 150, d)))

    def free(points):
        return np.abs(np.sin(9 * points)).prod(axis=-1) / 5 - 0.01

    covering, inhibiting, run = [], [], 0
    for x in np.concatenate(draws):
        if (r := free(x)) > 0 and len(covering) < limit and run < 6:
            new = all(np.linalg.norm(x - c) >= s for c, s in covering)
            covering, run = covering + [(x, r)] * new, 0 if new else run + 1
        if r > 0 and len(inhibiting) < limit:
            depths = [(s - np.linalg.norm(x - c), r - np.linalg.norm(x - c)) for c, s in inhibiting]
            if all(r > factor * depth for depth, _ in depths):
                pairs = zip(inhibiting, depths, strict=True)
                inhibiting = [old for old, (_, depth) in pairs if old[1] > factor * depth]
                inhibiting.append((x, r))
    found = censoring.select_variable_radius_spheres(draws, free, 6, 1000, limit)[1]
    assert_allclose(found, [r for _, r in covering])
    found = censoring.select_uninhibited_spheres(draws, free, factor, limit)[1]
    assert_allclose(found, [r for _, r in inhibiting])


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from(["f4", "f8"]))
def test_neighbor_distances_agree_to_the_bit(seed, d, dtype):
    model, X = (
        NearestSelf().fit(make_gaussian_rows(200, d, seed)),
        make_gaussian_rows(50, d, seed + 1).astype(dtype),
    )
    with mock.patch.dict(os.environ, GPU_ANOMALY_KERNELS="portable"):
        portable = model.decision_function(X)
    assert_array_equal(model.decision_function(X), portable)


def test_get_kernel_returns_none_unless_the_backend_fuses_the_spec(new_process, monkeypatch):
    assert get_kernel(KeyLinks, CPU) is None
    assert get_kernel(MomentsSpec, CPU, portable_ns=1e7, n_rows=1) is None
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")
    assert get_kernel(MomentsSpec, CPU, portable_ns=1e12) is None
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "fused")
    assert get_kernel(MomentsSpec, CPU, portable_ns=1, n_rows=1) is not None
    assert get_kernel(KeyLinks, CPU, portable_ns=1e12) is None
