"""Gaussian mixture model.

1. k-means clusters a standardized sample. It is initialized with random rows, since k-means++
   favors anomalies. Each row is then reassigned to its most likely component, and the resulting
   mixture defines the assignment of all rows.
2. Every row is added to the moments of its most likely component. Components with very few rows are
   dropped.
3. Each covariance is shrunk toward the pooled covariance, which is itself shrunk halfway toward its
   diagonal: see `CovarianceShrinkage`.
4. For the threshold, each fold of the sample is scored by the mixture of the other rows. With few
   rows per component, the clustering is also repeated for each fold. With many columns, holding out
   a second fold estimates the upward bias from the smaller training set, which is subtracted.

Independent rows give the same model in any order, provided that they all fit in the sample.
Category indicators are not standardized, and `compute_level_covariance` makes their contribution to
the score approximate a negative log probability.
"""
