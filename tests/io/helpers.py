from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from gpu_anomaly.io.formats import open_source
from gpu_anomaly.io.source import SourceBatch
from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector


def make_error_factory(source, batch):
    return lambda offset, column, problem: source.make_row_error(
        batch.positions[offset], column, problem
    )


def parse_table(path, **options):
    """Return a table's names, cells and notes, and the values of its mostly numeric columns."""
    source, numbers = open_source(path, **options), {}
    if batches := list(source.iter_batches()):
        cells = pa.concat_batches([batch.cells for batch in batches])
        all_rows = SourceBatch(cells, np.concatenate([batch.positions for batch in batches]), 1)
        notations = NumberFormatDetector(cells, make_error := make_error_factory(source, all_rows))
    truncated_lines = [int(batch.positions[-1]) for batch in batches if batch.is_truncated]
    for name in source.names if batches else ():
        values, invalid_indices = notations.parse(name)
        if np.isfinite(values).sum() > len(invalid_indices):
            if set(all_rows.positions[invalid_indices]) - set(truncated_lines):
                raise make_error(
                    invalid_indices[0],
                    name,
                    notations.infer_format(name).describe_parse_error(
                        cells[name][invalid_indices[0]]
                    ),
                )
            numbers[name] = np.where(np.isinf(values), np.nan, values)
    return SimpleNamespace(
        source=source,
        names=source.names,
        numbers=numbers,
        truncated_lines=truncated_lines,
        cells=pa.Table.from_batches([batch.cells for batch in batches], source.schema).to_pydict(),
        positions=[int(position) for batch in batches for position in batch.positions],
        notes=" ".join(source.notes),
    )


def parse_content(content, name="in.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_table(name, **options)
