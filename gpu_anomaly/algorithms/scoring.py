"""Apply a scorer to a whole partition, batch by batch. Results are on the partition's device."""

from functools import partial

import numpy as np

from gpu_anomaly.algorithms.base import Scorer, SequenceScorer, select_dtype
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.utils.typing import Array

Partition = MatrixPartition | EncodedBatch


def get_score_dtype(scorer: Scorer, partition: Partition) -> type:
    """Return the dtype of the scores of `partition`."""
    values = partition.numbers if isinstance(partition, EncodedBatch) else partition.rows
    return select_dtype(scorer, values)


def score_partition(scorer: Scorer, partition: Partition) -> Array:
    """Return scores of shape (n_rows,)."""
    if isinstance(scorer, SequenceScorer):
        return scorer.score_partition(partition)
    dtype = get_score_dtype(scorer, partition)
    return partition.map_batches(
        scorer.compute_scores, dtype, OutputSpec(dtype), scorer.cost, scorer.accepts_columnar
    )


def label_partition(scorer: Scorer, partition: Partition, threshold: float) -> Array:
    """Return int8 labels of shape (n_rows,), with 1 where the score exceeds `threshold`."""
    if isinstance(scorer, SequenceScorer):
        return scorer.label_partition(partition, threshold)
    write_labels = partial(scorer.compute_labels, threshold=threshold)
    dtype = get_score_dtype(scorer, partition)
    return partition.map_batches(
        write_labels, dtype, OutputSpec(np.int8), scorer.cost, scorer.accepts_columnar
    )


def explain_partition(scorer: Scorer, partition: Partition) -> Array:
    """Return attributions of shape (n_rows, scorer.n_attributions)."""
    if isinstance(scorer, SequenceScorer):
        return scorer.explain_partition(partition)
    dtype = get_score_dtype(scorer, partition)
    cpu_ns, scratch_bytes, _ = scorer.cost
    cost = RowCost(cpu_ns + 10 * scorer.n_columns, scratch_bytes + 40 * scorer.n_columns)
    output = OutputSpec(dtype, (scorer.n_attributions,))
    return partition.map_batches(scorer.explain, dtype, output, cost)


def score_partition_loo(scorer: Scorer, partition: Partition) -> Array:
    """Return the float64 leave-one-out scores of training rows, with shape (n_rows,)."""
    cpu_ns, scratch_bytes, min_rows = scorer.cost
    cost = RowCost(2 * cpu_ns + 10, scratch_bytes + 32 * scorer.n_columns, min_rows)
    return partition.map_batches(
        scorer.compute_loo_scores, np.float64, OutputSpec(np.float64), cost
    )
