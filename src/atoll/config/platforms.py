"""What an operating system cannot do. A verb checks its options against these rows before it starts any work."""

import sys
from dataclasses import dataclass
from typing import Any

from atoll.config.combinations import Feature, given
from atoll.config.layout import Degrees
from atoll.core.errors import UserError

_SYSTEM_NAMES = {"darwin": "macOS", "win32": "Windows"}


@dataclass(frozen=True)
class PlatformRefusal:
    platform: str
    """As in `sys.platform`."""
    verbs: tuple[str, ...]
    features: tuple[Feature, ...]
    reason: str
    fix: str


_SEVERAL_RANKS = Feature("A --layout of several processes", "layout", lambda _, degrees: degrees.size > 1)
_NO_CONNECTIONS = "atoll connects its processes by socket calls that Windows lacks (poll, sendmsg and SO_RCVLOWAT)."
_USE_ONE_PROCESS = "Leave it out to run in one process, or run atoll in WSL 2."

PLATFORM_REFUSALS = (
    PlatformRefusal(
        "win32",
        ("train", "rl", "generate", "serve", "probe"),
        (_SEVERAL_RANKS, *map(given, ("islands", "trainers", "join", "joiners", "remote_ranks"))),
        _NO_CONNECTIONS,
        _USE_ONE_PROCESS,
    ),
    PlatformRefusal("win32", ("train", "rl", "probe"), (given("listen"),), _NO_CONNECTIONS, _USE_ONE_PROCESS),
    PlatformRefusal(
        "win32",
        ("rl",),
        (given("memory"),),
        f"It leaves generation to a second process, and {_NO_CONNECTIONS}",
        _USE_ONE_PROCESS,
    ),
    PlatformRefusal(
        "darwin",
        ("train",),
        (given("listen"), given("join")),
        "Training across machines relays gloo's TCP transport, which torch has only on Linux.",
        "Train on this machine alone, or run atoll in a Linux container.",
    ),
)


def check_platform(verb: str, config: Any) -> None:
    """Call it once `--layout auto` has been resolved."""
    for refusal in PLATFORM_REFUSALS:
        if refusal.platform != sys.platform or verb not in refusal.verbs:
            continue
        degrees = Degrees.parse(getattr(config, "layout", None))
        for feature in refusal.features:
            if feature.is_on(config, degrees):
                system = _SYSTEM_NAMES[refusal.platform]
                raise UserError(f"{feature.label} does not work on {system}. {refusal.reason} {refusal.fix}")


def can_connect_processes() -> bool:
    """Whether a job may have several processes."""
    return sys.platform != "win32"
