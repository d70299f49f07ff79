"""Format values for messages."""

from collections.abc import Sequence
from math import isfinite


def format_list(names: Sequence[object], max_count: int = 40) -> str:
    """Join `names` with commas, truncated after `max_count` of them."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + suffix


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage. A positive value is never rounded to 0.0%."""
    if not isfinite(fraction):
        return "n/a"
    if fraction == 0 or fraction >= 0.001:
        return f"{fraction:.1%}"
    return f"{100 * fraction:.2g}%"


def escape_unprintable(text: object) -> str:
    """Escape the non-printable characters in `text`, so that a terminal cannot interpret them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
