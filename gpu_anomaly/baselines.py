"""The baseline methods of the VorNSA paper. This API is provisional, and only for comparison."""

from gpu_anomaly.detectors.baselines import BIORVNSA, RNSA, VDetector

__all__ = ["BIORVNSA", "RNSA", "VDetector"]
