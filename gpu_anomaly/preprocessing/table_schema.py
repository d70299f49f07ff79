"""The fitted schema of a table, and the plan that users read.

A row's encoding depends only on the schema and that row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import accumulate
from operator import add
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.preprocessing.column_matching import match_columns, match_listed_columns
from gpu_anomaly.preprocessing.columns import (
    CategoricalColumn,
    ColumnSpec,
    ConstantColumn,
    DatetimeColumn,
    GroupColumn,
    KeyColumn,
    NumericColumn,
    ScalarColumn,
    SkippedColumn,
    VectorColumn,
)
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch, FeatureLayout
from gpu_anomaly.preprocessing.encoders import (
    CategoricalEncoder,
    EncodedBlock,
    GroupEncoder,
    KeyEncoder,
    NumericEncoder,
)
from gpu_anomaly.preprocessing.frames import (
    ArrowBatch,
    RawBatch,
    TableHeader,
    get_header,
)
from gpu_anomaly.preprocessing.inputs import InputTable
from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector
from gpu_anomaly.preprocessing.schema import Schema
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.formatting import escape_unprintable, format_list
from gpu_anomaly.utils.frozen import TRANSIENT
from gpu_anomaly.utils.typing import Array, LabelsLike, TableLike

IndexedBlock = tuple[list[int], EncodedBlock]
"""The indices of some used columns, and their encoded block."""

type _IndexedEncoder = tuple[list[int], NumericEncoder | CategoricalEncoder]
"""The indices of some used columns, and their encoder."""

_MAX_CACHED_HEADER_MATCHES = 16


class PlanEntry(NamedTuple):
    role: str
    why: str


class ColumnPlan(Mapping[str, PlanEntry]):
    """A read-only mapping from each column name to its `role` and the reason for it, `why`.

    The roles are "number", "category", "key", "time", "group" and "skipped".

    Parameters
    ----------
    columns : sequence of ColumnSpec
        The fitted columns, including the skipped ones.
    missing : sequence of str, default=()
        The values that the user declared as missing.
    """

    def __init__(self, columns: Sequence[ColumnSpec], missing: Sequence[str] = ()) -> None:
        self._missing = missing
        self._used_names = [column.name for column in columns if column.is_used]
        self._plain_categories = {
            column.name
            for column in columns
            if column.role == "category" and not column.is_always_missing
        }
        self._entries = {column.name: PlanEntry(column.role, column.why) for column in columns}

    def __getitem__(self, name: str) -> PlanEntry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        rows = [("column", "role", "why")]
        rows += [(escape_unprintable(name), *entry) for name, entry in self.items()]
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(f"{name:{width}}  {role:8}  {why}".rstrip() for name, role, why in rows)

    def format_summary(self) -> list[str]:
        """Return summary lines that group the columns with equal roles and reasons."""
        used_names = self._used_names
        names_by_entry: dict[tuple[str, str], list[str]] = {}
        for name, (role, why) in self.items():
            displayed_why = "" if name in self._plain_categories else why
            names_by_entry.setdefault((role, displayed_why), []).append(name)
        lines = [f"Using {len(used_names)} column(s): {format_list(used_names, 100)}"]
        skipped_last = sorted(names_by_entry.items(), key=lambda item: item[0][0] == "skipped")
        for (role, why), names in skipped_last:
            if role == "category" and not why:
                lines.append(f"Categories: {format_list(names, 100)}")
            elif why:
                lines.append(f"{'Skipped ' * (role == 'skipped')}{format_list(names, 100)}: {why}")
        if self._missing:
            lines.append(f"Missing-value codes: {format_list(self._missing)}")
        return lines


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSchema(Schema):
    """The role and encoding of each column of a table.

    A column index refers to `used_columns` unless stated otherwise.
    """

    MAX_PARTITION_CELLS: ClassVar[float] = 2**24
    """The rows times columns of a partition during scoring, which seldom copies numeric columns."""

    columns: tuple[ColumnSpec, ...]
    """Every column of the training table. The used ones are in the order of their features."""
    has_names: bool = True
    """False if the training table had no column names. Columns are then matched by position."""
    missing: tuple[str, ...] = ()
    label: str | None = None
    anomaly_label: tuple[str, ...] = ()
    n_rows: int = 0
    """The number of normal rows in the training table."""
    ambiguous_columns: tuple[str, ...] = field(default=(), metadata=TRANSIENT)
    """The columns of a file in which "." was assumed, without evidence, to be the decimal mark."""

    def check_consistency(self) -> None:
        for column in self.columns:
            if not isinstance(column, ColumnSpec):
                raise ValueError(
                    f"columns must hold ColumnSpec objects, got {type(column).__name__}"
                )
        if not self.used_columns:
            raise ValueError(
                f"columns must include a used column, got {len(self.columns)} unused column(s)"
            )

    @cached_property
    def used_columns(self) -> list[ColumnSpec]:
        """The columns that the model reads."""
        return [column for column in self.columns if column.is_used]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.used_columns)

    @property
    def n_columns(self) -> int:
        return len(self.used_columns)

    @property
    def plan(self) -> ColumnPlan:
        return ColumnPlan(self.columns, self.missing)

    def get_columns_of_type[C: ColumnSpec](self, column_type: type[C]) -> dict[int, C]:
        """Return the used columns that are instances of `column_type`, by column index."""
        return {
            index: column
            for index, column in enumerate(self.used_columns)
            if isinstance(column, column_type)
        }

    @cached_property
    def group_columns(self) -> list[GroupColumn]:
        """The columns that identify a row's group."""
        return list(self.get_columns_of_type(GroupColumn).values())

    @cached_property
    def scored_indices(self) -> list[int]:
        """The indices of the columns that are scored: the numeric and categorical ones."""
        return [
            i for i, column in enumerate(self.used_columns) if column.role in ("number", "category")
        ]

    @cached_property
    def n_counted_columns(self) -> int:
        """The number of columns whose missing values add to a row's missing count."""
        n_always_missing = sum(
            column.is_always_missing
            for column in self.get_columns_of_type(CategoricalColumn).values()
        )
        n_datetime_columns = len({index for index, _ in self._calendar_features})
        return len(self.scored_indices) - n_always_missing + n_datetime_columns

    @cached_property
    def coded_columns(self) -> list[tuple[int, CategoricalColumn]]:
        """For each column of `EncodedBatch.codes`, its source column's index and its levels."""
        columns = self.get_columns_of_type(CategoricalColumn).items()
        return [(i, column) for i, column in columns if column.n_features] + self._calendar_features

    @cached_property
    def _calendar_features(self) -> list[tuple[int, CategoricalColumn]]:
        columns = self.get_columns_of_type(DatetimeColumn).items()
        return [
            (index, feature) for index, column in columns for feature in column.calendar_features
        ]

    @cached_property
    def key_indices(self) -> list[int]:
        """For each column of `EncodedBatch.keys`, its source column's index."""
        return [
            index
            for index, column in enumerate(self.used_columns)
            if isinstance(column, KeyColumn | DatetimeColumn)
            or (isinstance(column, CategoricalColumn) and column.hashed)
        ]

    @cached_property
    def input_slices(self) -> list[slice]:
        """For each used column, its slice of a batch's concatenated `numbers`, `codes` and `keys`.

        A column that has both codes and a key gets the slice of its codes.
        """
        widths = [
            0 if isinstance(column, CategoricalColumn) else column.n_features
            for column in self.used_columns
        ]
        starts = list(accumulate(widths, initial=0))
        slices = list(map(slice, starts, starts[1:]))
        for input_index, column_index in enumerate(self.key_indices, self.layout.n_inputs):
            slices[column_index] = slice(input_index, input_index + 1)
        coded_indices = [column_index for column_index, _ in self.coded_columns]
        for column_index in set(coded_indices):
            start = len(self.layout.numeric_indices) + coded_indices.index(column_index)
            slices[column_index] = slice(start, start + coded_indices.count(column_index))
        return slices

    @cached_property
    def _feature_sources(self) -> list[ColumnSpec]:
        """The source column of each feature.

        If every column is only checked for unseen values, there is one feature that is always 0.
        """
        columns = [*self.used_columns, *(feature for _, feature in self._calendar_features)]
        return [column for column in columns for _ in range(column.n_features)] or [
            SkippedColumn(name="")
        ]

    @cached_property
    def layout(self) -> FeatureLayout:
        """The one-hot encoded features."""
        categorical_columns = [column for _, column in self.coded_columns]
        index_by_column: dict[ColumnSpec, int] = {
            column: index for index, column in enumerate(categorical_columns)
        }
        sources = self._feature_sources
        category_indices = np.array([index_by_column.get(column, -1) for column in sources])
        missing_indicator_mask = np.zeros(len(category_indices), bool)
        missing_indicator_mask[category_indices >= 0] = [
            code == column.missing_code < len(column.levels)
            for column in categorical_columns
            for code in range(column.n_features)
        ]
        prescaled_mask = np.array(
            [isinstance(column, CategoricalColumn | VectorColumn) for column in sources]
        )
        return FeatureLayout(
            category_indices=category_indices,
            prescaled_mask=prescaled_mask,
            missing_indicator_mask=missing_indicator_mask,
        )

    @cached_property
    def features(self) -> ColumnInfo:
        """Describes the one-hot encoded features, each named after its source column."""
        return self.layout.to_column_info(tuple(column.name for column in self._feature_sources))

    @property
    def n_features(self) -> int:
        return len(self._feature_sources)

    def rename_columns(self, names: tuple[str, ...]) -> Self:
        if names == self.names and self.has_names:
            return self
        renames = dict(zip(self.names, names, strict=True))
        columns = [
            replace(column, name=renames[column.name]) if column.name in renames else column
            for column in self.columns
        ]
        new_names = set(names)
        retained = (column for column in columns if column.is_used or column.name not in new_names)
        return replace(self, columns=tuple(retained), has_names=True)

    def match_header(self, header: TableHeader, estimator_name: str = "the model") -> Self:
        """Return the schema with the used columns renamed to their names in `header`.

        The result is cached for in-memory tables, so that repeated calls share their encoders.
        """
        if header.is_file:
            return self._match_header_uncached(header, estimator_name)
        cache = vars(self).setdefault("_header_matches", {})
        key = (header.names, header.has_names)
        if (schema := cache.get(key)) is None:
            schema = self._match_header_uncached(header, estimator_name)
            if len(cache) < _MAX_CACHED_HEADER_MATCHES:
                cache[key] = schema
        return schema

    def _match_header_uncached(self, header: TableHeader, estimator_name: str) -> Self:
        names = match_columns(self.names, len(self.columns), self.has_names, header, estimator_name)
        return self.rename_columns(names)

    def match_file(
        self, dataset: PartitionedDataset[ArrowBatch], columns: Sequence[str] = ()
    ) -> Self:
        """Return the schema with a file's column names, missing-value tokens and number formats.

        `columns` optionally lists, in order, the file's columns that correspond to the used ones.
        """
        header = get_header(dataset)
        schema = (
            self.rename_columns(match_listed_columns(self.names, columns, header))
            if columns
            else self.match_header(header)
        )
        if header.label in schema.names:
            raise ValueError(
                f"The model was fitted with {header.label!r} as a feature, not a label."
            )
        missing = tuple(dict.fromkeys((*self.missing, *header.missing)))
        text_columns = [
            c
            for c in schema.get_columns_of_type(ScalarColumn).values()
            if c.name in header.text_columns
        ]
        if not text_columns:
            return replace(schema, missing=missing, ambiguous_columns=())
        first_batch = dataset.get_first_partition()
        fitted_formats = {column.name: column.number_format for column in text_columns}
        format_detector = NumberFormatDetector(
            first_batch.record_batch,
            first_batch.make_cell_error,
            missing,
            header.decimal,
            fitted_formats,
            {column.name: column.sentinels for column in text_columns},
        )
        updated_columns = {
            column.name: replace(column, number_format=format_detector.infer_format(column.name))
            for column in text_columns
        }
        return replace(
            schema,
            columns=tuple(updated_columns.get(column.name, column) for column in schema.columns),
            missing=missing,
            ambiguous_columns=tuple(format_detector.ambiguous_columns),
        )

    def open_raw_dataset(
        self, X: TableLike, y: LabelsLike, device: str, estimator_name: str = "the model"
    ) -> tuple[Self, PartitionedDataset[Any]]:
        """Return the schema matched to `X`, and `X` as a dataset of `RawBatch` partitions."""
        table = InputTable(X)
        if table.header.is_file:
            return self.match_file(table.data), table.to_dataset(y)
        schema = self.match_header(table.header, estimator_name)
        return schema, table.to_dataset(y, device, schema._used_names, self.MAX_PARTITION_CELLS)

    @cached_property
    def _used_names(self) -> frozenset[str]:
        return frozenset(self.names)

    def open_dataset(
        self, X: TableLike, y: LabelsLike, device: str, estimator_name: str
    ) -> PartitionedDataset[EncodedBatch]:
        if isinstance(X, PartitionedDataset) and not isinstance(
            X.columns, TableHeader
        ):  # already encoded
            return X
        schema, dataset = self.open_raw_dataset(X, y, device, estimator_name)
        return schema.encode_dataset(dataset)

    def encode_dataset[C: RawBatch](
        self, dataset: PartitionedDataset[C]
    ) -> PartitionedDataset[EncodedBatch]:
        """Encode each partition of `dataset`, to whose header this schema must be matched."""
        columns = self._column_info_by_is_float32[dataset.columns.is_float32]
        return dataset.convert_partitions(partial(self.encode, device=dataset.device), columns)

    @cached_property
    def _column_info_by_is_float32(self) -> dict[bool, ColumnInfo]:
        return {flag: ColumnInfo(self.n_features, is_float32=flag) for flag in (False, True)}

    def encode(self, batch: RawBatch, device: str = "cpu") -> EncodedBatch:
        """Encode `batch` on the device that holds it. `device` is the one requested for scoring."""
        batch_device = batch.device
        n_rows = len(batch.positions)
        with batch_device.activate():
            feature_blocks = list(self._iter_feature_blocks(batch))
            checked_blocks = _run_encoders(self._check_only_encoders, batch)
            code_blocks = _run_encoders(self._categorical_encoders, batch)
            keys = self._key_encoder.encode_keys(batch) if self.key_indices else None
            code_blocks += self._encode_calendar_features(keys)
            blocks = feature_blocks + checked_blocks + code_blocks
            missing_counts = _count_missing_values(blocks)
            numbers = self._assemble_numbers(feature_blocks, batch)
            if code_blocks:
                codes = _concatenate_codes(code_blocks)
            else:
                codes = batch_device.empty((n_rows, 0), np.int32)
            return EncodedBatch(
                numbers,
                codes,
                missing_counts,
                _find_first_unseen_column(blocks, batch_device),
                self._group_encoder.encode_groups(batch) if self.group_columns else None,
                keys,
                requested_device=device,
                normal_mask=None if batch.anomaly_mask is None else ~batch.anomaly_mask,
                index=batch.index,
                shares_cores=batch.shares_cores,
                start=batch.start,
            ).mark_complete(missing_counts is None)

    def find_unseen_values(self, batch: RawBatch) -> np.ndarray:
        """Mark every value of the host `batch` that did not occur in training.

        The mask has shape (n_rows, n_columns). `EncodedBatch.unseen_column` has only one per row.
        """
        unseen_mask = np.zeros((len(batch.positions), self.n_columns), bool)
        encoders = self._numeric_encoders + self._check_only_encoders + self._categorical_encoders
        blocks = _run_encoders(encoders, batch)
        keys = self._key_encoder.encode_keys(batch) if self._calendar_features else None
        blocks += self._encode_calendar_features(keys)
        for column_indices, block in blocks:
            if block.unseen_mask is not None:
                np.logical_or.at(unseen_mask.T, column_indices, block.unseen_mask.T)
        return unseen_mask

    def _encode_calendar_features(self, keys: Array) -> list[IndexedBlock]:
        column_indices = [index for index, _ in self._calendar_features]
        if not column_indices:
            return []
        return [(column_indices, self._key_encoder.encode_calendar_features(keys))]

    @cached_property
    def _key_encoder(self) -> KeyEncoder:
        return KeyEncoder([self.used_columns[index] for index in self.key_indices], self.missing)

    def _build_encoders(self, encoder_type: Any, columns: dict[int, Any]) -> list[_IndexedEncoder]:
        """Return a list with one encoder for all of `columns`, or an empty list without columns."""
        if not columns:
            return []
        return [(list(columns), encoder_type(list(columns.values()), self.missing))]

    @cached_property
    def _numeric_encoders(self) -> list[_IndexedEncoder]:
        return self._build_encoders(NumericEncoder, self.get_columns_of_type(NumericColumn))

    @cached_property
    def _categorical_encoders(self) -> list[_IndexedEncoder]:
        columns = {
            i: column
            for i, column in self.get_columns_of_type(CategoricalColumn).items()
            if column.n_features
        }
        return self._build_encoders(CategoricalEncoder, columns)

    @cached_property
    def _check_only_encoders(self) -> list[_IndexedEncoder]:
        """Encoders of the columns that have no features, and are only checked for unseen values."""
        columns = {
            i: column
            for i, column in self.get_columns_of_type(CategoricalColumn).items()
            if not column.n_features
        }
        constant_encoders = self._build_encoders(
            NumericEncoder, self.get_columns_of_type(ConstantColumn)
        )
        return constant_encoders + self._build_encoders(CategoricalEncoder, columns)

    @cached_property
    def _vector_columns(self) -> dict[int, VectorColumn]:
        return self.get_columns_of_type(VectorColumn)

    @cached_property
    def _group_encoder(self) -> GroupEncoder:
        return GroupEncoder(self.group_columns, self.missing)

    def _iter_feature_blocks(self, batch: RawBatch) -> Iterator[IndexedBlock]:
        """Yield the blocks from which `EncodedBatch.numbers` is assembled."""
        yield from _run_encoders(self._numeric_encoders, batch)
        for index, column in self._vector_columns.items():
            values = column.encode(batch)
            is_missing = np.isnan(values).any(axis=1, keepdims=True)
            yield [index], EncodedBlock(batch.device.put(values), batch.device.put(is_missing))

    def _assemble_numbers(self, blocks: list[IndexedBlock], batch: RawBatch) -> Array:
        """Merge the values of `blocks` into shape (n_rows, n_numeric), in column order."""
        if len(blocks) == 1:
            return blocks[0][1].values
        device = batch.device
        xp = device.xp
        if not blocks:
            shape = (len(batch.positions), len(self.layout.numeric_indices))
            return xp.zeros(shape, dtype=batch.float_dtype, device=device.xp_device)
        matrices = [
            block.values[:] if isinstance(block.values, ColumnarArray) else block.values
            for _, block in blocks
        ]
        column_indices = [index for indices, _ in blocks for index in indices]
        widths = [self.used_columns[index].n_features for index in column_indices]
        order = device.put(np.argsort(np.repeat(column_indices, widths), kind="stable"))
        return xp.take(xp.concat([matrix.T for matrix in matrices]), order, axis=0).T


def _run_encoders(encoders: list[_IndexedEncoder], batch: RawBatch) -> list[IndexedBlock]:
    return [(column_indices, encoder.encode_batch(batch)) for column_indices, encoder in encoders]


def _concatenate_codes(blocks: list[IndexedBlock]) -> Array:
    first, *rest = (block.values for _, block in blocks)
    return get_device(first).xp.concat([first, *rest], axis=1) if rest else first


def _count_missing_values(blocks: list[IndexedBlock]) -> Array | None:
    """Return each row's int32 number of missing values, or None if no block has a mask."""
    masks = [block.missing_mask for _, block in blocks if block.missing_mask is not None]
    return reduce(add, map(_sum_mask_rows, masks)) if masks else None


def _sum_mask_rows(mask: Array) -> Array:
    xp = get_device(mask).xp
    if mask.shape[1] == 1:
        return xp.astype(mask[:, 0], xp.int32, copy=False)
    sum_dtype = xp.int8 if mask.shape[1] <= np.iinfo(np.int8).max else xp.int32
    sums = xp.sum(xp.astype(mask, xp.int8, copy=False), axis=1, dtype=sum_dtype)
    return xp.astype(sums, xp.int32, copy=False)


def _find_first_unseen_column(blocks: list[IndexedBlock], device: Device) -> Array | None:
    """Return the index of each row's first column with an unseen value, or `NO_CODE`.

    The result is None if no block has an unseen value.
    """
    xp = device.xp
    not_found = np.iinfo(np.int32).max
    block_minima = [
        xp.min(xp.where(block.unseen_mask, device.put(column_indices, np.int32), not_found), axis=1)
        for column_indices, block in blocks
        if block.unseen_mask is not None
    ]
    if not block_minima:
        return None
    first_column = reduce(xp.minimum, block_minima)
    return xp.where(first_column < not_found, first_column, NO_CODE)
