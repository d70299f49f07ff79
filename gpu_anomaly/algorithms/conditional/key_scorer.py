"""A table scorer that also scores each row conditionally on its keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import select_dtype
from gpu_anomaly.algorithms.conditional.key_distributions import ConditionalDistribution, HashIndex
from gpu_anomaly.algorithms.conditional.key_packing import LinkPacker
from gpu_anomaly.algorithms.table_scorers import EncodedScorer, ScorerWrapper
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.table_specs import KeyLinks
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.stats.interpolation import PiecewiseLinear
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import get_float_dtype

QUANTILE_STEP = 0.5
"""Surprisal, in nats, between consecutive entries of `KeyedScorer.quantile_table`."""

_DISTRIBUTION_NS_PER_ROW = 60
_DISTRIBUTION_SCRATCH_BYTES = 100  # per row; distributions are evaluated one at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyDistributions(FrozenState):
    """All the distributions that are conditional on one key column."""

    column_index: int
    """Index of the key among the key columns of an encoded batch."""
    hash_index: HashIndex
    distributions: tuple[ConditionalDistribution, ...]

    def check_consistency(self) -> None:
        for distribution in self.distributions:
            if len(distribution.counts) != self.hash_index.n_slots:
                raise ValueError(
                    f"counts must have one entry per key slot ({self.hash_index.n_slots}), "
                    f"got {len(distribution.counts)}"
                )

    def look_up_rows(self, rows: EncodedBatch) -> tuple[Array, Array]:
        """Return each row's key hash and slot."""
        assert rows.keys is not None
        hashes = rows.keys[:, self.column_index]
        return hashes, self.hash_index.find_slots(hashes)


def iter_key_surprisals(
    keys: tuple[KeyDistributions, ...], rows: EncodedBatch, leave_one_out: bool
) -> Iterator[tuple[KeyDistributions, ConditionalDistribution, Array]]:
    """Yield (key, distribution, surprisals of `rows`) for every distribution of `keys`."""
    for key in keys:
        hashes, slots = key.look_up_rows(rows)
        for distribution in key.distributions:
            surprisals = distribution.compute_surprisals(rows, hashes, slots, leave_one_out)
            yield key, distribution, surprisals


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedScorer(ScorerWrapper):
    """Takes the maximum of the wrapped scorer's score and a score from the row's keys.

    The second is the quantile of the wrapped scorer's scores that is as rare as the row's largest
    conditional surprisal. Each of the two therefore raises about half of the false alarms.
    """

    ARRAYS: ClassVar[ArraySpecs] = {"quantile_table": ("float64", ("steps",))}

    n_keys: int
    keys: tuple[KeyDistributions, ...]
    discount: float = 0.0
    """Multiple-comparison correction, which is subtracted from a row's largest surprisal."""
    quantile_table: np.ndarray
    """Entry i is the score of `scorer` whose surprisal is i * `QUANTILE_STEP`. The last interval
    is extrapolated."""
    thresholds: tuple[float, float] = (0.0, 0.0)
    """The fitted thresholds of `scorer` alone and of this scorer."""
    in_sample: bool = False
    """Whether the rows to explain are the training rows, which need leave-one-out statistics."""

    def check_consistency(self) -> None:
        if not isinstance(self.scorer, EncodedScorer):
            raise ValueError(f"scorer must be a table scorer, got {type(self.scorer).__name__}")
        if len(self.quantile_table) < 2:
            raise ValueError(
                f"quantile_table must have at least 2 entries, got {len(self.quantile_table)}"
            )

    def check_schema(self, schema: TableSchema) -> None:  # type: ignore[override]
        self.scorer.check_schema(schema)
        column_counts = {
            "numbers": len(schema.layout.numeric_indices),
            "codes": len(schema.coded_columns),
            "keys": len(schema.key_indices),
        }
        for key in self.keys:
            if self.n_keys != column_counts["keys"]:
                raise ValueError(
                    f"n_keys must be {column_counts['keys']}, as in the schema, got {self.n_keys}"
                )
            _check_index_range("a key's column_index", key.column_index, self.n_keys)
            for distribution in key.distributions:
                source = distribution.source
                n_columns = column_counts.get(source.array_name, 0)
                _check_index_range(
                    f"column_index in {source.array_name!r}", source.column_index, n_columns
                )
                _check_index_range(
                    "attribution_index", source.attribution_index, self.n_attributions
                )

    @property
    def n_attributions(self) -> int:
        """The attributions of `scorer`, followed by one per key column."""
        return self.scorer.n_attributions + self.n_keys

    @property
    def cost(self) -> RowCost:
        inner = self.scorer.cost
        ns = inner.cpu_ns + _DISTRIBUTION_NS_PER_ROW * self.n_evidence
        return RowCost(ns, inner.scratch_bytes + _DISTRIBUTION_SCRATCH_BYTES, inner.min_rows)

    @property
    def n_evidence(self) -> int:
        return sum(len(key.distributions) for key in self.keys)

    def compute_evidence(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        if not self.keys:
            return super().compute_evidence(rows, leave_one_out)
        if kernel := self._get_kernel(rows.numbers):
            return kernel.compute_surprisals(rows.numbers, rows.codes, rows.keys, leave_one_out)
        links = iter_key_surprisals(self.keys, rows, leave_one_out)
        return rows.device.xp.stack([surprisals for _, _, surprisals in links])

    def _get_kernel(self, values: Array) -> Any:
        device, dtype = get_device(values), get_float_dtype(values)
        return get_kernel(KeyLinks, device, dtype, self._build_spec, self.device_cache)

    def _build_spec(self) -> KeyLinks:
        packer = LinkPacker()
        for key in self.keys:
            packer.add_key(key.column_index, key.hash_index, key.distributions)
        return packer.build_spec(self.quantile_table, QUANTILE_STEP, self.discount)

    def compute_scores(self, rows: EncodedBatch, out: Array) -> None:
        self.scorer.compute_scores(rows, out)
        self._apply_key_scores(rows, out, leave_one_out=False)

    def compute_loo_scores(self, rows: EncodedBatch, out: Array) -> None:
        self.scorer.compute_loo_scores(rows, out)
        self._apply_key_scores(rows, out, leave_one_out=True)

    def explain(self, rows: EncodedBatch, out: Array) -> None:
        """Attribute twice each surprisal to its target: about the square of an equally rare z."""
        device = rows.device
        n_inner = self.scorer.n_attributions
        inner_attributions = device.empty((len(rows), n_inner), select_dtype(self, rows.numbers))
        self.scorer.explain(rows, inner_attributions)
        out[:, :n_inner] = inner_attributions
        out[:, n_inner:] = 0
        surprisals = self.compute_evidence(rows, self.in_sample)
        distributions = (distribution for key in self.keys for distribution in key.distributions)
        for index, distribution in enumerate(distributions):
            column = distribution.source.attribution_index
            attributions = device.xp.astype(2 * surprisals[index, :], out.dtype)
            out[:, column] = device.xp.maximum(out[:, column], attributions)

    def compute_max_surprisals(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        """Return each row's largest conditional surprisal, minus `discount`."""
        links = iter_key_surprisals(self.keys, rows, leave_one_out)
        max_surprisals = reduce(rows.device.xp.maximum, (surprisals for _, _, surprisals in links))
        return max_surprisals - self.discount

    def _apply_key_scores(self, rows: EncodedBatch, out: Array, leave_one_out: bool) -> None:
        """Replace each score in `out` with the score from the row's keys, where that is larger."""
        if not self.keys:
            return
        if kernel := self._get_kernel(out):
            kernel.raise_scores(out, rows.numbers, rows.codes, rows.keys, leave_one_out)
        else:
            xp = rows.device.xp
            scores = self.interpolate_scores(rows, self.compute_max_surprisals(rows, leave_one_out))
            out[...] = xp.maximum(out, xp.astype(scores, out.dtype))

    def interpolate_scores(self, rows: EncodedBatch, surprisals: Array) -> Array:
        """Map surprisals to equally rare scores of `scorer`, or to -inf if not positive."""
        xp = rows.device.xp
        return xp.where(surprisals > 0, self._quantile_function(surprisals), -xp.inf)

    @cached_property
    def _quantile_function(self) -> PiecewiseLinear:
        surprisals = QUANTILE_STEP * np.arange(len(self.quantile_table))
        return PiecewiseLinear(surprisals, self.quantile_table)


def _check_index_range(name: str, index: int, length: int) -> None:
    if not 0 <= index < length:
        raise ValueError(f"{name} must be in [0, {length}), got {index}")
