"""Conversion between registered objects and JSON trees. All keys are format names."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from math import prod
from typing import Any

import numpy as np

from gpu_anomaly.persistence.registry import (
    MODEL_CLASSES,
    Entry,
    UnserializableError,
    create_instance,
    get_array_specs,
    get_field_values,
    get_format_name,
    import_class,
)
from gpu_anomaly.utils.frozen import FrozenState
from gpu_anomaly.utils.typing import FieldValues

type NodeBuilder = Callable[[str, FieldValues], Any]
"""Builds an object from its class's format name and its field values by format name."""


def pack_tree(roots: FieldValues) -> tuple[FieldValues, dict[str, np.ndarray]]:
    """Convert named `FrozenState` objects to a JSON tree and arrays keyed by dotted path.

    The tree holds each array's shape. The arrays of a tuple's items are concatenated, so the
    number of arrays does not depend on the tuple's length.
    """
    arrays_by_path: dict[str, list[np.ndarray]] = defaultdict(list)

    def pack_node(value: Any, path: str) -> Any:
        if type(value) is tuple:
            return [pack_node(item, path) for item in value]
        if isinstance(value, tuple):  # its class and field order would be lost
            raise UnserializableError(
                f"{path} cannot be saved: expected a plain tuple, got {type(value).__name__}."
            )
        if not isinstance(value, FrozenState):
            return value
        format_name = get_format_name(value)
        array_specs = get_array_specs(format_name)
        node: FieldValues = {"kind": format_name}
        for name, field in get_field_values(value).items():
            if name in array_specs:
                arrays_by_path[f"{path}.{name}"].append(np.asarray(field, array_specs[name][0]))
                node[name] = np.shape(field)
            else:
                node[name] = pack_node(field, f"{path}.{name}")
        return node

    tree = {name: pack_node(root, name) for name, root in roots.items()}
    return tree, {
        path: arrays[0] if len(arrays) == 1 else np.concatenate([a.ravel() for a in arrays])
        for path, arrays in arrays_by_path.items()
    }


def build_validated(format_name: str, values: FieldValues) -> Any:
    """Instantiate a model class from untrusted values. Absent fields take their defaults.

    Compiled kernels do not check bounds, so inconsistent array shapes raise ValueError here.
    """
    axis_lengths = {"two": 2}
    for name, (dtype, axes) in get_array_specs(format_name).items():
        array = values[name]
        for axis, length in zip(axes, array.shape, strict=False):
            axis_lengths.setdefault(axis, length)
        expected_shape = tuple(axis_lengths.get(axis, axis) for axis in axes)
        if array.dtype != dtype or array.shape != expected_shape:
            raise ValueError(
                f"{format_name}.{name} must have dtype {dtype} and shape {expected_shape}, "
                f"got {array.dtype} and {array.shape}"
            )
        if import_class(format_name).FINITE and not np.isfinite(array).all():
            raise ValueError(f"{format_name}.{name} must be finite, got NaN or infinity")
    instance = create_instance(format_name, values)
    instance.check_consistency()
    return instance


def build_current_version(format_name: str, values: FieldValues) -> Any:
    """Like `build_validated`, but every registered field is required."""
    fields = MODEL_CLASSES[format_name].fields
    return build_validated(format_name, {name: values[name] for name in fields})


def unpack_tree(
    tree: FieldValues,
    arrays: dict[str, np.ndarray],
    build_node: NodeBuilder = build_current_version,
) -> FieldValues:
    """Invert `pack_tree`. `build_node` is called for each node, children before parents."""
    offsets: dict[str, int] = defaultdict(int)

    def take_array(shape: list[int], path: str) -> np.ndarray:
        start = offsets[path]
        offsets[path] += prod(shape)
        return arrays[path].reshape(-1)[start : offsets[path]].reshape(shape)

    def unpack_node(node: Any, path: str) -> Any:
        if isinstance(node, list):
            return tuple(unpack_node(item, path) for item in node)
        if not isinstance(node, dict):
            return node
        values = {}
        for name, child in node.items():
            if name != "kind":
                child_path = f"{path}.{name}"
                unpack_child = take_array if child_path in arrays else unpack_node
                values[name] = unpack_child(child, child_path)
        return build_node(node["kind"], values)

    roots = {name: unpack_node(node, name) for name, node in tree.items()}
    for path, size in offsets.items():
        if arrays[path].size != size:
            raise ValueError(f"array {path!r} must have size {size}, got {arrays[path].size}")
    return roots


def encode_record(value: Any, encode_array: Callable[[np.ndarray], Any]) -> Any:
    """Convert nested records and containers to JSON.

    Each JSON object has one key, its type tag. A record's tag is its format name, and its value is
    the list of its fields in registry order. `encode_array` returns the JSON for an array.
    """

    def encode(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.ndarray):
            return {"array": encode_array(item)}
        if isinstance(item, FrozenState):
            tree, arrays = pack_tree({"part": item})
            return {"frozen": [tree, encode(arrays)]}
        if type(item) is tuple:
            return {"tuple": list(map(encode, item))}
        if is_dataclass(item) or isinstance(item, tuple):
            return {get_format_name(item): list(map(encode, get_field_values(item).values()))}
        if isinstance(item, dict):
            return {"dict": [[key, encode(child)] for key, child in item.items()]}
        return list(map(encode, item)) if isinstance(item, list) else item

    return encode(value)


def decode_record(
    root: Any, decode_array: Callable[[Any], np.ndarray], classes: Mapping[str, Entry]
) -> Any:
    """Invert `encode_record`. A record that is not in `classes` raises KeyError."""

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(decode, node)) if isinstance(node, list) else node
        ((tag, content),) = node.items()
        match tag:
            case "array":
                return decode_array(content)
            case "frozen":
                return unpack_tree(content[0], decode(content[1]))["part"]
            case "dict":
                return dict(decode(content))
            case "tuple":
                return tuple(decode(content))
        return create_instance(tag, dict(zip(classes[tag].fields, decode(content), strict=True)))

    return decode(root)
