"""Parsed command-line options. This module has no slow imports, to keep --help fast."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class DetectorKind(StrEnum):
    """The values of --detector."""

    mixture = "mixture"
    gaussian = "gaussian"
    diagonal = "diagonal"
    vornsa = "vornsa"
    nearest = "nearest"
    guided = "guided"
    monitor = "monitor"


@dataclass(frozen=True)
class CommandOptions:
    """Options shared between commands. Each command exposes the subset that applies to it."""

    columns: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    label: str | None = None
    anomaly_label: list[str] = field(default_factory=list)
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None
    skip_lines: str | None = None
    sheet: str | None = None
    by: list[str] = field(default_factory=list)
    time: list[str] = field(default_factory=list)
    day_first: bool | None = None
    time_zone: str | None = None
    period: str | None = None
    detector: DetectorKind | None = None
    false_alarm_rate: float | None = None
    trim: float | None = None
    n_components: int | None = None
    n_neighbors: int | None = None
    self_radius: float | None = None
    min_radius: float | None = None
    bounds: str | None = None
    max_sites: int | None = None
    random_state: int = 0
    device: str = "auto"
    scheduler: str | None = None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "CommandOptions":
        """Build the options from parsed `arguments`, in which None selects the default."""
        return cls(**{name: value for name, value in arguments.items() if value is not None})
