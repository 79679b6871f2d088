"""Tunes a quantized model's scales and norms to bring its predictions closer to the unquantized model's.

The levels stay as they are, and only the blocks' fp16 numbers change, so the result is still in standard types.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atoll.calibration.divergence import Predictions, compare
from atoll.calibration.matrices import WeightMatrix
from atoll.calibration.streamed_model import Matmul, StreamedModel
from atoll.calibration.tiled_head import TiledHead
from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.packing import Packing
from atoll.quantization.encoders import ENCODERS

_LR = 3e-4
_TRIAL_STEPS = 10
"""Tuning ends here if it has gained nothing yet."""


class TunedWeights(Mapping[str, Tensor]):
    """A model's weights with a factor on the scales of each row, and norms of its own. Each is made when it is read."""

    def __init__(self, weights: Mapping[str, Tensor], matrices: Sequence[WeightMatrix], device: torch.device) -> None:
        self._weights = weights
        self._matrices = {matrix.name: matrix for matrix in matrices}
        self.factors = {
            matrix.name: torch.ones(matrix.num_experts, matrix.shape[-2], device=device) for matrix in matrices
        }
        self.norms = {
            name: tensor.to(device, torch.float32, copy=True).requires_grad_()
            for name, tensor in weights.items()
            if tensor.ndim == 1 and name.endswith(".weight") and tensor.is_floating_point()
        }

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.factors:
            return self.norms.get(name, self._weights[name])
        matrix = self._matrices[name]
        factors = self.factors[name]
        stored = matrix.upright(self._weights[name])
        assert isinstance(stored, QuantizedTensor)
        encoder = ENCODERS[stored.block_type]
        blocks = stored.blocks.to(factors.device, copy=True).view(*factors.shape, -1, stored.block_type.num_bytes)
        mapped.release(stored)
        encoder.write_halves(blocks, encoder.read_halves(blocks) * factors[..., None, None])
        return matrix.as_stored(blocks, stored.block_type)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def add_gradient(self, matmul: Matmul, dy: Tensor) -> None:
        factors = self.factors.get(matmul.matrix.name)
        if factors is None:
            return
        if factors.grad is None:
            factors.grad = torch.zeros_like(factors)
        # The layer's own output will not do, since it may include a bias.
        product = matmul.x.flatten(0, -2).to(matmul.weight.dtype) @ matmul.weight.T
        factors.grad[matmul.expert] += product.mul_(dy.flatten(0, -2)).sum(0, dtype=torch.float32)


def tune(
    model: StreamedModel,
    matrices: Sequence[WeightMatrix],
    batches: Sequence[Packing],
    teacher: Predictions,
    num_held_out: int,
    on_step: Callable[[], None],
) -> tuple[Mapping[str, Tensor], float]:
    """One step of Adam for each batch, but for the last `num_held_out`, which decide whether the result is kept.

    `model` has the quantized weights. It returns the better weights, and their divergence on the held-out batches.
    """
    head = model.head()
    held_out = batches[-num_held_out:]
    expected = Predictions(teacher.head, teacher.inputs[-num_held_out:])

    def held_out_kl() -> float:
        return compare(model, held_out, expected, Predictions(head, model.head_inputs(held_out))).kl

    untuned = model.weights
    before = held_out_kl()
    tuned = TunedWeights(untuned, matrices, model.backend.device)
    model.use(tuned)
    # Adam's steps ignore a weight's size, so each norm's learning rate follows it.
    groups: list[dict[str, Any]] = [{"params": list(tuned.factors.values())}]
    groups += [{"params": [norm], "lr": _LR * norm.abs().mean().item()} for norm in tuned.norms.values()]
    optimizer = torch.optim.Adam(groups, _LR, (0.8, 0.99), 1e-12)
    num_steps = len(batches) - num_held_out
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1 - step / num_steps))
    for step, (batch, stored) in enumerate(zip(batches[:num_steps], teacher.inputs, strict=False)):
        if step == _TRIAL_STEPS and held_out_kl() >= before:
            return untuned, before
        model.backward([batch], partial(_kl_gradient, teacher.head, model.read(stored), head), tuned.add_gradient)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step()
    after = held_out_kl()
    return (tuned, after) if after < before else (untuned, before)


def _kl_gradient(teacher: TiledHead, expected: Tensor, head: TiledHead, _index: int, hidden: Tensor) -> Tensor:
    gradient = torch.empty_like(hidden)
    for chunk in head.chunks(len(hidden)):
        logits = head.logits(hidden[chunk])
        d_logits = logits.softmax(1).sub_(teacher.logits(expected[chunk]).softmax(1))
        gradient[chunk] = head.input_gradient(head.product_gradient(logits, d_logits))
    return gradient
