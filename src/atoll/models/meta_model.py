"""A model on the meta device that is ready to train but for its weights, and the source of their first values."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.kernels.base import Backend
from atoll.kernels.select import select_backend
from atoll.models import source
from atoll.models.adapter_limits import obstacle_to_offloading
from atoll.models.dummy_model import open_stand_in, stand_in
from atoll.models.footprint import ActivationFootprint, measure
from atoll.models.fused import fuse_as_tried
from atoll.models.staged import ModelTraits
from atoll.models.starting_point import starting_adapter
from atoll.models.token_rows import row_sources
from atoll.models.transforms import AddLora, stock_name
from atoll.models.weights import is_tied, open_weights, skeleton


@dataclass(frozen=True)
class WeightSource:
    """A model's folder, with all else that decides the weights at step 0."""

    folder: Path
    model_config: Any
    seed: int
    trusted: bool
    lora: AddLora | None = None

    def as_loaded(self) -> Any:
        """The config, with the tying that the files have."""
        config = copy.deepcopy(self.model_config)
        config.tie_word_embeddings = is_tied(self.folder, self.trusted)
        return config

    def skeleton(self, config: Any) -> Any:
        """Loading unfreezes a parameter that the model's code makes frozen, and all executors must train the same."""
        model = skeleton(config, self.trusted)
        if source.weight_files(self.folder):
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
        return model

    def draw_adapters(self, dummy: Any, dtype: torch.dtype) -> dict[str, Tensor]:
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
            for name, (matrix, ids) in row_sources(model).items():
                own[name] = stock[stock_name(matrix)][ids].float()
                if name in continued:
                    own[name][: len(continued[name])] = continued[name]
            yield {name: own[name] if name in own else stock[stock_name(name)] for name in model.state_dict()}


@dataclass(frozen=True)
class MetaModel:
    origin: WeightSource
    model: Any
    """On the meta device, with adapters, and fused."""
    kernels: Backend
    traits: ModelTraits
    footprint: ActivationFootprint
    adapters: dict[str, Tensor]


def draw_outline(origin: WeightSource, kernels: Backend, dropout: bool) -> MetaModel:
    """Raises `NotImplementedError` as `open_stand_in` does."""
    config = origin.as_loaded()
    dummy = open_stand_in(stand_in(config, origin.trusted), dropout)
    model = origin.skeleton(config)
    if origin.lora:
        model = origin.lora(model)
    if origin.lora and origin.lora.continued:
        obstacle = obstacle_to_offloading(model, origin.lora.has_dropout)
        if obstacle:
            raise NotImplementedError(obstacle)
    adapters = origin.draw_adapters(dummy.model, kernels.dtype)
    dummy.kernels = select_backend(torch.device("cpu"), kernels.dtype)
    fuse_as_tried(model, kernels, dummy.traits.packed)
    return MetaModel(origin, model.eval(), kernels, dummy.traits, measure(dummy), adapters)
