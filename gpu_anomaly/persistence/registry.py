"""The mapping from the names in saved files to the names in the source.

Dictionary keys are format names, and never change. `Entry.class_path` and the values of
`Entry.fields` are Python names, and follow every rename or move. The order of `fields` is part of
the format too: it determines a model's fingerprint, and records store their fields by position.

Classes are imported on first use, so loading a matrix model does not import PyArrow.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Entry(NamedTuple):
    class_path: str
    """The class, as "module:Class"."""
    fields: dict[str, str]
    """Attribute name by format name, for every saved field."""


class UnserializableError(TypeError):
    """A class is not registered, or a value has no JSON representation."""


MODEL_CLASSES: dict[str, Entry] = {
    "Calibration": Entry(
        "gpu_anomaly.calibration.thresholds:Calibration",
        {
            "threshold": "threshold",
            "source": "source",
            "rate": "flag_rate",
            "held_out": "held_out_scores",
        },
    ),
    "CaseLikeness": Entry(
        "gpu_anomaly.algorithms.guided.similarity:CaseSimilarity",
        {
            "centers": "centers",
            "weights": "weights",
            "slopes": "slopes",
            "intercept": "intercept",
            "width": "width",
            "n_normal": "n_normal_centers",
        },
    ),
    "Category": Entry(
        "gpu_anomaly.preprocessing.columns:CategoricalColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "levels": "levels",
            "rare": "rare_levels",
            "open": "allow_unseen",
            "truths": "has_boolean_literals",
            "hashed": "hashed",
        },
    ),
    "Centres": Entry(
        "gpu_anomaly.algorithms.conditional.key_distributions:ConditionalMean",
        {
            "source": "source",
            "counts": "counts",
            "sides": "tails",
            "scale": "scaler",
            "means": "means",
            "scatters": "scatters",
            "overall": "prior_means",
            "lean": "prior_weight",
            "within": "pooled_variance",
        },
    ),
    "Clearing": Entry(
        "gpu_anomaly.algorithms.guided.corrections:FalseAlarmSuppression",
        {
            "alarms": "false_alarms",
            "radii": "radii",
            "ceilings": "max_deviations",
            "level": "suppressed_score",
        },
    ),
    "Clock": Entry(
        "gpu_anomaly.preprocessing.columns:DatetimeColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "form": "time_format",
            "day_first": "day_first",
            "dials": "calendar_features",
            "lenient": "allow_invalid",
        },
    ),
    "Column": Entry(
        "gpu_anomaly.preprocessing.columns:SkippedColumn",
        {"name": "name", "role": "role", "why": "why", "content": "content"},
    ),
    "Constant": Entry(
        "gpu_anomaly.preprocessing.columns:ConstantColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "notation": "number_format",
            "codes": "sentinels",
            "infinite": "infinity_is_missing",
            "constant": "constant",
        },
    ),
    "Cycle": Entry(
        "gpu_anomaly.monitoring.seasonality:SeasonalComponent",
        {
            "calendar": "calendar",
            "slot": "slot_duration",
            "lead": "time_offset",
            "means": "means",
            "gains": "inverse_scales",
        },
    ),
    "Dated": Entry(
        "gpu_anomaly.preprocessing.columns:TemporalColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "form": "time_format",
            "day_first": "day_first",
        },
    ),
    "Densities": Entry(
        "gpu_anomaly.algorithms.subsample.scorer:DensityModels",
        {"gaussian": "gaussian", "gaussian_tail": "gaussian_tail", "mixture_tail": "mixture_tail"},
    ),
    "Dial": Entry(
        "gpu_anomaly.preprocessing.columns:CalendarFeature",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "levels": "levels",
            "rare": "rare_levels",
            "open": "allow_unseen",
            "truths": "has_boolean_literals",
            "hashed": "hashed",
            "cycle": "cycle",
        },
    ),
    "Directory": Entry(
        "gpu_anomaly.algorithms.conditional.key_distributions:HashIndex", {"hashes": "hashes"}
    ),
    "DrawScorer": Entry(
        "gpu_anomaly.algorithms.subsample.distances:SubsampleDistanceScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "rows": "rows",
            "unit": "unit",
            "dealt": "subsample_indices",
        },
    ),
    "Follower": Entry(
        "gpu_anomaly.monitoring.seasonality:DstShiftDetector",
        {
            "column": "column",
            "direction": "direction",
            "slot": "slot_duration",
            "lead": "time_offset",
            "means": "means",
            "gains": "inverse_scales",
            "rows": "rows_per_day",
            "bar": "threshold",
        },
    ),
    "GapScorer": Entry(
        "gpu_anomaly.algorithms.table_scorers:MissingValueScorer",
        {"layout": "layout", "scorer": "scorer"},
    ),
    "GaussianScorer": Entry(
        "gpu_anomaly.algorithms.gaussian.scorer:GaussianScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "whitening": "whitening",
            "offset": "offset",
            "count": "count",
            "shrinkage": "shrinkage",
            "inflation": "inflation",
            "cutoff": "cutoff",
        },
    ),
    "GaussianSeen": Entry(
        "gpu_anomaly.algorithms.gaussian.fitting:GaussianFitState",
        {"scatter": "scatter", "sample_keys": "sample_keys", "sample_scores": "sample_scores"},
    ),
    "Group": Entry(
        "gpu_anomaly.preprocessing.columns:GroupColumn",
        {"name": "name", "role": "role", "why": "why", "groups": "groups"},
    ),
    "GroupLevels": Entry(
        "gpu_anomaly.algorithms.conditional.group_scorer:GroupLevelFrequencies",
        {
            "categories": "category_indices",
            "sizes": "cardinalities",
            "prior_rows": "prior_weights",
            "counts": "counts",
        },
    ),
    "GroupNumbers": Entry(
        "gpu_anomaly.algorithms.conditional.group_scorer:GroupNumericBlock",
        {
            "columns": "columns",
            "category": "category_index",
            "n_levels": "n_levels",
            "scorer": "scorer",
            "known": "has_mixture",
            "damping": "damping",
        },
    ),
    "GroupedScorer": Entry(
        "gpu_anomaly.algorithms.table_scorers:GroupedScorer",
        {"layout": "layout", "scorers": "scorers", "slots": "scorer_indices", "cuts": "thresholds"},
    ),
    "Guidance": Entry(
        "gpu_anomaly.algorithms.guided.scorer:Guidance",
        {
            "space": "space",
            "usual": "score_median",
            "step": "score_step",
            "guide": "case_model",
            "clearing": "suppression",
        },
    ),
    "Guide": Entry(
        "gpu_anomaly.algorithms.guided.corrections:ConfirmedCaseModel",
        {
            "likeness": "similarity",
            "oddness_slope": "deviation_slope",
            "by_odds": "log_odds_surprisal",
            "by_oddness": "deviation_surprisal",
            "share": "log_odds_alarm_fraction",
            "knee": "damping_breakpoint",
            "bar": "similarity_threshold",
            "cases": "case_neighbors",
            "rows": "case_row_indices",
            "places": "case_locations",
        },
    ),
    "GuidedScorer": Entry(
        "gpu_anomaly.algorithms.guided.scorer:GuidedScorer",
        {"scorer": "scorer", "guidance": "guidance"},
    ),
    "GuidedTableScorer": Entry(
        "gpu_anomaly.algorithms.guided.scorer:GuidedTableScorer",
        {"scorer": "scorer", "guidance": "guidance", "layout": "layout"},
    ),
    "Habits": Entry(
        "gpu_anomaly.algorithms.conditional.group_scorer:GroupProfiles",
        {"runs": "numeric_blocks", "levels": "level_frequencies"},
    ),
    "Key": Entry(
        "gpu_anomaly.preprocessing.columns:KeyColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "cased": "case_sensitive",
            "needed": "has_targets",
        },
    ),
    "KeyHabits": Entry(
        "gpu_anomaly.algorithms.conditional.key_scorer:KeyDistributions",
        {"column": "column_index", "directory": "hash_index", "habits": "distributions"},
    ),
    "KeyedScorer": Entry(
        "gpu_anomaly.algorithms.conditional.key_scorer:KeyedScorer",
        {
            "scorer": "scorer",
            "n_keys": "n_keys",
            "keys": "keys",
            "discount": "discount",
            "ladder": "quantile_table",
            "cuts": "thresholds",
            "in_sample": "in_sample",
        },
    ),
    "Layout": Entry(
        "gpu_anomaly.preprocessing.encoded:FeatureLayout",
        {"owners": "category_indices", "unit": "prescaled_mask", "blank": "missing_indicator_mask"},
    ),
    "LeaningScorer": Entry(
        "gpu_anomaly.algorithms.conditional.group_scorer:ShrinkageScorer",
        {
            "layout": "layout",
            "scorers": "scorers",
            "slots": "scorer_indices",
            "cuts": "thresholds",
            "habits": "profiles",
            "leans": "has_profile",
            "margins": "threshold_offsets",
            "cut": "surprisal_threshold",
            "unit": "surprisal_scale",
        },
    ),
    "LogSchema": Entry(
        "gpu_anomaly.monitoring.schema:LogSchema",
        {
            "columns": "columns",
            "named": "has_names",
            "missing": "missing",
            "label": "label",
            "anomaly_label": "anomaly_label",
            "n_rows": "n_rows",
            "header": "header",
            "time_zone": "time_zone",
        },
    ),
    "LogScorer": Entry(
        "gpu_anomaly.monitoring.scorer:LogScorer",
        {
            "series": "series",
            "outages": "outage_thresholds",
            "precedents": "limits",
            "width": "column_count",
        },
    ),
    "Machine": Entry(
        "gpu_anomaly.monitoring.schema:EntityColumn",
        {"name": "name", "role": "role", "why": "why", "groups": "groups", "whole": "is_integer"},
    ),
    "MatrixSchema": Entry(
        "gpu_anomaly.preprocessing.schema:MatrixSchema",
        {"n_columns": "n_columns", "names": "names"},
    ),
    "Metric": Entry(
        "gpu_anomaly.monitoring.schema:MetricColumn",
        {"name": "name", "role": "role", "why": "why", "levels": "levels"},
    ),
    "MixtureScorer": Entry(
        "gpu_anomaly.algorithms.mixture.scorer:MixtureScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "centers": "centers",
            "whitenings": "whitenings",
            "counts": "counts",
            "prior_rows": "prior_weight",
            "owners": "category_indices",
            "clashes": "pair_penalties",
        },
    ),
    "Model": Entry(
        "gpu_anomaly.pipeline.model:Model",
        {
            "schema": "schema",
            "scorer": "scorer",
            "calibration": "calibration",
            "in_sample": "in_sample",
        },
    ),
    "NearestScorer": Entry(
        "gpu_anomaly.algorithms.neighbors:NearestScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "rows": "rows",
            "repeated": "repeated",
            "k": "k",
        },
    ),
    "Norm": Entry(
        "gpu_anomaly.monitoring.scorer:EntityModel",
        {"series": "series", "outage": "outage_threshold", "precedents": "limits"},
    ),
    "Notation": Entry(
        "gpu_anomaly.preprocessing.number_parsing:NumberFormat",
        {
            "mark": "decimal_mark",
            "proven": "mark_confirmed",
            "before": "prefix",
            "after": "suffix",
            "currencies": "currency_symbols",
            "credit": "credit_sign",
            "settled": "is_fitted",
        },
    ),
    "Number": Entry(
        "gpu_anomaly.preprocessing.columns:NumericColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "notation": "number_format",
            "codes": "sentinels",
            "infinite": "infinity_is_missing",
            "low": "low",
            "median": "median",
            "high": "high",
            "least": "min_value",
            "most": "max_value",
            "spread": "iqr",
            "whole": "is_integer",
            "knee": "asinh_scale",
        },
    ),
    "Precedents": Entry(
        "gpu_anomaly.monitoring.historical_limits:HistoricalLimits",
        {
            "rows": "n_rows",
            "patience": "silence_timeout",
            "spike": "spike_score",
            "gaps": "missing_run_limits",
            "rare": "noise_bounds",
            "noise": "recurrence_margins",
            "pace": "drift_margins",
            "highest": "maxima",
            "recent": "bucket_maxima",
        },
    ),
    "RankingScorer": Entry(
        "gpu_anomaly.algorithms.subsample.scorer:RankingScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "draws": "distance_scorer",
            "mixture": "mixture",
            "judged": "residual_mask",
            "distance_tail": "distance_tail",
            "residual_tails": "residual_tails",
            "densities": "densities",
        },
    ),
    "Rounding": Entry(
        "gpu_anomaly.monitoring.quantization:RoundingDetector",
        {
            "finest": "min_grid_steps",
            "lost": "lost_digits",
            "coarsest": "max_grid_steps",
            "moves": "mean_abs_changes",
        },
    ),
    "Scale": Entry(
        "gpu_anomaly.algorithms.conditional.key_distributions:TargetScaler",
        {
            "median": "median",
            "knee": "asinh_scale",
            "unit": "log_unit",
            "centre": "center",
            "spread": "spread",
        },
    ),
    "Series": Entry(
        "gpu_anomaly.monitoring.series:SeriesModel",
        {
            "sensors": "sensors",
            "directions": "counter_directions",
            "timed": "per_unit_time",
            "knees": "asinh_scales",
            "shift": "shift",
            "scale": "scale",
            "state_columns": "state_columns",
            "state_values": "state_values",
            "state_slack": "state_tolerances",
            "state_effects": "state_effects",
            "cycles": "seasonal_components",
            "follower": "dst_detector",
            "step": "step",
            "wander": "nonstationary_projection",
            "centres": "centers",
            "roots": "precision_factors",
            "cuts": "thresholds",
            "loudest": "max_row_distance",
            "long": "long_window",
            "middle": "range_centers",
            "far": "inverse_range_limits",
            "freeze": "max_constant_run_lengths",
            "rest": "idle_values",
            "rounding": "rounding_detector",
            "shapes": "subsequence_detectors",
        },
    ),
    "Shape": Entry(
        "gpu_anomaly.monitoring.subsequences:SubsequenceDetector",
        {
            "sensor": "sensor",
            "block": "block_size",
            "bridge": "fill_limit",
            "flat": "regularization",
            "cut": "threshold",
            "nearest": "nearest",
        },
    ),
    "Shares": Entry(
        "gpu_anomaly.algorithms.conditional.key_distributions:ConditionalFrequency",
        {
            "source": "source",
            "counts": "counts",
            "sides": "tails",
            "pairs": "pair_index",
            "together": "pair_counts",
            "values": "value_index",
            "totals": "value_counts",
            "lean": "prior_weight",
        },
    ),
    "Side": Entry(
        "gpu_anomaly.algorithms.conditional.key_distributions:SurprisalTail",
        {
            "sign": "sign",
            "typical": "baseline",
            "odd": "knot",
            "surprise": "knot_surprisal",
            "slope": "outer_slope",
        },
    ),
    "Source": Entry(
        "gpu_anomaly.algorithms.conditional.key_distributions:LinkSource",
        {
            "array": "array_name",
            "column": "column_index",
            "aspect": "aspect",
            "weight": "attribution_index",
        },
    ),
    "Space": Entry(
        "gpu_anomaly.algorithms.guided.similarity:SimilaritySpace",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "deviations": "standard_deviations",
        },
    ),
    "SphereScorer": Entry(
        "gpu_anomaly.algorithms.negative_selection.scorer:SphereScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "walls": "box_bounds",
            "reach": "padding",
            "centers": "centers",
            "radii": "radii",
            "self_radius": "self_radius",
            "rows": "rows",
            "n_sites": "n_sites",
        },
    ),
    "State": Entry(
        "gpu_anomaly.monitoring.schema:StateColumn",
        {"name": "name", "role": "role", "why": "why", "levels": "levels"},
    ),
    "SumScorer": Entry(
        "gpu_anomaly.algorithms.column_blocks:SumScorer",
        {"scorers": "scorers", "blocks": "block_indices", "weights": "weights", "floors": "floors"},
    ),
    "Surprises": Entry(
        "gpu_anomaly.algorithms.tail_probability:PiecewiseLinearSurprisal",
        {"knots": "knots", "levels": "knot_surprisals"},
    ),
    "TableSchema": Entry(
        "gpu_anomaly.preprocessing.table_schema:TableSchema",
        {
            "columns": "columns",
            "named": "has_names",
            "missing": "missing",
            "label": "label",
            "anomaly_label": "anomaly_label",
            "n_rows": "n_rows",
        },
    ),
    "TableScorer": Entry(
        "gpu_anomaly.algorithms.table_scorers:TableScorer",
        {
            "scorer": "scorer",
            "inputs": "attribution_ranges",
            "most_gaps": "max_missing",
            "lowest": "unseen_floor",
            "lift": "unseen_offset",
        },
    ),
    "Time": Entry(
        "gpu_anomaly.monitoring.schema:LogTimeColumn",
        {
            "name": "name",
            "role": "role",
            "why": "why",
            "form": "time_format",
            "day_first": "day_first",
            "zone": "time_zone",
            "aware": "has_utc_offset",
        },
    ),
    "Vector": Entry(
        "gpu_anomaly.preprocessing.columns:VectorColumn",
        {"name": "name", "role": "role", "why": "why", "length": "length", "scale": "scale"},
    ),
    "WideGaussianScorer": Entry(
        "gpu_anomaly.algorithms.gaussian.scorer:WideGaussianScorer",
        {
            "shift": "shift",
            "scale": "scale",
            "constant": "constant",
            "whitening": "whitening",
            "offset": "offset",
            "count": "count",
            "shrinkage": "shrinkage",
            "inflation": "inflation",
            "cutoff": "cutoff",
            "root": "root",
        },
    ),
}
"""Subclasses of `FrozenState`. A model file can instantiate only these."""

WATCH_STATE_CLASSES: dict[str, Entry] = {
    "DeadSensors": Entry(
        "gpu_anomaly.monitoring.silence:MissingSensorDetector",
        {"group": "group", "since": "missing_streaks", "runs": "runs"},
    ),
    "Deviations": Entry(
        "gpu_anomaly.monitoring.deviations:DeviationDetector",
        {
            "group": "group",
            "peak": "min_peak_score",
            "shown": "past_peak_scores",
            "faults": "active",
        },
    ),
    "Fault": Entry(
        "gpu_anomaly.monitoring.deviations:ActiveDeviation",
        {
            "run": "run",
            "began": "first_row",
            "latest": "last_row",
            "peaked": "peak_row",
            "floor": "baseline",
            "level": "lagged_max",
            "recent": "running_max",
            "levelled": "lagged_max_row",
            "strength": "max_score",
            "first_strength": "score_at_open",
            "excess": "excess_sum",
            "is_new": "is_novel",
        },
    ),
    "Log": Entry(
        "gpu_anomaly.preprocessing.time_order:LogBatch",
        {
            "values": "values",
            "time": "time",
            "clock": "wall_clock",
            "group": "group",
            "position": "row_indices",
        },
    ),
    "Memory": Entry(
        "gpu_anomaly.monitoring.entity_tracking:EntityState",
        {
            "past": "history",
            "records": "extrema",
            "deviations": "deviations",
            "dead": "missing_sensors",
            "rows": "row_count",
            "settled": "settled_series",
            "last_flagged": "last_flagged_row",
        },
    ),
    "Newcomer": Entry(
        "gpu_anomaly.monitoring.entity_tracking:UnseenEntity",
        {
            "name": "key",
            "norm": "entity_model",
            "rows": "row_count",
            "first_rows": "training_batches",
        },
    ),
    "Notice": Entry(
        "gpu_anomaly.monitoring.incidents:RunTransition",
        {"row": "batch_index", "event": "event", "run": "run"},
    ),
    "Progress": Entry(
        "gpu_anomaly.monitoring.log_tracking:IncidentTrackerState",
        {
            "silences": "silence_detector",
            "memories": "entity_states",
            "newcomers": "unseen_entities",
            "held": "pending_rows",
            "rows": "row_count",
        },
    ),
    "Records": Entry(
        "gpu_anomaly.monitoring.historical_limits:RunningExtrema",
        {"eras": "period_maxima", "block": "block_maxima", "bars": "thresholds"},
    ),
    "Run": Entry(
        "gpu_anomaly.monitoring.incidents:AlarmRun",
        {
            "kind": "kind",
            "group": "group",
            "first": "start",
            "last": "end",
            "worst": "peak_timestamp",
            "weights": "weights",
            "rows": "row_count",
            "peak": "peak_score",
            "opened": "opened_at",
            "priority": "priority",
            "status": "status",
            "lead": "top_column",
        },
    ),
    "Silences": Entry(
        "gpu_anomaly.monitoring.silence:SilenceDetector",
        {
            "voices": "heartbeats",
            "width": "n_columns",
            "local": "is_local_time",
            "runs": "runs",
            "now": "watermark",
            "leader": "watermark_group",
            "speaker": "last_group",
            "next_due": "next_deadline",
            "lull": "delivery_timeout",
            "waited": "idle_seconds",
        },
    ),
    "Stretch": Entry(
        "gpu_anomaly.monitoring.features:Segment",
        {"values": "values", "clock": "wall_clock", "age": "rows_since_outage", "time": "time"},
    ),
    "Voice": Entry(
        "gpu_anomaly.monitoring.silence:HeartbeatState",
        {
            "patience": "silence_timeout",
            "unproven": "warmup_rows_left",
            "last": "last_seen",
            "due": "deadline",
        },
    ),
}
"""The records of a watch state."""

TRAINING_STATE_CLASSES: dict[str, Entry] = {
    "Fences": Entry(
        "gpu_anomaly.stats.outliers:OutlierFences",
        {"centre": "center", "reach": "radius", "crossed": "has_outliers"},
    ),
    "Gathered": Entry(
        "gpu_anomaly.algorithms.gaussian.fitting:GaussianSummary",
        {"whole": "moments", "tame": "inlier_moments", "sample": "sample", "loaded": "loaded"},
    ),
    "Loaded": Entry(
        "gpu_anomaly.algorithms.gaussian.fitting:LoadedGaussianState",
        {
            "scorer": "scorer",
            "sums": "moments",
            "distances": "distances",
            "limits": "outlier_fences",
        },
    ),
    "Moments": Entry(
        "gpu_anomaly.stats.moments:Moments",
        {"count": "count", "mean": "mean", "scatter": "scatter"},
    ),
    "Root": Entry(
        "gpu_anomaly.algorithms.gaussian.scorer:LowRankMoments",
        {"count": "count", "mean": "mean", "root": "root"},
    ),
    "Sample": Entry(
        "gpu_anomaly.stats.sampling:ReservoirSample",
        {"size": "size", "keys": "keys", "rows": "rows"},
    ),
}
"""The records of `partial_fit` that a pickle holds and a model file omits."""

PICKLED_TRANSIENT_FIELDS: dict[str, Entry] = {
    "GaussianSeen": Entry(
        "gpu_anomaly.algorithms.gaussian.fitting:GaussianFitState", {"summary": "summary"}
    ),
}
"""The transient fields of a detector's `partial_fit` state that hold those records."""

ALL_CLASSES = MODEL_CLASSES | WATCH_STATE_CLASSES | TRAINING_STATE_CLASSES
_FORMAT_NAMES = {entry.class_path: name for name, entry in ALL_CLASSES.items()}


@cache
def import_class(format_name: str) -> Any:
    """Return the class registered as `format_name`. Raises KeyError if there is none."""
    return resolve_name(ALL_CLASSES[format_name].class_path)


def get_format_name(instance: object) -> str:
    """Return the format name of the exact class of `instance`."""
    class_path = f"{type(instance).__module__}:{type(instance).__qualname__}"
    if class_path not in _FORMAT_NAMES:
        raise UnserializableError(f"{class_path} cannot be saved: it is not in {__name__}.")
    return _FORMAT_NAMES[class_path]


def get_field_values(instance: object) -> dict[str, Any]:
    """Return the saved fields of `instance` by format name, in format order."""
    fields = ALL_CLASSES[get_format_name(instance)].fields
    return {name: getattr(instance, attribute) for name, attribute in fields.items()}


@cache
def get_array_specs(format_name: str) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Return the dtype and axis names of each array field of a model class, by format name."""
    fields = MODEL_CLASSES[format_name].fields
    specs = import_class(format_name).ARRAYS
    return {name: specs[attribute] for name, attribute in fields.items() if attribute in specs}


def create_instance(format_name: str, values: dict[str, Any]) -> Any:
    """Instantiate a class from `values` keyed by format name. Absent fields take their defaults."""
    fields = ALL_CLASSES[format_name].fields
    return import_class(format_name)(**{fields[name]: value for name, value in values.items()})
