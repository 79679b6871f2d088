"""From a verb's flags, and the TOML file that may come before them, to its config."""

import dataclasses
from typing import Any

from atoll.cli.flags import exit_if_help, option_of, read_flags
from atoll.config.options import C, make, read_toml
from atoll.config.scopes import option_names
from atoll.config.train import TrainConfig, override


def parse(config_class: type[C], verb: str, arguments: list[str], trains: bool = False) -> C:
    """Flags override the TOML file.

    A verb takes from a training file the options that it has. One that `trains` must keep them all, or refuse.
    """
    exit_if_help(config_class, verb, arguments)
    from_file = {}
    if arguments and not arguments[0].startswith("-"):
        ignored = set() if trains else set(option_names(TrainConfig)) - set(option_names(config_class))
        from_file = {key: value for key, value in read_toml(arguments[0]).items() if key not in ignored}
        arguments = arguments[1:]
    flags = read_flags(_without_validation(config_class), verb, arguments)
    named = {option_of(word) for word in arguments if word.startswith("--")}
    from_flags = {option: value for option, value in vars(flags).items() if option in named}
    return make(config_class, override(from_file, from_flags))


def _without_validation(config_class: Any) -> Any:
    """A plain dataclass for tyro to fill, so that the checks run once, on the final values, with atoll's messages."""
    subclass = type("Flags", (config_class,), {"__module__": config_class.__module__})
    return dataclasses.dataclass(frozen=True, kw_only=True)(subclass)
