"""How much an error in each matrix changes the model's predictions: its Fisher information, by rows and by columns.

The gradients are those of tokens drawn from the model's own predictions, so their squares estimate the curvature of the
KL divergence. That makes the errors of all matrices comparable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from atoll.calibration.matrices import WeightMatrix
from atoll.calibration.streamed_model import Matmul, StreamedModel, on_disk
from atoll.models.packing import Packing


@dataclass
class Sensitivity:
    """An error `e` in one weight costs about `e**2 * rows[i] * columns[j] / rows.sum()`. Experts' rows are joined."""

    rows: Tensor
    columns: Tensor


@dataclass
class Sensitivities:
    of: dict[str, Sensitivity] = field(default_factory=dict)
    """A matrix that the text never reached has none."""
    head_inputs: list[Tensor] = field(default_factory=list)
    embedding_gradients: list[Tensor] = field(default_factory=list)
    """To the embedding, these are what inputs are to other matrices. They are scaled to count beside the head's."""


def measure_sensitivities(
    model: StreamedModel, batches: Sequence[Packing], on_block: Callable[[], None]
) -> Sensitivities:
    found = Sensitivities()
    device = model.backend.device
    head = model.head()
    head_matrix = next((matrix for matrix in model.matrices if matrix.is_head), None)
    generator = torch.Generator().manual_seed(0)
    logit_squares = []

    def of(matrix: WeightMatrix) -> Sensitivity:
        if matrix.name not in found.of:
            rows = torch.zeros(matrix.num_weights // matrix.width, device=device)
            found.of[matrix.name] = Sensitivity(rows, torch.zeros(matrix.width, device=device))
        return found.of[matrix.name]

    def add(matrix: WeightMatrix, expert: int, x: Tensor, dy: Tensor) -> None:
        x_squares = x.flatten(0, -2).float().square()
        dy_squares = dy.flatten(0, -2).float().square()
        sensitivity = of(matrix)
        sensitivity.columns += dy_squares.sum(1) @ x_squares
        sensitivity.rows.view(matrix.num_experts, -1)[expert] += x_squares.sum(1) @ dy_squares

    def head_gradient(_index: int, hidden: Tensor) -> Tensor:
        found.head_inputs += on_disk([hidden])
        gradient = torch.empty_like(hidden)
        for chunk in head.chunks(len(hidden)):
            logits = head.logits(hidden[chunk])
            probabilities = logits.softmax(1)
            draws = torch.rand(len(logits), 1, generator=generator).to(device)
            drawn = torch.searchsorted(probabilities.cumsum(1), draws).clamp_(max=logits.shape[1] - 1)
            d_logits = probabilities.scatter_add_(1, drawn, -torch.ones_like(draws))
            d_product = head.product_gradient(logits, d_logits)
            logit_squares.append(torch.linalg.vector_norm(d_product, dim=1).square())
            if head_matrix:
                add(head_matrix, 0, hidden[chunk], d_product)
            gradient[chunk] = head.input_gradient(d_product)
        return gradient

    def on_gradient(matmul: Matmul, dy: Tensor) -> None:
        add(matmul.matrix, matmul.expert, matmul.x, dy)

    gradients = model.backward(batches, head_gradient, on_gradient, on_block)
    for embedding in (matrix for matrix in model.matrices if matrix.is_embedding):
        sensitivity = of(embedding)
        for batch, gradient in zip(batches, gradients, strict=True):
            sensitivity.columns += gradient.square().sum(0)
            model.backend.add_rows(sensitivity.rows[:, None], batch.ids, gradient.square().sum(1, keepdim=True))
    scale = torch.cat(logit_squares).mean().clamp(min=1e-12).rsqrt()
    found.embedding_gradients = on_disk(gradient * scale for gradient in gradients)
    found.of = {name: each for name, each in found.of.items() if 0 < each.rows.sum().item() < torch.inf}
    return found
