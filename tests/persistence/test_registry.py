"""The registry is complete, and the names in saved files do not depend on the source's names."""

import ast
import json
import re
from dataclasses import dataclass, fields, is_dataclass, replace
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpu_anomaly
from gpu_anomaly.persistence import registry
from gpu_anomaly.persistence.serialization import (
    build_validated,
    decode_record,
    encode_record,
    pack_tree,
    unpack_tree,
)
from gpu_anomaly.utils.frozen import FrozenState

FIXTURES = Path(__file__).parents[1] / "fixtures"


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith("gpu_anomaly."):
            yield subclass
            yield from iter_subclasses(subclass)


def find_called_names():
    """Return the last component of every name that the package calls."""
    names = set()
    for path in Path(gpu_anomaly.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call):
                names.add(getattr(node.func, "id", None) or getattr(node.func, "attr", None))
    return names


def find_format_names(text):
    """Return the classes of the nodes and records in JSON text."""
    return set(re.findall(r'\{"(?:kind": ")?([A-Z]\w+)"', text))


def test_every_concrete_frozen_class_is_registered():
    """A class is concrete if it has no subclass, or if the package instantiates it."""
    for module in walk_packages(gpu_anomaly.__path__, "gpu_anomaly."):
        import_module(module.name)
    called_names = find_called_names()
    concrete = {
        subclass
        for subclass in iter_subclasses(FrozenState)
        if subclass.__name__ in called_names or not any(iter_subclasses(subclass))
    }
    registered = set(map(registry.import_class, registry.MODEL_CLASSES))
    assert concrete - registered == set()
    assert registered <= set(iter_subclasses(FrozenState))


def test_format_names_and_classes_are_unique():
    names = [
        *registry.MODEL_CLASSES,
        *registry.WATCH_STATE_CLASSES,
        *registry.TRAINING_STATE_CLASSES,
    ]
    assert len(set(map(registry.import_class, names))) == len(names)


@pytest.mark.parametrize("format_name", registry.ALL_CLASSES)
def test_entry_lists_exactly_the_saved_fields(format_name):
    entry, cls = registry.ALL_CLASSES[format_name], registry.import_class(format_name)
    assert entry.class_path == f"{cls.__module__}:{cls.__qualname__}"
    if is_dataclass(cls):
        expected = [field.name for field in fields(cls) if not field.metadata.get("transient")]
    else:
        expected = list(cls._fields)
    if format_name == "Log":  # the other fields describe a partition of a batch job
        expected = expected[:5]
    assert sorted(entry.fields.values()) == sorted(expected)
    if format_name in registry.MODEL_CLASSES:
        assert "kind" not in entry.fields
        assert len(registry.get_array_specs(format_name)) == len(cls.ARRAYS)


def test_every_registered_class_has_a_fixture():
    names = set()
    for path in FIXTURES.rglob("*.npz"):
        with np.load(path) as archive:
            header = str(archive["header"])
        if json.loads(header)["version"] >= 3:
            names |= find_format_names(header)
    for path in FIXTURES.glob("watch-state-*/state.json"):
        names |= find_format_names(path.read_text())
    assert registry.ALL_CLASSES.keys() - names == set()


@dataclass(frozen=True, eq=False, kw_only=True)
class RenamedState(FrozenState):
    ARRAYS = {"new_array": ("float64", ("n",))}  # noqa: RUF012

    new_scalar: object
    new_array: np.ndarray


class RenamedRecord(NamedTuple):
    new_second: int
    new_first: int


@pytest.fixture
def renamed_classes(monkeypatch):
    """Register classes whose names and field order differ from those of the format."""
    entries = {
        "OldState": registry.Entry(
            f"{__name__}:RenamedState", {"old_array": "new_array", "old_scalar": "new_scalar"}
        ),
        "OldRecord": registry.Entry(
            f"{__name__}:RenamedRecord", {"first": "new_first", "second": "new_second"}
        ),
    }
    monkeypatch.setitem(registry.MODEL_CLASSES, "OldState", entries["OldState"])
    for name, entry in entries.items():
        monkeypatch.setitem(registry.ALL_CLASSES, name, entry)
        monkeypatch.setitem(registry._FORMAT_NAMES, entry.class_path, name)
    return entries


def test_tree_holds_only_format_names(renamed_classes):
    tree, arrays = pack_tree({"root": RenamedState(new_scalar=7, new_array=np.ones(2))})
    text = json.dumps(tree)
    assert text == '{"root": {"kind": "OldState", "old_array": [2], "old_scalar": 7}}'
    assert list(arrays) == ["root.old_array"]
    restored = unpack_tree(json.loads(text), arrays)["root"]
    assert restored.new_scalar == 7
    assert_array_equal(restored.new_array, np.ones(2))
    with pytest.raises(ValueError, match=r"OldState\.old_array must have dtype float64"):
        build_validated("OldState", {"old_array": np.ones((2, 2)), "old_scalar": 7})


def test_record_fields_are_in_registry_order(renamed_classes):
    record = RenamedRecord(new_first=1, new_second=2)
    encoded = encode_record(record, np.ndarray.tolist)
    assert encoded == {"OldRecord": [1, 2]}
    assert decode_record(encoded, np.array, renamed_classes) == record
    with pytest.raises(KeyError, match="OldRecord"):
        decode_record(encoded, np.array, registry.WATCH_STATE_CLASSES)


def test_named_tuple_in_a_model_is_rejected(renamed_classes):
    state = RenamedState(new_scalar=7, new_array=np.ones(2))
    with pytest.raises(TypeError, match="expected a plain tuple, got RenamedRecord"):
        pack_tree({"root": replace(state, new_scalar=RenamedRecord(1, 2))})


def test_unregistered_class_is_rejected():
    with pytest.raises(TypeError, match="RenamedState cannot be saved"):
        pack_tree({"root": RenamedState(new_scalar=7, new_array=np.ones(2))})


def test_model_file_cannot_instantiate_a_record():
    with pytest.raises(KeyError, match="Notice"):
        unpack_tree({"root": {"kind": "Notice", "row": 0, "event": "open", "run": None}}, {})


@pytest.mark.parametrize("format_name", registry.PICKLED_TRANSIENT_FIELDS)
def test_transient_entry_lists_exactly_the_transient_fields(format_name):
    entry = registry.PICKLED_TRANSIENT_FIELDS[format_name]
    assert entry.class_path == registry.MODEL_CLASSES[format_name].class_path
    all_fields = fields(registry.import_class(format_name))
    expected = {field.name for field in all_fields if field.metadata.get("transient")}
    assert set(entry.fields.values()) == expected
