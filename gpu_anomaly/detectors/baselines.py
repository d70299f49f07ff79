"""Negative selection with random candidates. Only sphere generation differs from VorNSA.

Every algorithm stops after `max_candidates` draws, so it terminates even if the self region (the
normal data) fills the bounding box.
"""

from gpu_anomaly.algorithms.negative_selection.fitting import SphereGenerationRule
from gpu_anomaly.algorithms.negative_selection.placement import (
    build_biorv_rule,
    build_rnsa_rule,
    build_v_detector_rule,
)
from gpu_anomaly.algorithms.negative_selection.scorer import Bounds
from gpu_anomaly.detectors.negative_selection import MAX_RADIUS, SphereDetector
from gpu_anomaly.utils.parameters import check_integer, check_number

_MAX_SPHERES = 100_000
_MAX_CANDIDATES = 100_000_000


class _RandomSphereDetector(SphereDetector):
    """Base class of the detectors that draw candidate spheres at random."""

    max_spheres: int
    max_candidates: int

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("max_spheres", self.max_spheres, 1, _MAX_SPHERES)
        check_integer("max_candidates", self.max_candidates, 1, _MAX_CANDIDATES)


class RNSA(_RandomSphereDetector):
    """Real-valued negative selection (Gonzalez et al. 2003): random spheres of a fixed radius.

    Parameters
    ----------
    radius : float, default=0.1
        The radius of every sphere. A candidate is accepted if it is farther than
        `radius + self_radius` from every site.
    max_spheres : int, default=3000
        Stop when there are this many spheres.
    max_candidates : int, default=200_000
        Stop after drawing this many candidates.
    self_radius, bounds, false_alarm_rate, device, random_state
        As for `VorNSA`. The fitted attributes are also the same.
    """

    def __init__(
        self,
        *,
        self_radius: float | str = "auto",
        radius: float = 0.1,
        max_spheres: int = 3000,
        max_candidates: int = 200_000,
        bounds: Bounds | None = None,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.self_radius = self_radius
        self.radius = radius
        self.max_spheres = max_spheres
        self.max_candidates = max_candidates
        self.bounds = bounds
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("radius", self.radius, 0, MAX_RADIUS)

    def _build_rule(self) -> SphereGenerationRule:
        return build_rnsa_rule(self.radius, self.max_spheres, self.max_candidates)


class VDetector(_RandomSphereDetector):
    """V-Detector (Ji and Dasgupta 2004): random spheres of variable radius.

    Each uncovered candidate gets the largest radius that does not overlap the self region.

    Parameters
    ----------
    coverage : float in (0, 1), default=0.99
        Stop after `1 / (1 - coverage)` consecutive candidates that are already covered.
    max_self_coverage : float in (0, 1), default=0.99
        Stop after `1 / (1 - max_self_coverage)` consecutive candidates in the self region.
    max_spheres : int, default=10_000
        Stop when there are this many spheres.
    max_candidates : int, default=200_000
        Stop after drawing this many candidates.
    self_radius, bounds, false_alarm_rate, device, random_state
        As for `VorNSA`. The fitted attributes are also the same.
    """

    def __init__(
        self,
        *,
        self_radius: float | str = "auto",
        coverage: float = 0.99,
        max_self_coverage: float = 0.99,
        max_spheres: int = 10_000,
        max_candidates: int = 200_000,
        bounds: Bounds | None = None,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.self_radius = self_radius
        self.coverage = coverage
        self.max_self_coverage = max_self_coverage
        self.max_spheres = max_spheres
        self.max_candidates = max_candidates
        self.bounds = bounds
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("coverage", self.coverage, 0, 1)
        check_number("max_self_coverage", self.max_self_coverage, 0, 1)

    def _build_rule(self) -> SphereGenerationRule:
        return build_v_detector_rule(
            self.coverage, self.max_self_coverage, self.max_spheres, self.max_candidates
        )


class BIORVNSA(_RandomSphereDetector):
    """BIORV-NSA (Cui et al. 2015), implemented from its description and not from its formulas.

    Parameters
    ----------
    edge_inhibition : float in (0, 1], default=0.8
        Multiplies the self radius of each site on the boundary of the self region. A site is on the
        boundary if its nearest neighbours lie mostly on one side of it.
    self_inhibition : float in [1, 100], default=1.2
        A candidate inside an existing sphere is accepted only if its radius is this many times its
        depth in that sphere. It replaces the spheres that it covers by the same criterion.
    max_spheres : int, default=1000
        Stop when there are this many spheres.
    max_candidates : int, default=200_000
        Stop after drawing this many candidates.
    self_radius, bounds, false_alarm_rate, device, random_state
        As for `VorNSA`. The fitted attributes are also the same.
    """

    def __init__(
        self,
        *,
        self_radius: float | str = "auto",
        edge_inhibition: float = 0.8,
        self_inhibition: float = 1.2,
        max_spheres: int = 1000,
        max_candidates: int = 200_000,
        bounds: Bounds | None = None,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.self_radius = self_radius
        self.edge_inhibition = edge_inhibition
        self.self_inhibition = self_inhibition
        self.max_spheres = max_spheres
        self.max_candidates = max_candidates
        self.bounds = bounds
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("edge_inhibition", self.edge_inhibition, 0, 1, "(]")
        check_number("self_inhibition", self.self_inhibition, 1, 100, "[]")

    def _build_rule(self) -> SphereGenerationRule:
        return build_biorv_rule(
            self.edge_inhibition, self.self_inhibition, self.max_spheres, self.max_candidates
        )
