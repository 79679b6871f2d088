"""The text of `--lora-targets`. `models/adapters/targets.py` matches it with a model's layers."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

ALL_LINEAR = "all-linear"
_MAX_LENGTH = 65536
_OTHER_GROUP_NAMES = {"all": ALL_LINEAR, "all_linear": ALL_LINEAR, "attn": "attention", "ffn": "mlp"}


def is_pattern(targets: str) -> bool:
    """Whether it is one regular expression, and no list of names."""
    return bool(re.search(r"[*+?|\\^$(\[{]", targets))


def _canonical(value: Any) -> str | None:
    """The same targets give the same text, since that is part of a run's identity. The default gives None."""
    if value is None:
        return None
    items = sorted(value, key=str) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(item, str) for item in items) or sum(map(len, items)) > _MAX_LENGTH:
        raise ValueError("give names such as q_proj,v_proj, or attention or mlp")
    if any(map(is_pattern, items)):
        if len(items) > 1:
            raise ValueError("give either names, or one regular expression")
        try:
            re.compile(items[0])
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is neither names with commas between, nor a regular expression ({error})") from None
        return items[0]
    names = {_OTHER_GROUP_NAMES.get(name, name) for name in " ".join(items).replace(",", " ").split()}
    if not names:
        raise ValueError("give names such as q_proj,v_proj, or attention or mlp")
    if ALL_LINEAR in names and len(names) > 1:
        raise ValueError(f"give {ALL_LINEAR} alone")
    return None if ALL_LINEAR in names else ",".join(sorted(names))


TargetNames = Annotated[str | None, BeforeValidator(_canonical)]
