"""Applies a `MatrixOptimizer` to flat tensors. Matrices of one shape are transformed together, in batches."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.core.memory_model import matrix_batch_values, matrix_update_bytes
from atoll.kernels.base import Backend
from atoll.models.hidden_matrices import hidden_matrix_shapes
from atoll.training.optim.base import MatrixOptimizer, Optimizer, PlannedUpdate
from atoll.training.optim.flat import FlatOptimizer, MakeState

Shapes = Mapping[str, tuple[int, ...]]


class HiddenMatrix(NamedTuple):
    name: str
    """Of its parameter."""
    position: int
    """Among the parameter's matrices, of which a stack of experts has several."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def whole_matrix_shapes(optimizer: Optimizer, model: nn.Module) -> Shapes:
    """The parameters that the optimizer needs as whole matrices. An elementwise one needs none."""
    return hidden_matrix_shapes(model) if isinstance(optimizer, MatrixOptimizer) else {}


def matrices_in(shapes: Shapes) -> list[HiddenMatrix]:
    return [
        HiddenMatrix(name, position, shape[-2:])
        for name, shape in shapes.items()
        for position in range(math.prod(shape[:-2]))
    ]


def batches_of(matrices: Iterable[HiddenMatrix], is_cpu: bool) -> list[list[HiddenMatrix]]:
    by_shape: dict[tuple[int, ...], list[HiddenMatrix]] = {}
    for matrix in matrices:
        by_shape.setdefault(matrix.shape, []).append(matrix)
    batches = []
    for alike in by_shape.values():
        count = max(matrix_batch_values(is_cpu) // alike[0].size, 1)
        batches += [alike[start : start + count] for start in range(0, len(alike), count)]
    return batches


def state_size(optimizer: Optimizer, model: nn.Module) -> float:
    """The optimizer's state for this model, in fp32 tensors of the trained weights' size."""
    num_hidden = sum(map(math.prod, whole_matrix_shapes(optimizer, model).values()))
    num_trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return optimizer.state_size(num_hidden / max(num_trained, 1))


def update_bytes(optimizer: Optimizer, model: nn.Module, is_cpu: bool, num_ranks: int = 1) -> int:
    """The temporaries of an optimizer step. Those of an elementwise one are too small to count."""
    batches = batches_of(matrices_in(whole_matrix_shapes(optimizer, model)), is_cpu)
    return matrix_update_bytes(max((len(batch) * batch[0].size for batch in batches), default=0), num_ranks)


def state_layouts(optimizer: Optimizer, layout: FlatIndex, hidden: Collection[str]) -> dict[str, FlatIndex]:
    """For each kind of state that some parameter has, where those parameters lie in its flat tensor."""
    if not isinstance(optimizer, MatrixOptimizer):
        return dict.fromkeys(optimizer.state_names, layout)
    matrices = FlatIndex({name: shape for name, shape in layout.shapes.items() if name in hidden})
    others = FlatIndex({name: shape for name, shape in layout.shapes.items() if name not in hidden})
    layouts = dict.fromkeys(optimizer.state_names, others) | dict.fromkeys(optimizer.matrix_state_names, matrices)
    return {kind: each for kind, each in layouts.items() if each.size}


class FlatMatrixOptimizer(FlatOptimizer):
    """The elementwise ends of a matrix's update. A subclass brings the directions together in between."""

    optimizer: MatrixOptimizer

    def _directions(self, update: PlannedUpdate, spans: Sequence[slice]) -> Tensor:
        """Advance the state of these spans of hidden matrices, and return their directions end to end."""
        gradients = self._joined([self.gradients[span] for span in spans])
        views = [[self._matrix_state(kind, span) for span in spans] for kind in self.optimizer.matrix_state_names]
        state = [self._joined(each) for each in views]
        directions = self.optimizer.direction(gradients, state, update)
        for targets, values in zip(views, state, strict=True):
            parts = values.split([len(target) for target in targets])
            if self._is_resident(targets[0]):
                torch._foreach_copy_(targets, parts)
            else:
                for target, part in zip(targets, parts, strict=True):
                    mapped.copy(target, part)
        return directions

    def _descend(self, update: PlannedUpdate, spans: Sequence[slice], changes: Sequence[Tensor], decays: bool) -> None:
        """Subtract the learning rate times each span's flat change."""
        if not (decays or mapped.is_mapped(self.weights)):
            torch._foreach_add_([self.weights[span] for span in spans], list(changes), alpha=-update.lr)
            return
        for span, change in zip(spans, changes, strict=True):
            for start, (weights,) in self._staging.through([self.weights[span]], [self.weights[span]]):
                if decays and self.optimizer.weight_decay:
                    weights.mul_(1 - update.lr * self.optimizer.weight_decay)
                weights.add_(change[start : start + len(weights)], alpha=-update.lr)

    def _matrix_state(self, kind: str, span: slice) -> Tensor:
        view = self.state_of(kind, span)
        assert view is not None
        return view

    def _joined(self, views: Sequence[Tensor]) -> Tensor:
        """A copy beside the weights, of views of one flat tensor."""
        if self._is_resident(views[0]):
            return torch.cat(list(views))
        sizes = [len(view) for view in views]
        joined = torch.empty(sum(sizes), dtype=views[0].dtype, device=self.weights.device)
        for part, view in zip(joined.split(sizes), views, strict=True):
            mapped.copy(part, view)
        return joined

    def _is_resident(self, tensor: Tensor) -> bool:
        return tensor.device == self.weights.device and not mapped.is_mapped(tensor)


class UnshardedMatrixOptimizer(FlatMatrixOptimizer):
    """For flat tensors that hold whole parameters. `apply` takes no span that divides a hidden matrix."""

    def __init__(
        self,
        optimizer: MatrixOptimizer,
        weights: Tensor,
        gradients: Tensor,
        matrices: Sequence[Tensor],
        backend: Backend,
        make_state: MakeState | None = None,
        *,
        layout: FlatIndex,
        hidden: Shapes,
        compute_backend: Backend,
    ) -> None:
        """Matrices are transformed on the device of `compute_backend`, even if their weights are offloaded."""
        self._spans = {}
        for matrix in matrices_in(hidden):
            start = layout.spans[matrix.name].start + matrix.position * matrix.size
            self._spans[matrix] = slice(start, start + matrix.size)
        self._in_order = sorted(self._spans, key=self._start_of)
        self._compute_backend = compute_backend
        super().__init__(optimizer, weights, gradients, matrices, backend, make_state, self._spans.values())

    @torch.no_grad()
    def apply(self, update: PlannedUpdate, span: slice, decays: bool) -> None:
        super().apply(update, span, decays)
        first, end = (bisect_left(self._in_order, edge, key=self._start_of) for edge in (span.start, span.stop))
        device = self._compute_backend.device
        for batch in batches_of(self._in_order[first:end], device.type == "cpu"):
            spans = [self._spans[matrix] for matrix in batch]
            directions = self._directions(update, spans).view(len(batch), *batch[0].shape)
            changes = self.optimizer.transform(directions.to(device), self._compute_backend.dtype)
            self._descend(update, spans, changes.to(self.weights.device).flatten(1).unbind(), decays)

    def _start_of(self, matrix: HiddenMatrix) -> int:
        return self._spans[matrix].start


def make_unsharded_optimizer(
    optimizer: Optimizer,
    model: nn.Module,
    layout: FlatIndex,
    weights: Tensor,
    gradients: Tensor,
    backend: Backend,
    make_state: MakeState | None = None,
    compute_backend: Backend | None = None,
) -> tuple[FlatOptimizer, dict[str, FlatIndex]]:
    """For flat tensors that hold all of the model's trained parameters. With it come its `state_layouts`."""
    decayed = [view for view in layout.views(weights).values() if view.ndim > 1]
    hidden = whole_matrix_shapes(optimizer, model)
    layouts = state_layouts(optimizer, layout, hidden)
    if not isinstance(optimizer, MatrixOptimizer):
        return FlatOptimizer(optimizer, weights, gradients, decayed, backend, make_state), layouts
    matrix_optimizer = UnshardedMatrixOptimizer(
        optimizer,
        weights,
        gradients,
        decayed,
        backend,
        make_state,
        layout=layout,
        hidden=hidden,
        compute_backend=compute_backend or backend,
    )
    return matrix_optimizer, layouts
