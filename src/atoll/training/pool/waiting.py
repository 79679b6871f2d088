"""Holds a pool back while its islands cannot go on, or should give a lost one the time to return."""

import math
import time
from collections.abc import Callable

import torch

from atoll.core.units import duration
from atoll.net.collectives.link import Link
from atoll.net.transport.listener import OnEvent
from atoll.training.pool.recovery import Copies, Version, lost_work

_POLL_S = 0.2
_MIN_WAIT_S = 15.0
"""Less training than this is repeated at once, since no machine returns sooner."""


class PoolWait:
    """All members make the same calls. The wait goes on across generations, until `end`."""

    def __init__(self, wants_regroup: Callable[[], bool], check: Callable[[], None], on_event: OnEvent) -> None:
        """`wants_regroup` says whether an island wants to join, or this one to leave."""
        self._wants_regroup = wants_regroup
        self._check = check
        self._on_event = on_event
        self._since: float | None = None
        self._last_said = ""

    @property
    def has_waited(self) -> bool:
        return self._since is not None

    def until_regroup(self, link: Link, message: str, max_s: float = math.inf) -> bool:
        """True once an island wants another generation, and False if the time is up first."""
        if message != self._last_said:
            self._on_event("waiting", message)
            self._last_said = message
        self._since = self._since or time.monotonic()
        while True:
            own = torch.tensor([self._wants_regroup(), time.monotonic() - self._since >= max_s])
            wants_regroup, is_over = torch.stack(link.all_gather(own).wait()).any(0).tolist()
            if wants_regroup or is_over:
                return wants_regroup
            self._check()
            time.sleep(_POLL_S)

    def before_going_back(self, link: Link, copies: Copies, version: Version, may_return: bool) -> bool:
        """As `until_regroup`. It waits as long as the lost steps took, which at most doubles a fault's cost."""
        num_steps, lost_s = lost_work(copies, version)
        message = (
            f"The islands here lack a stage of every step after {version.step:,}. Waiting up to {duration(lost_s)} for "
            f"the lost island to return, which is as long as repeating {num_steps:,} steps would take."
        )
        if may_return and lost_s > _MIN_WAIT_S and self.until_regroup(link, message, lost_s):
            return True
        if num_steps:
            message = f"Going back to step {version.step:,}, the last of which every stage has a copy."
            self._on_event("rewound", message, step=version.step, steps=num_steps)
        return False

    def end(self) -> None:
        self._since = None
        self._last_said = ""
