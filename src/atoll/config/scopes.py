"""Metadata on options: who must agree on an option's value, and which parallel dimension it tunes.

It is written in the annotation, as in `lr: Recipe[float]`. An option without a scope is local to each machine.
"""

import dataclasses
from enum import Enum, auto
from typing import Annotated, Any, TypeVar

T = TypeVar("T")


class Scope(Enum):
    RECIPE = auto()
    """All islands share it, and it is part of every run's identity, so it cannot change on resuming.

    A new option must not take this scope: earlier runs would get another identity. See `training/job/identity.py`.
    """
    FLEET = auto()
    """All islands share it. A joiner takes it from the run."""
    SITE = auto()
    """All islands share it, except in a federated run, where each site has its own."""
    SERVER = auto()
    """A serving worker takes it from the server that it joins."""
    ROLLOUT_WORKERS = auto()
    """In `rl` it describes the rollout workers, so the trainer does not get it."""


class Dimension(Enum):
    """The option has no meaning unless `--layout` has this dimension."""

    FSDP = "fsdp"
    TP = "tp"
    PP = "pp"
    CP = "cp"
    EP = "ep"


Recipe = Annotated[T, Scope.RECIPE]
FleetWide = Annotated[T, Scope.FLEET]
PerSite = Annotated[T, Scope.SITE]
FromServer = Annotated[T, Scope.SERVER]
ForWorkers = Annotated[T, Scope.ROLLOUT_WORKERS]

ForFsdp = Annotated[T, Dimension.FSDP]
ForTp = Annotated[T, Dimension.TP]
ForPp = Annotated[T, Dimension.PP]
ForCp = Annotated[T, Dimension.CP]
ForEp = Annotated[T, Dimension.EP]


def option_names(config_class: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(config_class))


def options_marked(config_class: Any, *marks: Scope | Dimension) -> tuple[str, ...]:
    """The options that have any of these marks."""
    return tuple(
        field.name
        for field in dataclasses.fields(config_class)
        if any(mark in marks for mark in getattr(field.type, "__metadata__", ()))
    )
