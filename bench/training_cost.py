"""Measure training time by row count and by dimension, to test the paper's complexity claim.

The self set is a Gaussian blob in the unit cube. VorNSA uses every row as a site, as in the paper.
"""

import warnings
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bench.common import (
    describe_environment,
    format_markdown_table,
    measure_min_time,
    parse_args,
    publish_results,
    save_figure,
)
from gpu_anomaly import VorNSA
from gpu_anomaly.baselines import BIORVNSA, RNSA, VDetector
from gpu_anomaly.utils.warnings import TooManyColumnsWarning

METHODS = {"VorNSA": VorNSA, "RNSA": RNSA, "V-Detector": VDetector, "BIORV-NSA": BIORVNSA}


def measure_fit(method, n_rows, n_features):
    """Return (fit seconds, sphere count, flagged fraction of the unit cube)."""
    rng = np.random.default_rng(0)
    X = np.clip(rng.normal(0.5, 0.1, (n_rows, n_features)), 0, 1)
    params = {"max_sites": n_rows} if method == "VorNSA" else {}
    model = METHODS[method](self_radius=0.05, bounds=(0, 1), device="cpu", **params)
    seconds = measure_min_time(partial(model.fit, X), 3, 1)
    return seconds, len(model.radii_), model.predict(rng.random((5000, n_features))).mean()


def format_measurement(seconds, n_spheres, coverage):
    return f"{1e3 * seconds:,.0f} ms, {n_spheres:,.0f}, {coverage:.0%}"


def run_sweep(axes, x_label, x_values, shapes):
    """Fit each method at each (n_rows, n_features) in `shapes`, and plot the times on `axes`.

    Returns VorNSA's fit seconds, and a Markdown table of all measurements.
    """
    results = {
        method: np.array([measure_fit(method, *shape) for shape in shapes]) for method in METHODS
    }
    for method, measurements in results.items():
        axes.plot(x_values, measurements[:, 0], marker="o", label=method)
    axes.set(xlabel=x_label, ylabel="training time, s", yscale="log")
    rows = [
        [f"{x_value:,}", *(format_measurement(*results[method][index]) for method in METHODS)]
        for index, x_value in enumerate(x_values)
    ]
    return results["VorNSA"][:, 0], format_markdown_table([x_label, *METHODS], rows)


def main():
    args = parse_args(__doc__)
    warnings.simplefilter("ignore", TooManyColumnsWarning)
    row_counts = (100, 300, 1000) if args.quick else (100, 1000, 10_000, 100_000)
    dimensions = (2, 3) if args.quick else (2, 3, 4, 5, 6, 7)
    figure = Figure((9, 3.6), layout="constrained")
    row_axes, dimension_axes = figure.subplots(1, 2)
    seconds, row_table = run_sweep(
        row_axes, "rows, in 3 dimensions", row_counts, [(n, 3) for n in row_counts]
    )
    _, dimension_table = run_sweep(
        dimension_axes, "dimensions, with 100 rows", dimensions, [(100, d) for d in dimensions]
    )
    row_axes.set_xscale("log")
    row_axes.legend()
    save_figure(args, figure, "training-cost")
    exponent = np.polyfit(np.log(row_counts[1:]), np.log(seconds[1:]), 1)[0]
    X_large = np.random.default_rng(0).normal(size=(10_000 if args.quick else 1_000_000, 3))
    large_fit_seconds = measure_min_time(partial(VorNSA().fit, X_large), 3, 10)
    paragraphs = [
        f"{describe_environment('scipy')} Each cell is time, spheres, and the fraction of the cube "
        "flagged.",
        row_table,
        dimension_table,
        f"From {row_counts[1]:,} rows up, VorNSA's time grows as rows to the power {exponent:.2f}. "
        f"With default thinning, `VorNSA()` fits {len(X_large):,} 3-D rows in "
        f"{large_fit_seconds:.1f} s.",
    ]
    publish_results(args, "training-cost", "\n\n".join(paragraphs))


if __name__ == "__main__":
    main()
