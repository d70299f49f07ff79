"""Base classes of scorers, and the result of a fit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from secrets import token_hex
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.kernels.dispatch import ScoreKernel
from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.preprocessing.schema import MatrixSchema, Schema
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.frozen import TRANSIENT, ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import is_float32

MAX_SCALED_VALUE = 1e140
"""Scaled values are clipped to this magnitude, so that sums of their squares are finite."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scorer(FrozenState, ABC):
    """Base class of fitted models that score and explain rows. Higher scores are more anomalous.

    A subclass implements the abstract members, and may override the defaults that follow them.
    A method with the signature `(rows, out)` writes the results for one batch into `out`, on the
    batch's device. The functions of `algorithms.scoring` apply it to a whole partition.
    """

    token: str = field(default_factory=lambda: token_hex(16), init=False, metadata=TRANSIENT)
    """Identifies this scorer in a Dask graph."""

    @property
    @abstractmethod
    def n_columns(self) -> int:
        """The number of input columns."""

    @property
    @abstractmethod
    def cost(self) -> RowCost:
        """The time and memory that `compute_scores` takes per row."""

    @abstractmethod
    def check_schema(self, schema: Schema) -> None:
        """Raise ValueError if a loaded `schema` does not produce this scorer's input."""

    @abstractmethod
    def compute_scores(self, rows: Array, out: Array) -> None:
        """Write the score of each row into `out`, which has shape (n_rows,).

        The caller does not check `rows` for NaN or infinity. A `MatrixScorer` must call
        `require_finite(rows)`, unless its kernel raises `NonFiniteError` itself.
        """

    @abstractmethod
    def explain(self, rows: Array, out: Array) -> None:
        """Write attributions into `out`, which has shape (n_rows, n_attributions)."""

    @property
    def n_attributions(self) -> int:
        """The number of columns that `explain` writes."""
        return self.n_columns

    @property
    def lookback(self) -> int:
        """The number of preceding rows on which a score depends: see `SequenceScorer`."""
        return 0

    @property
    def supports_float32(self) -> bool:
        """Whether float32 rows can be scored in float32."""
        return False

    @property
    def accepts_columnar(self) -> bool:
        """Whether `compute_scores` and `compute_labels` accept a `ColumnarArray`."""
        return False

    def compute_labels(self, rows: Array, out: Array, threshold: float) -> None:
        """Write int8 labels into `out`: 1 where the score exceeds `threshold`, and otherwise 0."""
        xp = get_device(rows).xp
        scores = xp.empty_like(rows[:, 0])
        self.compute_scores(rows, scores)
        out[...] = xp.astype(scores > threshold, xp.int8)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        """Write the leave-one-out scores of float64 training `rows` into `out`."""
        raise NotImplementedError(f"{type(self).__name__} has no leave-one-out scores.")


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixScorer(Scorer):
    """A scorer of numeric matrices, which is what an algorithm's fit returns.

    It also imputes, so that a table's scorer can apply it to rows with missing values.
    """

    @abstractmethod
    def impute(self, rows: Array) -> tuple[Array, Array]:
        """Impute each NaN in `rows` from the observed values of its row.

        Returns
        -------
        imputed : array of shape (n_rows, n_columns)
        missing_costs : array of shape (n_rows, n_columns)
            For each imputed cell, the mean amount that an observed value would add to the score.
        """

    def compute_expected_values(self, rows: Array) -> Array:
        """Return imputed `rows`, for explanations. A training row must not be its own donor."""
        return self.impute(rows)[0]

    def check_schema(self, schema: Schema) -> None:
        if not isinstance(schema, MatrixSchema):
            raise ValueError(f"schema must be a MatrixSchema, got {type(schema).__name__}")
        if schema.n_features != self.n_columns:
            raise ValueError(
                f"the schema has {schema.n_features} features, "
                f"but the scorer expects {self.n_columns}"
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceScorer(Scorer):
    """A scorer whose scores depend on preceding rows, so that it batches a partition itself.

    The functions of `algorithms.scoring` delegate to its methods of the same names.
    """

    @abstractmethod
    def score_partition(self, partition: Any) -> Array: ...

    @abstractmethod
    def label_partition(self, partition: Any, threshold: float) -> Array: ...

    @abstractmethod
    def explain_partition(self, partition: Any) -> Array: ...

    def compute_scores(self, rows: Array, out: Array) -> None:
        raise TypeError(f"{type(self).__name__} cannot score a batch: call score_partition.")

    def explain(self, rows: Array, out: Array) -> None:
        raise TypeError(f"{type(self).__name__} cannot explain a batch: call explain_partition.")


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledState(FrozenState):
    """Frozen state that shifts and scales each column of a matrix."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "shift": ("float64", ("d",)),
        "scale": ("float64", ("d",)),
        "constant": ("bool", ("d",)),
    }

    shift: np.ndarray
    scale: np.ndarray
    """A scaled row is (x - shift) / scale."""
    constant: np.ndarray
    """Mask of the columns that were constant in training. Their `scale` is a tolerance."""

    def check_consistency(self) -> None:
        if not len(self.scale):
            raise ValueError("scale must not be empty")
        if not (self.scale > 0).all():
            raise ValueError(f"scale must be positive, got a minimum of {self.scale.min()}")

    @property
    def n_columns(self) -> int:
        return len(self.shift)

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling(self.shift, self.scale, self.constant)

    def scale_rows(self, rows: Array) -> Array:
        """Return scaled float64 `rows`, clipped to `MAX_SCALED_VALUE`."""
        device = get_device(rows)
        shift, scale = self.get_cached(
            "scaling", device, lambda: self._put_fields(device, "shift", "scale")
        )
        return clamp(
            (device.cast(rows, np.float64) - shift) / scale, -MAX_SCALED_VALUE, MAX_SCALED_VALUE
        )

    def _put_fields(self, device: Device, *names: str) -> list[Array]:
        return [device.put(getattr(self, name)) for name in names]


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledScorer(ScaledState, MatrixScorer):
    """A scorer that scales each column."""

    @property
    def supports_float32(self) -> bool:
        return self.scaling.supports_float32

    def compute_missing_costs(self, rows: Array) -> Array:
        """Return 1/2 for each NaN in a non-constant column, and 0 elsewhere.

        That is the mean contribution of one value to a Gaussian's negative log density.
        """
        device = get_device(rows)
        costs = self.get_cached("missing_costs", device, lambda: device.put(~self.constant / 2))
        return device.xp.where(device.xp.isnan(rows), costs, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelScorer(ScaledScorer):
    """A scorer whose scores and labels are exactly the output of its kernel."""

    @abstractmethod
    def get_kernel(self, rows: Array) -> ScoreKernel:
        """Return the kernel for the device and dtype of `rows`."""

    @property
    def accepts_columnar(self) -> bool:
        """True, unless a subclass bypasses the kernel."""
        return type(self).compute_scores is KernelScorer.compute_scores

    def compute_scores(self, rows: Array, out: Array) -> None:
        self.get_kernel(rows).compute_scores(rows, out)

    def compute_labels(self, rows: Array, out: Array, threshold: float) -> None:
        self.get_kernel(rows).compute_labels(rows, out, threshold)


@dataclass(frozen=True)
class FitResult:
    """The result of fitting an algorithm: a scorer, and the scores that calibrate its threshold."""

    scorer: Scorer
    scores: np.ndarray | None
    """Leave-one-out scores of normal rows, or None if the scorer is calibrated to a threshold of 0.

    A fit may return only the ``compute_tail_size(n_rows, rate) + 2`` largest, and set `n_rows`.
    """
    n_rows: int = 0
    """The number of rows that `scores` represents, or 0 for `len(scores)`."""
    min_threshold: float = -np.inf
    """A lower bound of the threshold."""
    training_state: FrozenState | None = None
    """The state that `partial_fit` needs to add more rows."""


def select_dtype(scorer: Scorer, values: Array) -> type:
    """Return the dtype in which `scorer` scores the numeric `values`."""
    return np.float32 if is_float32(values) and scorer.supports_float32 else np.float64


def find_scorer[T](scorer: Scorer, scorer_type: type[T]) -> T | None:
    """Return the outermost `scorer_type` among `scorer` and the scorers that it wraps, or None.

    A wrapper holds the scorer that it wraps in the field `scorer`.
    """
    if isinstance(scorer, scorer_type):
        return scorer
    inner = getattr(scorer, "scorer", None)
    return None if inner is None else find_scorer(inner, scorer_type)


def write_squares(values: Array, out: Array) -> None:
    """Write `values` squared into `out`.

    A row that would overflow is scaled down uniformly, which preserves the order of its columns.
    """
    xp = get_device(out).xp
    max_magnitude = float(xp.finfo(out.dtype).max) ** 0.5 / 2
    overflow_ratio = xp.max(xp.abs(values), axis=1, keepdims=True) / max_magnitude
    values = values / xp.maximum(overflow_ratio, 1.0)
    out[...] = xp.astype(values * values, out.dtype)
