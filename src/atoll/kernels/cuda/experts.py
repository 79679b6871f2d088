"""A mixture of experts by grouped matmuls: one `grouped_mm` for all the experts of a stack."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.device import upload
from atoll.kernels.base import Backend, ExpertMlps, ExpertStack
from atoll.kernels.cuda.alignment import ALIGNMENT_BYTES, dense
from atoll.kernels.cuda.quantized import Dequantizer
from atoll.kernels.quantized.expanded import by_outputs, row_spans, summed
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized

_MAX_GROUPS = 1023
"""The limit of torch's fused kernel."""


def fits_grouped_mm(experts: ExpertMlps, dtype: torch.dtype) -> bool:
    matrices = [stack.values[name] for stack in experts.stacks for name in (experts.up_name, "down_proj")]
    sides = [side for matrix in matrices for side in matrix.shape[1:]]
    return experts.count <= _MAX_GROUPS and not any(side * dtype.itemsize % ALIGNMENT_BYTES for side in sides)


def mix_experts(
    backend: Backend, dequantizer: Dequantizer, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertMlps
) -> Tensor:
    """As `Backend.mix_experts`. It waits for the device only if the experts are not all in one stack."""
    stacks = [stack for stack in experts.stacks if stack.ids]
    if not (stacks and len(x)):
        return torch.zeros_like(x)
    ids = [expert for stack in stacks for expert in stack.ids]
    first_slots = [0, *accumulate(len(stack.ids) for stack in stacks)]
    is_one_stack = len(stacks) == 1 and ids == list(range(experts.count))

    # A slot is an expert's index in `ids`. Choices that are left out get the slot after the last.
    slots = chosen.flatten()
    if not is_one_stack:
        slot_of_expert = torch.full((experts.count + 1,), len(ids))
        slot_of_expert[ids] = torch.arange(len(ids))
        slots = upload(slot_of_expert, x.device)[slots]
    slots, order = slots.sort(stable=True)
    ends = torch.searchsorted(slots, torch.arange(len(ids), device=x.device), right=True, out_int32=True)
    if is_one_stack:
        first_rows = [0, len(order)]
    else:
        starts = [0, *ends.tolist()]
        first_rows = [starts[slot] for slot in first_slots]
    if not first_rows[-1]:
        return torch.zeros_like(x)

    order = order[: first_rows[-1]]
    tokens = order // chosen.shape[1]
    inputs = backend.select_rows(x, tokens).to(backend.dtype)
    outputs = []
    for stack, first_slot, (start, stop) in zip(stacks, first_slots, pairwise(first_rows), strict=False):
        if start < stop:
            own_ends = ends[first_slot : first_slot + len(stack.ids)] - start
            groups = _Groups(backend, dequantizer, experts, stack, slots[start:stop] - first_slot, own_ends)
            inner = groups.linear(experts.up_name, inputs if len(stacks) == 1 else inputs[start:stop])
            outputs.append(groups.linear("down_proj", experts.activation(inner).to(backend.dtype)))
    terms = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]) * weights.flatten().index_select(0, order)[:, None]
    return terms.new_zeros(x.shape).index_put_((tokens,), terms, accumulate=True).to(x.dtype)


class _Groups:
    """The rows that go to one stack, sorted by expert. `slots` has each row's expert, and `ends` where each ends."""

    def __init__(
        self,
        backend: Backend,
        dequantizer: Dequantizer,
        experts: ExpertMlps,
        stack: ExpertStack,
        slots: Tensor,
        ends: Tensor,
    ) -> None:
        self._backend = backend
        self._dequantizer = dequantizer
        self._experts = experts
        self.stack = stack
        self._slots = slots
        self.ends = ends

    def linear(self, name: str, x: Tensor) -> Tensor:
        y = _GroupedLinear.apply(x, self, name)
        return y + self._lora(name, x) if name in self._experts.lora_factors else y

    def _matrices(self, name: str) -> Tensor:
        """(experts, inputs, outputs)."""
        stored = dense(dequantized(self.stack.values[name], self._backend.dtype))
        return stored if self._experts.is_transposed else stored.mT

    def forward(self, name: str, x: Tensor) -> Tensor:
        packed = self._packed(name)
        if packed is None:
            y = F.grouped_mm(dense(x), self._matrices(name), offs=self.ends)
        else:
            y = by_outputs(x, self._spans(packed), lambda span: self._matmul(x, self._expand(packed, span).mT))
        biases = self.stack.values.get(f"{name}_bias")
        return y if biases is None else y.add_(biases.index_select(0, self._slots))

    def input_gradient(self, name: str, dy: Tensor) -> Tensor:
        packed = self._packed(name)
        if packed is None:
            return F.grouped_mm(dy, self._matrices(name).mT, offs=self.ends)
        return summed(self._spans(packed), lambda span: self._matmul(dy[:, span], self._expand(packed, span)))

    def _packed(self, name: str) -> QuantizedTensor | None:
        """(experts, outputs, inputs), if the matrices are quantized along their inputs."""
        stored = self.stack.values[name]
        if not isinstance(stored, QuantizedTensor) or stored.block_type.is_transposed != self._experts.is_transposed:
            return None
        return QuantizedTensor(stored.blocks, stored.block_type.transposed()) if self._experts.is_transposed else stored

    @property
    def _has_few_rows(self) -> bool:
        """As in decoding. A matrix for each row is then less to expand than all, and the host need not know which."""
        return len(self._slots) < len(self.stack.ids)

    def _spans(self, packed: QuantizedTensor) -> list[slice]:
        """Of the outputs. Dividing the experts instead would need each one's number of rows on the host."""
        num_experts, num_outputs, num_inputs = packed.shape
        return row_spans(num_outputs, min(num_experts, len(self._slots)) * num_inputs * self._backend.dtype.itemsize)

    def _expand(self, packed: QuantizedTensor, span: slice) -> Tensor:
        blocks = packed.blocks[:, span]
        if self._has_few_rows:
            blocks = blocks.index_select(0, self._slots)
        return self._dequantizer.expand(blocks, packed.block_type, self._backend.dtype)

    def _matmul(self, x: Tensor, expanded: Tensor) -> Tensor:
        if self._has_few_rows:
            return torch.bmm(x[:, None], expanded)[:, 0]
        return F.grouped_mm(dense(x), expanded, offs=self.ends)

    def add_gradients(self, name: str, dy: Tensor, x: Tensor) -> None:
        gradient = self.stack.gradient
        assert gradient

        def add() -> None:
            left, right = (dense(x), dy) if self._experts.is_transposed else (dy, dense(x))
            gradient(name).add_(F.grouped_mm(left.T, right, offs=self.ends))
            if f"{name}_bias" in self.stack.values:
                self._backend.add_rows(gradient(f"{name}_bias"), self._slots, dy.float())

        self._backend.schedule_weight_gradient(add)

    def _lora(self, name: str, x: Tensor) -> Tensor:
        first, second = self._experts.lora_factors[name]
        if list(self.stack.ids) != list(range(len(first))):
            ids = upload(torch.tensor(self.stack.ids), x.device)
            first = first.index_select(0, ids)
            second = second.index_select(0, ids)
        padding = -first.shape[-1] % (ALIGNMENT_BYTES // x.itemsize)
        first = dense(F.pad(first.to(x.dtype), (0, padding)))
        second = dense(F.pad(second.to(x.dtype), (0, 0, 0, padding)))
        return F.grouped_mm(F.grouped_mm(dense(x), first, offs=self.ends), second, offs=self.ends)


class _GroupedLinear(torch.autograd.Function):
    """It adds to the stack's own gradient, and keeps no 16-bit copy of the weights for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: _Groups, name: str) -> Tensor:
        ctx.groups = groups
        ctx.name = name
        ctx.save_for_backward(x if groups.stack.gradient else None)
        return groups.forward(name, x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        groups = ctx.groups
        dy = dense(dy)
        if x is not None:
            groups.add_gradients(ctx.name, dy, x)
        return groups.input_gradient(ctx.name, dy), None, None
