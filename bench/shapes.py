"""The paper's experiment on 2-D shapes: 50 to 1,000 self rows, 10,000 test rows, 25 trials."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bench.common import (
    format_markdown_table,
    measure_min_time,
    parse_args,
    publish_results,
    save_figure,
)
from gpu_anomaly import VorNSA, evaluate, shapes

METRICS = ("detection rate, %", "false alarm rate, %", "spheres", "training time, ms")
make_model = partial(VorNSA, self_radius=0.04, min_radius=0.005, bounds=(0, 1), device="cpu")


def run_trial(shape, n_train, seed):
    """Return one value for each of `METRICS`."""
    rng = np.random.default_rng(seed)
    X_train = shapes.sample(shape, n_train, rng)
    X_test = rng.random((10_000, 2))
    model = make_model()
    seconds = measure_min_time(partial(model.fit, X_train), 3)
    result = evaluate(~shapes.SHAPES[shape](X_test), model.predict(X_test))
    rates = 100 * result.detection_rate, 100 * result.false_alarm_rate
    return *rates, len(model.radii_), 1e3 * seconds


def main():
    args = parse_args(__doc__)
    train_sizes = (50, 200) if args.quick else (50, 100, 200, 300, 400, 600, 800, 1000)
    seeds = range(1 if args.quick else 25)
    curve_figure = Figure((9, 6), layout="constrained")
    sphere_figure = Figure((12, 3.3), layout="constrained")
    metric_axes = curve_figure.subplots(2, 2).ravel()
    rows = []
    for shape, sphere_axes in zip(shapes.SHAPES, sphere_figure.subplots(1, 4), strict=True):
        trials = [[run_trial(shape, n_train, seed) for seed in seeds] for n_train in train_sizes]
        means = np.mean(trials, axis=1)
        for axes, metric, values in zip(metric_axes, METRICS, means.T, strict=True):
            axes.plot(train_sizes, values, marker="o", markersize=4, label=shape)
            axes.set(xlabel="self rows", ylabel=metric)
        rows.append([shape, *(f"{values[0]:.1f} → {values[-1]:.1f}" for values in means.T)])
        model = make_model().fit(shapes.sample(shape, 400, np.random.default_rng(0)))
        shapes.plot_spheres(sphere_axes, model)
        sphere_axes.set(title=shape, xticks=[], yticks=[])
    for axes in metric_axes[1:]:
        axes.set_ylim(bottom=0)
    metric_axes[1].legend()
    save_figure(args, curve_figure, "shapes-curves")
    save_figure(args, sphere_figure, "shapes-spheres")
    header = [f"{train_sizes[0]} → {train_sizes[-1]:,} self rows", *METRICS]
    publish_results(args, "shapes", format_markdown_table(header, rows))


if __name__ == "__main__":
    main()
