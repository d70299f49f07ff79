"""Detection algorithms: each has a fit function, and the frozen scorer that it returns.

An algorithm is one module or package here, whose scorer subclasses `base.MatrixScorer`. Importing
one must stay quick, so Numba and SciPy are imported where they are used.
"""
