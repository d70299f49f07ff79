"""Reader for one sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from itertools import islice

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from gpu_anomaly.io.byte_streams import InputFile
from gpu_anomaly.io.layout.detection import (
    RowProfile,
    TextRecord,
    detect_table_layout,
    sample_leading_rows,
)
from gpu_anomaly.io.layout.grid import GridSource
from gpu_anomaly.io.source import SourceBatch, compute_batch_size
from gpu_anomaly.utils.formatting import format_list


class SheetSource(GridSource):
    """A workbook sheet. The default is the first visible sheet that has a numeric column."""

    unit = "row"

    def __init__(
        self,
        file: InputFile,
        header: bool | None,
        skipped_ranges: Sequence[range],
        sheet: str | None,
    ) -> None:
        self.skipped_ranges = skipped_ranges
        candidates = []
        try:
            workbook = _open_workbook(file)
            names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
            ]
            names_by_option = {str(i): n for i, n in enumerate(names, 1)} | {
                n: n for n in workbook.sheet_names
            }
            if sheet is not None and sheet not in names_by_option:
                raise ValueError(
                    f"{file.path} has no sheet {sheet!r}. Its sheets are {format_list(names)}."
                )
            for name in names if sheet is None else [names_by_option[sheet]]:
                worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                if rows := sample_leading_rows(self._iter_records(worksheet)):
                    candidates.append((worksheet, RowProfile(rows)))
                    if candidates[-1][1].numeric_columns:
                        break
        except CalamineError as error:
            raise ValueError(f"{file.path} cannot be read as a workbook: {error}") from None
        if not candidates:
            raise ValueError(f"{file.path} is empty: it has no cells.")
        self.sheet, profile = max(candidates, key=lambda entry: bool(entry[1].numeric_columns))
        self.sheet_name = self.sheet.name
        self.candidate_sheets = names if sheet is None else []
        super().__init__(file, detect_table_layout(profile, header), skipped_ranges)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "sheet"}

    @cached_property
    def sheet(self) -> CalamineSheet:
        """The parsed sheet. It is not pickled, so a worker reads it again."""
        return _open_workbook(self.file).get_sheet_by_name(self.sheet_name, load_merged_cells=False)

    def get_format_notes(self) -> list[str]:
        note = f"Read the sheet {self.sheet_name!r}, of {format_list(self.candidate_sheets)}."
        return [f"{note} --sheet selects another."] if self.candidate_sheets[1:] else []

    def _iter_records(self, sheet: CalamineSheet) -> Iterator[TextRecord]:
        for line, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
            if not any(line in line_range for line_range in self.skipped_ranges):
                yield TextRecord(line, line, list(map(_format_sheet_cell, row)))

    def iter_raw_batches(self) -> Iterator[SourceBatch]:
        last_preamble_line = self.layout.preamble[-1].last_line if self.layout.preamble else 0
        records = (
            record for record in self._iter_records(self.sheet) if record.line > last_preamble_line
        )
        while rows := list(islice(records, compute_batch_size(self.profile.width))):
            yield self.build_batch(rows, rows[-1].line / (self.sheet.total_height + 1))


def _open_workbook(file: InputFile) -> CalamineWorkbook:
    with file.get_local_path().open("rb") as stream:
        return CalamineWorkbook.from_filelike(stream)


def _format_sheet_cell(value: object) -> str:
    """Format a cell as a text file would store it. Durations are converted to seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        has_three_decimals = text[-4:-3] == "."  # 1.278 could be parsed as 1278.
        return f"{text}0" if has_three_decimals else text
    return str(value)
