"""Imputation of a batch's features by the fitted scorer that is about to score them."""

import numpy as np

from gpu_anomaly.algorithms.base import MatrixScorer
from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.preprocessing.encoded import FeatureLayout
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array


def impute_features(
    scorer: MatrixScorer, features: Array, layout: FeatureLayout
) -> tuple[Array, Array | float]:
    """Return the imputed `features`, and the missing-value cost to add to each row's score."""
    device = get_device(features)
    xp = device.xp
    if not xp.any(xp.isnan(features)):
        return features, 0.0
    imputed, cell_costs = scorer.impute(xp.astype(features, xp.float64, copy=False))
    row_costs = xp.sum(cell_costs * device.put(~layout.prescaled_mask, np.float64), axis=1)
    max_value = float(xp.finfo(features.dtype).max)
    imputed = xp.where(xp.isnan(imputed), xp.zeros_like(imputed), imputed)
    imputed = clamp(imputed, -max_value, max_value)
    return xp.astype(imputed, features.dtype), xp.astype(row_costs, features.dtype)
