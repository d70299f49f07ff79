"""Score corrections that are learned from confirmed anomalies and from reviewed false alarms."""

from dataclasses import dataclass
from math import exp, log, sqrt
from typing import ClassVar, NamedTuple, Self

import numpy as np

from gpu_anomaly.algorithms.guided.similarity import (
    MIN_RBF_EXPONENT,
    CaseSimilarity,
    fit_case_similarity,
    query_neighbors_on_host,
)
from gpu_anomaly.algorithms.neighbors import NearestScorer, build_neighbor_index
from gpu_anomaly.algorithms.tail_probability import PiecewiseLinearSurprisal
from gpu_anomaly.kernels.table_specs import SimilarityTerms
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

NO_CASE = -1

# Bounds the deviation score in the log odds, so that a normal outlier cannot outrank every case.
_DEVIATION_CAP = 2.0
# Few cases underestimate the deviation slope. Up to this many add 1 to it, and more add less.
_FULL_SLOPE_BOOST_CASE_COUNT = 5
_ALARM_FRACTION_BOUNDS = (0.2, 0.7)  # of the false alarms, allocated to the log odds test
_ALARM_SAFETY_FACTOR = 3.0  # times the false alarm rate at which that test detects the hard cases
_HARD_CASE_QUANTILE = 0.25  # quantile of the cases that represents the hard ones
# Slope of the deviation's surprisal beyond the threshold, where similarity is stronger evidence.
_DEVIATION_DAMPING = 1 / 3
_NORMAL_SIMILARITY_QUANTILE = 0.9  # of the normal rows; similarity up to it is not significant

_CLUSTER_NEIGHBOR_COUNT = 3  # neighbors used to test whether a false alarm is in a cluster
_RADIUS_FACTOR = 2.0  # times the mean distance to those neighbors
_MIN_SUPPRESSION_RADIUS = 0.01  # well above rounding error
_DEVIATION_MARGIN = 1.0  # by which a suppressed row's deviation may exceed the false alarm's


class ScoredPoints(NamedTuple):
    """Host points and their deviation scores: see `Guidance.compute_deviation_scores`."""

    points: np.ndarray
    deviation_scores: np.ndarray

    def take(self, selection: np.ndarray) -> "ScoredPoints":
        return ScoredPoints(self.points[selection], self.deviation_scores[selection])


@dataclass(frozen=True, eq=False, kw_only=True)
class ConfirmedCaseModel(FrozenState):
    """Splits the false alarm rate between two tests, with a weighted Bonferroni correction.

    One test uses the log odds of being a case, and the other the deviation score alone. A row's
    score is the larger of their surprisals, each plus the log of its fraction of the rate.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "case_row_indices": ("int64", ("cases",)),
        "deviation_slope": ("float64", ()),
        "log_odds_alarm_fraction": ("float64", ()),
        "damping_breakpoint": ("float64", ()),
        "similarity_threshold": ("float64", ()),
    }

    similarity: CaseSimilarity
    deviation_slope: float
    log_odds_surprisal: PiecewiseLinearSurprisal
    deviation_surprisal: PiecewiseLinearSurprisal
    log_odds_alarm_fraction: float
    """Fraction of the false alarm rate that is allocated to the log odds test."""
    damping_breakpoint: float
    """Surprisal of the false alarm rate, which approximates the threshold."""
    similarity_threshold: float
    """Similarity above which a row is reported as similar to a case."""
    case_neighbors: NearestScorer
    case_row_indices: np.ndarray
    """Index of each case in the training data."""
    case_locations: tuple[str, ...] = ()
    """File and line of each case, if the training data was read from a file."""

    def check_consistency(self) -> None:
        for name, value, expected_type in [
            ("similarity", self.similarity, CaseSimilarity),
            ("log_odds_surprisal", self.log_odds_surprisal, PiecewiseLinearSurprisal),
            ("deviation_surprisal", self.deviation_surprisal, PiecewiseLinearSurprisal),
            ("case_neighbors", self.case_neighbors, NearestScorer),
        ]:
            if not isinstance(value, expected_type):
                raise ValueError(
                    f"{name} must be a {expected_type.__name__}, got {type(value).__name__}"
                )
        n_cases = len(self.case_row_indices)
        expected_shape = (n_cases, self.similarity.n_columns)
        if self.case_neighbors.rows.shape != expected_shape:
            raise ValueError(
                f"case_neighbors must have shape {expected_shape}, got "
                f"{self.case_neighbors.rows.shape}"
            )
        if len(self.case_locations) not in (0, n_cases):
            raise ValueError(
                f"case_locations must have length 0 or {n_cases}, got {len(self.case_locations)}"
            )
        if not 0 < self.log_odds_alarm_fraction < 1:
            raise ValueError(
                f"log_odds_alarm_fraction must be in (0, 1), got {self.log_odds_alarm_fraction}"
            )

    def compute_scores(self, points: Array, deviation_scores: Array) -> Array:
        log_odds = self.similarity(points) + self.deviation_slope * _cap_deviations(
            deviation_scores
        )
        return self.combine_tests(log_odds, deviation_scores)

    def build_kernel_terms(self) -> SimilarityTerms:
        """Describe `compute_scores` for a fused kernel."""
        return SimilarityTerms(
            centers=self.similarity.centers,
            weights=self.similarity.weights,
            slopes=self.similarity.slopes,
            intercept=self.similarity.intercept,
            width=self.similarity.width,
            min_exponent=MIN_RBF_EXPONENT,
            deviation_slope=self.deviation_slope,
            deviation_cap=_DEVIATION_CAP,
            log_odds_pieces=self.log_odds_surprisal.function.pieces,
            log_odds_offset=log(self.log_odds_alarm_fraction),
            deviation_pieces=self.deviation_surprisal.function.pieces,
            deviation_offset=log(1 - self.log_odds_alarm_fraction),
            breakpoint=self.damping_breakpoint,
            damping=_DEVIATION_DAMPING,
        )

    def combine_tests(self, log_odds: Array, deviation_scores: Array) -> Array:
        """Return the larger of the two tests' scores for each row."""
        similarity_scores = self.log_odds_surprisal(log_odds) + log(self.log_odds_alarm_fraction)
        xp = get_device(log_odds).xp
        return xp.maximum(similarity_scores, self.score_deviations(deviation_scores))

    def score_deviations(self, deviation_scores: Array) -> Array:
        """Return the scores of the deviation test, which are a lower bound on the final scores."""
        surprisals = self.deviation_surprisal(deviation_scores) + log(
            1 - self.log_odds_alarm_fraction
        )
        damped = self.damping_breakpoint + _DEVIATION_DAMPING * (
            surprisals - self.damping_breakpoint
        )
        return get_device(deviation_scores).xp.minimum(surprisals, damped)

    def find_similar_cases(self, points: Array) -> Array:
        """Return each point's nearest case, or `NO_CASE` if it is not similar to the cases."""
        _, nearest = self.case_neighbors.query(points, 1)
        return get_device(points).xp.where(
            self.similarity(points) > self.similarity_threshold, nearest[:, 0], NO_CASE
        )

    def format_case_location(self, case_index: int) -> str:
        """Return the file and line of a case, or else its row index, for display."""
        return (
            self.case_locations[case_index]
            if self.case_locations
            else f"row {self.case_row_indices[case_index]}"
        )


def fit_case_model(
    normal: ScoredPoints,
    regression_indices: np.ndarray,
    calibration_mask: np.ndarray,
    cases: ScoredPoints,
    case_row_indices: np.ndarray,
    rate: float,
    cases_were_alerts: bool,
) -> tuple[ConfirmedCaseModel, np.ndarray]:
    """Fit the regression, and calibrate the two tests.

    Parameters
    ----------
    normal : ScoredPoints
    regression_indices : ndarray of int
        The points in `normal` that the regression is fitted to.
    calibration_mask : ndarray of bool
        The points in `normal` that the surprisals are calibrated on.
    cases : ScoredPoints
    case_row_indices : ndarray of shape (n_cases,)
        Index of each case in the training data.
    rate : float
        Target false alarm rate.
    cases_were_alerts : bool
        Whether the cases were found by reviewing alerts. Hard cases are then underrepresented,
        so the log odds test gets at least half of `rate`.

    Returns
    -------
    model : ConfirmedCaseModel
    scores : ndarray of shape (n_normal,)
        Leave-one-out scores of `normal`.
    """
    normal_deviations = _cap_deviations(normal.deviation_scores)
    case_deviations = _cap_deviations(cases.deviation_scores)
    regression = fit_case_similarity(
        normal.points[regression_indices],
        normal_deviations[regression_indices],
        cases.points,
        case_deviations,
    )
    similarity = regression.similarity
    slope_boost = min(sqrt(_FULL_SLOPE_BOOST_CASE_COUNT / len(case_row_indices)), 1)
    slope = max(regression.deviation_slope + slope_boost, 0)

    normal_similarities = similarity(normal.points)
    normal_similarities[regression_indices] = regression.normal_loo_similarities
    log_odds = normal_similarities + slope * normal_deviations
    log_odds_surprisal = PiecewiseLinearSurprisal.from_scores(log_odds[calibration_mask])

    case_log_odds = (
        regression.case_loo_similarities + slope * case_deviations[regression.case_indices]
    )
    hard_surprisal = max(np.quantile(log_odds_surprisal(case_log_odds), _HARD_CASE_QUANTILE), 0)
    alarm_fraction = np.clip(
        _ALARM_SAFETY_FACTOR * exp(-hard_surprisal) / rate, *_ALARM_FRACTION_BOUNDS
    )
    if cases_were_alerts:
        alarm_fraction = max(alarm_fraction, 0.5)

    normal_bound = np.quantile(normal_similarities[calibration_mask], _NORMAL_SIMILARITY_QUANTILE)
    case_bound = np.quantile(similarity(cases.points), _HARD_CASE_QUANTILE)
    model = ConfirmedCaseModel(
        similarity=similarity,
        deviation_slope=slope,
        log_odds_surprisal=log_odds_surprisal,
        deviation_surprisal=PiecewiseLinearSurprisal.from_scores(
            normal.deviation_scores[calibration_mask]
        ),
        log_odds_alarm_fraction=alarm_fraction,
        damping_breakpoint=-log(rate),
        similarity_threshold=(normal_bound + case_bound) / 2,
        case_neighbors=build_neighbor_index(cases.points),
        case_row_indices=case_row_indices,
    )
    return model, model.combine_tests(log_odds, normal.deviation_scores)


def _cap_deviations(deviation_scores: Array) -> Array:
    return _DEVIATION_CAP * get_device(deviation_scores).xp.tanh(deviation_scores / _DEVIATION_CAP)


@dataclass(frozen=True, eq=False, kw_only=True)
class FalseAlarmSuppression(FrozenState):
    """Caps at `suppressed_score` the score of a row within its nearest false alarm's radius.

    A row is exempt if its deviation score exceeds that false alarm's entry in `max_deviations`,
    because it then violates a relation that the false alarm satisfies.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "radii": ("float64", ("n",)),
        "max_deviations": ("float64", ("n",)),
        "suppressed_score": ("float64", ()),
    }

    false_alarms: NearestScorer
    radii: np.ndarray
    max_deviations: np.ndarray
    suppressed_score: float

    @classmethod
    def from_false_alarms(
        cls,
        false_alarms: ScoredPoints,
        radii: np.ndarray,
        case_neighbors: NearestScorer | None,
        suppressed_score: float,
    ) -> Self:
        """Build the suppression, limiting each radius to half the distance to the nearest case."""
        radii = np.maximum(radii, _MIN_SUPPRESSION_RADIUS)
        if case_neighbors is not None:
            case_distances, _ = query_neighbors_on_host(false_alarms.points, case_neighbors, 1)
            radii = np.minimum(radii, case_distances[:, 0] / 2)
        return cls(
            false_alarms=build_neighbor_index(false_alarms.points),
            radii=radii,
            max_deviations=false_alarms.deviation_scores + _DEVIATION_MARGIN,
            suppressed_score=suppressed_score,
        )

    def check_consistency(self) -> None:
        if not isinstance(self.false_alarms, NearestScorer):
            raise ValueError(
                f"false_alarms must be a NearestScorer, got {type(self.false_alarms).__name__}"
            )
        if len(self.false_alarms.rows) != len(self.radii):
            raise ValueError(
                f"radii must have one entry per false alarm ({len(self.false_alarms.rows)}), "
                f"got {len(self.radii)}"
            )

    def suppress_scores(self, scores: Array, points: Array, deviation_scores: Array) -> Array:
        """Return `scores` with those of the covered points capped at `suppressed_score`.

        Only the points that score above the cap are queried.
        """
        xp = get_device(scores).xp
        is_candidate = scores > self.suppressed_score
        candidates = xp.nonzero(is_candidate)[0]
        if not candidates.shape[0]:
            return scores
        distances, nearest = self.false_alarms.query(xp.take(points, candidates, axis=0), 1)
        is_suppressed = xp.zeros_like(is_candidate)
        is_suppressed[is_candidate] = self._is_covered(
            distances[:, 0], nearest[:, 0], xp.take(deviation_scores, candidates)
        )
        return xp.where(is_suppressed, self.suppressed_score, scores)

    def suppress_loo_scores(
        self, scores: np.ndarray, normal: ScoredPoints, is_false_alarm: np.ndarray
    ) -> np.ndarray:
        """Leave-one-out version of `suppress_scores`, for host points.

        A point with `is_false_alarm` set is compared with the nearest false alarm but itself.
        """
        has_other_false_alarm = ~is_false_alarm | (len(self.radii) > 1)
        candidates = np.flatnonzero((scores > self.suppressed_score) & has_other_false_alarm)
        distances, nearest = query_neighbors_on_host(
            normal.points[candidates], self.false_alarms, 2
        )
        other = np.arange(len(candidates)), is_false_alarm[candidates].astype(np.int64)
        is_covered = self._is_covered(
            distances[other], nearest[other], normal.deviation_scores[candidates]
        )
        scores = scores.copy()
        scores[candidates[is_covered]] = self.suppressed_score
        return scores

    def _is_covered(self, distances: Array, nearest: Array, deviation_scores: Array) -> Array:
        device = get_device(distances)
        xp = device.xp
        radii, max_deviations = self.get_cached(
            "limits", device, lambda: [device.put(self.radii), device.put(self.max_deviations)]
        )
        is_close = distances < xp.take(radii, nearest)
        return is_close & (deviation_scores <= xp.take(max_deviations, nearest))


def compute_suppression_radii(false_alarms: np.ndarray, inliers: np.ndarray) -> np.ndarray:
    """Return the suppression radius of each false alarm. Both arguments are host points.

    False alarms that are closer to each other than to `inliers` form a benign cluster, which is
    expected to recur. Any other is only in the tail of the normal rows, and gets a radius of 0.
    """
    k = _CLUSTER_NEIGHBOR_COUNT
    if len(false_alarms) <= k:
        return np.zeros(len(false_alarms))
    alarm_distances, _ = query_neighbors_on_host(
        false_alarms, build_neighbor_index(false_alarms), k + 1
    )
    inlier_distances, _ = query_neighbors_on_host(false_alarms, build_neighbor_index(inliers), k)
    mean_alarm_distances = alarm_distances[:, 1:].mean(axis=1)
    mean_inlier_distances = inlier_distances.mean(axis=1)
    radii = np.minimum(_RADIUS_FACTOR * mean_alarm_distances, mean_inlier_distances)
    return np.where(mean_alarm_distances < mean_inlier_distances, radii, 0)
