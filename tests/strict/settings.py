"""Which GPU the device models. The settings live in an environment variable, so that child processes inherit them."""

import gc
import json
import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

NAME = "strict"
VARIABLE = "STRICT_DEVICE"

change_hooks = []
"""Called when `configured` starts or ends, to drop state that belongs to the previous GPU."""


@dataclass(frozen=True)
class Settings:
    kind: str = "cuda"
    capability: tuple[int, int] = (9, 0)
    memory_bytes: float | None = None
    num_devices: int = 1
    machine: str = ""
    """Part of each device's uuid."""
    shapes_only_from: int | None = None
    """Float tensors of this many elements get no memory."""

    @property
    def capacity(self):
        """Small by default, since serving takes most of what is free."""
        if self.memory_bytes is not None:
            return int(self.memory_bytes)
        return 2**31 if self.shapes_only_from is None else 80 * 10**9

    @property
    def is_ampere_or_newer(self):
        return self.kind == "cuda" and self.capability >= (8, 0)


def settings():
    return _parse(os.environ.get(VARIABLE, "{}"))


@cache
def _parse(text):
    fields = json.loads(text)
    if "capability" in fields:
        fields["capability"] = tuple(fields["capability"])
    parsed = Settings(**fields)
    if parsed.kind not in ("cuda", "mps"):
        raise ValueError(f"The strict device's kind is cuda or mps, not {parsed.kind!r}.")
    return parsed


def serialize(**changes):
    """The variable's value for the present settings with these changes."""
    text = json.dumps(json.loads(os.environ.get(VARIABLE, "{}")) | changes)
    _parse(text)
    return text


@contextmanager
def configured(**changes):
    """Change fields of `Settings`, for this process and for those that start inside the block."""
    previous = serialize()
    if "memory_bytes" in changes:
        gc.collect()  # Garbage from earlier tests would count against the capacity.
    _switch_to(serialize(**changes))
    try:
        yield
    finally:
        _switch_to(previous)


def shapes_only(min_elements=2**16):
    """Give large tensors no memory and no arithmetic, to count launches, syncs and bytes at real sizes."""
    return configured(shapes_only_from=min_elements)


def _switch_to(text):
    os.environ[VARIABLE] = text
    for hook in change_hooks:
        hook()
