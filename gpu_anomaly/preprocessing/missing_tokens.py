"""The built-in tokens that denote a missing value."""

_NULL_TOKENS = ("", "NA", "N/A", "<NA>", "NaN", "-NaN", "Null", "None", "?", "\\N", '=""')
_UNDEFINED_TOKENS = ("undefined", "NaT", "nil")
_SPREADSHEET_ERRORS = "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC!"
_LOCALIZED_SPREADSHEET_ERRORS = (
    "#NV #WERT! #ZAHL! #VALEUR! #N/D #¡DIV/0! #¡VALOR! #\u041d/Д #ДЕЛ/0!"
)
_INFINITY_TOKENS = [sign + token for sign in ("", "+", "-") for token in ("Inf", "Infinity", "∞")]
_DASH_TOKENS = frozenset(("-", "--", "---", "\u2013", "\u2014", "\u2212"))
"""A lone dash is missing in a numeric column, but a value in a category or a label (+ and -)."""
MISSING_TOKENS = _DASH_TOKENS | frozenset(
    variant
    for token in (
        *_NULL_TOKENS,
        *_UNDEFINED_TOKENS,
        *_SPREADSHEET_ERRORS.split(),
        *_LOCALIZED_SPREADSHEET_ERRORS.split(),
        *_INFINITY_TOKENS,
    )
    for variant in (token, token.lower(), token.upper())
)
"""The tokens that denote a missing value in a numeric or time column."""
MISSING_LEVEL_TOKENS = frozenset(
    {token for token in MISSING_TOKENS - _DASH_TOKENS if not token[:1].isalpha()}
    | {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"}
)
"""The subset for a text column: the tokens that are not words, and the words that pandas uses."""
