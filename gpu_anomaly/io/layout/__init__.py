"""Table detection in human-readable exports: delimited text and workbooks.

`find_table` is the only entry point. Its sources exclude titles, units, totals and footers.
"""

import re

from gpu_anomaly.io.byte_streams import InputFile
from gpu_anomaly.io.source import TableSource

__all__ = ["find_table"]


def find_table(
    file: InputFile,
    *,
    is_workbook: bool,
    header: bool | None = None,
    skip_lines: str | None = None,
    sheet: str | None = None,
) -> TableSource:
    """Return a source for the data rows of `file`. See `read_table` for the options."""
    skipped_ranges = _parse_line_ranges(skip_lines)
    if is_workbook:
        from gpu_anomaly.io.layout.workbook import SheetSource

        return SheetSource(file, header, skipped_ranges, sheet)
    from gpu_anomaly.io.layout.text import DelimitedTextSource

    return DelimitedTextSource(file, header, skipped_ranges)


def _parse_line_ranges(option: str | None) -> list[range]:
    ranges = []
    for item in option.split(",") if option else ():
        match = re.fullmatch(r"\s*([1-9][0-9]*)(?:-([0-9]+))?\s*", item)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"--skip-lines expects line numbers such as 1-3,502, got {option!r}.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges
