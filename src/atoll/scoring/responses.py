"""The text that a metric scores, made in one way of a reference response and of the model's completion."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

_THINK = "<think>"
_END_THINK = "</think>"


class Response(Struct, frozen=True):
    text: str
    """Its words, and a line of JSON for each tool call."""
    reasoning: str = ""
    is_cut: bool = False
    """Whether it has reached the limit on new tokens."""


def make_response(content: str, reasoning: str, calls: Sequence[Mapping[str, Any]], is_cut: bool = False) -> Response:
    """Data may teach think tags to a model whose chat template does not know them, so those are split off here."""
    if _END_THINK in content:
        thought, _, content = content.rpartition(_END_THINK)
        reasoning += thought.strip().removeprefix(_THINK)
    elif content.lstrip().startswith(_THINK):
        reasoning += content.lstrip().removeprefix(_THINK)
        content = ""
    lines = [content.strip(), *(_call_as_text(call["function"]) for call in calls)]
    return Response("\n".join(filter(None, lines)), reasoning.strip(), is_cut)


def _call_as_text(function: Mapping[str, Any]) -> str:
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return json.dumps({"name": function["name"], "arguments": arguments}, ensure_ascii=False, sort_keys=True)
