"""`StepWork`: the computation that an `Exchange` asks of its island."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from atoll.codecs.base import Codec
from atoll.sync.reports import FleetRequest
from atoll.sync.rounds.scheduler import RoundTask, TaskResult


class Interrupted(Exception):
    """Raised by a `check`, since the result is not wanted, or not now."""


class StepWork(Protocol):
    steps: range
    """The steps that are left."""

    @property
    def metric_sums(self) -> Sequence[float]:
        """This island's part of the step's metrics, which add up like the loss. Their number never changes."""

    @property
    def follower_rate(self) -> float:
        """The bytes per second that reach this island's slowest follower, or infinity."""

    def requests(self) -> FleetRequest: ...

    def remaining_samples(self, step: int) -> tuple[list[int], list[int]]:
        """The step's samples that no island has had yet, and their token counts. Any thread may call this."""

    def step_totals(self, step: int, samples: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        """What the loss needs of these samples before backward, if anything, such as their router load.

        It is flat, and is all-reduced.
        """

    def set_step_totals(self, step: int, totals: Tensor) -> None:
        """Receive the sum over all islands. Without it, an island goes through all the step's samples itself."""

    def learn(
        self, step: int, samples: Sequence[int], on_ready: Callable[[str], None], check: Callable[[], None]
    ) -> tuple[float, int]:
        """Set the gradients from these samples. Returns this island's part of the loss, and their token count."""

    def before_all_reduce(self, span: slice) -> None:
        """The last chance to see this part of the island's own gradient, before the sum replaces it."""

    def fence(self) -> None:
        """Wait until the island's state may be changed."""

    def perform(self, task: RoundTask, check: Callable[[], None], codec: Codec) -> tuple[TaskResult, Tensor]:
        """The task's result, and its payload in that codec."""
