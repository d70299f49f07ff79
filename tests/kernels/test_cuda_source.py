"""What a CPU can prove of the CUDA source, and that these proofs fail on planted bugs."""

import os
import re
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from bench.gpu_machine_code import KERNELS, compile_cubin, find_kernels, measure_usage
from gpu_anomaly import GaussianDetector, MixtureDetector, NearestSelf, VorNSA
from gpu_anomaly.algorithms.column_blocks import build_stack
from gpu_anomaly.baselines import RNSA
from gpu_anomaly.kernels.cuda import launch as launch_module
from gpu_anomaly.kernels.cuda import neighbors
from gpu_anomaly.kernels.cuda.launch import read_source
from gpu_anomaly.kernels.specs import NeighborsSpec, Scaling
from gpu_anomaly.utils import devices
from tests.algorithms.mixture_helpers import (
    make_encoded_batch,
    make_layout,
    make_mixture_scorer,
    run_stack,
)
from tests.emulator import replay_launch
from tests.helpers import make_gaussian_rows, require_tool
from tests.kernels.test_table_kernels import (
    encode_numbers,
    fit_keyed_model,
    make_incomplete_payments,
    make_number_encoder,
    make_special_rows,
)

MODELS = {
    "full": lambda: (GaussianDetector(), 3),
    "diagonal": lambda: (GaussianDetector(covariance="diagonal"), 70),
    "products": lambda: (GaussianDetector(), 70),
    "grid": lambda: (VorNSA(), 3),
    "scan": lambda: (RNSA(max_spheres=70, self_radius=0.01), 18),
    "neighbors": lambda: (NearestSelf(), 45),
    "shortlist": lambda: (NearestSelf(), 70),
}
MEMORY = "address,undefined,float-cast-overflow"
WAIT_LIMITED_KERNELS = ("score_gaussian", "scale_rows", "scan_neighbors", "encode")


@pytest.fixture
def nvrtc():
    require_tool(find_spec("cupy"), "CuPy, for NVRTC (the nvrtc extra)")
    from cuda.pathfinder import find_nvidia_binary_utility

    require_tool(find_nvidia_binary_utility("nvdisasm"), "nvdisasm (the nvrtc extra)")


@pytest.mark.parametrize(
    ("architecture", "number", "out"),
    [
        ("sm_90", "float", "float"),
        ("sm_90", "double", "double"),
        ("sm_80", "float", "signed char"),
    ],
)
@pytest.mark.slow
def test_no_kernel_spills_or_waits_for_each_load(nvrtc, architecture, number, out):
    declared = find_kernels()
    assert declared.keys() == KERNELS.keys()
    for file_name, templates in KERNELS.items():
        assert set(declared[file_name]) == {name.split("<")[0] for name in templates}
        names = [name.format(T=number, Out=out) for name in templates]
        count_waits = any(name.startswith(WAIT_LIMITED_KERNELS) for name in names)
        usages = measure_usage(read_source(file_name), names, architecture, count_waits)
        for name, usage in usages.items():
            assert usage.spilled_bytes == 0, name
            if name.startswith(WAIT_LIMITED_KERNELS):
                assert 1 <= usage.waits <= 4, name


def test_loads_that_wait_for_each_other_are_counted(nvrtc):
    source = plant_bug(
        read_source("gaussian.cu"),
        "first_value[i * ROWS * D] : 0",
        "first_value[i * ROWS * D + (i && x[i - 1] > 9)] : 0",
    )
    names = ["score_gaussian<float, 32, false, float>", "scale_rows<float>"]
    assert measure_usage(source, names)[names[0]].waits >= 32


def test_nvrtc_refuses_what_only_a_host_compiler_knows(nvrtc):
    source = plant_bug(read_source("gaussian.cu"), "T(__int_as_float(0x7f800000))", "INFINITY")
    with pytest.raises(SyntaxError, match="INFINITY"):
        compile_cubin("sm_90", source, ["scale_rows<float>"])


def plant_bug(source, original, replacement):
    assert source.count(original) == 1
    return source.replace(original, replacement)


def patch_sources(monkeypatch, original, replacement):
    """Plant a bug in every source file that holds the original text."""
    assert any(original in read_source(file_name) for file_name in KERNELS)
    sources = {name: read_source(name).replace(original, replacement) for name in KERNELS}
    monkeypatch.setattr(launch_module, "read_source", sources.get)


def score_and_compare(name, monkeypatch):
    """Score ragged rows, with two blocks striding over three tiles, and check against the CPU."""
    monkeypatch.setattr(launch_module, "MAX_BLOCKS", 2)
    monkeypatch.setattr(neighbors, "_MIN_SITES_IN_SPLIT", 50)
    monkeypatch.setattr(neighbors, "_SITES_IN_PRODUCT", 450)
    model, d = MODELS[name]()
    train, X = make_gaussian_rows(130, d), make_gaussian_rows(270, d, seed=1) * 2
    if name == "scan":
        X /= 4  # inside the box
    if name == "shortlist":  # tight clusters overflow the list, and each row takes a block
        train, X = (np.sign(a[:, :1]) + a / 1e3 for a in (make_gaussian_rows(900, d), X[:6]))
    X = X.astype("f4")
    expected = model.set_params(device="cpu").fit(train).decision_function(X)
    assert_allclose(model.set_params(device="cuda").decision_function(X), expected, 1e-5, 1e-5)
    return model, X


def score_non_finite_rows(name, monkeypatch):
    """The last launch is the one with values that must not become an index."""
    model, X = score_and_compare(name, monkeypatch)
    X[[3, -2, -1], 0] = np.nan, np.inf, -3e38
    with pytest.raises(ValueError, match="row 3"):
        model.predict(X)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("sanitizers", ["thread", MEMORY])
def test_sanitizers_are_clean(emulator, build_directory, monkeypatch, name, sanitizers):
    score_non_finite_rows(name, monkeypatch)
    assert len(emulator.launches) >= 2
    for launch in emulator.launches:
        result = replay_launch(build_directory, launch, sanitizers)
        assert (result.returncode, result.stderr.decode()) == (0, "")


def run_mixture_kernels(device):
    """Groups, codes, and rows of every class of missing count, against the CPU."""
    random, layout = np.random.default_rng(0), make_layout(0, 3, 0, 0, 5, 2, *[0] * 15)
    stack = build_stack([make_mixture_scorer(random, layout, k) for k in (3, 1)], layout)
    rows, which = make_encoded_batch(random, layout, 140, 0.05), random.integers(2, size=140)
    rows.numbers[[5, 139], 1:] = np.nan
    which[[5, 139]] = 0
    for method in ("scores", "explain"):
        actual = run_stack(stack, method, rows, which, device)
        assert_allclose(actual, run_stack(stack, method, rows, which), atol=1e-9)


def run_multirow_mixture(device):
    """Several rows per thread, with a ragged last tile."""
    model, X = (
        MixtureDetector(3).fit(make_gaussian_rows(300, 5)),
        make_gaussian_rows(700, 5, seed=1).astype("f4"),
    )
    actual = device.get(model.decision_function(device.put(X)))
    assert_allclose(actual, model.decision_function(X), 1e-5)


def run_encoding(device):
    encoder = make_number_encoder(with_transforms=True)
    rows = make_special_rows(np.random.default_rng(0), [np.nan, np.inf, 7], "f4")
    assert_allclose(
        encode_numbers(encoder, device.put(rows))[0], encode_numbers(encoder, rows)[0], 1e-6
    )


def run_keys_and_guidance(device):
    model, _ = fit_keyed_model()
    rows = make_incomplete_payments(np.random.default_rng(0))
    expected = model.set_params(device="cpu").decision_function(rows)
    assert_allclose(model.set_params(device="cuda").decision_function(rows), expected, 1e-5, 1e-5)


TABLE_JOBS = {
    run_mixture_kernels: {
        "list_incomplete_rows",
        "impute_rows",
        "impute_rows_by_block",
        "score_mixture",
        "explain_mixture",
    },
    run_multirow_mixture: {"score_mixture"},
    run_encoding: {"encode_numbers"},
    run_keys_and_guidance: {"score_keys", "apply_guidance"},
}
"""Each job, and the kernels that it is run for."""


def record_launches(emulator, monkeypatch, job):
    """Run a job in one striding block, and return the last launch of each kernel instance."""
    monkeypatch.setattr(launch_module, "MAX_BLOCKS", 1)
    monkeypatch.setitem(os.environ, "EMU_REVERSE", "1")
    job(devices.get_gpu())
    launches = {launch.name: launch for launch in emulator.launches}
    return [launch for name, launch in launches.items() if name.split("<")[0] in TABLE_JOBS[job]]


@pytest.mark.slow
@pytest.mark.parametrize("job", TABLE_JOBS)
def test_sanitizers_are_clean_on_a_table(emulator, build_directory, monkeypatch, job):
    launches = record_launches(emulator, monkeypatch, job)
    assert {launch.name.split("<")[0] for launch in launches} == TABLE_JOBS[job]
    for launch, sanitizers in product(launches, ["thread", MEMORY]):
        result = replay_launch(build_directory, launch, sanitizers)
        assert (result.returncode, result.stderr.decode()) == (0, ""), launch.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "barrier"),
    [
        ("impute_rows_by_block", "the pivot's row and column are written"),
        ("list_incomplete_rows", "the block's starts are written"),
    ],
)
def test_sanitizers_catch_a_race_in_imputation(
    emulator, build_directory, monkeypatch, kernel, barrier
):
    launches = record_launches(emulator, monkeypatch, run_mixture_kernels)
    (launch,) = (launch for launch in launches if launch.name.startswith(kernel))
    launch.source = plant_bug(launch.source, f"__syncthreads();  // {barrier}", "")
    assert "data race" in replay_launch(build_directory, launch, "thread").stderr.decode()


@pytest.mark.parametrize("name", MODELS)
def test_thread_order_does_not_matter(emulator, monkeypatch, name):
    monkeypatch.setitem(os.environ, "EMU_REVERSE", "1")
    score_and_compare(name, monkeypatch)
    assert emulator.launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "original", "replacement", "sanitizers", "message"),
    [
        ("full", "__syncthreads();  // the tile is read", "", "thread", "data race"),
        ("neighbors", "__syncthreads();  // the panel is written", "", "thread", "data race"),
        ("scan", "__syncthreads();  // the spheres are read", "", "thread", "data race"),
        ("shortlist", "__syncthreads();  // the count is read", "", "thread", "data race|diverg"),
        ("shortlist", "__syncthreads();  // the list is free", "", "thread", "data race"),
        ("shortlist", "if (slot < CAPACITY) listed", "listed", MEMORY, "ERROR|runtime error"),
        ("full", "ROWS < height ?", "ROWS <= height ?", "address", "heap-buffer-overflow"),
        ("scan", "(row < n ? row : n - 1)", "row", "address", "heap-buffer-overflow"),
        (
            "full",
            "T total = 0;\n#pragma unroll 1",
            "T total = 0; if (first + threadIdx.x >= n) return;\n#pragma unroll 1",
            "address",
            "divergent barrier",
        ),
        ("grid", "fmin(fmax(x, low), high)", "x", MEMORY, "ERROR|runtime error"),
    ],
)
def test_sanitizers_catch_planted_bugs(
    emulator, build_directory, monkeypatch, name, original, replacement, sanitizers, message
):
    score_non_finite_rows(name, monkeypatch)
    launch = [made for made in emulator.launches if not made.name.startswith("merge")][-1]
    launch.source = plant_bug(launch.source, original, replacement)
    result = replay_launch(build_directory, launch, sanitizers)
    assert result.returncode != 0
    assert re.search(message, result.stderr.decode())


@pytest.mark.parametrize(
    ("name", "original", "replacement", "message"),
    [
        ("full", "for (int j = i; j < W", "for (int j = i + 1; j < W", "Not equal"),
        (
            "products",
            "fma(x[i] - shift, factor, correction);\n  }",
            "x[i] - shift;\n  }",
            "Not equal",
        ),
        ("grid", "member < stop;", "member < stop - 1;", "Not equal"),
        ("scan", "point[j] = from + j < K ? x : 0", "point[j] = x", "Not equal"),
        ("neighbors", "group = begin; group < end", "group = begin + 1; group < end", "Not equal"),
        ("shortlist", "kept_count = total < k ? total : k,", "kept_count = 0,", "Not equal"),
        (
            "shortlist",
            "const index_t row = blockIdx.x;",
            "index_t row = blockIdx.x; error = 0;",
            "Not",
        ),
        (
            "grid",
            "grid(const T* __restrict__ rows, index_t n",
            "grid(const T* rows, int n",
            "wrong arg",
        ),
    ],
)
def test_the_emulator_catches_planted_bugs(
    emulator, monkeypatch, name, original, replacement, message
):
    patch_sources(monkeypatch, original, replacement)
    with pytest.raises(AssertionError, match=message):
        score_and_compare(name, monkeypatch)


def test_the_product_excludes_most_sites(emulator, monkeypatch):
    """A bound that listed every site would still give exact answers, slowly."""
    patch_sources(
        monkeypatch, "distances[rank] = values[i]", "distances[rank] = total > 12 ? 0 : values[i]"
    )
    model, X = (
        NearestSelf(device="cpu").fit(make_gaussian_rows(2000, 70)),
        make_gaussian_rows(50, 70, 1).astype("f4"),
    )
    scores = model.decision_function(X)
    on_gpu = model.set_params(device="cuda").decision_function(devices.get_gpu().put(X))
    assert_allclose(devices.to_host(on_gpu), scores, 1e-5)


@pytest.mark.parametrize("distance", [0, 1e-3, 1, 1e4])
@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3, 0.03, 1])
def test_the_product_search_misses_no_neighbor(emulator, distance, spread):
    random, device = (
        np.random.default_rng([int(distance * 1e3), int(spread * 1e6)]),
        devices.get_gpu(),
    )
    n, k, clusters = random.integers([64, 1, 1], [600, 64, 9]).tolist()
    centers = distance * random.normal(size=(clusters, 70))
    sites, rows = (
        (random.choice(centers, m) + spread * random.normal(size=(m, 70))).astype("f4")
        for m in (n, 5)
    )
    spec = NeighborsSpec(
        Scaling(np.zeros(70), np.ones(70), np.zeros(70, bool)), sites.astype(float)
    )
    distances, _ = neighbors.NeighborsKernel(spec, device, np.float32).query(device.put(rows), k)
    assert_allclose(device.get(distances), np.sort(cdist(rows, sites))[:, :k], 1e-5)
