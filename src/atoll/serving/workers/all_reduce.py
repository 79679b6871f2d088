"""The all-reduce of tensor parallelism, over a star (TPI-LLM): partial sums go to rank 0, and the total comes back.

That takes two hops for any number of ranks, where a ring takes two for each rank. A decode step's tensors are so small
that only the hops count. Two ranks need one hop: each sends its partial sum, and both add.

A stage whose ranks each have a GPU of this machine uses `gpu_group.py` instead.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torch import Tensor

from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import MIN_SPLIT_TOKENS
from atoll.serving.workers.channel import ForwardStep, PartialSum, StepDone, WorkerChannel
from atoll.serving.workers.gpu_group import GpuGroup


class StarHub:
    """Rank 0's side of the first pipeline stage's all-reduce. It has a partial sum of its own."""

    def __init__(self, channels: list[WorkerChannel], plan: ServingPlan) -> None:
        self._channels = channels
        self._overlap = _Overlap(plan)

    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        if len(self._channels) > 1:
            return self._overlap.defer(term, partial(_reduce_and_broadcast, term, self._channels))
        _broadcast(term, self._channels)
        return self._overlap.defer(term, partial(_reduce, term, self._channels))


class StarSpoke:
    """Any other rank's side of the all-reduce."""

    def __init__(self, channel: WorkerChannel, plan: ServingPlan, rank: int) -> None:
        self._channel = channel
        self._overlap = _Overlap(plan)
        self._is_paired_with_hub = plan.tp == 2 and rank == 1

    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        self._channel.send(PartialSum(list(term.shape)), term)
        if self._is_paired_with_hub:
            return self._overlap.defer(term, partial(_reduce, term, [self._channel]))
        return self._overlap.defer(term, partial(self._channel.expect_tensor, PartialSum, term))


def run_later_stage(
    channels: list[WorkerChannel],
    group: GpuGroup | None,
    spans: list[SequenceSpan],
    wait_for_input: Callable[[], Tensor],
) -> Tensor:
    """On rank 0: takes a batch through a later pipeline stage, as its all-reduces' hub unless it has a `group`."""
    hidden = wait_for_input()
    for channel in channels:
        channel.send(ForwardStep(spans, list(hidden.shape)), hidden)
    while True:
        message, tensor = channels[0].receive()
        if tensor is None or not isinstance(message, PartialSum | StepDone):
            raise channels[0].out_of_turn(message)
        if isinstance(message, StepDone):
            if group:
                group.confirm()
            return tensor.to(hidden.device)
        _broadcast(_reduce(tensor, channels[1:]), channels)


class _Overlap:
    """With `--overlap` several all-reduces are in flight, and a thread completes them in order."""

    def __init__(self, plan: ServingPlan) -> None:
        self._thread = ThreadPoolExecutor(1, "atoll-sums")
        self._is_enabled = plan.overlap != "none"

    def defer(self, term: Tensor, complete: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that waits for the total. A small batch is faster without the thread."""
        if self._is_enabled and term.shape[-2] >= MIN_SPLIT_TOKENS:
            return self._thread.submit(complete).result
        return complete


def _broadcast(tensor: Tensor, channels: list[WorkerChannel]) -> None:
    for channel in channels:
        channel.send(PartialSum(list(tensor.shape)), tensor)


def _reduce(first: Tensor, channels: list[WorkerChannel]) -> Tensor:
    """Adds in the order of the ranks, so that a run repeats bit for bit."""
    return sum((channel.expect_tensor(PartialSum, first) for channel in channels), first)


def _reduce_and_broadcast(term: Tensor, channels: list[WorkerChannel]) -> Tensor:
    total = _reduce(term, channels)
    _broadcast(total, channels)
    return total
