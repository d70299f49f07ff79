"""Parse a label column. Encodings other than 0/1 and true/false are never inferred."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.io.source import RowPositionFormatter, SourceBatch
from gpu_anomaly.preprocessing.number_parsing import MISSING_TOKENS
from gpu_anomaly.utils.formatting import format_list
from gpu_anomaly.utils.warnings import warn

# Bounds the normal labels recorded, in case the column contains identifiers.
_MAX_SEEN_LABELS = 1000


def _normalize_label(text: str) -> str | float:
    """Normalize a label, so that 1, '1', 1.0 and TRUE compare equal, as do Fraud and FRAUD."""
    text = text.strip().strip("'\"").casefold()
    try:
        return float({"true": "1", "false": "0"}.get(text, text).replace(",", "."))
    except ValueError:
        return text


class LabelReader:
    """Converts a label column to a boolean anomaly mask.

    A blank label takes the value `blank_label`. If that is None, a blank is an error, unless
    `anomaly_labels` is given and no other label marks the normal rows.
    """

    def __init__(
        self,
        position_formatter: RowPositionFormatter,
        column: str,
        anomaly_labels: Sequence[str],
        blank_label: bool | None = None,
    ) -> None:
        self.blank_label = blank_label
        self.position_formatter = position_formatter
        self.column_name = column
        self.anomaly_labels = anomaly_labels
        self.normalized_anomaly_labels = set(map(_normalize_label, anomaly_labels)) or {1}
        self.seen_labels: dict[str | float, str] = {}
        self.first_blank_position: int | None = None

    def read_labels(self, batch: SourceBatch) -> np.ndarray:
        """Return a boolean array of shape (n_rows,) that is True for the anomalous rows."""
        cells = batch.cells.column(self.column_name).cast(pa.string()).fill_null("")
        encoded = pc.dictionary_encode(cells)
        codes = encoded.indices.to_numpy()
        flags = []
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            normalized = _normalize_label(text)
            flags.append(normalized in self.normalized_anomaly_labels)
            if normalized == "" or (text.strip() in MISSING_TOKENS and normalized != normalized):
                flags[-1] = bool(self.blank_label)
                self.first_blank_position = (
                    self.first_blank_position or batch.positions[np.argmax(codes == code)]
                )
            elif not self.anomaly_labels and normalized not in (0, 1):
                problem = f"the label {text!r} is not 0 or 1. Pass --anomaly-label."
                position = batch.positions[np.argmax(codes == code)]
                raise self.position_formatter(position, self.column_name, problem)
            elif len(self.seen_labels) < _MAX_SEEN_LABELS or flags[-1]:
                self.seen_labels[normalized] = text
        self._check_blank_labels()
        return np.array(flags, bool)[codes]

    def _check_blank_labels(self) -> None:
        if self.blank_label is not None or not self.first_blank_position:
            return
        if not self.anomaly_labels or self.seen_labels.keys() - self.normalized_anomaly_labels:
            raise self.position_formatter(
                self.first_blank_position, self.column_name, "the label is missing."
            )

    def merge_state(
        self, seen_labels: dict[str | float, str], first_blank_position: int | None
    ) -> None:
        """Merge the state of another reader, which read later rows."""
        self.seen_labels |= seen_labels
        self.first_blank_position = self.first_blank_position or first_blank_position
        self._check_blank_labels()

    def check_anomaly_labels(self) -> None:
        """Report anomaly labels that never occurred in a column with several other labels.

        This indicates a typo. It is a ValueError if none occurred, and a warning otherwise.
        """
        absent_labels = [
            label
            for label in self.anomaly_labels
            if _normalize_label(label) not in self.seen_labels
        ]
        if not absent_labels or len(self.seen_labels.keys() - self.normalized_anomaly_labels) < 2:
            return
        problem = (
            f"No row of {self.position_formatter.path} has the label "
            f"{format_list(list(map(repr, absent_labels)))}. "
            f"Column {self.column_name!r} contains "
            f"{format_list(list(self.seen_labels.values()), 10)}."
        )
        if len(absent_labels) == len(self.anomaly_labels):
            raise ValueError(problem)
        warn(problem)
