"""Calls reward functions that are written for TRL's `GRPOTrainer`. It runs in the functions' own process."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

_LIST_NAMES = {"prompts", "completions", "completion_ids"}
_OTHER_NAMES = {"trainer_state", "log_extra", "log_metric"}
_NAMED_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def has_trl_signature(function: Callable[..., Any]) -> bool:
    """TRL passes keywords, so such a function has TRL's names for its parameters, or takes only keywords."""
    parameters = _parameters(function)
    names = [parameter.name for parameter in parameters]
    if names == ["completions", "row"]:
        return False  # TRL could not call it.
    takes_only_keywords = [parameter.kind for parameter in parameters] == [Parameter.VAR_KEYWORD]
    return takes_only_keywords or bool(_LIST_NAMES.intersection(_named(function)))


def required_columns(function: Callable[..., Any]) -> list[str]:
    named = _named(function)
    required = [name for name, parameter in named.items() if parameter.default is Parameter.empty]
    return [name for name in required if name not in _LIST_NAMES | _OTHER_NAMES]


def call(function: Callable[..., Any], lists: dict[str, list[Any]], state: dict[str, Any]) -> Any:
    """A function without `**kwargs` gets only the keywords that it names."""
    keywords = lists | {"trainer_state": SimpleNamespace(**state), "log_extra": _discard, "log_metric": _discard}
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in _parameters(function)):
        named = _named(function)
        keywords = {name: value for name, value in keywords.items() if name in named}
    return function(**keywords)


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A function that is written in C may have no signature.
        return []


def _named(function: Callable[..., Any]) -> dict[str, Parameter]:
    return {parameter.name: parameter for parameter in _parameters(function) if parameter.kind in _NAMED_KINDS}


def _discard(*_: Any, **__: Any) -> None:
    pass
