"""Impute missing values by linear regression on the observed values of a row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpu_anomaly.algorithms.gaussian.scorer import GaussianScorer
from gpu_anomaly.kernels.array_api.mixtures import (
    gather_rows,
    impute_by_pattern,
    solve_conditional_means,
)
from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.kernels.specs import DIAGONAL_JITTER_FACTOR, IMPUTATION_CLIP
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from gpu_anomaly.stats.covariance import compute_min_sample_size, compute_precision_cholesky
from gpu_anomaly.stats.segments import RowSegments
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array

_NUMERIC_RIDGE = 1e-12  # minimum variance of the scaled numeric features in any direction
_INDICATOR_RIDGE = 1e-4  # one-hot indicators sum to 1, so their covariance is singular
_EM_TOLERANCE = 0.025  # on the decrease of half the log-determinant of the covariance
_EM_MAX_ITER = 60  # enough to recover an exact total when two thirds of the rows miss a term
_EM_MAX_OPERATIONS = 2e9  # multiplications over all iterations; two iterations always run


def impute_conditional_means(
    points: Array, means: np.ndarray, precisions: np.ndarray, offsets: np.ndarray
) -> Array:
    """Impute each NaN by its conditional mean, under the Gaussian that minimizes the row's score.

    Parameters
    ----------
    points : float64 array of shape (n_rows, d)
        The rows to impute, on any device.
    means : ndarray of shape (k, d)
    precisions : ndarray of shape (k, d, d)
    offsets : ndarray of shape (k,)
        Gaussian i scores a row as offsets[i] plus half its squared Mahalanobis distance.

    Returns
    -------
    array of shape (n_rows, d)
        An imputed copy of `points`, on the same device.
    """
    device = get_device(points)
    xp = device.xp
    k, d = means.shape
    missing = xp.isnan(points)
    observed = xp.where(missing, 0.0, clamp(points, -IMPUTATION_CLIP, IMPUTATION_CLIP))
    jittered = precisions * np.where(np.eye(d), DIAGONAL_JITTER_FACTOR, 1)
    flat_precisions = device.put(jittered.reshape(k, -1).T)
    means, precisions, offsets = map(device.put, (means, precisions, offsets))

    def solve_missing(row_indices: Array, missing_columns: Array) -> Array:
        deviations = gather_rows(observed, row_indices) - means[:, None, :]
        gradients = deviations @ precisions
        scores = xp.sum(deviations * gradients, axis=2).T / 2 + offsets
        shape = (row_indices.shape[0], k, missing_columns.shape[1])
        columns = xp.broadcast_to(missing_columns[:, None, :], shape)
        gradients = xp.take_along_axis(xp.permute_dims(gradients, (1, 0, 2)), columns, axis=2)
        cell_indices = missing_columns[:, :, None] * d + missing_columns[:, None, :]
        submatrices = xp.permute_dims(gather_rows(flat_precisions, cell_indices), (0, 3, 1, 2))
        return solve_conditional_means(scores, gradients, submatrices)

    imputed = impute_by_pattern(observed, missing, solve_missing, k, 3 * k * d)
    return xp.where(missing, imputed, points)


@dataclass(frozen=True)
class DonorRegression:
    """Predicts a row's missing values from its difference to a similar complete row.

    Attributes
    ----------
    ordinal : OrdinalMatrix
        Encoding of the rows.
    gaussian : GaussianScorer
        Zero-mean Gaussian model of the feature differences between similar rows.
    """

    ordinal: OrdinalMatrix
    gaussian: GaussianScorer

    @classmethod
    def fit(
        cls, rows: np.ndarray, ordinal: OrdinalMatrix, scale: np.ndarray, clusters: RowSegments
    ) -> Self:
        """Fit the pooled within-cluster covariance of complete host rows."""
        points = ordinal.expand_codes(rows) / scale
        offsets = points - clusters.compute_means(points)[clusters.labels]
        n_features = len(scale)
        dof = len(rows) - np.count_nonzero(clusters.sizes)
        covariance = offsets.T @ offsets / max(dof, 1)
        # With few rows a correlation may be spurious, so shrink towards the diagonal.
        shrinkage = max(1 - dof / compute_min_sample_size(n_features), 0)
        ridge = np.where(ordinal.layout.category_indices < 0, _NUMERIC_RIDGE, _INDICATOR_RIDGE)
        diagonal = np.diag(shrinkage * np.diagonal(covariance) + ridge)
        whitening = compute_precision_cholesky((1 - shrinkage) * covariance + diagonal)
        gaussian = GaussianScorer(
            shift=np.zeros(n_features),
            scale=scale,
            constant=np.zeros(n_features, bool),
            whitening=whitening,
            offset=-np.log(np.diagonal(whitening)).sum(),
            count=len(rows),
            shrinkage=shrinkage,
        )
        return cls(ordinal, gaussian)

    def impute(self, rows: Array, donors: Array) -> Array:
        """Impute `rows` from one complete donor each.

        Both arrays and the result are float64, of shape (n_rows, n_inputs), and on one device.
        """
        xp = get_device(rows).xp
        n_numeric = self.ordinal.n_numeric
        numbers = rows[:, :n_numeric]
        missing_codes = xp.isnan(rows[:, n_numeric:])
        donor_features = self.ordinal.expand_codes(donors)
        codes = xp.where(missing_codes, donors[:, n_numeric:], rows[:, n_numeric:])
        imputed = self._impute_numbers(numbers, codes, donor_features)
        if not xp.any(missing_codes):
            return imputed
        for category, span in enumerate(self.ordinal.layout.indicator_slices):
            if xp.any(missing := missing_codes[:, category]):
                recoded = imputed[missing]
                levels = self._predict_levels(recoded, donor_features[missing], span)
                recoded[:, n_numeric + category] = levels
                imputed[missing] = recoded
        return self._impute_numbers(numbers, imputed[:, n_numeric:], donor_features)

    def _impute_numbers(self, numbers: Array, codes: Array, donor_features: Array) -> Array:
        device = get_device(numbers)
        xp = device.xp
        features = self.ordinal.expand_codes(xp.concat([numbers, codes], axis=1))
        estimates = donor_features + self.gaussian.impute(features - donor_features)[0]
        estimates = xp.take(estimates, device.put(self.ordinal.layout.numeric_indices), axis=1)
        return xp.concat([xp.where(xp.isnan(numbers), estimates, numbers), codes], axis=1)

    def _predict_levels(self, rows: Array, donor_features: Array, span: slice) -> Array:
        """Return each row's most likely level of the category whose indicators are at `span`.

        That is the donor's level, unless a relation with other columns requires another.
        """
        device = get_device(rows)
        xp = device.xp
        whitening = self.gaussian.whitening / self.gaussian.scale
        precision = whitening.T @ whitening[:, span]
        features = self.ordinal.expand_codes(rows)
        features[:, span] = 0.0
        cross_terms = (features - donor_features) @ device.put(precision)
        costs = 2 * cross_terms + device.put(np.diagonal(precision[span]))
        return xp.astype(xp.argmin(costs, axis=1), xp.float64)


def impute_by_stochastic_em(
    rows: np.ndarray,
    ordinal: OrdinalMatrix,
    scale: np.ndarray,
    clusters: RowSegments,
    rng: np.random.Generator,
) -> tuple[np.ndarray, DonorRegression]:
    """Alternate between imputing and refitting until the covariance determinant stops decreasing.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_inputs)
        Ordinal-encoded rows, with NaN for missing values.
    ordinal : OrdinalMatrix
        Encoding of `rows`.
    scale : ndarray of shape (n_features,)
        Scale of each expanded feature.
    clusters : RowSegments
        Clusters of similar rows, within which donors are drawn.
    rng : numpy.random.Generator
        Source of the donors.

    Returns
    -------
    imputed : ndarray of shape (n_rows, n_inputs)
    regression : DonorRegression
    """
    missing = np.isnan(rows)
    imputed = _impute_from_random_donors(rows, clusters, rng)
    complete = ~missing.any(axis=1)
    complete_clusters = RowSegments(clusters.labels[complete], clusters.count)
    if complete.sum() - np.count_nonzero(complete_clusters.sizes) >= compute_min_sample_size(
        len(scale)
    ):
        # Initializing from the complete rows saves many iterations. An imputed row inherits its
        # donor's violation of a relation, so the first donors are complete rows too.
        regression = DonorRegression.fit(rows[complete], ordinal, scale, complete_clusters)
        donors = rows[_draw_donors(complete, clusters, rng)]
        imputed[~complete] = regression.impute(rows[~complete], donors)
    else:
        regression = DonorRegression.fit(imputed, ordinal, scale, clusters)
    if complete.all():
        return imputed, regression
    missing_counts = missing.sum(axis=1, dtype=float)
    operations_per_iteration = len(rows) * len(scale) ** 2 + np.sum(missing_counts**3)
    previous_offset = np.inf
    for _ in range(int(np.clip(_EM_MAX_OPERATIONS / operations_per_iteration, 2, _EM_MAX_ITER))):
        donor_indices = clusters.draw_derangement(rng)[~complete]
        imputed[~complete] = regression.impute(rows[~complete], imputed[donor_indices])
        regression = DonorRegression.fit(imputed, ordinal, scale, clusters)
        if previous_offset - regression.gaussian.offset < _EM_TOLERANCE:
            break
        previous_offset = regression.gaussian.offset
    return imputed, regression


def _impute_from_random_donors(
    rows: np.ndarray, clusters: RowSegments, rng: np.random.Generator
) -> np.ndarray:
    """Replace each NaN with an observed value of its column, from the same cluster if possible."""
    imputed = rows.copy()
    for column in np.flatnonzero(np.isnan(rows).any(axis=0)):
        observed = ~np.isnan(rows[:, column])
        if observed.any():
            imputed[~observed, column] = rows[_draw_donors(observed, clusters, rng), column]
        else:
            imputed[:, column] = 0
    return imputed


def _draw_donors(
    eligible: np.ndarray, clusters: RowSegments, rng: np.random.Generator
) -> np.ndarray:
    """Draw an `eligible` row index for each ineligible row, from the same cluster if possible."""
    donors = RowSegments(clusters.labels[eligible], clusters.count)
    labels = clusters.labels[~eligible]
    sizes = donors.sizes[labels]
    starts = np.where(sizes > 0, donors.starts[labels], 0)
    offsets = rng.integers(np.where(sizes > 0, sizes, len(donors.labels)))
    return np.flatnonzero(eligible)[donors.order[starts + offsets]]
