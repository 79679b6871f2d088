"""Applies an `Optimizer` to flat tensors, with gradient clipping and weight decay."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.staging import Staging
from atoll.kernels.base import Backend
from atoll.training.optim.base import MatrixOptimizer, Optimizer, PlannedUpdate

MakeState = Callable[[int, torch.dtype], Tensor]
"""Gives so many zeros of that type."""

_NORM_ROW_VALUES = 4096


def norm(flat: Tensor) -> float:
    # In pieces: one fp32 sum of millions of squares loses its third digit. A GPU takes all pieces in one launch.
    if not flat.is_cpu:
        split = len(flat) - len(flat) % _NORM_ROW_VALUES
        row_norms = torch.linalg.vector_norm(flat[:split].view(-1, _NORM_ROW_VALUES), dim=1)
        return torch.cat([row_norms, flat[split:]]).square_().sum().sqrt().item()
    squares = [torch.dot(piece, piece) for whole in flat.split(2**20) for (piece,) in mapped.chunks(whole)]
    return torch.stack(squares).sum().sqrt().item()


def squared_norm_of_parts(parts: list[Tensor]) -> float:
    """Of several flat tensors together."""
    if parts[0].is_cpu:
        return torch.stack([torch.dot(part, part) for part in parts]).sum().item()
    return torch.stack(torch._foreach_norm(parts)).square_().sum().item()


class _StateIndex:
    """The spans of the weights that one update rule takes. Their state lies end to end, in the same order."""

    def __init__(self, spans: Iterable[slice]) -> None:
        self.spans: list[slice] = []
        for span in sorted(spans, key=lambda span: span.start):
            if self.spans and self.spans[-1].stop == span.start:
                self.spans[-1] = slice(self.spans[-1].start, span.stop)
            elif span.start < span.stop:
                self.spans.append(span)
        self._stops = [span.stop for span in self.spans]
        self._offsets = [0, *accumulate(span.stop - span.start for span in self.spans)]
        self.size = self._offsets[-1]

    def complement(self, num_weights: int) -> "_StateIndex":
        starts = [span.start for span in self.spans]
        return _StateIndex(map(slice, [0, *self._stops], [*starts, num_weights]))

    def within(self, span: slice) -> Iterator[tuple[slice, slice]]:
        """The parts of `span` that the rule takes, each with the span of its state."""
        for index in range(bisect_right(self._stops, span.start), len(self.spans)):
            own = self.spans[index]
            if own.start >= span.stop:
                return
            start = max(own.start, span.start)
            stop = min(own.stop, span.stop)
            shift = self._offsets[index] - own.start
            yield slice(start, stop), slice(start + shift, stop + shift)


class FlatOptimizer:
    """An optimizer with its state for one flat tensor of weights. Any of the tensors may lie in a file."""

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Tensor,
        gradients: Tensor,
        matrices: Sequence[Tensor],
        backend: Backend,
        make_state: MakeState | None = None,
        hidden_spans: Iterable[slice] = (),
    ) -> None:
        """`matrices` are the views of `weights` that `step` decays, and `backend` is for the weights' device.

        `hidden_spans` get the state of a `MatrixOptimizer`'s hidden matrices, and a subclass updates them.
        """
        self.optimizer = optimizer
        self.weights = weights
        self.gradients = gradients
        self._matrices = list(matrices)
        self._backend = backend
        hidden = _StateIndex(hidden_spans)
        self._elementwise = hidden.complement(len(weights))
        self._indices = dict.fromkeys(optimizer.state_names, self._elementwise)
        if isinstance(optimizer, MatrixOptimizer):
            self._indices |= dict.fromkeys(optimizer.matrix_state_names, hidden)
        make_state = make_state or (lambda count, dtype: weights.new_zeros(count, dtype=dtype))
        self.state = {
            kind: make_state(index.size, optimizer.state_dtype) for kind, index in self._indices.items() if index.size
        }
        self.updated_tensors = [weights, *self.state.values()]
        self.state["num_updates"] = weights.new_zeros(())
        self._staging = Staging(weights.device)
        optimizer.warm_up(backend)

    def state_of(self, kind: str, span: slice) -> Tensor | None:
        """A view, for a span within one parameter. None if that parameter has no state of this kind."""
        for _, in_state in self._indices[kind].within(span):
            return self.state[kind][in_state]
        return None

    @torch.no_grad()
    def step(self, lr: float, scale: float, global_norm: float | None = None) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes.

        A shard of a model is clipped by the `global_norm` of all shards' gradients.
        """
        grad_norm = scale * (norm(self.gradients) if global_norm is None else global_norm)
        if math.isfinite(grad_norm):
            if self.optimizer.weight_decay and self._matrices:
                torch._foreach_mul_(self._matrices, 1 - lr * self.optimizer.weight_decay)
            self.apply(self.plan(lr, scale, grad_norm), slice(0, len(self.weights)), decays=False)
            self.count_update()
        return grad_norm

    def plan(self, lr: float, scale: float, grad_norm: float) -> PlannedUpdate:
        """The next update, to `apply` span by span and then count once. `grad_norm` is that of the scaled gradients."""
        clip = self.optimizer.clip
        clipping = clip / (grad_norm + 1e-6) if clip and grad_norm > clip else 1.0
        return PlannedUpdate(lr, scale * clipping, self.state["num_updates"].clone(), self._backend)

    def count_update(self) -> None:
        self.state["num_updates"] += 1

    @torch.no_grad()
    def apply(self, update: PlannedUpdate, span: slice, decays: bool) -> None:
        """Update one span in place."""
        for in_weights, in_state in self._elementwise.within(span):
            tensors = [self.weights[in_weights], *(self.state[kind][in_state] for kind in self.optimizer.state_names)]
            self._update_elementwise(update, decays, tensors, self.gradients[in_weights], tensors)

    @torch.no_grad()
    def apply_into(
        self, update: PlannedUpdate, span: slice, decays: bool, gradient: Tensor, into: Sequence[Tensor]
    ) -> None:
        """Write the span's new values to the counterparts of `updated_tensors`. Not for a `MatrixOptimizer`."""
        sources = [flat[span] for flat in self.updated_tensors]
        self._update_elementwise(update, decays, sources, gradient, [flat[span] for flat in into])

    def _update_elementwise(
        self,
        update: PlannedUpdate,
        decays: bool,
        sources: Sequence[Tensor],
        gradient: Tensor,
        targets: Sequence[Tensor],
    ) -> None:
        for _, (weights, *state, gradients) in self._staging.through([*sources, gradient], targets):
            if decays and self.optimizer.weight_decay:
                weights.mul_(1 - update.lr * self.optimizer.weight_decay)
            self.optimizer.update(weights, gradients, state, update)
