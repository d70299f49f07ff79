"""Migrations from format versions 1 to 3.

Nodes of versions 1 and 2 are converted to version 3, and those to the current version. This code
names classes and fields by format name, and sets every field explicitly, so that an old file does
not change when a default or a constant of the source does.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_anomaly.persistence.registry import (
    create_instance,
    get_array_specs,
    get_field_values,
    get_format_name,
)
from gpu_anomaly.persistence.serialization import NodeBuilder, build_current_version
from gpu_anomaly.utils.typing import FieldValues

_VERSION_3_CONTENT_PATTERNS = {
    "row_counter": "row counter",
    "free_text": "free text",
    "id": r"\bids?\b",
    "datetime": "date or time",
}
"""A skipped column's content is the first whose pattern occurs in its `why` text."""

_VERSION_3_ADDED_FIELDS: dict[str, FieldValues] = {
    "Category": {"truths": False, "hashed": False},
    "Constant": {"notation": None, "infinite": True},  # `_migrate_schema` sets each notation
    "LogSchema": {"time_zone": None},
    "Model": {"in_sample": False},
    "Notation": {"before": "", "after": "", "currencies": "", "credit": 0},
    "Number": {"notation": None, "infinite": True, "spread": 0.0, "whole": False},
    "RankingScorer": {"densities": None},
    "Series": {"timed": False, "follower": None, "rounding": None, "shapes": ()},
}
"""The values of the fields that versions 1 and 2 lack, except those that are computed."""
_VERSION_3_STATE_RTOL = 1e-6
_VERSION_3_STATISTICS_PER_SENSOR = 10
_VERSION_3_BUCKET_COUNT = 8

_VERSION_1_SCORERS = {"GaussianDetector": "GaussianScorer", "NearestSelf": "NearestScorer"}
_VERSION_1_NUMBER_FIELDS = {
    "role": "number",
    "why": "",
    "codes": (),
    "least": -np.inf,
    "most": np.inf,
    "knee": 0.0,
}
_VERSION_1_TABLE_FIELDS = {"enough": 0.25, "lowest": 0.0, "lift": 0.0}


def build_version_3_node(
    format_name: str, values: FieldValues, build_node: NodeBuilder = build_current_version
) -> Any:
    """Build one node of a version 3 tree, in which only `why` tells what a skipped column holds."""
    if format_name == "Column":
        patterns = _VERSION_3_CONTENT_PATTERNS.items()
        matches = (content for content, pattern in patterns if re.search(pattern, values["why"]))
        values = values | {"content": next(matches, None)}
    return build_node(format_name, values)


def _build_legacy_node(format_name: str, values: FieldValues) -> Any:
    """Build a validated node from `values` and `_VERSION_3_ADDED_FIELDS`."""
    return build_version_3_node(format_name, _VERSION_3_ADDED_FIELDS.get(format_name, {}) | values)


def _replace_format_fields(instance: object, changes: FieldValues) -> Any:
    """Like `dataclasses.replace`, with `changes` keyed by format name."""
    return create_instance(get_format_name(instance), get_field_values(instance) | changes)


def _migrate_schema(format_name: str, values: FieldValues) -> Any:
    """Before version 3, one decimal separator applied to all columns, with no unit or sign."""
    separator = values.pop("decimal")
    notation = _build_legacy_node(
        "Notation", {"mark": separator or ".", "proven": bool(separator), "settled": False}
    )
    columns = tuple(
        _replace_format_fields(column, {"notation": notation})
        if "notation" in get_field_values(column)
        else column
        for column in values["columns"]
    )
    return _build_legacy_node(format_name, values | {"columns": columns})


def _migrate_table_model(values: FieldValues) -> Any:
    """Imputation and the score offset for unseen values moved from the model to its scorers."""
    schema, scorer = values["schema"], values["scorer"]
    if isinstance(scorer, dict):
        del scorer["key"]
        inner = _build_legacy_node("GroupedScorer", scorer | {"layout": schema.layout})
    else:
        inner = _build_legacy_node("GapScorer", {"layout": schema.layout, "scorer": scorer})
    n_columns = max(schema.n_counted_columns, 1)
    present_fractions = 1 - np.arange(n_columns) / n_columns
    outer = {
        "scorer": inner,
        "inputs": np.array([[span.start, span.stop] for span in schema.input_slices], np.int64),
        "most_gaps": int(np.sum(present_fractions >= values["enough"])) - 1,
        "lowest": values["lowest"],
        "lift": values["lift"],
    }
    return _migrate_model(values | {"scorer": _build_legacy_node("TableScorer", outer)})


def _migrate_model(values: FieldValues) -> Any:
    names = ("schema", "scorer", "calibration")
    return _build_legacy_node("Model", {name: values[name] for name in names})


def _migrate_series(values: FieldValues) -> Any:
    """Version 2 has at most one seasonal component, daily or weekly, and no counters."""
    means = values.pop("cycle")
    n_sensors = len(means)
    seasonal_component = {
        "calendar": "clock",
        "slot": values.pop("slot"),
        "lead": np.asarray(values["step"] / 2),
        "means": means,
        "gains": np.empty((n_sensors, 0)),
    }
    added_fields = {
        "cycles": (_build_legacy_node("Cycle", seasonal_component),) if means.size else (),
        "directions": np.zeros(n_sensors, np.int64),
        "knees": np.zeros(n_sensors),
        "state_slack": _VERSION_3_STATE_RTOL * abs(values["state_values"]),
    }
    return _build_legacy_node("Series", values | added_fields)


def _migrate_log_scorer(values: FieldValues) -> Any:
    """Version 2 has no silence timeouts or historical limits."""
    limits = tuple(_build_unbounded_limits(series, values["width"]) for series in values["series"])
    return _build_legacy_node("LogScorer", values | {"precedents": limits})


def _build_unbounded_limits(series: object, n_columns: int) -> Any:
    n_sensors = len(get_field_values(series)["sensors"])
    infinite = np.full(_VERSION_3_STATISTICS_PER_SENSOR * n_sensors, np.inf)
    limits = {
        "rows": np.zeros((), np.int64),
        "patience": np.asarray(np.inf),
        "spike": np.zeros(()),
        "gaps": np.zeros(n_columns, np.int64),
        "recent": np.tile(infinite, (_VERSION_3_BUCKET_COUNT, 1)),
        **dict.fromkeys(("rare", "noise", "pace", "highest"), infinite),
    }
    return _build_legacy_node("Precedents", limits)


_VERSION_2_MIGRATIONS: dict[str, Callable[[FieldValues], Any]] = {
    "Series": _migrate_series,
    "LogScorer": _migrate_log_scorer,
    "TableSchema": partial(_migrate_schema, "TableSchema"),
    "LogSchema": partial(_migrate_schema, "LogSchema"),
    "GroupedScorer": dict,  # built by `_migrate_table_model`, which has the feature layout
    "TableModel": _migrate_table_model,
    "LogModel": _migrate_model,
}


def build_version_2_node(format_name: str, values: FieldValues) -> Any:
    """Build one node of a version 2 tree."""
    if format_name in _VERSION_2_MIGRATIONS:
        return _VERSION_2_MIGRATIONS[format_name](values)
    return _build_legacy_node(format_name, values)


def migrate_version_1(header: FieldValues, arrays: dict[str, np.ndarray]) -> FieldValues:
    """Return a current header, with "model" and "seen" built, from a version 1 file.

    Version 1 is flat: it has one scorer's arrays and the threshold, under their field names.
    """
    scorer_name = _VERSION_1_SCORERS.get(header["detector"], "SphereScorer")
    scorer = _build_legacy_node(
        scorer_name, {name: arrays[name] for name in get_array_specs(scorer_name)}
    )
    n_columns = len(arrays["shift"])
    training_state = None
    if scorer_name == "GaussianScorer":
        values = {name: arrays[name] for name in get_array_specs("GaussianSeen")}
        values["scatter"] = values["scatter"].reshape(n_columns, -1)
        training_state = _build_legacy_node("GaussianSeen", values)
    calibration = {
        "threshold": float(arrays["threshold"]),
        "source": header["threshold_source"],
        "rate": header["parameters"]["false_alarm_rate"],
        "held_out": arrays["calibration_scores"].astype(np.float64),
    }
    plan = header["metadata"].get("column_plan")
    if plan is not None and calibration["source"] == "f1":
        calibration["rate"] = max(calibration["rate"], plan["tuned_rate"] or 0)
    names = header["columns"] and tuple(header["columns"])
    model = {
        "schema": _build_legacy_node("MatrixSchema", {"n_columns": n_columns, "names": names}),
        "scorer": scorer,
        "calibration": _build_legacy_node("Calibration", calibration),
    }
    header = header | {"model": _build_legacy_node("Model", model), "seen": training_state}
    return header if plan is None else _migrate_column_plan(header)


def _migrate_column_plan(header: FieldValues) -> FieldValues:
    """Convert a version 1 model with the CLI's column plan in its metadata to a table model."""
    metadata = dict(header["metadata"])
    plan = metadata.pop("column_plan")
    numeric_columns = [
        _build_legacy_node(
            "Number",
            _VERSION_1_NUMBER_FIELDS | {"name": name, "low": low, "median": median, "high": high},
        )
        for name, low, median, high in zip(header["columns"], *plan["ranges"], strict=True)
    ]
    skipped_columns = [
        _build_legacy_node("Column", {"name": name, "role": "skipped", "why": why})
        for name, why in plan["skipped"].items()
    ]
    schema = {
        "columns": (*numeric_columns, *skipped_columns),
        "named": True,
        "n_rows": 0,
        "missing": tuple(plan["missing"]),
        "decimal": plan["decimal"],
        "label": plan["label"],
        "anomaly_label": tuple(plan["anomaly_label"]),
    }
    model = get_field_values(header["model"]) | {"schema": _migrate_schema("TableSchema", schema)}
    inner_parameters = dict(header["parameters"])
    parameters = {name: inner_parameters.pop(name) for name in ("false_alarm_rate", "random_state")}
    parameters["detector"] = {"detector": header["detector"], "parameters": inner_parameters}
    return header | {
        "detector": "TableDetector",
        "parameters": parameters | {"columns": plan["used"], "missing": plan["missing"] or None},
        "metadata": metadata,
        "model": _migrate_table_model(model | _VERSION_1_TABLE_FIELDS),
    }
