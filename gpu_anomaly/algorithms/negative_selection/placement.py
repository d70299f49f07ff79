"""The sphere placement rule of each detector, and VorNSA's clipped Voronoi diagram.

The `censoring` module imports SciPy, so it is imported only during a fit. That keeps `load` fast.
"""

from functools import partial
from itertools import islice
from math import log

import numpy as np
from scipy.spatial import HalfspaceIntersection, QhullError

from gpu_anomaly.algorithms.negative_selection.fitting import (
    DEFAULT_POOL_SIZE,
    GeneratedSpheres,
    SelfSet,
    SphereGenerationRule,
)
from gpu_anomaly.stats.site_selection import find_unique_rows, iter_farthest_first
from gpu_anomaly.utils.warnings import TooManyColumnsWarning, warn

MAX_AUTO_SITES = 8192
MAX_AUTO_VERTICES = 100_000
MAX_VERTICES = 3_000_000

# Pairs of jitter and Qhull options, tried in order. Cospherical sites make Qhull merge facets,
# which is slow and can fail. A small jitter avoids that, and disabling merging (Q0) then doubles
# the speed. Qhull raises a precision error if the jitter is too small.
_QHULL_ATTEMPTS = ((1e-10, "Q0"), (1e-7, "Q0"), (1e-7, "Qt"), (1e-5, "Qt"))
_VERTEX_MERGE_TOLERANCE = 2.0**-24
_INITIAL_SITE_COUNTS = {3: 256, 4: 128, 5: 48, 6: 24}  # by dimension; these diagrams are fast
_MIN_INITIAL_SITES = 12

_RECOMMENDED_VORONOI_COLUMNS = 6
_MAX_VORONOI_COLUMNS = 8


def _compute_clipped_vertices(
    sites: np.ndarray, padding: float, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Compute the vertices of the Voronoi diagram in the cube ``[-padding, 1 + padding]``.

    Parameters
    ----------
    sites : ndarray of shape (n_sites, n_dims)
        Sites in the unit cube.
    padding : float
        Distance by which the cube extends beyond the unit cube.
    rng : numpy.random.Generator
        Source of the jitter.

    Returns
    -------
    vertices : ndarray of shape (n_vertices, n_dims)
        Unique vertices, including those on the faces and corners of the cube.
    n_raw_vertices : int
        Number of vertices that Qhull produced, which determines its run time. It exceeds
        `n_vertices` if sites are cospherical.
    """
    n_dims = sites.shape[1]
    width = 1 + 2 * padding
    centered = (sites - 0.5) / width
    interior_point = np.append(np.zeros(n_dims), 1)
    for jitter, options in _QHULL_ATTEMPTS:
        jittered = _build_halfspaces(centered + rng.uniform(-jitter, jitter, sites.shape))
        try:
            intersection = HalfspaceIntersection(jittered, interior_point, qhull_options=options)
            break
        except QhullError:
            if (jitter, options) == _QHULL_ATTEMPTS[-1]:
                raise
    facets = np.array(intersection.dual_facets)
    facets = facets[facets.max(axis=1) < len(jittered) - 1]  # drop those on the upper bound on z
    exact = _build_halfspaces(centered)
    chunks = np.array_split(facets, len(facets) // 16384 + 1)
    vertices = np.vstack(
        [_intersect_hyperplanes(exact[chunk], jittered[chunk])[:, :n_dims] for chunk in chunks]
    )
    vertices = vertices[find_unique_rows(np.round(vertices / _VERTEX_MERGE_TOLERANCE))[0]]
    return np.clip(vertices * width + 0.5, -padding, 1 + padding), len(facets)


def _build_halfspaces(sites: np.ndarray) -> np.ndarray:
    """Build the polytope whose lower faces project onto the clipped Voronoi diagram.

    It is the region above the hyperplanes z = 2 s.x - |s|^2, bounded by the cube faces at +-1/2 and
    by an upper bound on z, which comes last. Each half-space is a row (a, b): a.(x, z) + b <= 0.
    """
    n_sites, n_dims = sites.shape
    planes = np.column_stack([2 * sites, np.full(n_sites, -1), -np.sum(sites**2, axis=1)])
    normals = np.vstack([np.eye(n_dims), -np.eye(n_dims)])
    cube_faces = np.column_stack([normals, np.tile([0, -0.5], (2 * n_dims, 1))])
    upper_bound = np.append(np.zeros(n_dims), [1, -(n_dims + 2)])
    return np.vstack([planes, cube_faces, upper_bound])


def _intersect_hyperplanes(exact: np.ndarray, jittered: np.ndarray) -> np.ndarray:
    """Intersect each set of `exact` hyperplanes, skipping sets that are singular without jitter."""
    exact_determinants = np.abs(np.linalg.det(exact[..., :-1]))
    jittered_determinants = np.abs(np.linalg.det(jittered[..., :-1]))
    exact = exact[exact_determinants > 1e-3 * jittered_determinants]
    return np.linalg.solve(exact[..., :-1], -exact[..., -1:])[..., 0]


def _build_budgeted_diagram(
    points: np.ndarray, padding: float, max_sites: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Build the clipped Voronoi diagram of as many points as the vertex budget allows.

    The vertex count cannot be predicted from the shape of `points`. The site count therefore grows
    in steps, and a power law fitted to the last two steps predicts the next one.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_dims)
        Candidate sites in the unit cube.
    padding : float
        Distance by which the clipping cube extends beyond the unit cube.
    max_sites : int or None
        Number of sites. If None, growth stops at `MAX_AUTO_SITES` or `MAX_AUTO_VERTICES`.
    rng : numpy.random.Generator
        Source of the jitter and the order of the sites.

    Returns
    -------
    site_indices : ndarray of shape (n_sites,)
        Indices into `points`.
    vertices : ndarray of shape (n_vertices, n_dims)

    Raises
    ------
    ValueError
        If `max_sites` sites are predicted to exceed `MAX_VERTICES`.
    """
    n_points, n_dims = points.shape
    n_target = min(n_points, max_sites or MAX_AUTO_SITES)
    budget = MAX_VERTICES if max_sites else MAX_AUTO_VERTICES
    use_all = max_sites is not None and n_target == n_points  # order then affects only the estimate
    order = iter(rng.permutation(n_points).tolist()) if use_all else iter_farthest_first(points)
    n_sites = n_target
    if n_dims > 2:
        n_sites = min(n_target, _INITIAL_SITE_COUNTS.get(n_dims, _MIN_INITIAL_SITES))
    site_indices: list[int] = []
    previous_sites = previous_vertices = 0
    exponent = max(n_dims / 2, 1)
    while True:
        site_indices += islice(order, n_sites - len(site_indices))
        vertices, n_vertices = _compute_clipped_vertices(points[site_indices], padding, rng)
        if previous_sites:
            exponent = max(log(n_vertices / previous_vertices) / log(n_sites / previous_sites), 1)
        previous_sites, previous_vertices = n_sites, n_vertices
        n_feasible = int(n_sites * (budget / n_vertices) ** (1 / exponent))
        if n_sites == n_target or (not max_sites and n_feasible < min(n_target, 1.25 * n_sites)):
            return np.array(site_indices), vertices
        if max_sites and n_feasible < n_target and n_vertices > MAX_AUTO_VERTICES:
            raise ValueError(
                f"max_sites={max_sites} in {n_dims} dimensions would produce more than "
                f"{MAX_VERTICES:,} Voronoi vertices. Use at most about {n_feasible} sites, "
                'max_sites="auto", or NearestSelf.'
            )
        n_sites = min(n_target, 2 * n_sites, n_target if max_sites else n_feasible)


def build_vornsa_rule(max_sites: int | None, min_radius: float | None) -> SphereGenerationRule:
    """Build the VorNSA rule: a sphere at each vertex of the training rows' Voronoi diagram."""
    generate_spheres = partial(_generate_voronoi_spheres, max_sites, min_radius)
    pool_size = max(DEFAULT_POOL_SIZE, 2 * (max_sites or 0))
    return SphereGenerationRule("VorNSA", generate_spheres, _MAX_VORONOI_COLUMNS, pool_size)


def _generate_voronoi_spheres(
    max_sites: int | None,
    min_radius: float | None,
    self_set: SelfSet,
    pool: np.ndarray,
    rng: np.random.Generator,
) -> GeneratedSpheres:
    if (n_columns := self_set.points.shape[1]) > _RECOMMENDED_VORONOI_COLUMNS:
        warn(
            TooManyColumnsWarning(
                f"In {n_columns} columns VorNSA can use only a few sites. "
                "NearestSelf is likely to be more accurate."
            )
        )
    sites, centers = _build_budgeted_diagram(
        self_set.points[pool], self_set.padding, max_sites, rng
    )
    # The radii use all rows, so neither Qhull's rounding nor downsampling can cause an overlap.
    radii = self_set.compute_max_radii(centers)
    min_radius = self_set.radius / 4 if min_radius is None else min_radius
    keep = (radii >= min_radius) & (radii > 0)
    return centers[keep], radii[keep], pool[sites]


def build_rnsa_rule(radius: float, max_spheres: int, max_candidates: int) -> SphereGenerationRule:
    """Build the RNSA rule: spheres of a fixed `radius` at random points outside the self region."""

    def generate_spheres(
        self_set: SelfSet, pool: np.ndarray, rng: np.random.Generator
    ) -> GeneratedSpheres:
        from gpu_anomaly.algorithms.negative_selection import censoring

        batches = censoring.iter_candidate_batches(self_set, max_candidates, rng)
        centers = censoring.select_fixed_radius_centers(
            batches, self_set.compute_max_radii, radius, max_spheres
        )
        return centers, np.full(len(centers), float(radius)), pool

    return SphereGenerationRule("RNSA", generate_spheres)


def build_v_detector_rule(
    coverage: float, self_coverage: float, max_spheres: int, max_candidates: int
) -> SphereGenerationRule:
    """Build the V-Detector rule: the largest non-self sphere at each uncovered random point."""

    def generate_spheres(
        self_set: SelfSet, pool: np.ndarray, rng: np.random.Generator
    ) -> GeneratedSpheres:
        from gpu_anomaly.algorithms.negative_selection import censoring

        batches = censoring.iter_candidate_batches(self_set, max_candidates, rng)
        max_covered_run = round(1 / (1 - coverage))
        max_self_run = round(1 / (1 - self_coverage))
        centers, radii = censoring.select_variable_radius_spheres(
            batches, self_set.compute_max_radii, max_covered_run, max_self_run, max_spheres
        )
        return centers, radii, pool

    return SphereGenerationRule("VDetector", generate_spheres)


def build_biorv_rule(
    edge_factor: float, inhibition_factor: float, max_spheres: int, max_candidates: int
) -> SphereGenerationRule:
    """Build the BIORV-NSA rule: random spheres that replace the spheres that they inhibit.

    Points at the edge of the self region have `edge_factor` times the self radius.
    """

    def generate_spheres(
        self_set: SelfSet, pool: np.ndarray, rng: np.random.Generator
    ) -> GeneratedSpheres:
        from gpu_anomaly.algorithms.negative_selection import censoring

        batches = censoring.iter_candidate_batches(self_set, max_candidates, rng)
        compute_max_radii = censoring.build_edge_radius_function(self_set, edge_factor)
        centers, radii = censoring.select_uninhibited_spheres(
            batches, compute_max_radii, inhibition_factor, max_spheres
        )
        return centers, radii, pool

    return SphereGenerationRule("BIORVNSA", generate_spheres)
