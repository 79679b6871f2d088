"""Reading a verb's flags with tyro."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import tyro

from atoll.cli.help import help_text
from atoll.config.descriptions import is_switch, takes_list
from atoll.config.options import advice_for_unknown, flag, listed
from atoll.config.scopes import option_names
from atoll.core.errors import UserError
from atoll.core.text import printable


def read_flags(flags_class: Any, verb: str, arguments: list[str]) -> Any:
    """A flag that takes a list may be repeated, and collects its values. Any other may not contradict itself."""
    exit_if_help(flags_class, verb, arguments)
    _refuse_foreign_flags(flags_class, arguments)
    read = partial(_read, partial(tyro.cli, flags_class, prog=f"atoll {verb}"))
    flags = read(arguments)
    # Of a repeated flag, tyro keeps the last.
    for field in dataclasses.fields(flags_class):
        uses = _uses(field.name, arguments)
        if len(uses) < 2:
            continue
        if takes_list(field.type):
            values = [value for use in uses for value in listed(getattr(read(use), field.name))]
            flags = dataclasses.replace(flags, **{field.name: tuple(values)})
            continue
        settings = list(dict.fromkeys(_setting(use, is_switch(field.type)) for use in uses))
        if len(settings) > 1:
            raise UserError(f"{flag(field.name)} is given more than once: {' and '.join(settings)}. Give it once.")
    return flags


def exit_if_help(config_class: Any, verb: str, arguments: list[str]) -> None:
    if "--help" in arguments or "-h" in arguments:
        print(help_text(config_class, verb))
        raise SystemExit(0)


def _refuse_foreign_flags(flags_class: Any, arguments: list[str]) -> None:
    """Those of other projects, which tyro's search for a similar name would not resolve."""
    known = option_names(flags_class)
    for word in arguments:
        if word.startswith("--") and option_of(word) not in known:
            advice = advice_for_unknown(flags_class, option_of(word), spell=flag)
            if advice:
                raise UserError(f"There is no option {_spelling(word)}. {advice}")


def _read(read: Callable[..., Any], arguments: list[str]) -> Any:
    """tyro's errors quote the arguments, so it may complain only of ones whose control characters are spelled out."""
    shown = [printable(argument) for argument in arguments]
    if shown == arguments:
        return read(args=arguments)
    with suppress(SystemExit):
        return read(args=arguments, console_outputs=False)
    read(args=shown)
    raise UserError(f"Cannot read these options: {' '.join(shown)}. Remove the control characters.")


def _uses(option: str, arguments: list[str]) -> list[list[str]]:
    """Each use of an option's flag, with the words up to the next flag."""
    starts = [index for index, word in enumerate(arguments) if word.startswith("--")]
    groups = [arguments[start:end] for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False)]
    return [group for group in groups if option_of(group[0]) == option]


def _spelling(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def option_of(word: str) -> str:
    """Such as seq_len for `--seq-len=8`, and dropout for `--no-dropout`."""
    return _spelling(word).removeprefix("--").removeprefix("no-").replace("-", "_")


def _setting(use: list[str], has_no_value: bool) -> str:
    """The flag and its one value. Later words are positional arguments."""
    if has_no_value:
        return _spelling(use[0])
    _, equals, value = use[0].partition("=")
    values = [value] if equals else use[1:2]
    return " ".join([_spelling(use[0]), *values])
