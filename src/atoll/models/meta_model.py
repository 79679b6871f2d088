"""A model on the meta device that is ready to train but for its weights, and the source of their first values."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.kernels.base import Backend
from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import dequantized
from atoll.kernels.select import select_backend
from atoll.models.adapters.dora import initial_magnitudes
from atoll.models.adapters.limits import obstacle_to_offloading
from atoll.models.adapters.starting_point import starting_adapter
from atoll.models.adapters.token_rows import row_sources
from atoll.models.dummy_model import make_dummy_model, stage_dummy_model
from atoll.models.footprint import ActivationFootprint, measure_footprint
from atoll.models.fused import fuse_model
from atoll.models.loading import source
from atoll.models.loading.block_types import quantize_meta_model, stored_block_types
from atoll.models.loading.weights import is_tied, make_meta_model, open_weights
from atoll.models.staged import ModelTraits
from atoll.models.transforms import AddLora, stock_name


@dataclass(frozen=True)
class WeightSource:
    """A model's folder, with all else that decides the weights at step 0."""

    folder: Path
    model_config: Any
    seed: int
    trusted: bool
    lora: AddLora | None = None

    @cached_property
    def block_types(self) -> dict[str, BlockType]:
        """Of the quantized weights, by their stock names."""
        return stored_block_types(self.folder, self.trusted)

    def as_loaded(self) -> Any:
        """The config, with the tying that the files have."""
        config = copy.deepcopy(self.model_config)
        config.tie_word_embeddings = is_tied(self.folder, self.trusted)
        return config

    def skeleton(self, config: Any) -> Any:
        """Loading unfreezes a parameter that the model's code makes frozen, and all executors must train the same."""
        model = make_meta_model(config, self.trusted)
        if source.weight_files(self.folder):
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
        quantize_meta_model(model, self.block_types)
        return model

    def init_adapters(self, dummy: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        """Initialize the adapters on a dummy model, which keeps them. peft gives them the base weights' type."""
        stored = dtype if source.weight_files(self.folder) else torch.float32
        if not self.lora:
            return {}
        adapted = self.lora(dummy).named_parameters()
        return {name: p.detach().to(stored, copy=True) for name, p in adapted if ".lora_" in name}

    @contextmanager
    def values(self, model: Any, adapters: Mapping[str, Tensor], scratch: Path) -> Iterator[dict[str, Tensor]]:
        """The `state_dict` of a model with its adapters. The tensors are mapped, as in `open_weights`."""
        with open_weights(self.folder, scratch, self.seed, self.trusted) as stock:
            continued = starting_adapter(self.folder) if self.lora else {}
            own = {**adapters, **continued}
            if self.lora and self.lora.dora:
                own |= initial_magnitudes(model, stock.__getitem__)
            for name, (matrix, ids) in row_sources(model).items():
                own[name] = dequantized(stock[stock_name(matrix)][ids], torch.float32)
                if name in continued:
                    own[name][: len(continued[name])] = continued[name]
            yield {name: own[name] if name in own else stock[stock_name(name)] for name in model.state_dict()}


@dataclass(frozen=True)
class MetaModel:
    origin: WeightSource
    model: Any
    """On the meta device, with adapters, and fused."""
    backend: Backend
    traits: ModelTraits
    footprint: ActivationFootprint
    adapters: dict[str, Tensor]


def prepare_meta_model(origin: WeightSource, backend: Backend, dropout: bool) -> MetaModel:
    """Raises `NotImplementedError` as `stage_dummy_model` does."""
    config = origin.as_loaded()
    dummy = stage_dummy_model(make_dummy_model(config, origin.trusted), dropout)
    model = origin.skeleton(config)
    if origin.lora:
        model = origin.lora(model)
    if origin.lora and origin.lora.continued:
        obstacle = obstacle_to_offloading(model, origin.lora.has_dropout)
        if obstacle:
            raise NotImplementedError(obstacle)
    adapters = origin.init_adapters(dummy.model, backend.dtype)
    dummy.backend = select_backend(torch.device("cpu"), backend.dtype)
    fuse_model(model, backend, dummy.traits.packed)
    return MetaModel(origin, model.eval(), backend, dummy.traits, measure_footprint(dummy), adapters)
