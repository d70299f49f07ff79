"""Deduplication and coverage-preserving subsampling of training rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpu_anomaly.stats.autocorrelation import assign_block_folds, estimate_block_length
from gpu_anomaly.stats.segments import RowSegments


def find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index and the count of each unique row, in lexicographic order."""
    order = np.argsort(rows[:, 0])
    first_column = rows[order, 0]
    equals_previous = np.zeros(len(rows) + 1, bool)
    equals_previous[1:-1] = first_column[1:] == first_column[:-1]
    tied = equals_previous[1:] | equals_previous[:-1]  # only these need the slower full sort
    order[tied] = order[tied][np.lexsort(rows[order[tied]].T[::-1])]
    rows = rows[order]
    starts = np.flatnonzero(_flag_run_starts(rows))
    return np.minimum.reduceat(order, starts), np.diff(starts, append=len(rows))


def _flag_run_starts(rows: np.ndarray) -> np.ndarray:
    return np.append(True, (rows[1:] != rows[:-1]).any(axis=1))


def flag_non_duplicate_rows(rows: np.ndarray, n_numeric: int) -> np.ndarray:
    """Return a mask of the rows that are independent observations, not copies of an earlier row.

    A row that equals an earlier one is a copy, such as a join or a repeated export produces, unless
    `flag_recurring_rows` finds that its numeric values recur by chance. A replication factor that
    all rows have in common is never chance. NaN compares equal to NaN.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_columns)
        Rows with the numeric columns first.
    n_numeric : int
        Number of numeric columns.

    Returns
    -------
    ndarray of shape (n_rows,), dtype bool
    """
    _, inverse, counts = _find_unique_by_hash(rows)
    if len(counts) == len(rows):
        return np.ones(len(rows), bool)
    occurrences = RowSegments(inverse, len(counts)).ranks
    replication_factor = np.gcd.reduce(counts)
    unique_numbers, inverse, counts = _find_unique_by_hash(rows[:, :n_numeric])
    with np.errstate(invalid="ignore"):
        is_recurring = flag_recurring_rows(unique_numbers, counts)[inverse]
    return (occurrences == 0) | (is_recurring & (occurrences % replication_factor == 0))


def _find_unique_by_hash(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the unique rows (with infinity for NaN), the inverse indices and the counts."""
    rows = np.ascontiguousarray(np.where(np.isnan(rows), np.inf, rows + 0.0))
    multipliers = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64)
    bits = rows.view(np.uint64)
    hashes = (bits ^ (bits >> np.uint64(32))) @ (multipliers | np.uint64(1))
    _, first_indices, inverse, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    return rows[first_indices], inverse, counts


@dataclass(frozen=True)
class UniqueRows:
    """The unique rows of a table, and the information needed to cross-validate on them.

    Attributes
    ----------
    rows : ndarray of shape (n_unique, n_columns)
        Unique rows, in lexicographic order.
    counts : ndarray of shape (n_unique,)
        Number of occurrences of each row.
    is_recurring : ndarray of shape (n_unique,), dtype bool
        True for the rows that new data is expected to repeat exactly.
    folds : ndarray of shape (n_unique,) or None
        Fold of each row's first occurrence. None if the rows are serially independent.
    """

    rows: np.ndarray
    counts: np.ndarray
    is_recurring: np.ndarray
    folds: np.ndarray | None

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "UniqueRows":
        """Deduplicate `rows`, which must be in the table's order."""
        first_indices, counts = find_unique_rows(rows)
        block_length = estimate_block_length(rows)
        unique_rows = rows[first_indices]
        run_counts = counts
        if block_length > 1 and len(first_indices) < len(rows):
            # A run of identical consecutive rows is a single observation.
            run_counts = find_unique_rows(rows[_flag_run_starts(rows)])[1]
        folds = assign_block_folds(first_indices, block_length) if block_length > 1 else None
        return cls(unique_rows, counts, flag_recurring_rows(unique_rows, counts, run_counts), folds)

    def cross_validate(
        self,
        sample_size: int,
        rng: np.random.Generator,
        score_leave_one_out: Callable[[np.ndarray], np.ndarray],
        score_held_out: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Compute out-of-sample scores for a sample of the table's rows.

        Parameters
        ----------
        sample_size : int
            Maximum number of rows to score.
        rng : numpy.random.Generator
            Source of the sample.
        score_leave_one_out : callable
            Maps indices of unique rows to leave-one-out scores. Used for independent rows.
        score_held_out : callable
            Maps indices of unique rows and a training mask to scores against only the masked
            rows. Used for serially dependent rows.

        Returns
        -------
        ndarray of shape (n_sampled,)
        """
        sampled = _sample_by_count(self.counts, sample_size, rng)
        indices, inverse = np.unique(sampled, return_inverse=True)
        if self.folds is None or np.ptp(self.folds) == 0:
            return score_leave_one_out(indices)[inverse]
        scores = np.empty(len(indices))
        for fold in np.unique(self.folds[indices]):
            in_fold = self.folds[indices] == fold
            train_mask = (self.folds != fold) | self.is_recurring
            scores[in_fold] = score_held_out(indices[in_fold], train_mask)
        return scores[inverse]


def flag_recurring_rows(
    rows: np.ndarray, counts: np.ndarray, run_counts: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the unique rows that new data is expected to repeat exactly.

    A few copies are not sufficient, because a sample-and-hold sensor or a join duplicates every
    row. A row must be much more frequent than the others, or the rows must take so few values, or
    fill a lattice so densely, that an unseen value is unlikely.

    Parameters
    ----------
    rows : ndarray of shape (n_unique, n_columns)
        Unique rows.
    counts : ndarray of shape (n_unique,)
        Number of occurrences of each row.
    run_counts : ndarray of shape (n_unique,), optional
        Number of runs of consecutive copies of each row. The default is `counts`.

    Returns
    -------
    ndarray of shape (n_unique,), dtype bool
    """
    run_counts = counts if run_counts is None else run_counts
    frequent = (counts >= 5 * np.median(counts)) | (run_counts >= max(10, run_counts.sum() / 50))
    if (frequent == (counts > 1)).all():
        return frequent
    lattice_size = 1.0
    for column in rows.T:
        spacings = np.diff(np.unique(column))
        with np.errstate(over="ignore"):
            lattice_size *= 1 + spacings.sum() / spacings.min(initial=np.inf)
        if len(rows) < 0.9 * lattice_size:
            return frequent
    return counts > 1


def _sample_by_count(counts: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the original rows without replacement, as ascending indices of unique rows."""
    total = int(counts.sum())
    indices = np.arange(total) if total <= size else np.sort(rng.choice(total, size, replace=False))
    return np.searchsorted(np.cumsum(counts), indices, side="right")


def downsample_by_voxel(points: np.ndarray, max_points: int) -> np.ndarray:
    """Select one point from each occupied voxel of the unit cube.

    Voxels are halved along one axis at a time. The finest grid with at most `max_points` occupied
    voxels is used.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_dims)
        Points in the unit cube.
    max_points : int
        Maximum number of points to select.

    Returns
    -------
    ndarray of shape (n_selected,)
        Ascending indices into `points`.
    """
    n_points, n_dims = points.shape
    if n_points <= max_points or n_dims == 0:
        return np.arange(min(n_points, max_points))
    # The leading bits of a Morton code identify the voxel at every resolution: one sort suffices.
    n_axes = min(n_dims, 60)
    n_bits = min(60 // n_axes, 20)
    dilated = sum(((np.arange(2**n_bits) >> bit) & 1) << (bit * n_axes) for bit in range(n_bits))
    codes = np.zeros(n_points, np.int64)
    for axis in range(n_axes):
        cells = np.clip(points[:, axis] * 2**n_bits, 0, 2**n_bits - 1).astype(np.int64)
        codes |= np.take(dilated, cells) << axis
    order = np.argsort(codes, kind="stable")
    changes = codes[order[1:]] ^ codes[order[:-1]]
    largest_unsplit = int(np.partition(changes, -max_points)[-max_points])
    return np.sort(order[np.append(True, changes >> largest_unsplit.bit_length() > 0)])


def iter_farthest_first(points: np.ndarray) -> Iterator[int]:
    """Yield point indices in farthest-first order, which covers more evenly than random order."""
    columns = np.ascontiguousarray(points.T)
    half_norms = 0.5 * np.einsum("ij,ij->j", columns, columns)
    min_distances = np.full(len(points), np.inf)  # half squared distances to the selected points
    index = 0
    for _ in range(len(points)):
        yield index
        distances = half_norms - points[index] @ columns
        distances += half_norms[index]
        np.minimum(min_distances, distances, out=min_distances)
        min_distances[index] = -np.inf
        index = int(min_distances.argmax())
