"""Format versions of JSON that other programs read too: each object has its own `format`, so there is no header."""

from typing import Any

from msgspec import Struct

from atoll.core.errors import UserError

LOG_FORMAT = 1
"""Of `metrics.jsonl`, `events.jsonl` and `samples.jsonl`."""


class Versioned(Struct, gc=False):
    """Decode this first: the other fields of a newer format may be anything."""

    format: Any = None


def check_format(source: object, found: object, known: int) -> None:
    """`found` is None where an object has no `format`, which means 1."""
    if isinstance(found, int | float) and found > known:
        raise UserError(f"{source} has format {found}, and this atoll reads format {known}. Upgrade atoll.")
