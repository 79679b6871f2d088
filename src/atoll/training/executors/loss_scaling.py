"""Dynamic loss scaling for float16, in which small gradients would underflow.

An overflow drops no step: the island repeats its backward pass at a lower scale. The gradient is unscaled before
anything reads it, so the optimizer, the sync methods and other islands know nothing of the scale.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import tee
from pathlib import Path

from torch import Tensor

from atoll.core.errors import Float16Overflow
from atoll.training.batch import Batch
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats, ignore
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer

# The scale is each token's factor in backward, so the batch size does not bear on it. These are its base-2 logarithms.
MIN_LOG2_SCALE = -12
MAX_LOG2_SCALE = 24
_FIRST_LOG2_SCALE = 12
"""It starts high, since too high a scale shows at once, and too low a one never does."""
_BACKOFF = 2
_GROWTH_PER_STEP = 1 / 128


class LossScalingExecutor(Executor):
    """It reports no gradient as ready during backward, since a later one may still overflow."""

    def __init__(self, inner: Executor, is_sweep: bool) -> None:
        self._inner = inner
        self._is_sweep = is_sweep
        self.routing = inner.routing

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        return self._inner.new_params(optimizer, is_exchanged)

    def use(self, params: ParamStore) -> None:
        self._inner.use(params)

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return self._inner.runs_whole_rows(samples_per_row)

    def keep_starting_weights(self, scratch: Path) -> None:
        self._inner.keep_starting_weights(scratch)

    def starting_weights(self) -> AbstractContextManager[None]:
        return self._inner.starting_weights()

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        stats = self._inner.forward(batch, objective, check)
        self._check_loss(stats.loss)
        return stats

    def finish_passes(self, check: Callable[[], None]) -> None:
        self._inner.finish_passes(check)

    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        """A gradient that is not finite at any scale is left so, and its step is skipped as in any precision."""
        usual = _FIRST_LOG2_SCALE if self.log2_loss_scale is None else self.log2_loss_scale
        for num_repeats, exponent in enumerate(range(math.floor(usual), MIN_LOG2_SCALE - 1, -_BACKOFF)):
            batches, attempt = tee(batches)
            scale = 2.0**exponent
            scaled = replace(request, factor=scale, loss_scale=scale / request.factor, on_ready=ignore)
            stats = self._inner.forward_backward(attempt, scaled)
            stats.metrics |= {"loss_scale": scale, "overflows": num_repeats}
            if not math.isfinite(stats.loss):
                self._check_loss(stats.loss)
                break
            if stats.has_finite_gradient:
                # One backoff at most outlasts the step, or a single outlier would cost precision for long.
                following = math.floor(usual) - _BACKOFF if num_repeats else usual + _GROWTH_PER_STEP
                self.log2_loss_scale = min(following, MAX_LOG2_SCALE)
                break
        return stats

    def count_router_load(self, batches: Iterable[Batch], check: Callable[[], None]) -> Tensor:
        return self._inner.count_router_load(batches, check)

    def buffers(self) -> dict[str, Tensor]:
        return self._inner.buffers()

    def whole_params(self, params: ParamStore) -> ParamStore:
        return self._inner.whole_params(params)

    def gather_weights(self, ranks: Sequence[int], check: Callable[[], None]) -> None:
        self._inner.gather_weights(ranks, check)

    def frozen_weights_on_gpu(self) -> dict[str, Tensor]:
        return self._inner.frozen_weights_on_gpu()

    def compile(self) -> None:
        self._inner.compile()

    def warm_up_samples(self, batch: Batch) -> Batch:
        return self._inner.warm_up_samples(batch)

    def warm_up(self, batch: Batch, objective: Objective) -> None:
        self._inner.warm_up(batch, objective)

    def _check_loss(self, loss: float) -> None:
        """No scale helps a forward pass, so the island stops, and any others take over its samples.

        A sweep that has begun well goes on, since some of its runs are meant to diverge.
        """
        may_diverge = self._is_sweep and self.log2_loss_scale is not None
        if not (math.isfinite(loss) or may_diverge):
            raise Float16Overflow
