"""Build a detector from command-line options."""

from typing import TYPE_CHECKING

from gpu_anomaly import detectors
from gpu_anomaly.cli.options import CommandOptions, DetectorKind
from gpu_anomaly.io import FileTable

if TYPE_CHECKING:
    from gpu_anomaly import Monitor, TableDetector

_DEFAULT_FALSE_ALARM_RATE = 0.01  # as in the Python API
_DETECTOR_SPECS: dict[DetectorKind | None, tuple[str, tuple[str, ...]]] = {
    None: ("SubsampleDetector", ()),
    DetectorKind.mixture: ("MixtureDetector", ("n_components",)),
    DetectorKind.gaussian: ("GaussianDetector", ("trim",)),
    DetectorKind.diagonal: ("GaussianDetector", ("trim",)),
    DetectorKind.nearest: ("NearestSelf", ("n_neighbors",)),
    DetectorKind.vornsa: ("VorNSA", ("self_radius", "min_radius", "bounds", "max_sites")),
    DetectorKind.guided: ("GuidedDetector", ()),
    DetectorKind.monitor: ("Monitor", ()),
}
"""The class name and specific options of each kind. None is the default of `detect`."""


def is_detector_unspecified(options: CommandOptions) -> bool:
    """Return whether no option selects a detector, so that it is inferred from the table."""
    return not (options.detector or options.n_components) and options.trim is None


def resolve_detector_kind(
    options: CommandOptions, default: DetectorKind | None
) -> DetectorKind | None:
    """Return the detector kind, and raise ValueError if an option does not apply to it.

    Without --detector, --trim implies gaussian and --n-components implies mixture.
    """
    kind: DetectorKind | None
    if options.detector:
        kind = options.detector
    elif options.trim is not None:
        kind = DetectorKind.gaussian
    else:
        kind = DetectorKind.mixture if options.n_components else default
    specific_options = {name for _, names in _DETECTOR_SPECS.values() for name in names}
    for name in specific_options - set(_DETECTOR_SPECS[kind][1]):
        if getattr(options, name) is not None:
            target = f"--detector {kind}" if options.detector else "the default --detector"
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {target}.")
    may_be_monitor = kind is DetectorKind.monitor or is_detector_unspecified(options)
    for name in ("time_zone", "period"):
        if getattr(options, name) and not may_be_monitor:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --detector {kind}.")
    return kind


def build_detector(
    kind: DetectorKind | None, options: CommandOptions, table: FileTable
) -> "TableDetector | Monitor":
    """Return an unfitted detector, with column options resolved to the names in `table`."""
    if kind is DetectorKind.monitor:
        return build_monitor(options, table)
    class_name, option_names = _DETECTOR_SPECS[kind]
    parameters = {
        name: value for name in option_names if (value := getattr(options, name)) is not None
    }
    if "bounds" in parameters:
        parameters["bounds"] = _parse_bounds_option(parameters["bounds"])
    if kind is DetectorKind.diagonal:
        parameters["covariance"] = "diagonal"
    detector = getattr(detectors, class_name)(**parameters)
    return detectors.TableDetector(detector, **_get_common_parameters(options, table))


def build_monitor(options: CommandOptions, table: FileTable) -> "Monitor":
    return detectors.Monitor(
        time=table.source.resolve_columns(options.time) or "auto",
        day_first=options.day_first,
        time_zone=options.time_zone,
        period=None if options.period == "none" else options.period or "auto",
        **_get_common_parameters(options, table),
    )


def _get_common_parameters(options: CommandOptions, table: FileTable) -> dict[str, object]:
    """Return the parameters that both `TableDetector` and `Monitor` accept."""
    by = table.source.resolve_columns(options.by)
    rate = options.false_alarm_rate
    return {
        "columns": table.source.resolve_columns(options.columns) or None,
        "exclude": table.source.resolve_columns(options.exclude) or None,
        "missing": options.missing or None,
        "by": by[0] if len(by) == 1 else by or None,
        "false_alarm_rate": _DEFAULT_FALSE_ALARM_RATE if rate is None else rate,
        "device": table.device,
        "random_state": options.random_state,
    }


def _parse_bounds_option(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise ValueError(f"--bounds must be LOW,HIGH, got {text!r}.") from None
    return low, high
