"""Thresholds, p-values, drift and evaluation metrics."""
