"""The timed benchmarks of `bench.gpu`, in float32. Each checks its results before timing them."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import numpy as np
from scipy.signal import lfilter

from bench.common import (
    describe_environment,
    format_markdown_table,
    format_target_status,
    make_mixed_table,
    measure_min_time,
    parse_args,
    time_call,
)
from bench.speed.cpu import assert_close, fit_skin_model, make_correlated_rows
from gpu_anomaly import (
    GaussianDetector,
    GuidedDetector,
    MixtureDetector,
    Monitor,
    NearestSelf,
    TableDetector,
    VorNSA,
    detect,
)
from gpu_anomaly.utils import devices

QUICK_ROWS = 400


@dataclass
class Results:
    environment: str = ""
    checks: dict[str, str] = field(default_factory=dict)
    benchmarks: dict[str, bool] = field(default_factory=dict)
    """For each benchmark that has started, whether it finished."""
    rows: list[list[str]] = field(default_factory=list)
    costs: list[float] | None = None

    @classmethod
    def load(cls, output_directory):
        return cls(**json.loads((output_directory / "gpu.json").read_text()))

    def save(self, output_directory):
        for name, text in (("gpu.json", json.dumps(asdict(self))), ("gpu.md", self.to_markdown())):
            (output_directory / "gpu.new").write_text(text + "\n")
            (output_directory / "gpu.new").replace(output_directory / name)

    def to_markdown(self):
        unfinished = {
            name: "did not finish"
            for name, is_finished in self.benchmarks.items()
            if not is_finished
        }
        statuses = "; ".join(
            f"{name} {status}" for name, status in (self.checks | unfinished).items()
        )
        table = format_markdown_table(["job", "measured"], self.rows)
        return f"{self.environment}\n\nChecks: {statuses}.\n\n{table}"


class GpuBenchmarkRunner:
    def __init__(self, args):
        self.args, self.results = args, Results.load(args.out)
        self.size_divisor = 500_000 if args.quick else 1

    @cached_property
    def device(self):
        return devices.get_gpu()

    def put(self, values):
        return self.device.put(values, np.float32)

    def tile_on_device(self, rows, n):
        """Tile `rows` to about `n` rows on the GPU. Generating all on the host is too slow."""
        n = max(n // self.size_divisor, 16)
        return self.device.xp.tile(self.put(rows[:n]), (max(n // len(rows), 1), 1))

    def make_rows(self, n, d, seed=0):
        return make_correlated_rows(
            min(n, max(200, 2 * d)) if self.args.quick else n, d, np.float32, seed
        )

    def measure_time(self, function, *arguments):
        def call_and_synchronize():
            function(*arguments)
            self.device.cupy.cuda.runtime.deviceSynchronize()

        if not self.args.quick:
            call_and_synchronize()
        return measure_min_time(call_and_synchronize, 1 if self.args.quick else 10, timeout=1)

    @cached_property
    def memory_bandwidth(self):
        size = 2**28 // self.size_divisor
        source, target = (self.device.empty((size,), np.float32) for _ in range(2))
        return 8 * size / self.measure_time(target.__setitem__, ..., source)

    @cached_property
    def matmul_flops(self):
        square = self.put(self.make_rows(*[64 if self.args.quick else 4096] * 2))
        return 2 * square.shape[0] ** 3 / self.measure_time(lambda: square @ square)

    def report(self, job, measurement, target="", is_met=True):
        self.results.rows.append([job, measurement])
        self.results.save(self.args.out)
        print(job, measurement, target and f"{target}, {format_target_status(is_met)}", sep=" | ")

    def report_speedup(self, job, peer, peer_seconds, seconds, target=None):
        speedup = peer_seconds / seconds
        target_text = f"{target}x" if target else ""
        self.report(job, f"{speedup:.1f}x {peer}", target_text, speedup >= (target or 0))

    def report_utilization(self, job, limit, fraction, target=None):
        target_text = f"{target:.0%}" if target else ""
        self.report(job, f"{fraction:.0%} of {limit}", target_text, fraction >= (target or 0))

    def compare_with_portable(self, job, model, rows):
        scores = self.device.get(model.decision_function(rows))
        fused_seconds = self.measure_time(model.decision_function, rows)
        with mock.patch.dict(os.environ, GPU_ANOMALY_KERNELS="portable"):
            assert_close(scores, self.device.get(model.decision_function(rows)))
            portable_seconds = self.measure_time(model.decision_function, rows)
        self.report_speedup(job, "the portable kernel", portable_seconds, fused_seconds, 2)

    def measure_costs(self):
        """Measure `GpuCosts`. This must run before the process imports CuPy.

        The startup cost is the first `detect` call's time minus the second's, with no disk cache.
        """
        small_table = self.make_numeric_rows(2000, 1)
        detect(small_table, device="cpu")  # what any first call imports is no cost of the GPU
        run_detect = partial(detect, small_table, device="cuda")
        with mock.patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1"):
            startup_seconds = max(time_call(run_detect)[0] - time_call(run_detect)[0], 0)
        X = self.make_host_rows()
        model = GaussianDetector(device="cpu").fit(X[:20_000]).set_params(device="cuda")
        one_row_seconds, all_rows_seconds = (
            self.measure_time(model.decision_function, rows) for rows in (X[:1], X)
        )
        seconds = (
            startup_seconds,
            one_row_seconds,
            max(all_rows_seconds - one_row_seconds, 0) / X.nbytes,
        )
        self.results.costs = [float(f"{1e9 * cost:.2g}") for cost in seconds]
        self.report('costs for `device="auto"`, ns', f"`{devices.GpuCosts(*self.results.costs)}`")
        print(f"For gpu_anomaly/utils/devices.py: COSTS = {devices.GpuCosts(*self.results.costs)}")

    def record_environment(self):
        cupy = self.device.cupy
        name = cupy.cuda.runtime.getDeviceProperties(self.device.index)["name"].decode()
        self.results.environment = (
            f"{name}, CuPy {cupy.__version__}: "
            f"memory bandwidth {self.memory_bandwidth / 1e9:,.0f} GB/s, "
            f"matrix-multiply rate {self.matmul_flops / 1e12:.0f} TFLOP/s. Host: "
            f"{describe_environment()}"
        )

    def benchmark_gaussian(self, d, covariance="full"):
        xp, get, full = self.device.xp, self.device.get, covariance == "full"
        model = GaussianDetector(covariance=covariance).fit(self.put(self.make_rows(20_000, d, 1)))
        X = self.tile_on_device(self.make_rows(2**22 // d, d), 2**29 // d)
        n, mean = X.shape[0], self.put(model.mean_)
        weights = self.put(
            np.linalg.inv(np.linalg.cholesky(model.covariance_)).T
            if full
            else model.covariance_**-0.5
        )
        score_at_mean = float(model.decision_function([model.mean_])[0])

        def score_with_array_expression():
            whitened = (X - mean) @ weights if full else (X - mean) * weights
            return 0.5 * xp.sum(whitened * whitened, axis=1) + score_at_mean

        assert_close(
            get(model.decision_function(X)[::101]), get(score_with_array_expression()[::101])
        )
        job = f"{covariance} Gaussian scores, {n:,} x {d}"
        seconds = self.measure_time(model.decision_function, X)
        if d <= 32:
            self.report_utilization(
                job, "memory bandwidth", 4 * n * (d + 1) / seconds / self.memory_bandwidth, 0.7
            )
        else:
            self.report_utilization(
                job, "the matrix-multiply rate", 2 * n * d * d / seconds / self.matmul_flops, 0.6
            )
        self.report_speedup(
            job,
            "the array expression",
            self.measure_time(score_with_array_expression),
            seconds,
            3 if d <= 32 else None,
        )
        self.compare_with_portable(job, model, X[: max(n // 16, 16), :])

    def benchmark_fit(self, d):
        rows, model = self.make_rows(2**22 // d, d), GaussianDetector()
        X = self.put(rows) if self.args.quick else self.tile_on_device(rows, 2**29 // d)
        cov = partial(self.device.cupy.cov, X, rowvar=False, bias=True)
        assert_close(model.fit(X).covariance_, self.device.get(cov()))
        job = f"full Gaussian `fit`, {X.shape[0]:,} x {d}"
        self.report_speedup(
            job, "`cupy.cov`", self.measure_time(cov), self.measure_time(model.fit, X), 2
        )

    def make_mixed_frame(self, n, seed):
        """Return the default job's table as a pandas frame."""
        return make_mixed_table(QUICK_ROWS if self.args.quick else n, seed).to_pandas()

    def make_numeric_rows(self, n, seed):
        return np.array(
            self.make_mixed_frame(n, seed).select_dtypes("number"), np.float32, order="C"
        )

    def benchmark_mixture(self):
        train = self.make_numeric_rows(50_000, 1)
        model = MixtureDetector(n_components=32).fit(train)
        X = self.tile_on_device(train, 4_000_000)
        job = f"mixture scores, {X.shape[0]:,} x 12, {model.n_components_} components"
        self.compare_with_portable(job, model, X)

    def make_default_rows(self, row_count, missing_rate=0):
        """Return GPU rows of 12 numeric features, drawn from 32 clusters."""
        rows = self.make_numeric_rows(1_000_000, 2)
        rows[np.random.default_rng(0).random(rows.shape) < missing_rate] = np.nan
        return self.tile_on_device(rows, row_count)

    def measure_throughput(self, job, model, method, X, target=None):
        """Check a method against the CPU on the last rows. Report its rate, and return seconds."""
        call, start = getattr(model, method), max(X.shape[0] - 2000, 0)
        reference = getattr(model, "decision_function" if method == "predict" else method)
        expected = reference(self.device.get(X[start:, :]))
        assert_close(self.device.get(reference(X)[start:, ...]), expected, 1e-3)
        seconds = self.measure_time(call, X)
        rate = X.shape[0] / seconds / 1e9
        measurement = f"{rate:.3g} billion rows per second"
        job = f"{job}, {X.shape[0]:,} x {X.shape[1]}"
        self.report(job, measurement, str(target or ""), rate >= (target or 0))
        return seconds

    def benchmark_default_job(self):
        train = self.make_numeric_rows(100_000, 1)
        model = TableDetector(device="cpu").fit(train).set_params(device="auto")
        X = self.make_default_rows(100_000_000)
        seconds = self.measure_throughput("`TableDetector.predict`", model, "predict", X, 2)
        incomplete = self.make_default_rows(100_000_000, missing_rate=0.03)
        ratio = (
            self.measure_throughput("the same, 3% missing", model, "predict", incomplete) / seconds
        )
        self.report(
            "the same, 3% missing", f"{ratio:.1f}x the time on complete rows", "3x", ratio <= 3
        )

        X = self.make_default_rows(10_000_000)
        seconds = self.measure_throughput("`TableDetector.predict`", model, "predict", X)
        job = f"`TableDetector.predict`, {X.shape[0]:,} x 12"
        if find_spec("torch"):
            score = make_torch_mixture(model, X)
            expected = self.device.get(model.decision_function(X))
            assert_close(score().cpu().numpy(), expected, 1e-3)
            threshold = float(model.threshold_)
            peer_seconds = self.measure_time(lambda: score() > threshold)
            self.report_speedup(job, "the same mixture in PyTorch", peer_seconds, seconds, 2)
        ensemble = find_spec("cuml") and import_module("cuml.ensemble")
        if hasattr(ensemble, "IsolationForest"):  # older releases lack it
            forest = ensemble.IsolationForest(random_state=0).fit(self.put(train))
            self.report_speedup(
                job, "cuML's `IsolationForest`", self.measure_time(forest.predict, X), seconds, 2
            )

        self.measure_throughput("`TableDetector.explain`", model, "explain", X)
        labels = np.isin(np.arange(len(train)), np.argsort(train[:, 0])[-20:])
        guided = GuidedDetector(device="cpu").fit(train, labels).set_params(device="auto")
        self.measure_throughput("`GuidedDetector.predict`", guided, "predict", X)

    def benchmark_wide_mixture(self, column_count):
        train = self.make_rows(20_000, column_count, 1)
        model = MixtureDetector(device="cpu").fit(train).set_params(device="auto")
        X = self.tile_on_device(train, 2**26 // column_count)
        job = f"mixture scores, {X.shape[0]:,} x {column_count}, {model.n_components_} components"
        self.compare_with_portable(job, model, X)

    def compare_with_cpu(self, job, on_gpu, on_cpu):
        """Time two callables that score the same rows. `on_cpu` reads them from host memory."""
        assert_close(devices.to_host(on_gpu()), on_cpu(), 1e-3)
        self.report_speedup(job, "the CPU", self.measure_time(on_cpu), self.measure_time(on_gpu))

    def compare_scoring_with_cpu(self, job, model, host_rows, gpu_rows):
        self.compare_with_cpu(
            job,
            lambda: model.set_params(device="cuda").decision_function(gpu_rows),
            lambda: model.set_params(device="cpu").decision_function(host_rows),
        )

    def benchmark_table(self):
        frame = self.make_mixed_frame(1_000_000, 2)
        model = TableDetector(device="cpu").fit(self.make_mixed_frame(50_000, 1))
        job = f"`TableDetector` scores, host frame of {len(frame):,} rows with 4 categories"
        self.compare_scoring_with_cpu(job, model, frame, frame)

        X = self.make_numeric_rows(1_000_000, 2)
        X[np.random.default_rng(0).random(X.shape) < 0.03] = np.nan
        model = TableDetector(device="cpu").fit(self.make_numeric_rows(50_000, 1))
        self.compare_scoring_with_cpu(
            f"`TableDetector` scores, {len(X):,} x 12, 3% missing", model, X, self.put(X)
        )

    def benchmark_detect(self):
        X = self.make_numeric_rows(1_000_000, 2)
        on_gpu = self.put(X)
        self.compare_with_cpu(
            f"`detect`, {len(X):,} x 12",
            lambda: detect(on_gpu)["anomaly_score"].to_numpy(),
            lambda: detect(X, device="cpu")["anomaly_score"].to_numpy(),
        )

    def benchmark_monitor(self):
        n = QUICK_ROWS if self.args.quick else 1_000_000
        log = lfilter([1], [1, -0.7], make_correlated_rows(2 * n, 12, np.float32), axis=0)
        train, test = np.split(log.astype(np.float32), 2)
        model = Monitor(device="cpu").fit(train[:50_000])
        self.compare_scoring_with_cpu(f"`Monitor` scores, {n:,} x 12", model, test, self.put(test))

    def fit_pixel_model(self):
        if self.args.data and (self.args.data / "Skin_NonSkin.txt").exists():
            return "skin model", *fit_skin_model(self.args.data, 50, "auto")
        model = VorNSA(self_radius=0.1, min_radius=0.005, bounds=(0, 255))
        model.fit(np.clip(150 + 30 * self.make_rows(50, 3), 0, 255))
        return "generated pixels", model, np.random.default_rng(0).integers(0, 256, (250_000, 3))

    def benchmark_vornsa_grid(self):
        xp, get = self.device.xp, self.device.get
        name, model, pixels = self.fit_pixel_model()
        X = self.tile_on_device(np.random.default_rng(1).permutation(pixels), 200_000_000)
        centers, sample = self.put(model.centers_.T), X[: min(X.shape[0], 4_000_000), :]
        limits = self.put(model.radii_**2 - np.sum(model.centers_**2, axis=1))

        def predict_with_distance_matrix():
            points = sample / 255
            norms = xp.sum(points * points, axis=1, keepdims=True)
            return xp.any(norms - points @ (2 * centers) < limits, axis=1)

        mismatched_rows = get(sample)[
            get(model.predict(sample)) != get(predict_with_distance_matrix())
        ]
        assert_close(model.decision_function(mismatched_rows), np.zeros(len(mismatched_rows)), 1e-4)
        job = f"VorNSA labels, {name} ({len(model.radii_)} spheres)"
        rows_per_second = X.shape[0] / self.measure_time(model.predict, X)
        self.report(
            job,
            f"{rows_per_second / 1e9:.1f} billion rows per second",
            "30",
            rows_per_second >= 30e9,
        )
        self.report_speedup(
            job,
            "a distance matrix, per row",
            self.measure_time(predict_with_distance_matrix),
            sample.shape[0] / rows_per_second,
            20,
        )
        self.compare_with_portable(job.replace("labels", "scores"), model, sample)

    def benchmark_vornsa_scan(self):
        model = VorNSA().fit(self.make_rows(20 if self.args.quick else 500, 6, 1))
        X = self.tile_on_device(self.make_rows(100_000, 6), 100_000)
        job = f"VorNSA scores, {X.shape[0]:,} x 6 ({len(model.radii_):,} spheres)"
        self.compare_with_portable(job, model, X)

    def benchmark_nearest(self, n_sites, d, k, target):
        train, get = self.make_rows(120 if self.args.quick else n_sites, d, 1), self.device.get
        model = NearestSelf(n_neighbors=k).fit(self.put(train))
        X = self.tile_on_device(self.make_rows(100_000, d), 100_000)
        mean, std = train.mean(0, dtype=float), train.std(0, dtype=float)
        sites, points = (self.put((rows - mean) / std) for rows in (train, get(X)))
        job = f"`NearestSelf`, {X.shape[0]:,} x {len(train):,} x {d}, {k} neighbours"
        seconds = self.measure_time(model.decision_function, X)
        flops = 2 * d * X.shape[0] * len(train)
        self.report_utilization(
            job, "the matrix-multiply rate", flops / seconds / self.matmul_flops
        )
        for module, name, make_peer_scorer, peer_target in (
            ("torch", "`torch.cdist` with `topk`", make_torch_knn_scorer, target),
            ("cuml", "cuML", make_cuml_knn_scorer, None),
        ):
            if find_spec(module):
                score_with_peer = make_peer_scorer(sites, points, k)
                assert_close(
                    get(model.decision_function(X)),
                    get(self.device.xp.from_dlpack(score_with_peer())),
                    1e-3,
                )
                self.report_speedup(
                    job, name, self.measure_time(score_with_peer), seconds, peer_target
                )
        self.compare_with_portable(job, model, X[: max(X.shape[0] // 10, 16), :])

    def make_host_rows(self):
        return np.tile(self.make_rows(2**18, 32), (1 if self.args.quick else 64, 1))

    def benchmark_streaming(self):
        X, cupy = self.make_host_rows(), self.device.cupy
        pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(X.nbytes), X.dtype, X.size)
        copy_seconds = self.measure_time(self.device.empty((X.size,), X.dtype).set, pinned)
        limit = f"pinned copy bandwidth ({X.nbytes / copy_seconds / 1e9:.0f} GB/s)"
        model = GaussianDetector(device="cpu").fit(X[:20_000])
        expected = model.decision_function(X)
        model.set_params(device="cuda")
        for name, rows in (("row-major", X), ("column-major", np.asfortranarray(X))):
            assert_close(model.decision_function(rows), expected)
            fraction = copy_seconds / self.measure_time(model.decision_function, rows)
            self.report_utilization(f"{name} host rows streamed to the GPU", limit, fraction, 0.7)

    def benchmark_auto_device(self):
        """Time `device="auto"` with the measured costs, against the faster of CPU and GPU."""
        X = self.make_host_rows()
        devices.COSTS = devices.GpuCosts(*self.results.costs or devices.COSTS)
        for cls, max_rows in ((GaussianDetector, len(X)), (NearestSelf, len(X) // 32)):
            model = cls().fit(X[:20_000])
            for n in (max(max_rows // 10_000, 1), max(max_rows // 100, 1), max_rows):
                *fixed_seconds, auto_seconds = (
                    self.measure_time(model.set_params(device=device).decision_function, X[:n])
                    for device in ("cpu", "cuda", "auto")
                )
                job = f'`device="auto"`, {cls.__name__}, {n:,} rows'
                time_ratio = auto_seconds / min(fixed_seconds)
                self.report(
                    job, f"{time_ratio:.2f}x the faster device's time", "1.2x", time_ratio <= 1.2
                )

    def run(self):
        """Run each selected benchmark that no earlier process has started."""
        benchmarks = {
            "costs": self.measure_costs,
            "default": self.benchmark_default_job,
            "table": self.benchmark_table,
            "detect": self.benchmark_detect,
            "monitor": self.benchmark_monitor,
            "mixture": self.benchmark_mixture,
            "mixture-64": partial(self.benchmark_wide_mixture, 64),
            "mixture-256": partial(self.benchmark_wide_mixture, 256),
            "gaussian-3": partial(self.benchmark_gaussian, 3),
            "gaussian-32": partial(self.benchmark_gaussian, 32),
            "gaussian-diagonal": partial(self.benchmark_gaussian, 32, "diagonal"),
            "gaussian-128": partial(self.benchmark_gaussian, 128),
            "gaussian-768": partial(self.benchmark_gaussian, 768),
            "vornsa-grid": self.benchmark_vornsa_grid,
            "nearest-32": partial(self.benchmark_nearest, 100_000, 32, 3, target=3),
            "nearest-768": partial(self.benchmark_nearest, 10_000, 768, 3, target=1),
            "fit-32": partial(self.benchmark_fit, 32),
            "fit-768": partial(self.benchmark_fit, 768),
            "streaming": self.benchmark_streaming,
            "auto": self.benchmark_auto_device,
            "vornsa-scan": self.benchmark_vornsa_scan,
            "nearest-many": partial(self.benchmark_nearest, 50_000, 32, 100, target=None),
        }
        for name, run_benchmark in benchmarks.items():
            if self.args.only in name and name not in self.results.benchmarks:
                self.results.benchmarks[name] = False
                self.results.save(self.args.out)
                run_benchmark()
                self.record_environment()
                self.results.benchmarks[name] = True
                self.results.save(self.args.out)


def make_torch_mixture(model, X):
    """Return a function that scores X under a fitted mixture in plain PyTorch.

    One matrix product whitens a block of rows under all components, which is the fastest form.
    """
    import torch

    roots = np.linalg.cholesky(np.linalg.inv(model.covariances_))
    biases = -np.einsum("kj,kji->ki", model.means_, roots)
    constants = np.log(model.weights_) - np.linalg.slogdet(2 * np.pi * model.covariances_)[1] / 2
    rows = torch.from_dlpack(X)
    weights, biases, constants = (
        torch.as_tensor(array, dtype=rows.dtype, device=rows.device)
        for array in (np.hstack(list(roots)), biases.ravel(), constants)
    )

    def score_block(block):
        whitened = torch.addmm(biases, block, weights).unflatten(1, (len(constants), -1))
        return -torch.logsumexp(constants - whitened.square_().sum(2) / 2, dim=1)

    return lambda: torch.cat([score_block(block) for block in rows.split(2**20)])


def make_torch_knn_scorer(sites, points, k):
    import torch

    sites, blocks = torch.from_dlpack(sites), torch.from_dlpack(points).split(8192)
    return lambda: torch.cat(
        [torch.cdist(b, sites).topk(k, largest=False)[0].mean(1) for b in blocks]
    )


def make_cuml_knn_scorer(sites, points, k):
    from cuml.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(sites)
    return lambda: index.kneighbors(points)[0].mean(axis=1)


if __name__ == "__main__":
    GpuBenchmarkRunner(parse_args(__doc__)).run()
