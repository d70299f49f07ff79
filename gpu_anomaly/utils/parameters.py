"""Validate estimator parameters. An invalid value is an error, and never replaced by a default."""

from numbers import Integral, Real


def check_number(
    name: str,
    value: object,
    low: float,
    high: float,
    brackets: str = "()",
    *,
    allow_auto: bool = False,
) -> None:
    """Raise ValueError unless `value` is a number between `low` and `high`.

    `brackets` uses interval notation: a round bracket excludes its bound, and a square one includes
    it. With `allow_auto`, the string "auto" is valid too.
    """
    if allow_auto and isinstance(value, str) and value == "auto":
        return
    left, right = brackets[0], brackets[1]
    if isinstance(value, Real) and not isinstance(value, bool):
        is_included_bound = (left == "[" and value == low) or (right == "]" and value == high)
        if low < float(value) < high or is_included_bound:
            return
    auto_prefix = '"auto" or ' if allow_auto else ""
    raise ValueError(
        f"{name} must be {auto_prefix}a number in {left}{low:g}, {high:g}{right}, got {value!r}."
    )


def check_integer(
    name: str, value: object, low: int, high: int, *, allow_auto: bool = False
) -> None:
    """Raise ValueError unless `value` is an integer from `low` to `high`, inclusive.

    With `allow_auto`, the string "auto" is valid too.
    """
    if allow_auto and isinstance(value, str) and value == "auto":
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        auto_prefix = '"auto" or ' if allow_auto else ""
        raise ValueError(
            f"{name} must be {auto_prefix}an integer from {low} to {high:,}, got {value!r}."
        )
