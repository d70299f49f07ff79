"""File input and output: read tables as datasets, and write scored rows and incidents."""

from gpu_anomaly.io.datasets import FileTable, read_table
from gpu_anomaly.io.output_paths import check_destinations, check_output_suffix
from gpu_anomaly.io.scoring import score_table
from gpu_anomaly.io.watching import watch_lines, write_incidents
from gpu_anomaly.persistence.model_file import read_model_file as read_model

__all__ = [
    "FileTable",
    "check_destinations",
    "check_output_suffix",
    "read_model",
    "read_table",
    "score_table",
    "watch_lines",
    "write_incidents",
]
