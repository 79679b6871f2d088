"""One rank's shard of a model before it is loaded: modules on the meta device, and their weights in the files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from atoll.config.serve import EngineConfig
from atoll.kernels.base import Backend, WeightFormat
from atoll.models.attention import IMPLEMENTATION
from atoll.models.families import has_llama_blocks
from atoll.models.loading import source
from atoll.models.loading.block_types import block_types_of, quantize_meta_model
from atoll.models.loading.weights import make_meta_model
from atoll.models.transforms import blocks
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.rules import is_transposed
from atoll.parallel.tensor.split import split_model
from atoll.serving.runner.experts import ExpertClient, with_int8_experts
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stored_weight import StoredWeight

OUTSIDE_BLOCKS = -1
"""The unit of the modules that are in no block. Units are as in `WeightWindow`."""


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


class MetaShard:
    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        weights: Mapping[str, Tensor],
        plan: ServingPlan,
        rank: int,
        backend: Backend,
    ) -> None:
        self.config = config
        self.folder = folder
        self.plan = plan
        self.backend = backend
        self.format = WeightFormat(is_int8=config.quantize == "int8", is_updated=config.changes)
        self.own_blocks = plan.blocks_of(rank)
        self.has_ends = rank == 0

        model = make_meta_model(source.load_config(folder, config.trust_remote_code), config.trust_remote_code).eval()
        model.set_attn_implementation(IMPLEMENTATION)
        self.model = model.requires_grad_(False)
        self.weights = with_int8_experts(config, model, weights)
        quantize_meta_model(model, block_types_of(self.weights))  # So that tp cuts an MLP at the edges of blocks.
        sublayers = find_plan(model).sublayers
        # A layer outside the tensor plan, such as a router, may have its weight read by other code than its own.
        self._planned = {
            each.path(piece.name) for each in sublayers for piece in each.layer_splits if piece.dim is None
        }
        tensor_plan = TensorPlan(tuple(sublayers[index] for index in plan.sublayers))
        self.split = split_model(model, tensor_plan, rank % plan.tp, plan.tp)
        self.experts = ExpertClient(model, plan.placement, backend)
        self.split.cuts.update(self.experts.cuts)

        self.names = {module: name for name, module in model.named_modules()}
        self.embedding = model.get_input_embeddings()
        self.head = model.get_output_embeddings()
        self.embedding_weight = weights[f"{self.names[self.embedding]}.weight"]
        self.head_weight = weights[f"{self.names[self.head]}.weight"]
        self.is_llama_like = has_llama_blocks(model)
        self.unit_of = dict.fromkeys(model.modules(), OUTSIDE_BLOCKS)
        for index, block in enumerate(blocks(model)):
            self.unit_of |= dict.fromkeys(block.modules(), index)

    def own_modules(self) -> list[nn.Module]:
        """Without the embedding and the head."""
        return [
            module
            for module, unit in self.unit_of.items()
            if (unit in self.own_blocks or unit == OUTSIDE_BLOCKS) and module not in (self.embedding, self.head)
        ]

    def stored(self, name: str) -> StoredWeight:
        return StoredWeight(self.weights[name], self.split.cuts.get(name))

    def is_backend_linear(self, module: nn.Module) -> bool:
        return is_linear(module) and self.names[module] in self._planned

    def stored_weight(self, layer: nn.Module) -> StoredWeight:
        name = f"{self.names[layer]}.weight"
        whole = self.weights[name]
        cut = self.split.cuts.get(name)
        if is_transposed(layer):
            return StoredWeight(whole.T, cut and replace(cut, dim=1 - cut.dim))
        return StoredWeight(whole, cut)

    def own_bias(self, layer: nn.Module) -> Tensor | None:
        return None if layer.bias is None else self.own_cut(f"{self.names[layer]}.bias")

    def own_cut(self, name: str) -> Tensor:
        cut = self.split.cuts.get(name)
        return cut.take(self.weights[name]) if cut else self.weights[name]

    def dtype_of(self, parameter: Tensor) -> torch.dtype:
        return self.backend.dtype if parameter.ndim > 1 else parameter.dtype
