"""What the configs of all verbs share: types of values, validation with plain messages, and TOML files."""

import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError

from atoll.config.mix import without_source_tables
from atoll.config.scopes import option_names
from atoll.config.spellings import find_spelling
from atoll.core.bounded_reads import load_toml
from atoll.core.errors import UserError
from atoll.core.text import is_utf8, printable

FORMAT = 1
C = TypeVar("C")

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ",".join(f"{ours}={theirs}" for ours, theirs in value.items())
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _as_sources(value: Any) -> Any:
    """One source stays text, as in the configs of runs that have only one."""
    names = [_as_text(item) for item in value] if isinstance(value, list | tuple) else [_as_text(value)]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError("give a file, folder, glob or hub data set, or a list of them")
    return names[0] if len(names) == 1 else tuple(names)


def _as_day(value: Any) -> str:
    try:
        return date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("give a date such as 2026-01-31") from None


def _as_size(value: Any) -> str:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{0,15}\.?[0-9]{1,15} ?([kmgt]i?b?|b)?", text, re.IGNORECASE):
        raise ValueError("give a size such as 1200MB or 1.5GB")
    if text[-1] in "iI":  # As Kubernetes writes it.
        text += "B"
    if not _BYTES.validate_python(text):
        raise ValueError("give a size above zero")
    return text


_BYTES = TypeAdapter(ByteSize)
Day = Annotated[str, BeforeValidator(_as_day)]
Size = Annotated[str, BeforeValidator(_as_size)]
Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Sources = Annotated[str | tuple[str, ...], BeforeValidator(_as_sources)]
Listed = Annotated[str, BeforeValidator(_as_list), Field(min_length=1, max_length=4096)]
Count = Annotated[int, Field(gt=0, le=10**12)]
SmallCount = Annotated[int, Field(gt=0, le=4096)]
Seconds = Annotated[float, Field(ge=0.2, le=86400)]
"""A timeout."""
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]


def listed(sources: str | Sequence[str] | None) -> list[str]:
    """The value of an option that takes one source or several."""
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else list(sources or ())


def size_bytes(size: str | None) -> int | None:
    return int(_BYTES.validate_python(size)) if size else None


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def make(config_class: type[C], values: Mapping[str, Any]) -> C:
    """A validated config. A mistake raises `UserError`."""
    known = option_names(config_class)
    for key in values:
        if key not in known:
            advice = advice_for_unknown(config_class, key) or _closest_option(key, known)
            raise UserError(f"There is no option {key}. {advice}".strip())
    check_utf8(values)
    try:
        return config_class(**values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        reason = reason[0].upper() + reason[1:]
        raise UserError(f"{flag(str(first['loc'][0]))} cannot be {first['input']!r}. {reason}.") from None


def advice_for_unknown(config_class: Any, name: str, spell: Callable[[str], str] = str) -> str:
    """What to use in place of an option of another project or of another verb. Empty if `name` is neither."""
    spelling = find_spelling(name, option_names(config_class))
    if spelling:
        return f"Did you mean {spell(spelling.option)}? {spelling.note}".strip()
    for refusal in getattr(config_class, "refusals", ()):
        if refusal.feature.option == name:
            return f"{refusal.reason} {refusal.fix}"
    return ""


def _closest_option(name: str, known: Sequence[str]) -> str:
    matches = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {matches[0]}?" if matches else ""


def check_utf8(options: Mapping[str, Any]) -> None:
    """Options end up in TOML, JSON and tokenizers, none of which can hold other bytes."""
    for key, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str | os.PathLike) and not is_utf8(os.fsdecode(item)):
                shown = printable(os.fsdecode(item))
                raise UserError(f"The {key} option, {shown}, is not UTF-8. If it names a file or folder, rename that.")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's options. Keys may be spelled as flags or as fields."""
    try:
        found = load_toml(Path(path))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as a TOML file of options: {error}") from None
    if not found:
        raise UserError(f"{path} holds no options.")
    version = found.pop("format", FORMAT)
    if version != FORMAT:
        raise UserError(f"{path} has format {version!r}, and this atoll reads format {FORMAT}. Upgrade atoll.")
    values = {key.lower().replace("-", "_"): value for key, value in found.items()}
    if len(values) < len(found):
        raise UserError(f"{path} gives one option twice, in different spellings.")
    return without_source_tables(values)


def column_names(columns: str | None) -> dict[str, str]:
    """The value of `--columns`: atoll's names, mapped to the file's."""
    pairs = [pair.partition("=") for pair in columns.split(",")] if columns else []
    names = {ours.strip(): theirs.strip() for ours, _, theirs in pairs}
    if len(names) < len(pairs) or not all([*names, *names.values()]):
        raise UserError(f"--columns {columns} must name each column once, as in prompt=mr,completion=ref.")
    return names
