"""Declarations of the commands and their options. Implementations are imported on demand."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gpu_anomaly.cli import console
from gpu_anomaly.cli.options import CommandOptions, DetectorKind

app = typer.Typer(
    help="Detect anomalies in tables and time series.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_TABLE_HELP = (
    "Delimited text, a workbook, JSON Lines, Parquet, Feather or .npy. Several files, a directory "
    "or a glob pattern are read as one table, and - is standard input. Any path may be an s3:// "
    "URL."
)
_COLUMN_LIST_HELP = "Comma-separated names or 1-based indices; may be repeated."

CommandDeclaration = Callable[..., None]

# Paths are typed as str, because Path collapses the // of a URL and drops a trailing slash.
DataArgument = Annotated[list[str], Argument(help=_TABLE_HELP)]
ModelArgument = Annotated[str, Argument(help="A model file.")]
OutputTableOption = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="PATH",
        help="The .csv or .parquet file to write, a DIRECTORY/ of Parquet files, or - for "
        "standard output.",
        callback=console.set_output_path,
    ),
]
OutputModelOption = Annotated[
    str, Option("--output", "-o", metavar="PATH", help="The model file to write.")
]
TopOption = Annotated[
    int | None, Option(min=1, help="Write only the N highest-scoring rows, in descending order.")
]
ReportOption = Annotated[
    str | None, Option(metavar="PATH", help="Also write an HTML report to this file.")
]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
IncidentsOption = Annotated[
    str | None, Option(metavar="PATH", help="Also write a log's incidents to this file.")
]
StateOption = Annotated[
    Path | None, Option(help="A checkpoint file, from which to resume after a restart.")
]
ValidationOption = Annotated[
    str | None, Option(metavar="PATH", help="Labelled rows on which to tune the threshold for F1.")
]
FdrOption = Annotated[
    float | None, Option(help="Flag rows with at most this false discovery rate.")
]


def _build_option(
    name: str,
    value_type: Any,
    help_text: str,
    *flags: str,
    default: object = None,
    **typer_options: Any,
) -> Parameter:
    """Build the keyword-only parameter from which Typer creates a shared option."""
    annotation = Annotated[value_type | None, Option(*flags, help=help_text, **typer_options)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_LABEL_OPTION = _build_option("label", str, "The label column, in which 1 marks an anomaly.")
_REQUIRED_LABEL_OPTION = _LABEL_OPTION.replace(default=Parameter.empty)
_ENCODING_OPTION = _build_option("encoding", str, "The text encoding, to override detection.")
_INPUT_OPTIONS = (
    _build_option(
        "anomaly_label",
        list[str],
        "A label value that marks an anomaly, if labels are not 0/1; may be repeated.",
    ),
    _build_option(
        "missing", list[str], "A value to read as missing, as in --missing=-200; may be repeated."
    ),
    _build_option("decimal", str, "The decimal mark (. or ,), if the file is ambiguous."),
    _build_option(
        "header", bool, "Whether the first row holds column names.", "--header/--no-header"
    ),
    _ENCODING_OPTION,
    _build_option("skip_lines", str, "Line numbers to skip, as in 1-3,502."),
    _build_option("sheet", str, "The workbook sheet, by name or 1-based index."),
    _build_option(
        "device", str, "auto, cpu, cuda, cuda:N, or all for every local GPU.", default="auto"
    ),
)
_SCHEDULER_OPTION = _build_option("scheduler", str, "The address of a Dask scheduler.")
_MATCHED_COLUMNS_OPTION = _build_option(
    "columns", list[str], "The input columns in the model's order, if their names differ."
)
_FIT_OPTIONS = (
    _build_option("columns", list[str], f"Use exactly these columns. {_COLUMN_LIST_HELP}"),
    _build_option("exclude", list[str], f"Skip these columns. {_COLUMN_LIST_HELP}"),
    _build_option(
        "by", list[str], f"Group by these columns, with a model per group. {_COLUMN_LIST_HELP}"
    ),
    _build_option("trim", float, "gaussian, diagonal: the fraction of rows to trim as outliers."),
    _build_option("n_components", int, "mixture: the number of components."),
    _build_option("n_neighbors", int, "nearest: the number of neighbours to average. [default: 3]"),
    _build_option(
        "random_state",
        int,
        "The seed for all random sampling.",
        "--random-state",
        "--seed",
        default=0,
        min=0,
    ),
)
_DETECTOR_OPTIONS = (
    _build_option(
        "detector", DetectorKind, "guided also learns from --label; monitor is for logs."
    ),
    _build_option("time", list[str], "A log's time column, or its date and time-of-day columns."),
    _build_option(
        "day_first",
        bool,
        "The field order of ambiguous dates, such as 03/04/2024.",
        "--day-first/--month-first",
    ),
    _build_option("time_zone", str, "The time zone of a log's seasonality, as in Europe/Berlin."),
    _build_option(
        "period", str, "A log's seasonal period, in rows or as a duration such as 250min; or none."
    ),
)
_VORNSA_OPTIONS = (
    _build_option("self_radius", float, "vornsa: the radius of the normal region around a row."),
    _build_option("min_radius", float, "vornsa: the minimum radius of a sphere."),
    _build_option("bounds", str, "vornsa: the range of every column, as LOW,HIGH."),
    _build_option("max_sites", int, "vornsa: the maximum number of training rows to keep."),
)
_RATE_OPTION = _build_option(
    "false_alarm_rate", float, "The fraction of normal rows to flag. [default: 0.01]"
)
_CALIBRATION_RATE_OPTION = _build_option(
    "false_alarm_rate", float, "The fraction of normal rows to flag. [default: the model's]"
)
_SHARE_OPTION = _build_option(
    "false_alarm_rate",
    float,
    "The fraction of rows to flag. [default: 0.01]",
    "--false-alarm-rate",
    "--share",
)


@cache
def _import_command_module(module_name: str) -> ModuleType:
    """Import a `cli` submodule with garbage collection disabled.

    Imports create no garbage, and collections during them take 10% of a small job's time.
    """
    gc.disable()
    try:
        return import_module(f"gpu_anomaly.cli.{module_name}")
    finally:
        gc.freeze()
        gc.enable()


def _register_command(
    module_name: str, *shared_parameters: Parameter, unbuffered: bool = False
) -> Callable[[CommandDeclaration], None]:
    """Return a decorator that registers a function's signature and docstring as a command.

    Command `NAME` is implemented by `run_NAME` in `module_name`. That function receives the
    declared arguments positionally, then the values of any `shared_parameters` as one
    `CommandOptions`. Unless `unbuffered` is true, messages are printed after it finishes.
    """

    def register(declaration: CommandDeclaration) -> None:
        declared_parameters = signature(declaration).parameters

        @wraps(declaration)
        def run_command(**values: object) -> None:
            shared_values = {
                parameter.name: values.pop(parameter.name) for parameter in shared_parameters
            }
            module = _import_command_module(module_name)
            implementation = getattr(module, f"run_{declaration.__name__}")
            arguments = [values[name] for name in declared_parameters]
            if shared_parameters:
                arguments.append(CommandOptions.from_arguments(shared_values))
            with nullcontext() if unbuffered else console.buffer_output():
                implementation(*arguments)

        parameters = [*declared_parameters.values(), *shared_parameters]
        vars(run_command)["__signature__"] = Signature(parameters)
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        app.command()(run_command)

    return register


@_register_command(
    "commands",
    _SHARE_OPTION,
    *_DETECTOR_OPTIONS,
    *_FIT_OPTIONS,
    _LABEL_OPTION,
    *_INPUT_OPTIONS,
    _SCHEDULER_OPTION,
)
def detect(
    data: DataArgument,
    output: OutputTableOption,
    top: TopOption = None,
    report: ReportOption = None,
    incidents: IncidentsOption = None,
) -> None:
    """Rank unlabelled rows, and flag the top fraction.

    A label column is used only to evaluate the result.
    """


@_register_command(
    "commands",
    _RATE_OPTION,
    *_DETECTOR_OPTIONS,
    *_FIT_OPTIONS,
    *_VORNSA_OPTIONS,
    _LABEL_OPTION,
    *_INPUT_OPTIONS,
    _SCHEDULER_OPTION,
)
def fit(
    train: DataArgument,
    output: OutputModelOption,
    validation: ValidationOption = None,
    report: ReportOption = None,
) -> None:
    """Fit a model to normal rows, and save it.

    With --label, only the rows labelled normal are used.
    """


@_register_command(
    "commands", _MATCHED_COLUMNS_OPTION, _LABEL_OPTION, *_INPUT_OPTIONS, _SCHEDULER_OPTION
)
def score(
    model: ModelArgument,
    data: DataArgument,
    output: OutputTableOption,
    top: TopOption = None,
    fdr: FdrOption = None,
    report: ReportOption = None,
    incidents: IncidentsOption = None,
) -> None:
    """Score every row of a table, and flag the anomalies."""


@_register_command("monitoring", _ENCODING_OPTION, unbuffered=True)
def watch(model: ModelArgument, state: StateOption = None) -> None:
    """Monitor a CSV or JSON Lines log on standard input.

    Prints a line of JSON when an incident opens or closes.
    """


@_register_command(
    "commands",
    _CALIBRATION_RATE_OPTION,
    _MATCHED_COLUMNS_OPTION,
    _LABEL_OPTION,
    *_INPUT_OPTIONS,
    _SCHEDULER_OPTION,
)
def calibrate(model: ModelArgument, normal: DataArgument, output: OutputModelOption) -> None:
    """Calibrate the threshold and p-values on held-out normal rows."""


@_register_command(
    "commands", _REQUIRED_LABEL_OPTION, _MATCHED_COLUMNS_OPTION, *_INPUT_OPTIONS, _SCHEDULER_OPTION
)
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a model against labels.

    Prints the detection rate, false alarm rate, precision, F1 and ROC AUC.
    """


@_register_command(
    "comparison", _REQUIRED_LABEL_OPTION, *_FIT_OPTIONS, *_VORNSA_OPTIONS, *_INPUT_OPTIONS
)
def compare(data: DataArgument, as_json: JsonOption = False) -> None:
    """Fit, tune and test every applicable detector on one split."""


@_register_command("info")
def info(model: Annotated[str | None, Argument(help="A model file.")] = None) -> None:
    """Describe a model, or list the available devices."""


@_register_command("demo", unbuffered=True)
def demo(
    image_path: Annotated[Path, Option("--output", "-o", help="The image file to write.")] = Path(
        "demo.png"
    ),
) -> None:
    """Run offline examples of fitting, scoring and reporting."""


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    console.print_warning(str(message))


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments`, or with `sys.argv` if they are None."""
    # SystemExit unwinds the stack, which deletes incomplete files. The default handler does not.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    atexit.register(gc.freeze)  # avoids a garbage collection over all modules at shutdown
    console.set_output_path(None)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="gpu-anomaly")
        except Exception as error:
            if os.environ.get("GPU_ANOMALY_TRACEBACK"):
                raise
            console.print_error(error)
            sys.exit(1)
        finally:
            gc.unfreeze()  # an in-process caller's objects must remain collectable
