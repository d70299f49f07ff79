"""VorNSA, and the base class that it shares with the baseline sphere detectors."""

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.negative_selection.fitting import SphereGenerationRule, fit_spheres
from gpu_anomaly.algorithms.negative_selection.placement import build_vornsa_rule
from gpu_anomaly.algorithms.negative_selection.scorer import Bounds, SphereScorer
from gpu_anomaly.detectors.base import Detector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.utils.parameters import check_integer, check_number

MAX_RADIUS = 1000

_MAX_SITES = 200_000


class SphereDetector(Detector):
    """Base class of the detectors that cover the anomalous region with spheres."""

    SCORER_TYPES = SphereScorer
    REQUIRES_RAW_NUMBERS = True

    _scorer: SphereScorer
    self_radius: float | str
    bounds: Bounds | None

    def _build_rule(self) -> SphereGenerationRule:
        """Return the rule that generates the spheres."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("self_radius", self.self_radius, 0, MAX_RADIUS, "[]", allow_auto=True)

    def _fit_matrix(self, dataset: PartitionedDataset[MatrixPartition]) -> FitResult:
        radius = None if isinstance(self.self_radius, str) else float(self.self_radius)
        return fit_spheres(
            dataset,
            self._build_rule(),
            self.bounds,
            radius,
            self.false_alarm_rate,
            self._resolve_seed(),
        )

    @property
    def centers_(self) -> np.ndarray:
        """The centres of the spheres, in scaled coordinates."""
        return self._scorer.centers

    @property
    def radii_(self) -> np.ndarray:
        """The radii of the spheres, in scaled coordinates."""
        return self._scorer.radii

    @property
    def self_radius_(self) -> float:
        """The self radius that the fit used."""
        return self._scorer.self_radius

    @property
    def sites_(self) -> np.ndarray:
        """The training rows that were used as sites, in scaled coordinates."""
        scorer = self._scorer
        return scorer.scaling.apply(scorer.rows[: scorer.n_sites])[:, ~scorer.constant]

    @property
    def shift_(self) -> np.ndarray:
        """The offset of each feature in the scaling `(X - shift_) / scale_`."""
        return self._scorer.shift

    @property
    def scale_(self) -> np.ndarray:
        """The divisor of each feature in the scaling `(X - shift_) / scale_`."""
        return self._scorer.scale

    @property
    def varying_(self) -> np.ndarray:
        """A boolean mask of the features that are not constant."""
        return ~self._scorer.constant


class VorNSA(SphereDetector):
    """Cover the anomalous region with spheres centred on the vertices of a Voronoi diagram.

    The sites of the diagram are the training rows, scaled into the unit cube. Each vertex, inside
    the cube (type I) or on its boundary (type II), is the centre of the largest sphere that is at
    least `self_radius` from every training row. A row inside a sphere, or outside the bounding box,
    is an anomaly. Up to 8 non-constant columns are supported. Use `NearestSelf` for more.

    Parameters
    ----------
    self_radius : float or "auto", default="auto"
        The scaled distance from a training row within which a row is normal. "auto" derives it from
        nearest-neighbour distances, so that false alarms are at most about `false_alarm_rate`.
    min_radius : float or "auto", default="auto"
        Smaller spheres are dropped. "auto" is a quarter of the self radius.
    bounds : (low, high) or None, default=None
        The box that maps to the unit cube. Each bound is a scalar, or has one value per column.
        With None, the range of the training rows maps to [0, 1], and the box extends beyond that
        by the self radius.
    max_sites : int or "auto", default="auto"
        A larger training set is reduced to this many sites. "auto" stops at 8,192 sites or about
        100,000 vertices.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows that `self_radius="auto"` and `calibrate` aim to flag.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device that scores rows. The diagram is always built on the CPU.
    random_state : int or None, default=0
        Seeds all sampling.

    Attributes
    ----------
    centers_ : ndarray of shape (n_spheres, n_varying)
        The sphere centres, in the scaled coordinates `((X - shift_) / scale_)[:, varying_]`.
    radii_ : ndarray of shape (n_spheres,)
        The radii of the spheres, in scaled coordinates.
    sites_ : ndarray of shape (n_sites, n_varying)
        The sites of the diagram, in scaled coordinates.
    shift_, scale_ : ndarray of shape (n_features,)
        The offset and the divisor of each feature.
    varying_ : ndarray of bool of shape (n_features,)
        The features that are not constant.
    self_radius_ : float
        The self radius that the fit used.
    threshold_ : float
        Rows that score above this are anomalies. It is 0 after `fit`.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    References
    ----------
    Zhu, Chen, Yang, Li, Yang and Zhang, "A Quick Negative Selection Algorithm for One-Class
    Classification in Big Data Era", Mathematical Problems in Engineering, 2017.

    Examples
    --------
    >>> import numpy as np
    >>> angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 1000)
    >>> ring = np.column_stack([np.cos(angles), np.sin(angles)])
    >>> VorNSA().fit(ring).predict([[1, 0], [0, 0]])
    array([0, 1], dtype=int8)
    """

    def __init__(
        self,
        *,
        self_radius: float | str = "auto",
        min_radius: float | str = "auto",
        bounds: Bounds | None = None,
        max_sites: int | str = "auto",
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.self_radius = self_radius
        self.min_radius = min_radius
        self.bounds = bounds
        self.max_sites = max_sites
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("min_radius", self.min_radius, 0, MAX_RADIUS, "[]", allow_auto=True)
        check_integer("max_sites", self.max_sites, 1, _MAX_SITES, allow_auto=True)

    def _build_rule(self) -> SphereGenerationRule:
        max_sites = None if isinstance(self.max_sites, str) else int(self.max_sites)
        min_radius = None if isinstance(self.min_radius, str) else self.min_radius
        return build_vornsa_rule(max_sites, min_radius)
