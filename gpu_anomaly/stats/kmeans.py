"""k-means clustering, which initializes the components of a mixture."""

import numpy as np

_KMEANS_MAX_ITER = 8
_KMEANS_TIE_BREAK = 1e-7  # cost added per center index, so that rounding never decides a tie


def compute_kmeans_labels(
    points: np.ndarray, centers: np.ndarray, observed: np.ndarray | None = None
) -> np.ndarray:
    """Cluster points by Lloyd's algorithm.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_columns)
        Points to cluster. Missing coordinates must be 0.
    centers : ndarray of shape (n_clusters, n_columns)
        Initial centers.
    observed : ndarray of shape (n_points, n_columns), optional
        1 for an observed coordinate and 0 for a missing one, which is ignored.

    Returns
    -------
    ndarray of shape (n_points,)
        Cluster index of each point. Some clusters may be empty.
    """
    n_clusters = len(centers)
    labels = np.full(len(points), n_clusters)  # a sentinel cluster that is never assigned
    sums = np.zeros((n_clusters + 1, points.shape[1]))
    sizes = np.zeros((n_clusters + 1, 1 if observed is None else points.shape[1]))
    bias = _KMEANS_TIE_BREAK * np.arange(n_clusters)
    for _ in range(_KMEANS_MAX_ITER):
        costs = points @ -centers.T
        half_squares = centers**2 / 2
        half_norms = half_squares.sum(axis=1) if observed is None else observed @ half_squares.T
        costs += bias + half_norms
        nearest = costs.argmin(axis=1)
        changed = np.flatnonzero(nearest != labels)
        if not len(changed):
            break
        deltas = np.zeros((n_clusters + 1, len(changed)))
        deltas[nearest[changed], np.arange(len(changed))] = 1
        deltas[labels[changed], np.arange(len(changed))] = -1
        sums += deltas @ points[changed]
        if observed is None:
            sizes += deltas.sum(axis=1, keepdims=True)
        else:
            sizes += deltas @ observed[changed]
        centers = sums[:n_clusters] / np.maximum(sizes[:n_clusters], 1)
        labels = nearest
        bias[np.bincount(labels, minlength=n_clusters) == 0] = np.inf
    return labels
