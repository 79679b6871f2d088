"""TPI-LLM's all-reduce: terms go to the replica's first process, and the total comes back.

That is two trips for any number of ranks, where a ring takes two for each. A decode step's sums are so small that
only the trips count. A pair needs one: each sends its term, and both add.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torch import Tensor

from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import PART_TOKENS
from atoll.serving.workers.channel import ForwardStep, PartialSum, StepDone, WorkerChannel


def _waiter(division: ServingPlan) -> Callable[[Tensor, Callable[[], Tensor]], Callable[[], Tensor]]:
    """With an overlap several sums are under way, and a thread ends them in order. A small pass is faster without."""
    thread = ThreadPoolExecutor(1, "atoll-sums")
    overlaps = division.overlap != "none"
    return lambda term, finish: thread.submit(finish).result if overlaps and term.shape[-2] >= PART_TOKENS else finish


def _send(channels: list[WorkerChannel], term: Tensor) -> Tensor:
    for channel in channels:
        channel.send(PartialSum(list(term.shape)), term)
    return term


def _add_up(first: Tensor, channels: list[WorkerChannel]) -> Tensor:
    """In the order of the ranks, so that a run repeats bit for bit."""
    return sum((channel.expect_tensor(PartialSum, first) for channel in channels), first)


class StarHub:
    """The sums of the first stage, in which the hub has a term of its own."""

    def __init__(self, channels: list[WorkerChannel], division: ServingPlan) -> None:
        self._channels = channels
        self._wait = _waiter(division)

    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        if len(self._channels) > 1:
            return self._wait(term, lambda: _send(self._channels, _add_up(term, self._channels)))
        return self._wait(term, partial(_add_up, _send(self._channels, term), self._channels))


class StarSpoke:
    def __init__(self, channel: WorkerChannel, division: ServingPlan, rank: int) -> None:
        self._channel = channel
        self._wait = _waiter(division)
        self._is_pair = division.tp == 2 and rank == 1

    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        _send([self._channel], term)
        if self._is_pair:
            return self._wait(term, partial(_add_up, term, [self._channel]))
        return self._wait(term, partial(self._channel.expect_tensor, PartialSum, term))


def relay(channels: list[WorkerChannel], spans: list[SequenceSpan], arrival: Callable[[], Tensor]) -> Tensor:
    """Take a pass through a later stage, adding up its ranks' terms."""
    hidden = arrival()
    for channel in channels:
        channel.send(ForwardStep(spans, list(hidden.shape)), hidden)
    while True:
        message, tensor = channels[0].receive()
        if tensor is None or not isinstance(message, PartialSum | StepDone):
            raise channels[0].out_of_turn(message)
        if isinstance(message, StepDone):
            return tensor.to(hidden.device)
        _send(channels, _add_up(tensor, channels[1:]))
