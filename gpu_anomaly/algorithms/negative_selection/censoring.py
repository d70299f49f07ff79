"""Selection of detector spheres from random candidates, by the rules of the three baselines.

The rules are sequential. Each batch of candidates is first tested against the self set and the
existing spheres in one vectorized step. The remaining candidates are then tested against each
sphere as it is added. A sphere is stored as one row: its center followed by its radius.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from gpu_anomaly.algorithms.negative_selection.fitting import NearestPointSearch, SelfSet

MaxRadiusFunction = Callable[[np.ndarray], np.ndarray]
"""Maps centers to the largest radii that do not overlap the self region."""
SpherePredicate = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps two arrays of spheres to a boolean matrix with one entry per pair."""

_CANDIDATE_BATCH_SIZE = 1024
_EDGE_NEIGHBORS = 8
_MAX_IDLE_BATCHES = 2  # consecutive batches that add no sphere


def iter_candidate_batches(
    self_set: SelfSet, max_candidates: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of uniform random points in the bounding box, `max_candidates` in total."""
    for start in range(0, max_candidates, _CANDIDATE_BATCH_SIZE):
        yield self_set.sample_box(min(_CANDIDATE_BATCH_SIZE, max_candidates - start), rng)


def select_fixed_radius_centers(
    batches: Iterable[np.ndarray],
    compute_max_radii: MaxRadiusFunction,
    radius: float,
    max_spheres: int,
) -> np.ndarray:
    """Apply RNSA: return the first candidates at which a sphere of `radius` overlaps no self."""
    accepted = []
    n_spheres = 0
    for points in batches:
        accepted.append(points[compute_max_radii(points) > radius])
        n_spheres += len(accepted[-1])
        if n_spheres >= max_spheres:
            break
    return np.concatenate(accepted)[:max_spheres]


def select_variable_radius_spheres(
    batches: Iterable[np.ndarray],
    compute_max_radii: MaxRadiusFunction,
    max_covered_run: int,
    max_self_run: int,
    max_spheres: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply V-Detector: each uncovered non-self candidate becomes a sphere of maximal radius.

    Parameters
    ----------
    batches : iterable of ndarray of shape (batch_size, n_dims)
        Candidate centers.
    compute_max_radii : callable
        Maps centers to their maximal radii, which are not positive in the self region.
    max_covered_run, max_self_run : int
        Stop after this many consecutive covered candidates, or self candidates.
    max_spheres : int
        Stop at this many spheres.

    Returns
    -------
    centers : ndarray of shape (n_spheres, n_dims)
    radii : ndarray of shape (n_spheres,)
    """
    spheres = np.empty((0, 0))
    n_spheres = 0
    covered_run = 0
    self_run = 0
    for points in batches:
        if not spheres.size:
            spheres = np.empty((max_spheres, points.shape[1] + 1))
        radii = compute_max_radii(points)
        candidates = np.column_stack([points, radii])
        uncovered = _find_first_match(spheres[:n_spheres], candidates, _is_covering) < 0
        for i, is_self in enumerate((radii <= 0).tolist()):
            self_run = self_run + 1 if is_self else 0
            if not is_self and uncovered[i]:
                spheres[n_spheres] = candidates[i]
                n_spheres += 1
                covered_run = 0
                uncovered[i:] &= ~_is_covering(candidates[i : i + 1], candidates[i:])[0]
            elif not is_self:
                covered_run += 1
            is_saturated = covered_run >= max_covered_run or self_run >= max_self_run
            if is_saturated or n_spheres == max_spheres:
                return _split_centers_and_radii(spheres[:n_spheres])
    return _split_centers_and_radii(spheres[:n_spheres])


def _split_centers_and_radii(spheres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return spheres[:, :-1].copy(), spheres[:, -1].copy()


def _is_covering(spheres: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each sphere contains the center of each of `others`."""
    return cdist(spheres[:, :-1], others[:, :-1], "sqeuclidean") < spheres[:, -1:] ** 2


def _is_inhibiting(factor: float, spheres: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each sphere inhibits each of `others`.

    A sphere inhibits another whose radius is at most `factor` times the depth of its center inside
    the first sphere.
    """
    return cdist(spheres[:, :-1], others[:, :-1]) <= spheres[:, -1:] - others[:, -1] / factor


def _find_first_match(
    spheres: np.ndarray, candidates: np.ndarray, predicate: SpherePredicate
) -> np.ndarray:
    """Return the index of the first sphere that satisfies `predicate` for each candidate.

    The index is -1 if there is none, or if the candidate is in the self region.
    """
    indices = np.full(len(candidates), -1)
    pending = np.flatnonzero(candidates[:, -1] > 0)
    start = 0
    while len(pending) and start < len(spheres):
        stop = start + min(max(start, 16), 512)  # most candidates match one of the first spheres
        matches = predicate(spheres[start:stop], candidates[pending])
        is_matched = matches.any(axis=0)
        indices[pending[is_matched]] = start + matches[:, is_matched].argmax(axis=0)
        pending = pending[~is_matched]
        start = stop
    return indices


def build_edge_radius_function(self_set: SelfSet, factor: float) -> MaxRadiusFunction:
    """Build a radius function in which edge points have `factor` times the self radius."""
    assert self_set.search is not None
    points = self_set.points
    distances, neighbors = self_set.search.query(points, k=min(_EDGE_NEIGHBORS + 1, len(points)))
    offset_sum = sum(points[indices] - points for indices in neighbors.T)
    is_edge = np.linalg.norm(offset_sum, axis=1) >= 0.5 * distances.sum(axis=1)
    subsets = [
        replace(self_set, search=NearestPointSearch(points[mask]), radius=radius)
        for mask, radius in ((is_edge, factor * self_set.radius), (~is_edge, self_set.radius))
        if mask.any()
    ]
    return lambda centers: np.min([subset.compute_max_radii(centers) for subset in subsets], axis=0)


def select_uninhibited_spheres(
    batches: Iterable[np.ndarray],
    compute_max_radii: MaxRadiusFunction,
    factor: float,
    max_spheres: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply BIORV-NSA: add each uninhibited candidate, and remove the spheres that it inhibits.

    Parameters
    ----------
    batches : iterable of ndarray of shape (batch_size, n_dims)
        Candidate centers.
    compute_max_radii : callable
        Maps centers to their maximal radii, which are not positive in the self region.
    factor : float
        A sphere is inhibited if its radius is at most `factor` times its depth inside another.
    max_spheres : int
        Stop at this many spheres.

    Returns
    -------
    centers : ndarray of shape (n_spheres, n_dims)
    radii : ndarray of shape (n_spheres,)
    """
    spheres = np.empty((0, 0))
    n_idle_batches = 0
    is_inhibiting = partial(_is_inhibiting, factor)
    for points in batches:
        candidates = np.column_stack([points, compute_max_radii(points)])
        spheres = spheres.reshape(-1, candidates.shape[1])
        candidates = candidates[candidates[:, -1] > 0]
        inhibitors = _find_first_match(spheres, candidates, is_inhibiting)
        n_idle_batches += 1
        while len(spheres) < max_spheres and (inhibitors < 0).any():
            i = int(np.argmax(inhibitors < 0))
            n_idle_batches = 0
            new_sphere = candidates[i : i + 1]
            candidates = candidates[i + 1 :]
            inhibitors = inhibitors[i + 1 :]
            keep = ~is_inhibiting(new_sphere, spheres)[0]
            if not keep.all():
                spheres = spheres[keep]
                inhibited = inhibitors >= 0
                stale = inhibited & ~keep[inhibitors]
                inhibitors[inhibited] = np.cumsum(keep)[inhibitors[inhibited]] - 1
                inhibitors[stale] = _find_first_match(spheres, candidates[stale], is_inhibiting)
            inhibitors[is_inhibiting(new_sphere, candidates)[0]] = len(spheres)
            spheres = np.concatenate([spheres, new_sphere])
        if len(spheres) == max_spheres or n_idle_batches >= _MAX_IDLE_BATCHES:
            break
    return _split_centers_and_radii(spheres)
