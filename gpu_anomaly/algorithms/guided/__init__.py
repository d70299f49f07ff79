"""Semi-supervised correction of any scorer, from confirmed anomalies and reviewed false alarms.

A *case* is a row that is labelled as an anomaly, and a *cleared* row is one that is labelled as
normal. A row is flagged if it is similar to the cases or if the wrapped scorer flags it, unless
it is close to a cleared row.

Rows are compared as points: the asinh of each column's scaled offset from its median. A row's
deviation score is the asinh of its unguided score, scaled so that the median of the normal rows
is 0 and their 90th percentile is 1. A logistic regression (`fit_case_similarity`) separates the
cases from the normal rows. Its inputs are the deviation score, the point, and RBF kernels that are
centered on some normal rows and cases. Its regularization weakens as the number of cases grows.

Scores are suppressed within a radius of each false alarm. The radius is minimal for an isolated
false alarm, covers a cluster of them, and is at most half the distance to the nearest case.

Cleared rows are mostly former alerts, so treating them as a random sample would raise the
threshold. They enter the calibration sample only to the extent that the upper tail is missing
from the unreviewed rows.
"""
