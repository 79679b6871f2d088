"""Reading a verb's flags with tyro."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args, get_origin

import tyro

from atoll.cli import VERBS
from atoll.config.options import flag, listed
from atoll.core.errors import UserError
from atoll.core.text import printable


def read_flags(kind: Any, verb: str, arguments: list[str], usage: str = "") -> Any:
    """A flag that takes a list may be repeated, and collects its values. Any other may not contradict itself."""
    read = partial(_read, partial(tyro.cli, kind, prog=f"atoll {verb} {usage}".strip(), description=VERBS[verb]))
    found = read(arguments)
    # Of a repeated flag, tyro keeps the last.
    for field in dataclasses.fields(kind):
        uses = _uses(flag(field.name), arguments)
        if len(uses) < 2:
            continue
        if _takes_list(field.type):
            values = [value for use in uses for value in listed(getattr(read(use), field.name))]
            found = dataclasses.replace(found, **{field.name: tuple(values)})
            continue
        settings = list(dict.fromkeys(_setting(use, is_switch=field.type is bool) for use in uses))
        if len(settings) > 1:
            raise UserError(f"{flag(field.name)} is given more than once: {' and '.join(settings)}. Give it once.")
    return found


def _read(read: Callable[..., Any], arguments: list[str]) -> Any:
    """tyro's errors quote the arguments, so it may complain only of ones whose control characters are spelt out."""
    shown = [printable(argument) for argument in arguments]
    if shown == arguments:
        return read(args=arguments)
    with suppress(SystemExit):
        return read(args=arguments, console_outputs=False)
    read(args=shown)
    raise UserError(f"Cannot read these options: {' '.join(shown)}. Remove the control characters.")


def _uses(name: str, arguments: list[str]) -> list[list[str]]:
    """Each use of a flag, with the words up to the next flag."""
    starts = [index for index, word in enumerate(arguments) if word.startswith("--")]
    groups = [arguments[start:end] for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False)]
    return [group for group in groups if _spelling(group[0]) in (name, name.replace("--", "--no-"))]


def _spelling(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _setting(use: list[str], is_switch: bool) -> str:
    """The flag and its one value. Later words are positional arguments."""
    if is_switch:
        return _spelling(use[0])
    _, equals, value = use[0].partition("=")
    return " ".join([_spelling(use[0]), *([value] if equals else use[1:2])])


def _takes_list(annotation: Any) -> bool:
    return get_origin(annotation) is tuple or any(map(_takes_list, get_args(annotation)))
