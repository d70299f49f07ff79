"""Imputation of missing values (NaN). The method depends on what the rows are for.

Training rows: `imputer.Imputer`, built on `regression.DonorRegression`
    A copied value breaks the relations between columns, and a conditional mean shrinks the
    column's variance. So a missing value takes the value of a similar row, adjusted by a regression
    on the difference between the two rows. This keeps totals exact, and preserves the variance and
    the clusters of each column.
Rows to score: `features.impute_features`, which calls `MatrixScorer.impute`
    A Gaussian or a mixture takes conditional means, with the kernel of `ImputationSpec`. A scorer
    that stores training rows copies from the nearest, with `donors.DonorImputer`.
Residuals of a log: `regression.impute_conditional_means`
    It takes precision matrices, whereas the kernel needs their triangular factors.

Outside the fused kernels and the low-rank `WideGaussianScorer`, conditional means are solved by
`solve_conditional_means`, in `kernels.array_api.mixtures`.
"""
