"""Which of a model's weights are quantized."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.transforms import blocks
from atoll.parallel.tensor.rules import is_transposed
from atoll.quantization.hessian import SPAN

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)\.")
"""A router is small, and an error in it sends a token to another expert."""


@dataclass(frozen=True)
class WeightMatrix:
    """A matrix, or a stack of one for each expert. Its blocks run along its inputs."""

    name: str
    shape: tuple[int, ...]
    """As (outputs, inputs), after the experts if it has any."""
    is_transposed: bool = False
    """Whether the model holds it as (inputs, outputs)."""
    block: int | None = None
    is_embedding: bool = False
    is_head: bool = False

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def num_experts(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def num_weights(self) -> int:
        return math.prod(self.shape)

    @property
    def role(self) -> str:
        """What it has in common with its like in the other blocks."""
        return re.sub(r"\.\d+\.", ".", self.name)

    def num_bytes(self, block_type: BlockType) -> int:
        return self.num_weights // block_type.size * block_type.num_bytes

    def upright(self, stored: Tensor) -> Tensor:
        """The model's tensor, in `shape`."""
        return stored.detach().mT if self.is_transposed else stored.detach()

    def of_expert(self, stored: Tensor, expert: int) -> Tensor:
        """As (outputs, inputs). A single matrix is expert 0."""
        return self.upright(stored)[expert] if len(self.shape) > 2 else self.upright(stored)

    def as_stored(self, packed: Tensor, block_type: BlockType) -> QuantizedTensor:
        """The model's tensor, from the blocks of `shape`."""
        packed = packed.view(block_type.blocks_shape(self.shape))
        return QuantizedTensor(packed, block_type.transposed() if self.is_transposed else block_type)


def block_prefixes(model: Any) -> list[str]:
    """What the names of each block's tensors begin with."""
    names = {module: name for name, module in model.named_modules()}
    return [f"{names[block]}." for block in blocks(model)]


def end_names(model: Any) -> tuple[str, str]:
    """The names of the embedding's weight and of the head's."""
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    return f"{names[embedding]}.weight", f"{names[model.get_output_embeddings() or embedding]}.weight"


def find_matrices(model: Any, weights: Mapping[str, Tensor]) -> list[WeightMatrix]:
    """The embedding, the head, and the blocks' linear layers and experts, but for widths that hold no whole blocks."""
    embedding, head = end_names(model)
    is_tied = weights[embedding] is weights[head]
    found = [WeightMatrix(embedding, tuple(weights[embedding].shape), is_embedding=True, is_head=is_tied)]
    if not is_tied:
        found.append(WeightMatrix(head, tuple(weights[head].shape), is_head=True))
    for index, (prefix, block) in enumerate(zip(block_prefixes(model), blocks(model), strict=True)):
        for name, parameter in block.named_parameters():
            module = block.get_submodule(name.rpartition(".")[0])
            is_stack = hasattr(module, "has_gate") and parameter.ndim == 3
            is_linear = (isinstance(module, nn.Linear) or is_transposed(module)) and parameter.ndim == 2
            if (is_stack or is_linear) and not _ROUTER.search(name):
                transposed = bool(module.is_transposed) if is_stack else is_transposed(module)
                shape = parameter.mT.shape if transposed else parameter.shape
                found.append(WeightMatrix(prefix + name, tuple(shape), transposed, index))
    # A weight that several blocks share is quantized under its first name.
    distinct = {id(weights[matrix.name]): matrix for matrix in reversed(found)}
    return [matrix for matrix in reversed(distinct.values()) if matrix.width % SPAN == 0]
