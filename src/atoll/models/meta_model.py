"""A model that is ready to run but for its weights, and where their first values come from."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.models import source
from atoll.models.adapter_limits import obstacle_to_offloading
from atoll.models.dummy_model import open_stand_in, stand_in
from atoll.models.footprint import ActivationFootprint, measure
from atoll.models.fused import fuse_as_tried
from atoll.models.kernels import Kernels
from atoll.models.staged import ModelTraits
from atoll.models.starting_point import starting_adapter
from atoll.models.token_rows import row_sources
from atoll.models.transforms import AddLora, stock_name
from atoll.models.weights import is_tied, open_weights, skeleton


@dataclass(frozen=True)
class WeightSource:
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
        """Loading unfreezes a parameter that the model's code makes frozen, and all learners must train the same."""
        model = skeleton(config, self.trusted)
        for parameter in model.parameters() if source.weight_files(self.folder) else ():
            parameter.requires_grad_(parameter.is_floating_point())
        return model

    def draw_adapters(self, tried: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        """On a stand-in, which keeps them. peft rounds new adapters to the type of the weights beside them."""
        stored = dtype if source.weight_files(self.folder) else torch.float32
        adapted = self.lora(tried).named_parameters() if self.lora else ()
        return {name: p.detach().to(stored, copy=True) for name, p in adapted if ".lora_" in name}

    @contextmanager
    def values(self, model: Any, adapters: Mapping[str, Tensor], scratch: Path) -> Iterator[dict[str, Tensor]]:
        """Of the parameters and saved buffers of a skeleton with its adapters. They are as `open_weights` has them."""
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
    """A skeleton, with adapters and fused."""
    kernels: Kernels
    traits: ModelTraits
    footprint: ActivationFootprint
    adapters: dict[str, Tensor]


def draw_outline(origin: WeightSource, kernels: Kernels, dropout: bool) -> MetaModel:
    """It raises as `open_stand_in` does."""
    config = origin.as_loaded()
    tried = open_stand_in(stand_in(config, origin.trusted), dropout)
    model = origin.skeleton(config)
    model = origin.lora(model) if origin.lora else model
    if origin.lora and origin.lora.continued:
        obstacle = obstacle_to_offloading(model, origin.lora.has_dropout)
        if obstacle:
            raise NotImplementedError(obstacle)
    adapters = origin.draw_adapters(tried.model, kernels.dtype)
    tried.kernels = Kernels(torch.device("cpu"), kernels.dtype)
    fuse_as_tried(model, kernels, tried.traits.packed)
    return MetaModel(origin, model.eval(), kernels, tried.traits, measure(tried), adapters)
