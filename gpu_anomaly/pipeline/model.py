"""The fitted pipeline: a schema that encodes rows, a scorer and a calibration."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import add
from typing import Any
from uuid import uuid4

import numpy as np

from gpu_anomaly.algorithms.base import Scorer
from gpu_anomaly.algorithms.scoring import (
    explain_partition,
    get_score_dtype,
    label_partition,
    score_partition,
    score_partition_loo,
)
from gpu_anomaly.calibration.thresholds import Calibration, compute_p_values, round_threshold_down
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.kernels import dispatch
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.log_conversion import extract_partition_boundary
from gpu_anomaly.preprocessing.schema import Schema
from gpu_anomaly.preprocessing.time_order import InterleavedPartitionsError, LookbackBuffer
from gpu_anomaly.utils.devices import Device, get_device, to_host
from gpu_anomaly.utils.frozen import TRANSIENT, FrozenState
from gpu_anomaly.utils.typing import Array

ScorerInput = MatrixPartition | EncodedBatch
"""One partition of the dataset that `Schema.open_dataset` returns."""

_P_VALUE_COST = RowCost(cpu_ns=50, scratch_bytes=40)


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(FrozenState):
    """Everything that is needed to score rows.

    The scoring methods take one partition, in memory or on a worker, and return an array on the
    partition's device. A row with too many missing values scores NaN.
    """

    schema: Schema
    scorer: Scorer
    calibration: Calibration
    in_sample: bool = False
    """Whether the model scores its own training table, and so uses leave-one-out scores."""
    lookback_buffer: LookbackBuffer | None = field(default=None, metadata=TRANSIENT)
    """The rows that precede each partition of the dataset that was given to `prepare_scoring`."""
    token: str = field(default_factory=lambda: uuid4().hex, init=False, metadata=TRANSIENT)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.token == other.token

    def __hash__(self) -> int:
        return hash(self.token)

    def check_consistency(self) -> None:
        for name, expected_type in (
            ("schema", Schema),
            ("scorer", Scorer),
            ("calibration", Calibration),
        ):
            if not isinstance(value := getattr(self, name), expected_type):
                raise ValueError(
                    f"{name} must be a {expected_type.__name__}, got {type(value).__name__}"
                )
        self.scorer.check_schema(self.schema)

    @staticmethod
    def apply_method(partition: ScorerInput, model: "Model", method_name: str) -> Array:
        """Call the method `method_name` of `model` on `partition`.

        `PartitionedDataset.map` sends `model` to the workers once, whereas a bound method would be
        serialized with every task.
        """
        return getattr(model, method_name)(partition)

    def prepare_scoring(self, dataset: PartitionedDataset[Any], lazy: bool = False) -> Any:
        """Return a model that can score the partitions of `dataset` independently.

        If the scorer has a lookback, one pass over `dataset` collects the partition boundaries.
        With `lazy`, that pass is deferred and the result is for `PartitionedDataset.map` to share.
        """
        if not self.scorer.lookback or dataset.is_in_memory:
            return self
        lookback = self.scorer.lookback
        build_model = partial(_attach_lookback_buffer, self, lookback)
        try:
            if lazy:
                return dataset.reduce_deferred(
                    partial(extract_partition_boundary, lookback), add, build_model
                )
            return build_model(dataset.reduce(partial(extract_partition_boundary, lookback), add))
        except InterleavedPartitionsError:  # not in time order, so any partition may need any row
            return build_model(dataset.reduce(partial(extract_partition_boundary, None), add))

    def add_lookback_rows(self, partition: Any) -> Any:
        """Give `partition` access to the preceding rows of other partitions, if there are any."""
        return (
            partition
            if self.lookback_buffer is None
            else replace(partition, lookback_buffer=self.lookback_buffer)
        )

    def compute_scores(self, partition: ScorerInput) -> Array:
        """Return anomaly scores of shape (n_rows,)."""
        if self.in_sample:
            return self.compute_loo_scores(partition)
        return score_partition(self.scorer, self.add_lookback_rows(partition))

    def compute_negated_scores(self, partition: ScorerInput) -> Array:
        """Return the negated scores, which for a density model are log densities."""
        scores = self.compute_scores(partition)
        with get_device(scores).activate():
            scores *= -1
        return scores

    def compute_labels(self, partition: ScorerInput) -> Array:
        """Return int8 labels of shape (n_rows,), with 1 where the score exceeds the threshold."""
        threshold = round_threshold_down(
            self.calibration.threshold, get_score_dtype(self.scorer, partition)
        )
        return label_partition(self.scorer, self.add_lookback_rows(partition), threshold)

    def compute_p_values(self, partition: ScorerInput) -> Array:
        """Return float64 conformal p-values of shape (n_rows,)."""
        calibration_scores_by_device: dict[Device, Array] = {}

        def process_batch(scores: Array, out: Array) -> None:
            device = get_device(scores)
            if device not in calibration_scores_by_device:
                calibration_scores = device.put(self.calibration.held_out_scores)
                device.synchronize()
                calibration_scores_by_device.setdefault(device, calibration_scores)
            out[...] = compute_p_values(scores[:, 0], calibration_scores_by_device[device])

        score_matrix = MatrixPartition(
            self.compute_scores(partition)[:, None],
            None,
            partition.requested_device,
            shares_cores=partition.shares_cores,
        )
        return score_matrix.map_batches(
            process_batch, np.float64, OutputSpec(np.float64), _P_VALUE_COST
        )

    def explain(self, partition: ScorerInput) -> Array:
        """Return non-negative attributions of shape (n_rows, n_columns)."""
        return explain_partition(self.scorer, self.add_lookback_rows(partition))

    def compute_loo_scores(self, partition: ScorerInput) -> Array:
        """Return the leave-one-out scores of training rows, with shape (n_rows,)."""
        return score_partition_loo(self.scorer, partition)

    def describe_backend(self, rows: Array, device: str = "auto") -> tuple[str, str]:
        """Return the name of the device that would score `rows`, and its kernel family."""
        selected_device = MatrixPartition(rows, requested_device=device).select_device(
            self.scorer.cost
        )
        return selected_device.name, dispatch.get_backend(selected_device)

    def compute_out_of_sample_scores(
        self, dataset: PartitionedDataset[Any]
    ) -> PartitionedDataset[MatrixPartition]:
        """Score the training `dataset` without bias, as a dataset with one column.

        Rows that were used for fitting get leave-one-out scores, and the others ordinary scores.
        """
        return dataset.convert_partitions(
            partial(_score_partition_out_of_sample, self), ColumnInfo(1)
        )


def _attach_lookback_buffer(model: Model, lookback: int, boundaries: list[Any]) -> Model:
    return replace(model, lookback_buffer=LookbackBuffer(boundaries, lookback))


def _score_partition_out_of_sample(model: Model, partition: ScorerInput) -> MatrixPartition:
    scores = model.compute_loo_scores(partition)
    device = get_device(scores)
    scores = to_host(scores)
    normal_mask = ~np.isnan(scores)
    if partition.normal_mask is not None:
        scores = np.where(partition.normal_mask, scores, to_host(model.compute_scores(partition)))
        normal_mask &= partition.normal_mask
    return MatrixPartition(
        device.put(scores[:, None]),
        requested_device="cpu",
        normal_mask=None if normal_mask.all() else normal_mask,
    )
