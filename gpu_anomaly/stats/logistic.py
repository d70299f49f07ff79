"""L2-regularized logistic regression by Newton's method, with leave-one-out predictions."""

from typing import NamedTuple

import numpy as np

_NEWTON_MAX_ITER = 50
_MAX_STEP_HALVINGS = 20
_NEWTON_TOLERANCE = 1e-4  # on the squared Newton decrement, twice the predicted loss reduction
_INTERCEPT_RIDGE = 1e-6  # only keeps the Hessian invertible
_CURVATURE_RTOL = 1e-7  # the Hessian omits rows below this fraction of the largest curvature


class LogisticFit(NamedTuple):
    """A fitted logistic regression."""

    coefficients: np.ndarray
    intercept: float
    loo_log_odds: np.ndarray
    """Leave-one-out log odds of each row, approximated by one Newton step from the full fit."""


def fit_logistic(features: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> LogisticFit:
    """Minimize the weighted log loss plus half the sum of the squared coefficients.

    Parameters
    ----------
    features : ndarray of shape (n_rows, n_features)
        Design matrix, without an intercept column.
    positive : ndarray of shape (n_rows,), dtype bool
        True for the rows of the positive class.
    weights : ndarray of shape (n_rows,)
        Sample weights.

    Returns
    -------
    LogisticFit
    """
    design = np.column_stack([features, np.ones(len(features))])
    ridge = np.append(np.ones(features.shape[1]), _INTERCEPT_RIDGE)
    signs = np.where(positive, -1.0, 1.0)

    def compute_loss(coefficients: np.ndarray) -> float:
        log_loss = weights @ np.logaddexp(0, signs * (design @ coefficients))
        return float(log_loss + ridge @ coefficients**2 / 2)

    coefficients = np.zeros(design.shape[1])
    for _ in range(_NEWTON_MAX_ITER):
        log_odds = design @ coefficients
        probabilities = (1 + np.tanh(log_odds / 2)) / 2
        residuals = weights * (probabilities - positive)
        curvatures = weights * probabilities * (1 - probabilities)
        active = curvatures > _CURVATURE_RTOL * curvatures.max()
        weighted_design = design[active] * np.sqrt(curvatures[active, None])
        hessian = weighted_design.T @ weighted_design + np.diag(ridge)
        gradient = residuals @ design + ridge * coefficients
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < _NEWTON_TOLERANCE:
            break
        current_loss = compute_loss(coefficients)
        for _ in range(_MAX_STEP_HALVINGS):
            if compute_loss(coefficients - step) < current_loss:
                break
            step /= 2
        coefficients = coefficients - step
    leverages = np.einsum("ij,ij->i", design @ np.linalg.inv(hessian), design)
    corrections = residuals * leverages / np.maximum(1 - curvatures * leverages, _INTERCEPT_RIDGE)
    return LogisticFit(
        coefficients[:-1], float(coefficients[-1]), design @ coefficients + corrections
    )
