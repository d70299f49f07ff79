"""Heuristics on column names."""

import re
from functools import lru_cache

_ID_TOKENS = {"id", "ids", "uuid", "guid", "uid", "ssn", "iban", "unnamed", "idx"}
_NUMBER_SUFFIX_TOKENS = {"no", "nr"}
_ENTITY_NAME_PATTERN = (
    "user|cust|customer|client|account|acct|card|member|patient|employee|merchant|terminal"
    "|vendor|supplier|product|sku|device|store|shop"
)
_RECORD_NAME_PATTERN = (
    "order|session|machine|transaction|trans|txn|row|record|serial|cc|invoice|item|policy|ticket"
    "|emp|sensor|event|flow|host|asset|request|case|batch|lot|phone"
)
_COMPOUND_ID_PATTERN = re.compile(
    f".*(?:{_ENTITY_NAME_PATTERN}|{_RECORD_NAME_PATTERN})(?:id|no|nr|num|number|nummer|key)"
    "|.*(?:zip|zipcode|postcode|postalcode)|index|indexlevel|serial|row|phone|pk"
)
_CATEGORY_CODE_TOKENS = {
    "port",
    "code",
    "status",
    "mcc",
    "type",
    "category",
    "protocol",
    "proto",
    "kind",
}
_LABEL_TOKENS = {
    *("label", "labels", "class", "target", "y", "anomaly", "anomalous", "outlier", "abnormal"),
    *("fraud", "fraudulent", "attack", "intrusion", "fault", "faulty", "failure", "defect"),
    *("changepoint", "truth", "laundering", "malicious", "isfraud", "isanomaly"),
}
_LABEL_MODIFIER_TOKENS = {
    *("is", "has", "flag", "flagged", "type", "cat", "true", "ground", "binary", "machine"),
    *("reported", "found", "detected", "confirmed"),
}
_MEASURE_TOKENS = {
    *("amount", "amt", "price", "cost", "value", "total", "sum", "balance", "revenue", "salary"),
    *("income", "size", "bytes", "weight", "length", "duration", "qty", "quantity", "betrag"),
}
_HOUR_NAME_TOKENS = {"hour", "hr", "hh", "stunde", "heure", "hora"}
_DATE_PART_TOKENS = _HOUR_NAME_TOKENS | {
    *("year", "yr", "month", "mnth", "week", "weekday", "day", "dow", "dayofweek", "minute"),
    *("quarter", "season", "doy", "dayofyear", "weekofyear", "weekend", "yearmonth"),
    *("monat", "jahr"),
}
_DATE_PART_STOP_TOKENS = {"of", "the", "in", "is", "name", "num", "number", "no", "iso"}


@lru_cache(64)
def tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase tokens at non-letters and camelCase boundaries."""
    return re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())


def is_id_name(name: str, high_cardinality: bool) -> bool:
    """Match customer_id, TransactionID and "Order No", but not "paid" or "phone calls".

    With `high_cardinality`, an identifier token at any position matches, as in id_cliente.
    """
    tokens = tokenize_name(re.sub("(?i)no[0-9]", "", name))  # NO2 is nitrogen dioxide, not "No. 2"
    if high_cardinality and (_ID_TOKENS & {*tokens} or _NUMBER_SUFFIX_TOKENS & {*tokens[1:][-1:]}):
        return not {*tokens} & {"count", "per", "n"}
    return bool(_ID_TOKENS & {*tokens[-1:]} or _COMPOUND_ID_PATTERN.fullmatch("".join(tokens)))


def is_generated_name(name: str) -> bool:
    """Match the names that file readers generate for unnamed columns."""
    return bool(re.fullmatch("column_[0-9]+|Unnamed: [0-9]+", name))


def is_entity_name(name: str) -> bool:
    """Match customer and "Merchant Name", but not customer_age."""
    return bool(re.fullmatch(f"(?:{_ENTITY_NAME_PATTERN})(?:name)?", "".join(tokenize_name(name))))


def is_category_code_name(name: str) -> bool:
    """Match names of integer-coded categories, such as dst_port and http_status."""
    return bool(_CATEGORY_CODE_TOKENS & {*tokenize_name(name)[-1:]})


def is_label_name(name: str) -> bool:
    """Match names of label columns, such as is_fraud and Class."""
    tokens = set(tokenize_name(name))
    return (
        bool(tokens & _LABEL_TOKENS)
        and tokens <= _LABEL_TOKENS | _LABEL_MODIFIER_TOKENS
        and not re.search("[0-9]", name)
    )


def is_measure_name(name: str) -> bool:
    """Match names of amounts and sizes, such as total_price and bytes_in."""
    return bool(set(tokenize_name(name)) & _MEASURE_TOKENS)


def is_date_part_name(name: str) -> bool:
    """Match names that denote only a part of a date, such as day_of_week."""
    tokens = set(tokenize_name(name))
    return bool(tokens & _DATE_PART_TOKENS) and tokens <= _DATE_PART_TOKENS | _DATE_PART_STOP_TOKENS


def is_hour_name(name: str) -> bool:
    """Match hour and hour_of_day, but not kwh_per_hour."""
    return bool(set(tokenize_name(name)) & _HOUR_NAME_TOKENS) and is_date_part_name(name)
