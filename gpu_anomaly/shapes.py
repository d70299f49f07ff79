"""Two-dimensional self regions in the unit square, for the demo and the paper's experiments.

Each shape is a function from points of shape (n_points, 2) to a boolean mask of shape (n_points,).
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from gpu_anomaly.detectors.negative_selection import SphereDetector


def ring(points: np.ndarray) -> np.ndarray:
    """Return a mask of the points at a distance of 1/6 to 1/3 from the centre."""
    radius = np.linalg.norm(points - 0.5, axis=1)
    return (radius >= 1 / 6) & (radius <= 1 / 3)


def pentagram(points: np.ndarray) -> np.ndarray:
    """Return a mask of the points in a filled star: inside at least four of its five lines."""
    angles = 2 * np.pi * np.arange(5) / 5
    normals = np.array([np.sin(angles), np.cos(angles)])
    return np.sum((points - 0.5) @ normals <= 0.45 * np.cos(2 * np.pi / 5), axis=1) >= 4


def cross(points: np.ndarray) -> np.ndarray:
    """Return a mask of the points in a centred, axis-aligned cross with arms of width 0.2."""
    return np.any(np.abs(points - 0.5) <= 0.1, axis=1)


def stripe(points: np.ndarray) -> np.ndarray:
    """Return a mask of the points in the band |x - y| <= 0.15."""
    return np.abs(points[:, 0] - points[:, 1]) <= 0.15


SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    shape.__name__: shape for shape in (ring, pentagram, cross, stripe)
}


def sample(shape: str, count: int, random: np.random.Generator) -> np.ndarray:
    """Sample points uniformly from a shape.

    Parameters
    ----------
    shape : {"ring", "pentagram", "cross", "stripe"}
        Name of the shape.
    count : int
        Number of points.
    random : numpy.random.Generator
        Random number generator.

    Returns
    -------
    ndarray of shape (count, 2)
    """
    points = np.empty((0, 2))
    while len(points) < count:
        candidates = random.random((4 * count, 2))
        points = np.vstack([points, candidates[SHAPES[shape](candidates)]])
    return points[:count]


def plot_spheres(axes: "Axes", model: "SphereDetector", rows: np.ndarray | None = None) -> None:
    """Plot the spheres, training rows and predictions of a two-dimensional sphere detector.

    Parameters
    ----------
    axes : matplotlib.axes.Axes
        Axes to plot on.
    model : SphereDetector
        A detector fitted with `bounds=(0, 1)`.
    rows : ndarray of shape (n_rows, 2), optional
        Rows to plot with their predicted labels.
    """
    from matplotlib.patches import Circle

    for index, (center, radius) in enumerate(zip(model.centers_, model.radii_, strict=True)):
        circle = Circle(center, radius, facecolor="#f3a35c12", edgecolor="#d9822b80", linewidth=0.6)
        circle.set_label(None if index else "spheres")
        axes.add_patch(circle)
    x, y = model.sites_.T
    axes.scatter(x, y, s=7, color="#1f5fa8", label="self (training rows)", zorder=3)
    if rows is not None:
        flagged = model.predict(rows) == 1
        x, y = rows[~flagged].T
        axes.scatter(x, y, s=5, color="#9aa5b1", label="not flagged", zorder=2)
        x, y = rows[flagged].T
        axes.scatter(x, y, s=11, color="#c62828", marker="x", lw=0.7, label="flagged")
    axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
