"""Gaussian density estimation.

Scores are computed in log space, because the density underflows float64 at a few hundred columns.
Moments are centered, accumulated in float64 and mergeable, so `fit`, `partial_fit` and Dask agree.
Columns are standardized before the covariance is factorized. `explain` returns
(P delta)_i^2 / P_ii, where P is the precision matrix and delta = x - mean.
"""
