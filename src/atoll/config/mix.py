"""The values of `--data-weights`, and the `[[data]]` tables in which a TOML file may describe a mix."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator

from atoll.core.errors import UserError

_WEIGHT = re.compile(r"(\d{1,20}(\.\d{0,24})?|\.\d{1,24})(e[-+]?\d{1,2})?%?", re.ASCII | re.IGNORECASE)
_TABLE_KEYS = {"data": ("path", "columns", "weight"), "eval_data": ("path", "columns")}


def _as_weights(value: Any) -> tuple[str, ...]:
    """They stay text, so that 0.1 is exactly a tenth on every machine."""
    items = value if isinstance(value, list | tuple) else [value]
    weights = tuple(word for item in items for word in str(item).replace(",", " ").split())
    if not weights or not all(_WEIGHT.fullmatch(weight) and _as_number(weight) for weight in weights):
        raise ValueError("give a number above zero for each source, such as 3,1 or 0.75,0.25")
    return weights


def _as_number(weight: str) -> Fraction:
    return Fraction(weight.removesuffix("%")) / (100 if weight.endswith("%") else 1)


Weights = Annotated[tuple[str, ...], BeforeValidator(_as_weights)]


def shares_of(weights: Sequence[str]) -> tuple[Fraction, ...]:
    """The weights, scaled to add up to 1."""
    numbers = [_as_number(weight) for weight in weights]
    total = sum(numbers)
    return tuple(number / total for number in numbers)


def check_weights(weights: Sequence[str] | None, sources: Sequence[str]) -> None:
    if weights and len(weights) != len(sources):
        raise UserError(
            f"--data-weights needs one weight for each source of --data, but it has {len(weights)} for {len(sources)}. "
            "A folder, or a glob in quotes, is one source."
        )


def without_source_tables(options: Mapping[str, Any]) -> dict[str, Any]:
    """A TOML file's options, with its `[[data]]` and `[[eval_data]]` tables spelled as the flags spell them."""
    flat = dict(options)
    for option, keys in _TABLE_KEYS.items():
        value = options.get(option)
        items = value if isinstance(value, list) else [value]
        if not any(isinstance(item, dict) for item in items):
            continue
        tables = [item if isinstance(item, dict) else {"path": item} for item in items]
        flat[option] = [_as_source(table, option, keys) for table in tables]
        weights = [table["weight"] for table in tables if "weight" in table]
        if weights and (len(weights) < len(tables) or "data_weights" in options):
            raise UserError("Give either a weight in every [[data]] table, or one list of data_weights.")
        if weights:
            flat["data_weights"] = weights
    return flat


def _as_source(table: Mapping[str, Any], option: str, keys: Sequence[str]) -> str:
    for key in table:
        if key not in keys:
            raise UserError(
                f"A [[{option}]] table has the key {key!r}, but it can have only {', '.join(keys)}. "
                "In TOML, the other options go above the first table."
            )
    path = table.get("path")
    if not isinstance(path, str):
        raise UserError(f"Each [[{option}]] table needs a path: a file, folder, glob or hub data set.")
    columns = table.get("columns")
    if isinstance(columns, dict):
        columns = ",".join(f"{ours}={theirs}" for ours, theirs in columns.items())
    if columns and not (isinstance(columns, str) and "=" in columns):
        raise UserError(
            f'The columns of {path} must be a table, as in columns = {{prompt = "mr", completion = "ref"}}.'
        )
    return f"{path}::{columns}" if columns else path
