"""Spells out the options of a function that takes `**options`, from its config class."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from atoll.api.arguments import FUNCTION_OPTIONS, SOURCE_OPTIONS
from atoll.config.descriptions import by_section, describe_options
from atoll.config.options import Day, Listed, Size, Text

F = TypeVar("F", bound=Callable[..., Any])

_TYPES_OF_OPTIONS = {
    **dict.fromkeys((*SOURCE_OPTIONS, "prompts"), "Data | None"),
    **dict.fromkeys(FUNCTION_OPTIONS, "Functions | None"),
    "objective": "str | Objective | type[Objective]",
    "columns": "str | Mapping[str, str] | None",
}
_TYPES_OF_VALIDATORS = [(Text, "StrPath"), (Listed, "str | Sequence[Any]"), (Size, "str | int"), (Day, "str | date")]
"""What each alias's validator takes."""
_DOC_WIDTH = 100


class TypeText(str):
    """An annotation as it is written in the stub."""

    def __repr__(self) -> str:
        return str(self)


def with_options(function: F, config_class: Any) -> F:
    """Give `function` the signature and the docstring that `inspect.signature` and `help` show."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = [_parameter(field) for field in dataclasses.fields(config_class) if _is_keyword(field)]
    parameters = [each.replace(annotation=TypeText(each.annotation)) for each in own] + options
    returned = TypeText(signature.return_annotation)
    function.__signature__ = inspect.Signature(parameters, return_annotation=returned)  # type: ignore[attr-defined]
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{_option_docs(config_class, {each.name for each in options})}"
    return function


def _is_keyword(field: dataclasses.Field[Any]) -> bool:
    """`json` is accepted, but only says how the command prints."""
    return bool(field.kw_only) and field.name != "json"


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    annotation = TypeText(_TYPES_OF_OPTIONS.get(field.name) or _type_text(field.type))
    # An option that must be given may come from the config in the first argument.
    default = ... if field.default is dataclasses.MISSING else field.default
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _type_text(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        accepted = (text for alias, text in _TYPES_OF_VALIDATORS if get_args(alias)[1] in arguments)
        return next(accepted, None) or _type_text(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(_type_text, arguments)))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is tuple:
        return f"Sequence[{_type_text(arguments[0])}]"
    return {NoneType: "None", Path: "StrPath"}.get(annotation) or annotation.__name__


def _option_docs(config_class: Any, names: set[str]) -> str:
    described = [option for option in describe_options(config_class) if option.name in names]
    sections = []
    for title, options in by_section(described).items():
        entries = (f"{option.name}: {option.help}" for option in options)
        wrapped = (
            textwrap.fill(text, _DOC_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8) for text in entries
        )
        sections.append("\n".join([f"{title}:", *wrapped]))
    return "\n\n".join(sections)
