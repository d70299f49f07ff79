"""Pack the conditional distributions of all keys into the flat arrays that one kernel reads."""

from collections.abc import Sequence

import numpy as np

from gpu_anomaly.algorithms.conditional.key_distributions import (
    MAX_LEARNED_VALUE,
    MAX_SCALED_VALUE,
    POOLED_ROWS,
    ConditionalDistribution,
    ConditionalFrequency,
    ConditionalMean,
    HashIndex,
)
from gpu_anomaly.kernels.table_specs import LINK_DTYPE, KeyLinks, LinkKind
from gpu_anomaly.preprocessing.columns import WEEKDAY


class LinkPacker:
    """Builds a `KeyLinks` spec, one key at a time."""

    def __init__(self) -> None:
        self.links: list[np.ndarray] = []
        self.hashes: list[np.ndarray] = []
        self.statistics: list[np.ndarray] = []

    def add_key(
        self, column: int, index: HashIndex, distributions: Sequence[ConditionalDistribution]
    ) -> None:
        key_range = self._add_hashes(index)
        for distribution in distributions:
            link = np.zeros((), LINK_DTYPE)
            link["key_column"] = column
            link["keys"] = key_range
            link["source_column"] = distribution.source.column_index
            link["counts_start"] = self._add_statistics(distribution.counts)
            link["tail_count"] = len(distribution.tails)
            for row, tail in enumerate(distribution.tails):
                link["tails"][row] = (
                    tail.sign,
                    tail.knot,
                    tail.knot_surprisal,
                    tail.inner_slope,
                    tail.outer_slope,
                )
            if isinstance(distribution, ConditionalMean):
                self._write_means(distribution, link)
            elif isinstance(distribution, ConditionalFrequency):
                self._write_frequencies(distribution, link)
            self.links.append(link)

    def build_spec(self, quantiles: np.ndarray, quantile_step: float, discount: float) -> KeyLinks:
        return KeyLinks(
            links=np.array(self.links, LINK_DTYPE),
            hashes=np.concatenate(self.hashes),
            statistics=np.concatenate(self.statistics, dtype=np.float64),
            quantiles=quantiles,
            quantile_step=quantile_step,
            discount=discount,
        )

    def _write_means(self, distribution: ConditionalMean, link: np.ndarray) -> None:
        is_number = distribution.source.array_name == "numbers"
        link["kind"] = LinkKind.NUMBER if is_number else LinkKind.TIME_OF_DAY
        link["means_start"] = self._add_statistics(distribution.means)
        link["scatters_start"] = self._add_statistics(distribution.scatters)
        link["median"] = distribution.scaler.median
        link["asinh_scale"] = distribution.scaler.asinh_scale
        link["log_unit"] = distribution.scaler.log_unit
        link["center"] = distribution.scaler.center
        link["spread"] = distribution.scaler.spread
        link["prior_weight"] = distribution.prior_weight
        link["prior_means"][: len(distribution.prior_means)] = distribution.prior_means
        link["pooled_rows"] = POOLED_ROWS
        link["pooled_variance"] = distribution.pooled_variance
        link["max_scaled"] = MAX_SCALED_VALUE
        link["max_learned"] = MAX_LEARNED_VALUE

    def _write_frequencies(self, distribution: ConditionalFrequency, link: np.ndarray) -> None:
        if distribution.source.array_name == "codes":
            link["kind"] = LinkKind.CATEGORY
        elif distribution.source.aspect == WEEKDAY.name:
            link["kind"] = LinkKind.WEEKDAY
        else:
            link["kind"] = LinkKind.KEY
        link["pairs"] = self._add_hashes(distribution.pair_index)
        link["values"] = self._add_hashes(distribution.value_index)
        link["pair_counts_start"] = self._add_statistics(distribution.pair_counts)
        link["rarities_start"] = self._add_statistics(distribution.rarities)
        link["prior_weight"] = distribution.prior_weight

    def _add_hashes(self, index: HashIndex) -> tuple[int, int]:
        """Return the start and length of the hashes."""
        start = sum(map(len, self.hashes))
        self.hashes.append(index.hashes)
        return start, len(index.hashes)

    def _add_statistics(self, values: np.ndarray) -> int:
        """Return the start of the flattened values."""
        start = sum(map(len, self.statistics))
        self.statistics.append(values.ravel())
        return start
