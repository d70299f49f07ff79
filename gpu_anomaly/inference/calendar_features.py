"""Decide whether the hour and the weekday of a datetime column are features."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_anomaly.inference.association import (
    MIN_INFORMATION_GAIN,
    CategoricalTarget,
    ContinuousTarget,
    PairTarget,
    sample_row_pairs,
)
from gpu_anomaly.inference.profiling import ColumnProfile
from gpu_anomaly.inference.roles import (
    MAX_UNSEEN_LEVEL_RATE,
)
from gpu_anomaly.preprocessing.columns import (
    HOUR,
    WEEKDAY,
    CalendarCycle,
    CalendarFeature,
    DatetimeColumn,
    TemporalColumn,
)
from gpu_anomaly.preprocessing.datetime_parsing import parse_times, to_seconds_of_week
from gpu_anomaly.preprocessing.time_order import DAY

# Probability that two rows share a step (an hour or a weekday), relative to uniform steps.
# 1.25 corresponds to no rows in a fifth of the day.
_MIN_STEP_COLLISION_RATIO = 1.25
# Maximum fraction of rows whose step occurs in only one period (a day or a week).
_MAX_NONRECURRING_FRACTION = 0.1
# With fewer steps or periods, the column holds only dates, or only one weekday.
_MIN_CYCLE_OBSERVATIONS = 3


@dataclass(frozen=True)
class DatetimeSample:
    """The parsed values of a date or time column in the normal rows of a sample.

    A cycle divides each period (a day or a week) into steps (hours or weekdays).
    """

    name: str
    time_format: str
    day_first: bool
    seconds: np.ndarray
    """Local wall-clock seconds, shape (n_normal,), with NaN for missing values."""
    has_invalid_values: bool
    """Whether any non-missing cell of the sample failed to parse."""

    @classmethod
    def from_profile(cls, profile: ColumnProfile, column: TemporalColumn) -> "DatetimeSample":
        time_format, day_first = column.time_format, column.day_first
        seconds = parse_times(profile.cells, time_format, day_first)[0]
        missing = profile.number_formats.missing
        invalid_offsets = profile.sample.find_invalid_times(profile.name, seconds, missing)
        seconds = seconds[profile.normal_mask]
        if time_format == "time of day":  # each decrease starts a new day
            seconds = seconds + DAY * np.cumsum(np.diff(seconds, prepend=0) < 0)
        return cls(profile.name, time_format, day_first, seconds, len(invalid_offsets) > 0)

    @cached_property
    def cycles(self) -> list[CalendarCycle]:
        """The cycles that the sample covers fully and within which the column varies."""
        cycles = [HOUR] if self.time_format == "time of day" else [HOUR, WEEKDAY]
        return [cycle for cycle in cycles if self._is_covered(cycle)]

    def build_target(self, cycle: CalendarCycle) -> PairTarget:
        """Represent weekdays as categories, and times of day as points on the unit circle."""
        if cycle is WEEKDAY:
            return CategoricalTarget(self._compute_steps(cycle))
        return ContinuousTarget(np.exp(2j * np.pi * self.seconds / DAY))

    def build_column(self, targets: Iterable[PairTarget]) -> DatetimeColumn:
        """Build a `DatetimeColumn` with one calendar feature per informative cycle."""
        targets = list(targets)
        features = [
            self._build_feature(cycle)
            for cycle in self.cycles
            if self._is_informative(cycle, targets)
        ]
        return DatetimeColumn(
            name=self.name,
            time_format=self.time_format,
            day_first=self.day_first,
            calendar_features=tuple(features),
            allow_invalid=self.has_invalid_values,
        )

    def _compute_steps(self, cycle: CalendarCycle) -> np.ndarray:
        """Return each row's hour or weekday, with -1 for missing values."""
        steps = to_seconds_of_week(self.seconds) // cycle.step_seconds % len(cycle.step_labels)
        return np.nan_to_num(steps, nan=-1).astype(int)

    def _compute_periods(self, cycle: CalendarCycle) -> np.ndarray:
        """Return each row's day or week number."""
        return self.seconds // (cycle.step_seconds * len(cycle.step_labels))

    def _count_rows(self, cycle: CalendarCycle) -> np.ndarray:
        """Return the row counts, shape (n_periods, n_steps)."""
        is_valid = ~np.isnan(self.seconds)
        periods, indices = np.unique(self._compute_periods(cycle)[is_valid], return_inverse=True)
        counts = np.zeros((len(periods), len(cycle.step_labels)))
        np.add.at(counts, (indices, self._compute_steps(cycle)[is_valid]), 1)
        return counts

    def _is_covered(self, cycle: CalendarCycle) -> bool:
        counts = self._count_rows(cycle)
        is_recurring = np.count_nonzero(counts, axis=0) > 1
        if min(is_recurring.sum(), len(counts)) < _MIN_CYCLE_OBSERVATIONS:
            return False
        return bool(counts[:, ~is_recurring].sum() <= _MAX_NONRECURRING_FRACTION * counts.sum())

    def _is_informative(self, cycle: CalendarCycle, targets: list[PairTarget]) -> bool:
        """Return whether the steps are non-uniform, or predict one of `targets`.

        Only rows of different periods are paired, so a drift or a burst does not count as periodic.
        """
        counts = self._count_rows(cycle)
        n_same_step_pairs = np.sum(counts.sum(axis=0) ** 2) - np.sum(counts**2)
        n_pairs = counts.sum() ** 2 - np.sum(counts.sum(axis=1) ** 2)
        if n_same_step_pairs / n_pairs * len(cycle.step_labels) >= _MIN_STEP_COLLISION_RATIO:
            return True
        pairs = sample_row_pairs(self._compute_steps(cycle)).drop_equal(
            self._compute_periods(cycle)
        )
        similarities = (target.compute_similarity(pairs) for target in targets)
        return any(
            similarity.is_significant and similarity.gain >= MIN_INFORMATION_GAIN
            for similarity in similarities
        )

    def _build_feature(self, cycle: CalendarCycle) -> CalendarFeature:
        """Build the feature. Unseen steps are flagged if few rows had a non-recurring step."""
        counts = self._count_rows(cycle)
        period_counts = np.count_nonzero(counts, axis=0)
        allow_unseen = counts[:, period_counts == 1].sum() > MAX_UNSEEN_LEVEL_RATE * counts.sum()
        observed_steps = np.flatnonzero(period_counts > int(allow_unseen)).tolist()
        levels = tuple(cycle.step_labels[step] for step in observed_steps)
        return CalendarFeature(
            name=self.name, cycle=cycle.name, levels=levels, allow_unseen=bool(allow_unseen)
        )
