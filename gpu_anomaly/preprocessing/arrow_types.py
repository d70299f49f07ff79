"""Arrow type predicates, and the conversion of equivalent layouts to one canonical type."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa

_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_LIST_VIEW_TYPES = (pa.ListViewType, pa.LargeListViewType)
_NARROW_DECIMAL_TYPES = (pa.Decimal32Type, pa.Decimal64Type)


def is_string_type(data_type: pa.DataType) -> bool:
    return data_type in _STRING_TYPES


def is_list_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, _LIST_TYPES)


def is_real_number_type(data_type: pa.DataType) -> bool:
    predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal)
    return any(predicate(data_type) for predicate in predicates)


@lru_cache(64)
def is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether the values convert to numbers without text parsing."""
    data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    predicates = (is_real_number_type, pa.types.is_boolean, pa.types.is_null, pa.types.is_duration)
    return any(predicate(data_type) for predicate in predicates)


def get_canonical_type(data_type: pa.DataType) -> pa.DataType:
    """Return the equivalent type that all Arrow compute functions support."""
    if is_string_type(data_type):
        return pa.string()
    if pa.types.is_binary_view(data_type):
        return pa.binary()
    if isinstance(data_type, _NARROW_DECIMAL_TYPES):
        return pa.decimal128(data_type.precision, data_type.scale)
    if isinstance(data_type, pa.RunEndEncodedType):
        return get_canonical_type(data_type.value_type)
    if isinstance(data_type, pa.DictionaryType):
        return (
            data_type
            if _requires_dictionary_type(data_type.value_type)
            else get_canonical_type(data_type.value_type)
        )
    if isinstance(data_type, pa.StructType):
        return pa.struct(map(_to_canonical_field, data_type))
    if isinstance(data_type, pa.MapType):
        return pa.map_(
            _to_canonical_field(data_type.key_field), _to_canonical_field(data_type.item_field)
        )
    if isinstance(data_type, pa.FixedSizeListType):
        return pa.list_(_to_canonical_field(data_type.value_field), data_type.list_size)
    if is_list_type(data_type) or isinstance(data_type, _LIST_VIEW_TYPES):
        return pa.list_(_to_canonical_field(data_type.value_field))
    return data_type


def to_canonical_array(cells: pa.Array) -> pa.Array:
    """Return `cells` converted to the type given by `get_canonical_type`."""
    target_type = get_canonical_type(cells.type)
    if cells.type == target_type:
        return cells
    if isinstance(cells, pa.DictionaryArray):
        return to_canonical_array(cells.dictionary).take(cells.indices)
    if isinstance(cells, pa.RunEndEncodedArray):  # Arrow's decoder does not support view types
        indices = np.arange(cells.offset, cells.offset + len(cells))
        return to_canonical_array(cells.values).take(
            np.searchsorted(cells.run_ends, indices, side="right")
        )
    if isinstance(cells, pa.ListViewArray | pa.LargeListViewArray):  # Arrow's cast corrupts these
        return pa.array(cells.to_pylist(), target_type)
    return cells.cast(target_type)


def to_string_array(values: pa.Array) -> pa.Array:
    """Cast to strings, using `str` where Arrow cannot: UUIDs, `pandas.cut` intervals, bytes."""
    if not isinstance(values.type, pa.BaseExtensionType):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return values.cast(pa.string())
    return pa.array(
        [None if value is None else str(value) for value in values.to_pylist()], pa.string()
    )


def _to_canonical_field(field: pa.Field) -> pa.Field:
    return field.with_type(get_canonical_type(field.type))


def _requires_dictionary_type(value_type: pa.DataType) -> bool:
    """Return whether only the dictionary type marks these values as categorical.

    This holds for numbers and for the intervals of `pandas.cut`.
    """
    is_number = pa.types.is_integer(value_type) or pa.types.is_floating(value_type)
    return is_number or isinstance(value_type, pa.BaseExtensionType)
