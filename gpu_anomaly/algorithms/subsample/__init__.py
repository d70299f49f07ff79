"""Ranking of the rows of one unlabelled table, in which anomalies may be frequent and clustered.

A row scores high if it is far from the nearest of a few random rows (Sugiyama and Borgwardt, 2013)
and has a low density under models of the most typical rows. The subsamples are so small that they
rarely contain an anomaly that would mask the row. These statistics miss a single deviating value
among many columns, so a row also scores high if one value has a large residual given the others.

For distances, a number is transformed to the asinh of its offset from the median, in units of a
winsorized root mean square. An indicator has the weight sqrt(-2 log frequency). Subsamples that
contain the row itself are skipped. Categorical columns, and numeric columns that are mostly at
their median, are predictors for the residuals but have no residual score.

Each statistic is converted to a surprisal under a fitted Weibull tail. A residual's surprisal is
reduced by a constant penalty and by the log of the number of scored columns. `explain` uses the
distance or the residuals, whichever has the larger surprisal. The mixture gives expected values.
"""
