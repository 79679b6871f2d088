"""Changes to a model. Their order matters: adapters, then fusing, then recomputation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.kernels.quantized.tensor import quantized_parameters, set_data
from atoll.models.adapters.peft_imports import without_bitsandbytes
from atoll.models.adapters.peft_settings import config_to_continue, dropout_keys, rank_of
from atoll.models.adapters.starting_point import StartingPoint
from atoll.models.adapters.token_rows import add_token_rows, end_paths

ADAPTER = "default"
"""peft's name for a model's only adapter."""


class Transform(Protocol):
    def __call__(self, model: nn.Module) -> nn.Module:
        """The changed model, which may be the same object. It computes the same function as before."""
        ...


@dataclass(frozen=True)
class AddLora:
    """peft's adapters on every linear layer but the head, or those of an adapter to continue. All else is frozen."""

    rank: int
    alpha: float | None = None
    train_embeddings: bool = False
    seed: int = 0
    continued: dict[str, Any] | None = None
    """The settings of an existing adapter, which replace the fields above. Its values are loaded separately."""
    embedding_ids: tuple[int, ...] = ()
    head_ids: tuple[int, ...] = ()
    """The tokens whose rows are trained too."""

    @classmethod
    def continuing(cls, start: StartingPoint, with_dropout: bool = False) -> "AddLora":
        assert start.adapter is not None
        settings = start.adapter if with_dropout else start.adapter | dict.fromkeys(dropout_keys(start.adapter), 0.0)
        alpha = settings.get("lora_alpha")
        return cls(
            rank=rank_of(settings),
            alpha=float(alpha) if isinstance(alpha, int | float) and alpha > 0 else None,
            continued=settings,
            embedding_ids=tuple(start.embedding_ids),
            head_ids=tuple(start.head_ids),
        )

    def with_tokens(self, ids: Sequence[int]) -> "AddLora":
        """Also train these tokens' rows, which come after those that it has already."""
        embedding_ids = tuple(dict.fromkeys([*self.embedding_ids, *ids]))
        return replace(self, embedding_ids=embedding_ids, head_ids=tuple(dict.fromkeys([*self.head_ids, *ids])))

    @property
    def has_dropout(self) -> bool:
        return bool(dropout_keys(self.continued or {}))

    def __call__(self, model: nn.Module) -> nn.Module:
        adapted = self._wrap(model, {}).get_base_model()
        if self.embedding_ids or self.head_ids:
            add_token_rows(adapted, self.embedding_ids, self.head_ids)
        return adapted

    def wrap(self, model: Any) -> Any:
        """peft's own model object, which can save and merge the adapter. Trained rows are its trainable tokens."""
        if not (self.embedding_ids or self.head_ids):
            return self._wrap(model, {})
        ends = zip(end_paths(model), (self.embedding_ids, self.head_ids), strict=True)
        return self._wrap(model, {path.rpartition(".")[2]: list(ids) for path, ids in ends if ids})

    def _wrap(self, model: Any, trainable_tokens: dict[str, list[int]]) -> Any:
        from peft import get_peft_model

        torch.manual_seed(derive(self.seed, "lora"))
        try:
            config = self._new_config(model) if self.continued is None else config_to_continue(self.continued)
            if trainable_tokens:
                config.trainable_token_indices = trainable_tokens
            with without_bitsandbytes():
                wrapped = get_peft_model(model, config)
        except (ValueError, TypeError, RuntimeError, KeyError) as error:
            if self.continued is not None:
                raise UserError(f"peft cannot set up this adapter for training: {error}") from error
            if not isinstance(error, ValueError):
                raise
            raise UserError(f"peft cannot add adapters to this model: {error} Train it without --lora.") from error
        for parameter in quantized_parameters(wrapped):
            if parameter.requires_grad:  # peft has copied it to train it, as it does the embedding.
                set_data(parameter, parameter.dequantize(torch.float32))
        return wrapped

    def _new_config(self, model: Any) -> Any:
        from peft import LoraConfig

        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [name for name, module in model.named_modules() if module in ends]
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            target_modules=_linear_names(model),
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
            modules_to_save=[name.rpartition(".")[2] for name in names] if self.train_embeddings else None,
            ensure_weight_tying=self.train_embeddings and ends[0].weight is ends[1].weight,
        )


def is_plain_lora_layer(layer: Any, with_dropout: bool = False) -> bool:
    """Whether a layer of peft's adds a scaled product of two matrices to its weight, and does nothing else."""
    kind = type(layer)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "ParamWrapper"):
        return False
    drops = any(isinstance(module, nn.Dropout) for module in layer.lora_dropout.values())
    return not (layer.lora_variant or layer.lora_bias.get(ADAPTER) or (drops and not with_dropout))


def stock_name(name: str) -> str:
    """The name that a tensor of an adapted model had before peft wrapped its layer."""
    return re.sub(rf"\.(base_layer|original_module|modules_to_save\.{ADAPTER})\b", "", name)


def _linear_names(model: Any) -> str | list[str]:
    if "mamba" not in model.config.model_type:
        return "all-linear"
    # These models read their other layers' weights directly, which would bypass an adapter.
    return ["in_proj"]


@dataclass(frozen=True)
class Recompute:
    """Activation checkpointing: keep only each block's input, and run the block again during backward."""

    kept_tokens: int = 0
    """The last blocks still keep their activations, up to as many as all blocks would for this number of tokens."""

    def __call__(self, model: nn.Module) -> nn.Module:
        layers = blocks(model)
        for index, block in enumerate(layers):
            max_tokens = self.kept_tokens * len(layers) // (len(layers) - index)
            block.forward = partial(_checkpoint_if_longer, max_tokens, block.forward)
        return model


def _checkpoint_if_longer(max_tokens: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if max_tokens and arguments and arguments[0].shape[:-1].numel() <= max_tokens:
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the list that holds the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def ends_of(model: Any) -> tuple[Any, Any]:
    """The embedding and the head: the copies that peft trains, if it has made any."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (end.modules_to_save[ADAPTER] if hasattr(end, "modules_to_save") else end for end in ends)
    return embedding, head
