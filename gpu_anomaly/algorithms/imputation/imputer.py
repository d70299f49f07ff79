"""Imputation of a table's rows on any device. Each result depends only on its own row."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpu_anomaly.algorithms.column_blocks import split_into_blocks
from gpu_anomaly.algorithms.imputation.donors import DonorImputer
from gpu_anomaly.algorithms.imputation.regression import DonorRegression, impute_by_stochastic_em
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.execution.threads import limit_blas_if_small
from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix, merge_columns, take_columns
from gpu_anomaly.stats.covariance import build_observed_scaling
from gpu_anomaly.stats.kmeans import compute_kmeans_labels
from gpu_anomaly.stats.outliers import flag_outlier_rows_ignoring_nan
from gpu_anomaly.stats.segments import RowSegments
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import is_float32

_REGRESSION_ROWS = 2048  # sampled rows to which the regressions are fitted
_MIN_OBSERVED_VALUES = 256  # per column; further sampled rows are added to reach this count
_MAX_DONORS = 512  # each incomplete row is compared with every donor
_MAX_REGRESSION_INPUTS = 512  # the cost of a regression is cubic in its number of inputs
_MAX_DONOR_CLUSTERS = 32
_ROWS_PER_DONOR_CLUSTER = 32


@dataclass(frozen=True)
class Imputer:
    """Regression-adjusted hot-deck imputer for ordinal-encoded rows.

    Attributes
    ----------
    donors : ndarray of shape (n_donors, n_inputs)
        Complete ordinal-encoded rows.
    matching_inputs : ndarray of shape (n_matching,)
        Indices of the inputs on which a row is matched to a donor.
    matching_ordinal : OrdinalMatrix
        Encoding of `matching_inputs`.
    matching_scaling : Scaling
        Scaling of the features of `matching_inputs`.
    blocks : list of (ndarray, DonorRegression)
        Input indices and their regression. Each input is in exactly one block.
    """

    donors: np.ndarray
    matching_inputs: np.ndarray
    matching_ordinal: OrdinalMatrix
    matching_scaling: Scaling
    blocks: list[tuple[np.ndarray, DonorRegression]]

    @classmethod
    def from_sample(cls, sample: np.ndarray, ordinal: OrdinalMatrix, seed: int) -> Self:
        """Fit the imputer to a uniform sample of the normal rows, which may contain NaN."""
        rng = np.random.default_rng(seed)
        is_outlier = flag_outlier_rows_ignoring_nan(sample, ordinal.columns.prescaled_mask)
        sample = rng.permutation(sample[~is_outlier])
        observed = ~np.isnan(sample)
        is_required = observed & (np.cumsum(observed, axis=0) <= _MIN_OBSERVED_VALUES)
        sample = sample[(np.arange(len(sample)) < _REGRESSION_ROWS) | is_required.any(axis=1)]
        block_inputs = [
            inputs
            for block in split_into_blocks(sample, ordinal)
            for inputs in np.array_split(
                block.inputs, -(-len(block.inputs) // _MAX_REGRESSION_INPUTS)
            )
        ]
        matching_inputs = block_inputs[0]
        matching_ordinal = ordinal.select_inputs(matching_inputs)
        features = matching_ordinal.expand_codes(sample[:, matching_inputs])
        scaling = _compute_feature_scaling(features, matching_ordinal)
        blocks = []
        with limit_blas_if_small(features.shape[1]):
            clusters = _cluster_incomplete_rows(scaling.apply(features))
            for inputs in block_inputs:
                block_ordinal = ordinal.select_inputs(inputs)
                block_features = block_ordinal.expand_codes(sample[:, inputs])
                scale = _compute_feature_scaling(block_features, block_ordinal).scale
                sample[:, inputs], regression = impute_by_stochastic_em(
                    sample[:, inputs], block_ordinal, scale, clusters, rng
                )
                blocks.append((inputs, regression))
        return cls(sample[:_MAX_DONORS], matching_inputs, matching_ordinal, scaling, blocks)

    def impute_partition(self, partition: MatrixPartition) -> MatrixPartition:
        """Return `partition` with its missing values imputed, on the same device."""
        if not has_missing_values(partition):
            return partition
        width = sum(regression.gaussian.n_columns for _, regression in self.blocks)
        cost = RowCost(
            cpu_ns=100 + 20 * width, scratch_bytes=64 * width, min_rows=2**20 // (width + 128)
        )
        dtype = np.float32 if is_float32(partition.rows) else np.float64
        output = OutputSpec(dtype, (partition.n_columns,))
        return replace(
            partition, rows=partition.map_batches(self._impute_batch, np.float64, output, cost)
        )

    def _impute_batch(self, rows: Array, out: Array) -> None:
        device = get_device(rows)
        xp = device.xp
        out[...] = xp.astype(rows, out.dtype)
        is_incomplete = xp.any(xp.isnan(rows), axis=1)
        if not (rows := rows[is_incomplete]).shape[0]:
            return
        donor_features = self.matching_ordinal.expand_codes(self.donors[:, self.matching_inputs])
        search = DonorImputer(donor_features, self.matching_scaling, device)
        features = self.matching_ordinal.expand_codes(take_columns(rows, self.matching_inputs))
        donors = xp.take(device.put(self.donors), search.find_nearest(features), axis=0)
        imputed_blocks = [
            regression.impute(take_columns(rows, inputs), take_columns(donors, inputs))
            for inputs, regression in self.blocks
        ]
        imputed = merge_columns(imputed_blocks, [inputs for inputs, _ in self.blocks])
        out[is_incomplete] = xp.astype(imputed, out.dtype)


def has_missing_values(partition: MatrixPartition) -> bool:
    """Return whether `partition` contains NaN."""
    device = get_device(partition.rows)
    with device.activate():
        return bool(device.xp.any(device.xp.isnan(partition.rows)))


def mask_incomplete_rows(partition: MatrixPartition) -> MatrixPartition:
    """Replace NaN with 0, and remove the incomplete rows from the `normal` mask."""
    device = get_device(partition.rows)
    xp = device.xp
    with device.activate():
        missing = xp.isnan(partition.rows)
        is_complete = ~device.get(xp.any(missing, axis=1))
        rows = xp.where(missing, 0.0, partition.rows)
    normal = is_complete if partition.normal_mask is None else is_complete & partition.normal_mask
    return replace(partition, rows=rows, normal_mask=normal)


def _compute_feature_scaling(features: np.ndarray, ordinal: OrdinalMatrix) -> Scaling:
    """Standardize by the observed values. Indicators and list elements keep a scale of 1."""
    scaling = build_observed_scaling(features, ordinal.features.names)
    return replace(scaling, scale=np.where(ordinal.layout.prescaled_mask, 1, scaling.scale))


def _cluster_incomplete_rows(points: np.ndarray) -> RowSegments:
    """Cluster scaled rows on their observed values. The rows must be in random order."""
    observed = ~np.isnan(points)
    points = np.where(observed, points, 0)
    n_clusters = int(np.clip(len(points) // _ROWS_PER_DONOR_CLUSTER, 1, _MAX_DONOR_CLUSTERS))
    most_complete = np.argsort(-observed.sum(axis=1), kind="stable")[:n_clusters]
    return RowSegments(
        compute_kmeans_labels(points, points[most_complete], observed.astype(float)), n_clusters
    )
