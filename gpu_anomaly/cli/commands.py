"""The detect, fit, score, calibrate and evaluate commands."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import gpu_anomaly
from gpu_anomaly import io
from gpu_anomaly.cli import console
from gpu_anomaly.cli.estimators import (
    build_detector,
    is_detector_unspecified,
    resolve_detector_kind,
)
from gpu_anomaly.cli.monitoring import group_into_incidents, is_log_input, rank_as_log
from gpu_anomaly.cli.options import CommandOptions, DetectorKind
from gpu_anomaly.cli.output import print_drift_warning, print_metrics, print_summary
from gpu_anomaly.utils.filesystem import parse_location
from gpu_anomaly.utils.formatting import format_percent

if TYPE_CHECKING:
    import pyarrow as pa
    from distributed import Client

    from gpu_anomaly import Monitor, TableDetector
    from gpu_anomaly.detectors.base import Detector
    from gpu_anomaly.pipeline.model import Model
    from gpu_anomaly.preprocessing.table_schema import TableSchema
    from gpu_anomaly.results.summary import ScoringSummary

# The default `trim` of a Gaussian in `detect`, whose training rows include the anomalies.
_DEFAULT_DETECT_TRIM = 0.25


@contextmanager
def open_input_table(
    paths: list[str], options: CommandOptions, optional_columns: Collection[str] = ()
) -> Iterator[io.FileTable]:
    """Connect to the device or cluster in `options`, and yield the table at `paths`."""
    with gpu_anomaly.connect(options.device, options.scheduler) as (device, client):
        yield _read_input_table(paths, options, device, client, optional_columns)


def _read_input_table(
    paths: str | list[str],
    options: CommandOptions,
    device: str,
    client: "Client | None",
    optional_columns: Collection[str] = (),
) -> io.FileTable:
    return io.read_table(
        paths,
        label=options.label,
        anomaly_label=options.anomaly_label,
        missing=options.missing,
        decimal=options.decimal,
        header=options.header,
        encoding=options.encoding,
        skip_lines=options.skip_lines,
        sheet=options.sheet,
        optional=optional_columns,
        device=device,
        client=client,
    )


def _print_plan(
    model: "TableDetector | Monitor", table: io.FileTable, options: CommandOptions
) -> None:
    if table.source.has_detected_layout and not table.source.has_header and options.header is None:
        console.print_line(
            "No header was found. If the first row holds column names, pass --header.", stderr=True
        )
    console.print_lines(model.plan_.format_summary())


def _score_and_write(
    model: "Detector | Model",
    table: io.FileTable,
    report_path: str | None,
    incidents_path: str | None = None,
    grouped_incidents: "pa.Table | None" = None,
    **score_options: Any,
) -> "ScoringSummary":
    """Call `score_table`, and write the report and incidents before its output is committed."""

    def write_extra_outputs(summary: "ScoringSummary") -> None:
        # A monitor's incidents take another pass, which needs the open cluster connection.
        incidents = summary.incidents if grouped_incidents is None else grouped_incidents
        if incidents_path is not None:
            io.write_incidents(incidents_path, incidents)
        if report_path is not None:
            from gpu_anomaly.reporting import render_report

            render_report(summary, grouped_incidents).save(report_path)

    with console.show_progress():
        return io.score_table(model, table, finish=write_extra_outputs, **score_options)


def run_detect(
    data_paths: list[str],
    output_path: str,
    top: int | None,
    report_path: str | None,
    incidents_path: str | None,
    options: CommandOptions,
) -> None:
    _check_output_names(output_path, incidents_path)
    io.check_destinations([output_path], [data_paths], report=report_path, incidents=incidents_path)
    kind = resolve_detector_kind(options, None)
    if kind is DetectorKind.guided:
        raise ValueError("detect does not support --detector guided. Use fit, and then score.")
    with open_input_table(data_paths, options) as table:
        with console.show_progress():
            model, ranking, grouped_incidents = _rank_table(
                kind, options, table, needs_incidents=incidents_path is not None
            )
        _print_plan(model, table, options)
        summary = _score_and_write(
            ranking,
            table,
            report_path,
            incidents_path,
            grouped_incidents,
            output=output_path,
            top=top,
        )
    console.print_line(
        f"Flagging the top {100 * model.false_alarm_rate:g}% of rows by score. That fraction is a "
        "parameter (--share), not an estimate of the anomaly rate."
    )
    incidents = summary.incidents if grouped_incidents is None else grouped_incidents
    print_summary(summary, incidents)
    _print_written_paths(output_path, report_path, incidents_path)


def _rank_table(
    kind: DetectorKind | None, options: CommandOptions, table: io.FileTable, needs_incidents: bool
) -> "tuple[TableDetector | Monitor, Model, pa.Table | None]":
    """Return the detector, its ranking model, and incidents or None.

    Incidents are returned only for a log whose rows were scored independently.
    """
    if monitor_and_ranking := rank_as_log(options, table):
        return *monitor_and_ranking, None
    trim = _DEFAULT_DETECT_TRIM if options.trim is None else options.trim
    model = build_detector(kind, replace(options, trim=trim), table)
    ranking = model.rank(table).model_
    if needs_incidents or not is_detector_unspecified(options):
        incidents = group_into_incidents(ranking, options, table, required=needs_incidents)
        return model, ranking, incidents
    return model, ranking, None


def run_fit(
    train_paths: list[str],
    output_path: str,
    validation_path: str | None,
    report_path: str | None,
    options: CommandOptions,
) -> None:
    io.check_destinations([], [train_paths, validation_path], model=output_path, report=report_path)
    kind = resolve_detector_kind(options, DetectorKind.mixture)
    if validation_path is not None and options.label is None:
        raise ValueError("--validation needs --label, to specify the label column.")
    if kind is DetectorKind.guided and options.label is None:
        raise ValueError("--detector guided needs --label, to specify the column of review labels.")
    unlabelled_options = replace(options, label=None, anomaly_label=[])
    # A reviewed file has a label column, and possibly comment columns, that other files lack.
    optional_columns = [
        options.label or "",
        *options.exclude,
        *",".join(options.exclude).split(","),
    ]
    with open_input_table(train_paths, unlabelled_options, optional_columns) as table:
        validation_table = None
        if validation_path is not None:
            validation_options = replace(options, skip_lines=None, sheet=None)
            validation_table = _read_input_table(
                validation_path, validation_options, table.device, table.client
            )
        # If only the validation table has the label column, all training rows are normal.
        if validation_table is None or validation_table.header.label in table.header.names:
            table = table.with_labels(options.label, options.anomaly_label)
        if is_detector_unspecified(options) and is_log_input(options, table):
            kind = DetectorKind.monitor
            console.print_line(
                "Detected a time-ordered log, so fitting a monitor. Pass --detector mixture to "
                "score rows independently."
            )
        elif options.time and kind is not DetectorKind.monitor:
            raise ValueError(f"--time does not apply to --detector {kind}.")
        model = build_detector(kind, options, table)
        with console.show_progress():
            model.fit(table)
        _print_plan(model, table, options)
        description = getattr(model, "detector", "a Monitor")
        n_rows = cast("TableSchema", model.model_.schema).n_rows
        console.print_line(f"Fitted {description} on {n_rows:,} normal rows.", "bold")
        if kind is DetectorKind.guided:
            n_confirmed = len(cast("TableDetector", model).confirmed_)
            console.print_line(f"It learned from {n_confirmed:,} confirmed anomalies.")
            table, _ = table.split_reviews()  # so that the report accepts missing labels
        console.print_lines(table.source.notes)
        if validation_table is not None:
            table = validation_table
            model.tune_threshold(table)
        if validation_table is not None or report_path is not None:
            summary = _score_and_write(model, table, report_path)
        if validation_table is not None:
            console.print_line(
                f"Threshold {model.threshold_:.6g}, tuned for F1 on {summary.n_scored:,} rows:"
            )
            print_metrics(summary)
    model.save(output_path)
    _print_written_paths(output_path, report_path)


def run_score(
    model_path: str,
    data_paths: list[str],
    output_path: str,
    top: int | None,
    fdr: float | None,
    report_path: str | None,
    incidents_path: str | None,
    options: CommandOptions,
) -> None:
    _check_output_names(output_path, incidents_path)
    io.check_destinations(
        [output_path], [model_path, data_paths], report=report_path, incidents=incidents_path
    )
    saved = io.read_model(model_path)
    if incidents_path is not None and saved.detector != "Monitor":
        raise ValueError(
            f"--incidents needs a Monitor, got a {saved.detector}. Fit one with --detector monitor."
        )
    with open_input_table(data_paths, options) as table:
        summary = _score_and_write(
            saved.model,
            table,
            report_path,
            incidents_path,
            output=output_path,
            top=top,
            fdr=fdr,
            columns=options.columns,
        )
    print_summary(summary, summary.incidents)
    _print_written_paths(output_path, report_path, incidents_path)


def run_calibrate(
    model_path: str, normal_paths: list[str], output_path: str, options: CommandOptions
) -> None:
    io.check_destinations([], [model_path, normal_paths], model=output_path)
    with open_input_table(normal_paths, options) as table:
        model = gpu_anomaly.load(model_path, table.device)
        if options.false_alarm_rate is not None:
            model.set_params(false_alarm_rate=options.false_alarm_rate)
        label = getattr(model.model_.schema, "label", None)
        if options.label is None and label in table.source.names:
            console.print_line(f"Using only the rows labelled normal in column {label}.")
            table = table.with_labels(label, options.anomaly_label)
        previous_threshold = model.threshold_
        with console.show_progress():
            model.calibrate(table.encode_for_model(model, options.columns))
    model.save(output_path)
    console.print_lines(table.source.notes)
    console.print_line(
        f"Calibrated on {len(model.calibration_scores_):,} rows for a false alarm rate of "
        f"{format_percent(model.model_.calibration.flag_rate)}. The threshold changed from "
        f"{previous_threshold:.6g} to {model.threshold_:.6g}."
    )
    _print_written_paths(output_path)


def run_evaluate(
    model_path: str,
    data_paths: list[str],
    report_path: str | None,
    as_json: bool,
    options: CommandOptions,
) -> None:
    io.check_destinations([], [model_path, data_paths], report=report_path)
    model = io.read_model(model_path).model
    with open_input_table(data_paths, options) as table:
        summary = _score_and_write(model, table, report_path, columns=options.columns)
    if summary.metrics is None:
        raise ValueError(f"{table.source.path} has no row with enough non-missing values to score.")
    if as_json:
        counts = {"rows": summary.n_rows, "missing": summary.n_rows - summary.n_scored}
        console.print_json(summary.metrics | counts)
        print_drift_warning(summary)
        return
    print_summary(summary, summary.incidents)
    _print_written_paths(report_path)


def _check_output_names(output_path: str, incidents_path: str | None) -> None:
    io.check_output_suffix(output_path)
    if incidents_path is not None:
        io.check_output_suffix(incidents_path, allow_directory=False)


def _print_written_paths(*paths: str | None) -> None:
    for path in filter(None, paths):
        if path != "-":
            console.print_line(f"Wrote {parse_location(path)}")
