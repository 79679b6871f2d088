"""Reads a config class's options with their docstrings and sections, for `--help` and the manual."""

import ast
import dataclasses
import inspect
import sys
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from atoll.config.options import flag
from atoll.config.train import TrainConfig

_PLACEHOLDERS = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}


@dataclass(frozen=True)
class OptionDescription:
    name: str
    section: str
    usage: str
    """Such as `--lr NUMBER`, `--no-dropout` or `RUN`."""
    choices: tuple[str, ...]
    default: str
    """Empty if there is none, or if the help explains it."""
    help: str

    @property
    def is_positional(self) -> bool:
        return not self.usage.startswith("-")


def describe_options(config_class: Any) -> list[OptionDescription]:
    return [_describe(config_class, field) for field in dataclasses.fields(config_class)]


def by_section(options: list[OptionDescription]) -> dict[str, list[OptionDescription]]:
    sections: dict[str, list[OptionDescription]] = {}
    for option in options:
        sections.setdefault(option.section, []).append(option)
    return sections


def takes_list(annotation: Any) -> bool:
    return get_origin(annotation) is tuple or any(map(takes_list, get_args(annotation)))


def is_switch(annotation: Any) -> bool:
    return bool in _leaves(annotation)


def _describe(config_class: Any, field: dataclasses.Field[Any]) -> OptionDescription:
    # The verb's own declaration comes first, and the section's last.
    owners = [owner for owner in config_class.__mro__ if field.name in inspect.get_annotations(owner)]
    texts = (_docstrings(owner).get(field.name) for owner in (*owners, *TrainConfig.__mro__[:-1]))
    leaves = _leaves(field.type)
    choices = tuple(str(value) for leaf in leaves if get_origin(leaf) is Literal for value in get_args(leaf))
    return OptionDescription(
        name=field.name,
        section=getattr(owners[-1], "title", "Options"),
        usage=_usage(field, "CHOICE" if choices else _PLACEHOLDERS.get(leaves[0], "")),
        choices=choices,
        default=_default(field.default),
        help=next(filter(None, texts), ""),
    )


def _usage(field: dataclasses.Field[Any], placeholder: str) -> str:
    if not field.kw_only:
        return field.name.upper()
    if is_switch(field.type):
        if field.default is False:
            return flag(field.name)
        return f"{flag(field.name)}, {flag(f'no_{field.name}')}"
    return f"{flag(field.name)} {placeholder}{' ...' if takes_list(field.type) else ''}"


def _default(value: Any) -> str:
    if value is True:
        return "on"
    if value is False or value in (None, (), dataclasses.MISSING):
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _leaves(annotation: Any) -> list[Any]:
    """The plain types and literals that an annotation is made of."""
    origin = get_origin(annotation)
    if origin is None or origin is Literal:
        return [annotation]
    parts = get_args(annotation)[:1] if origin is Annotated else get_args(annotation)
    return [leaf for part in parts for leaf in _leaves(part)]


@cache
def _docstrings(owner: type) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    found = {}
    for pair in pairwise(_class_definitions(owner.__module__)[owner.__name__].body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


@cache
def _class_definitions(module: str) -> dict[str, ast.ClassDef]:
    """`inspect.getsource` of a class would parse the whole module for each one."""
    statements = ast.parse(inspect.getsource(sys.modules[module])).body
    return {each.name: each for each in statements if isinstance(each, ast.ClassDef)}
