"""The blocks of one pipeline stage, run in order on one rank of a tensor-parallel group."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock

from atoll.parallel.block_runner import Activations, BlockRunner
from atoll.parallel.tensor.region import RegionComm, current_comm

WeightGradient = Callable[[], None]
"""Computes a projection's weight gradient, and adds it to the parameter's."""

_deferred: ContextVar[list[WeightGradient] | None] = ContextVar("deferred", default=None)
_accumulating = Lock()


@dataclass(kw_only=True)
class StageActivations(Activations):
    """The state of a micro-batch, or of one of its two halves, in one stage."""

    blocks: range
    comm: RegionComm
    defers_weight_gradients: bool = False
    """Whether backward leaves the weight gradients to a later W pass, as zero-bubble schedules do."""
    deferred: dict[int, list[WeightGradient]] = field(default_factory=dict)
    """By block."""


class BlockHooks:
    """Calls `acquire` when the first half of a micro-batch reaches a block, and `release` when the last leaves it."""

    def __init__(self, num_halves: int, acquire: Callable[[int], None], release: Callable[[int], None]) -> None:
        self._num_halves = num_halves
        self._acquire = acquire
        self._release = release
        self._lock = Lock()
        self._acquired = set[int]()
        self._num_left = Counter[int]()

    def enter(self, index: int) -> None:
        with self._lock:
            if index not in self._acquired:
                self._acquired.add(index)
                self._acquire(index)

    def leave(self, index: int) -> None:
        with self._lock:
            self._num_left[index] += 1
            if self._num_left[index] == self._num_halves:
                self._release(index)


class DecoderStack(BlockRunner):
    def forward(self, hooks: BlockHooks, activations: StageActivations) -> None:
        current_comm.set(activations.comm)
        for index in activations.blocks:
            hooks.enter(index)
            self.forward_block(activations, index)
            hooks.leave(index)

    def backward(self, hooks: BlockHooks, activations: StageActivations) -> None:
        current_comm.set(activations.comm)
        for index in reversed(activations.blocks):
            hooks.enter(index)
            with self._collecting_weight_gradients(activations, index):
                self.backward_block(activations, index)
            hooks.leave(index)

    @contextmanager
    def _collecting_weight_gradients(self, activations: StageActivations, index: int) -> Iterator[None]:
        deferred = activations.deferred.setdefault(index, []) if activations.defers_weight_gradients else None
        token = _deferred.set(deferred)
        try:
            yield
        finally:
            _deferred.reset(token)


def run_or_defer(weight_gradient: WeightGradient) -> None:
    """The `Backend.schedule_weight_gradient` of a model that a `DecoderStack` trains."""
    deferred = _deferred.get()
    if deferred is not None:
        deferred.append(weight_gradient)
        return
    with _accumulating:  # The two halves of a micro-batch add to the same gradient from two threads.
        weight_gradient()
