"""Fitted column types: numbers, categories, vectors, groups, keys and datetimes.

Key and datetime columns are not features: other columns are conditioned on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import floor, log10
from typing import Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.preprocessing.arrow_types import is_list_type
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL, LevelEncoder
from gpu_anomaly.preprocessing.datetime_parsing import to_seconds_of_week
from gpu_anomaly.preprocessing.encoded import NO_CODE
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.hashing import NO_KEY
from gpu_anomaly.preprocessing.number_parsing import NumberFormat
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import FrozenState
from gpu_anomaly.utils.typing import Array, Namespace

SkippedContent = Literal["id", "row_counter", "free_text", "datetime"]

UNSEEN_CODE = -2
"""The code of a level that did not occur in training."""

_CONSTANT_RTOL = 1e-6  # about 16 float32 rounding errors
_MAX_QUOTED_VALUE_LENGTH = 60  # characters
_BOOLEAN_LITERALS = {"0": "false", "1": "true"}


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnSpec(FrozenState):
    """The base class of column specifications."""

    name: str
    role: str = "skipped"
    why: str = ""
    """The reason for the role. It is only for display: code must not parse it."""

    @property
    def is_used(self) -> bool:
        return self.role != "skipped"

    @property
    def is_always_missing(self) -> bool:
        """Whether it is a category with no training value. A missing value is then not counted."""
        return False

    @property
    def n_features(self) -> int:
        """The number of features in the encoded matrix."""
        return 0

    def format_values(self, batch: RawBatch, missing: tuple[str, ...]) -> list[str]:
        """Format each row's value for a reason."""
        levels, indices = batch.factorize_column(self.name, missing)
        pairs = zip(batch.get_column(self.name).to_pylist(), indices.tolist(), strict=True)
        return [
            str(cell).strip()[:_MAX_QUOTED_VALUE_LENGTH] if levels[index] else "empty"
            for cell, index in pairs
        ]

    def describe_expected(self, observed: np.ndarray, expected: np.ndarray) -> list[str]:
        """Describe each row's expected value. Both arrays hold encoded values or codes."""
        return ["unlike those in training"] * len(observed)

    def describe_unseen(self) -> str:
        """Describe a value that did not occur in training."""
        return "never seen"


@dataclass(frozen=True, eq=False, kw_only=True)
class SkippedColumn(ColumnSpec):
    """A column that the model does not read."""

    content: SkippedContent | None = None
    """What the column holds, if that is why it is skipped. Reports show such columns."""

    def check_consistency(self) -> None:
        if self.content not in (None, *get_args(SkippedContent)):
            raise ValueError(
                f"content must be None or one of {get_args(SkippedContent)}, got {self.content!r}"
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class TemporalColumn(ColumnSpec):
    """A date or time column with a known format. Reports show it, and use it as a plot axis.

    The model reads only its subclasses.
    """

    time_format: str
    """A time format, as accepted by `parse_times`."""
    day_first: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ScalarColumn(ColumnSpec):
    """The base class of columns with one number per cell."""

    role: str = "number"
    number_format: NumberFormat = NumberFormat(is_fitted=False)  # noqa: RUF009
    sentinels: tuple[float, ...] = ()
    """Sentinel values that denote a missing value."""
    infinity_is_missing: bool = True
    """Whether infinity occurred in training. It is then a missing value, else an unseen value."""

    def format_values(self, batch: RawBatch, missing: tuple[str, ...]) -> list[str]:
        values = np.asarray(batch.parse_numbers([self], missing))[:, 0].tolist()
        return [f"{value:,.7g}" if abs(value) < 1e6 else f"{value:,.15g}" for value in values]


@dataclass(frozen=True, eq=False, kw_only=True)
class NumericColumn(ScalarColumn):
    """A numeric feature, with statistics of its training values."""

    low: float
    median: float
    high: float
    """`low` and `high` are the 0.5% and 99.5% quantiles."""
    min_value: float = -np.inf
    max_value: float = np.inf
    """The minimum and maximum of the training sample."""
    iqr: float = 0.0
    """The interquartile range."""
    is_integer: bool = False
    """Whether all values were integers."""
    asinh_scale: float = 0.0
    """If positive, the feature is ``asinh((value - median) / asinh_scale)``."""

    @property
    def n_features(self) -> int:
        return 1

    def transform(self, values: Array) -> Array:
        """Transform values in CPU memory to features."""
        return (
            compute_asinh_feature(values, self.median, self.asinh_scale, np)
            if self.asinh_scale
            else values
        )

    def inverse_transform(self, features: Array) -> Array:
        with np.errstate(over="ignore"):
            return (
                self.median + self.asinh_scale * np.sinh(features) if self.asinh_scale else features
            )

    def describe_expected(self, observed: np.ndarray, expected: np.ndarray) -> list[str]:
        """Describe the expected values, clipped to the range of the training sample."""
        predictions = self.inverse_transform(expected)
        values = np.clip(predictions, self.min_value, self.max_value)
        # A prediction far outside that range is unreliable, so the median is reported instead.
        is_unreliable = np.abs(values - predictions) > (self.max_value - self.min_value) / 10
        is_unreliable |= (values != predictions) & np.isclose(self.transform(values), observed)
        values = np.round(np.where(is_unreliable, self.median, values), self._decimals) + 0
        pairs = zip(is_unreliable.tolist(), values.tolist(), strict=True)
        return [
            f"{'typically' if use_median else 'expected about'} {value:,.12g}"
            for use_median, value in pairs
        ]

    @cached_property
    def _decimals(self) -> int:
        """The number of decimals that resolves 1% of the column's spread."""
        spread = min(self.high - self.low, 10 * self.asinh_scale or np.inf)
        spread = spread or min((self.max_value - self.min_value) / 10, 100)
        decimals = 2 - floor(log10(spread or 1))
        return min(decimals, 0) if self.is_integer else decimals


def compute_asinh_feature(values: Array, median: Array, scale: Array, xp: Namespace) -> Array:
    """Compute ``asinh((values - median) / scale)``. Finite values give finite results."""
    limit = float(xp.finfo(getattr(values, "dtype", float)).max)
    with np.errstate(over="ignore"):
        return xp.asinh(xp.minimum(xp.maximum((values - median) / scale, -limit), limit))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstantColumn(ScalarColumn):
    """A numeric column that was constant in training. It has no feature."""

    why: str = "constant, so any other value is flagged"
    constant: float

    def describe_unseen(self) -> str:
        return f"always {self.constant:,.12g} in training"


def compute_constant_column_tolerance(constant: Array) -> Array:
    return _CONSTANT_RTOL * abs(constant)


@dataclass(frozen=True, eq=False, kw_only=True)
class CategoricalColumn(ColumnSpec):
    """A one-hot encoded column."""

    role: str = "category"
    levels: tuple[str, ...]
    """The levels with their own code. If empty, the column is only checked for unseen values."""
    rare_levels: tuple[str, ...] = ()
    """The other training levels, which share one additional code."""
    allow_unseen: bool = False
    """Whether unseen values count as rare instead of being flagged."""
    has_boolean_literals: bool = False
    """Whether 1 and 0 were written as true and false."""
    hashed: bool = False
    """Whether it is also hashed like a key, so that key links cover all its values."""

    @property
    def n_features(self) -> int:
        return len(self.levels) + bool(self.levels and (self.rare_levels or self.allow_unseen))

    @property
    def is_always_missing(self) -> bool:
        return not (self.levels or self.rare_levels or self.allow_unseen)

    def describe_unseen(self) -> str:
        return "always empty in training" if self.is_always_missing else super().describe_unseen()

    @cached_property
    def _code_by_level(self) -> dict[str, int]:
        frequent_codes = {level: code for code, level in enumerate(self.levels)}
        return dict.fromkeys(self.rare_levels, len(self.levels)) | frequent_codes

    @cached_property
    def level_encoder(self) -> LevelEncoder:
        codes = {
            level: code for level, code in self._code_by_level.items() if level != MISSING_LEVEL
        }
        return LevelEncoder(codes, NO_CODE, len(self.levels) if self.allow_unseen else UNSEEN_CODE)

    @property
    def missing_code(self) -> int:
        """The code of an empty cell: a level's code if missing values were frequent."""
        return self._code_by_level.get(MISSING_LEVEL, NO_CODE)

    def describe_expected(self, observed: np.ndarray, expected: np.ndarray) -> list[str]:
        display_names = {MISSING_LEVEL: "empty"} | (
            _BOOLEAN_LITERALS if self.has_boolean_literals else {}
        )
        texts = [f"expected {display_names.get(level, level)}" for level in self.levels]
        texts.append("unusual for such a row")
        codes = np.where(expected == observed, len(self.levels), expected).astype(int)
        return [texts[code] for code in codes.tolist()]


@dataclass(frozen=True, eq=False, kw_only=True)
class VectorColumn(ColumnSpec):
    """Fixed-length lists. One shared scale avoids amplifying near-constant dimensions."""

    role: str = "number"
    length: int
    scale: float

    @property
    def n_features(self) -> int:
        return self.length

    def encode(self, batch: RawBatch) -> np.ndarray:
        return read_vectors(batch, self.name, self.length) / self.scale

    def format_values(self, batch: RawBatch, missing: tuple[str, ...]) -> list[str]:
        return [f"a list of {self.length} numbers"] * len(batch.positions)


def read_vectors(batch: RawBatch, name: str, length: int) -> np.ndarray:
    """Read a list column as float64, shape (n_rows, length), with NaN for missing lists."""
    cells = batch.get_column(name)
    result = np.full((len(cells), length), np.nan)
    if cells.null_count == len(cells):
        return result
    if not (is_list_type(cells.type) and pa.types.is_primitive(cells.type.value_type)):
        raise ValueError(
            f"Column {name!r} must hold lists of numbers as in training, got type {cells.type}."
        )
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if (has_wrong_length := (lengths != length) & (lengths > 0)).any():
        offset = int(has_wrong_length.argmax())
        message = f"expected a list of length {length}, got length {lengths[offset]}."
        raise batch.make_cell_error(offset, name, message)
    values = cells.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    result[lengths > 0] = np.where(np.isfinite(values), values, np.nan).reshape(-1, length)
    return result


def is_vector_type(data_type: pa.DataType) -> bool:
    return is_list_type(data_type) and pa.types.is_floating(data_type.value_type)


def get_vector_length(cells: pa.Array) -> int:
    """Return the common length of the non-empty lists, or 0 if their lengths differ."""
    lengths = set(pc.unique(pc.list_value_length(cells)).to_pylist()) - {None, 0}
    return lengths.pop() if len(lengths) == 1 else 0


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupColumn(ColumnSpec):
    """A column that identifies a row's group, alone or with other group columns."""

    role: str = "group"
    groups: tuple[str, ...]
    """Each group's level in this column. The groups are sorted lexicographically."""

    @cached_property
    def levels(self) -> list[str]:
        return sorted(set(self.groups))

    @cached_property
    def level_encoder(self) -> LevelEncoder:
        return LevelEncoder(
            {level: code for code, level in enumerate(self.levels)}, NO_CODE, NO_CODE
        )


class KeyTargetLink(NamedTuple):
    """Records that the column `key` is predictive of the column `target`."""

    key: str
    target: str
    aspect: str
    """What is predicted of `target`: its "number", "value", "hour" or "weekday"."""


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyColumn(ColumnSpec):
    """A high-cardinality column of recurring values, such as customer ids.

    An unseen value is not an anomaly in itself.
    """

    role: str = "key"
    case_sensitive: bool = False
    """Whether the training data had values that differ only in case."""
    has_targets: bool = True
    """False if the key predicts no other column, in which case it is not read."""

    @property
    def is_used(self) -> bool:
        return self.has_targets


class CalendarCycle(NamedTuple):
    """A calendar period that is divided into equal steps, such as the hours of a day."""

    name: str
    step_seconds: int
    """The duration of one step."""
    step_labels: Sequence[str]

    def compute_step_indices(self, times_of_week: Array) -> Array:
        """Return the step index of each result of `DatetimeColumn.encode_time_of_week`."""
        return (times_of_week - 1) // self.step_seconds % len(self.step_labels)


HOUR = CalendarCycle("hour", 3600, [f"{hour:02}:00" for hour in range(24)])
WEEKDAY = CalendarCycle(
    "weekday",
    86_400,
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
)
_CALENDAR_CYCLES = {cycle.name: cycle for cycle in (HOUR, WEEKDAY)}


@dataclass(frozen=True, eq=False, kw_only=True)
class CalendarFeature(CategoricalColumn):
    """The hour or weekday of a datetime column, as a categorical feature."""

    cycle: str

    def check_consistency(self) -> None:
        if self.cycle not in _CALENDAR_CYCLES:
            raise ValueError(f"cycle must be one of {list(_CALENDAR_CYCLES)}, got {self.cycle!r}")
        if not self.levels:
            raise ValueError("levels of a calendar feature must not be empty")

    def encode_times(self, times_of_week: Array) -> Array:
        """Convert the result of `DatetimeColumn.encode_time_of_week` to int32 level codes.

        The codes follow the conventions of `RawBatch.encode_levels`.
        """
        device = get_device(times_of_week)
        step_indices = _CALENDAR_CYCLES[self.cycle].compute_step_indices(times_of_week)
        codes = device.xp.take(device.put(self._step_codes), step_indices)
        return device.xp.where(times_of_week == NO_KEY, NO_CODE, codes)

    @cached_property
    def _step_codes(self) -> np.ndarray:
        return np.array(
            list(map(self.level_encoder, _CALENDAR_CYCLES[self.cycle].step_labels)), np.int32
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DatetimeColumn(TemporalColumn):
    """A timestamp column, of which only the time of week is used."""

    role: str = "time"
    calendar_features: tuple[CalendarFeature, ...] = ()
    """The features of the whole table's model. Keys may also have their own time profiles."""
    allow_invalid: bool = False
    """Whether the training data had unparsable values. They then count as missing, not errors."""

    def check_consistency(self) -> None:
        for feature in self.calendar_features:
            if not isinstance(feature, CalendarFeature):
                raise ValueError(
                    "calendar_features must hold CalendarFeature objects, "
                    f"got {type(feature).__name__}"
                )

    def encode_time_of_week(self, batch: RawBatch, missing: tuple[str, ...]) -> np.ndarray:
        """Return 1 + the seconds since the start of the week, or `NO_KEY` for a missing value.

        The result is an int64 host array of shape (n_rows,).
        """
        seconds, _ = batch.parse_times(self.name, self.time_format, self.day_first)
        if not self.allow_invalid and len(
            invalid := batch.find_invalid_times(self.name, seconds, missing)
        ):
            value = self.format_values(batch.take(invalid[:1], self.name), missing)[0]
            problem = (
                f"{value!r} is not a time in the format of the training data. Correct it, pass it "
                "as missing= or --missing if it marks a missing value, or fit without the column."
            )
            raise batch.make_cell_error(invalid[0], self.name, problem)
        is_present = np.isfinite(seconds)
        integer_seconds = np.where(is_present, seconds, 0).astype(np.int64)
        return np.where(is_present, to_seconds_of_week(integer_seconds) + 1, NO_KEY)

    def describe_expected(self, observed: np.ndarray, expected: np.ndarray) -> list[str]:
        return [f"an unusual {self._cycle_description} for such a row"] * len(observed)

    def describe_unseen(self) -> str:
        return f"training has no row at this {self._cycle_description}"

    @property
    def _cycle_description(self) -> str:
        return " or ".join(feature.cycle for feature in self.calendar_features) or "time"
