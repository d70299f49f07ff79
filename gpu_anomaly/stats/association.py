"""Association of categorical columns with each other and with numeric columns."""

import numpy as np

_ASSOCIATION_ROWS = 4096  # enough to detect any association that a fit could use
_N_PROJECTIONS = 8
# Significance thresholds, as multiples of the mean squared correlation under independence.
_CATEGORICAL_SIGNIFICANCE = 3.0
_NUMERIC_SIGNIFICANCE = 5.0  # higher, because this statistic averages fewer correlations


def compute_associations(
    numbers: np.ndarray, codes: np.ndarray, level_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the fraction of each column's variance that another column explains.

    Each categorical column is replaced by a few random projections of its levels, whose mean
    squared correlation estimates Cramer's V^2. The cost therefore depends on the number of
    columns and not on the number of levels. An association that is not significant is 0.

    Parameters
    ----------
    numbers : ndarray of shape (n_rows, n_numeric)
        Numeric columns, with rows in random order. NaN is a missing value.
    codes : ndarray of shape (n_rows, n_categorical)
        Level codes of the same rows. A negative code is a missing value.
    level_counts : ndarray of shape (n_categorical,)
        Number of levels of each categorical column.

    Returns
    -------
    categorical : ndarray of shape (n_categorical, n_categorical)
        Association of each pair of categorical columns.
    numeric : ndarray of shape (n_categorical,)
        Strongest association of each categorical column with any numeric column.
    """
    numbers = _normalize_columns(numbers[:_ASSOCIATION_ROWS])
    codes = codes[:_ASSOCIATION_ROWS]
    n_rows, n_categorical = codes.shape
    rng = np.random.default_rng(0)
    projections = np.empty((n_rows, n_categorical, _N_PROJECTIONS))
    for column, n_levels in enumerate(level_counts):
        level_values = rng.normal(size=(n_levels, _N_PROJECTIONS))
        level_values = np.vstack([level_values, np.full(_N_PROJECTIONS, np.nan)])
        projections[:, column] = level_values[codes[:, column]]
    projections = _normalize_columns(projections.reshape(n_rows, -1))
    dof = np.maximum(level_counts - 1, 1)
    shape = (n_categorical, _N_PROJECTIONS)

    categorical = ((projections.T @ projections) ** 2).reshape(*shape, *shape).mean(axis=(1, 3))
    significant = categorical > _CATEGORICAL_SIGNIFICANCE / n_rows
    categorical = np.where(significant, categorical - 1 / n_rows, 0) * np.maximum.outer(dof, dof)
    np.fill_diagonal(categorical, 0)

    numeric = ((projections.T @ numbers) ** 2).reshape(*shape, numbers.shape[1]).mean(axis=1)
    numeric = numeric.max(axis=1, initial=0)
    significant = numeric > _NUMERIC_SIGNIFICANCE / n_rows
    return categorical, np.where(significant, numeric - 1 / n_rows, 0) * dof


def _normalize_columns(columns: np.ndarray) -> np.ndarray:
    """Center each column and scale it to unit norm. Missing values become 0."""
    observed = ~np.isnan(columns)
    columns = np.where(observed, columns, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        columns = (columns - columns.sum(axis=0) / np.maximum(observed.sum(axis=0), 1)) * observed
        norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
        return np.nan_to_num(columns / np.where(norms > 0, norms, 1))
