"""The demo command."""

import time
from pathlib import Path

import dask.array as da
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_iris, load_sample_image

from gpu_anomaly import GaussianDetector, Monitor, VorNSA, evaluate, shapes, split_one_class
from gpu_anomaly.cli import console
from gpu_anomaly.cli.comparison import fit_and_evaluate, print_comparison
from gpu_anomaly.cli.monitoring import print_incident_table
from gpu_anomaly.io import check_destinations
from gpu_anomaly.reporting import report
from gpu_anomaly.samples import pump_log
from gpu_anomaly.utils.files import atomic_write
from gpu_anomaly.utils.formatting import format_percent

_DEMO_PIXEL_COUNT = 10_000_000
_DEMO_CHUNK_ROWS = 1_000_000


def run_demo(image_path: Path) -> None:
    report_path = image_path.with_suffix(".html")
    check_destinations([image_path], [], report=report_path)
    rng = np.random.default_rng(0)
    _run_iris_demo()
    console.print_line()
    _run_ring_demo(image_path, rng)
    console.print_line()
    _run_photograph_demo(rng)
    console.print_line()
    _run_monitor_demo(report_path)


def _run_iris_demo() -> None:
    console.print_line("1. Gaussian density on iris, with virginica as the anomaly", "bold")
    console.print_line("Fitted on 60 normal rows, tuned for F1 on 45 rows, tested on 45 others.")
    X, species = load_iris(return_X_y=True)
    split = split_one_class(X, species == 2, random_state=26)
    results = {
        covariance: fit_and_evaluate(GaussianDetector(covariance=covariance), *split)
        for covariance in ("diagonal", "full")
    }
    print_comparison(results)


def _run_ring_demo(image_path: Path, rng: np.random.Generator) -> None:
    console.print_line("2. VorNSA on a ring", "bold")
    X_train = shapes.sample("ring", 500, rng)
    X_test = rng.random((1200, 2))
    model = VorNSA(self_radius=0.03, bounds=(0, 1)).fit(X_train)
    result = evaluate(~shapes.ring(X_test), model.predict(X_test))
    console.print_line(
        f"{len(model.radii_)} spheres around {len(X_train)} normal rows detect "
        f"{format_percent(result.detection_rate)} of the rows outside the ring, at a false alarm "
        "rate of "
        f"{format_percent(result.false_alarm_rate)}."
    )
    figure = Figure(figsize=(6, 6.3), layout="constrained")
    shapes.plot_spheres(figure.subplots(), model, X_test)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    with atomic_write(image_path) as file:
        figure.savefig(file, format=image_path.suffix[1:] or "png", dpi=100)
    console.print_line(f"Wrote {image_path}")


def _run_photograph_demo(rng: np.random.Generator) -> None:
    console.print_line(
        f"3. Both methods on a photograph: {_DEMO_PIXEL_COUNT:,} rows through Dask", "bold"
    )
    console.print_line("Fitted on 2,000 sky pixels, and run on repeated copies of all pixels.")
    photo = load_sample_image("china.jpg").astype(np.float32)
    sky_pixels = rng.choice(photo[:120, 350:].reshape(-1, 3), 2000, replace=False)
    pixels = np.resize(photo, (_DEMO_PIXEL_COUNT, 3))
    dask_pixels = da.from_array(pixels, chunks=(_DEMO_CHUNK_ROWS, 3), name=False)
    table_rows = []
    for detector in (VorNSA().fit(sky_pixels), GaussianDetector().fit(sky_pixels)):
        detector.predict(dask_pixels[:_DEMO_CHUNK_ROWS]).compute()  # compiles the kernel
        start = time.perf_counter()
        n_flagged = detector.predict(dask_pixels).compute().sum()
        throughput = _DEMO_PIXEL_COUNT / (time.perf_counter() - start)
        device_and_kernels = detector.model_.describe_backend(pixels[:_DEMO_CHUNK_ROWS])
        flag_rate = format_percent(n_flagged / _DEMO_PIXEL_COUNT)
        table_rows.append(
            [type(detector).__name__, *device_and_kernels, flag_rate, f"{throughput:,.0f}"]
        )
    console.print_table(["detector", "device", "kernels", "flagged", "rows per second"], table_rows)


def _run_monitor_demo(report_path: Path) -> None:
    console.print_line("4. A monitor on a synthetic log of three pumps", "bold")
    console.print_line("Fitted on four fault-free weeks, and run on a week with four faults.")
    train_log, test_log = pump_log()
    monitor = Monitor().fit(train_log)
    incidents = monitor.incidents(test_log)
    print_incident_table(incidents.to_dict("records"))
    report(monitor, test_log).save(report_path)
    console.print_line(f"Wrote {report_path}")
