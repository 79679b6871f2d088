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
from atoll.models.adapters.dora import Dora, initial_magnitudes
from atoll.models.adapters.lora_dropout import KeyedDropout
from atoll.models.adapters.peft_imports import without_bitsandbytes
from atoll.models.adapters.peft_settings import config_to_continue, dropout_keys, is_lora, rank_of
from atoll.models.adapters.starting_point import StartingPoint
from atoll.models.adapters.targets import find_targets
from atoll.models.adapters.token_rows import add_token_rows, end_paths

ADAPTER = "default"
"""peft's name for a model's only adapter."""


class Transform(Protocol):
    def __call__(self, model: nn.Module) -> nn.Module:
        """The changed model, which may be the same object. It computes the same function as before."""
        ...


@dataclass(frozen=True)
class AddLora:
    """peft's adapters on the linear layers in `targets`, or those of an adapter to continue. All else is frozen."""

    rank: int
    alpha: float | None = None
    train_embeddings: bool = False
    seed: int = 0
    continued: dict[str, Any] | None = None
    """The settings of an existing adapter, which replace those of a new one. Its values are loaded separately."""
    embedding_ids: tuple[int, ...] = ()
    head_ids: tuple[int, ...] = ()
    """The tokens whose rows are trained too."""
    targets: str | None = None
    """As `--lora-targets` takes them. By default, every linear layer but the head."""
    dropout: float = 0.0
    """LoRA's, also of an adapter to continue."""
    rslora: bool = False
    dora: bool = False

    @classmethod
    def continuing(cls, start: StartingPoint, with_dropout: bool = False, dropout: float | None = None) -> "AddLora":
        """`dropout` replaces the adapter's own `lora_dropout`."""
        assert start.adapter is not None
        settings = start.adapter if dropout is None else start.adapter | {"lora_dropout": dropout}
        if not with_dropout:
            settings = settings | dict.fromkeys(dropout_keys(settings), 0.0)
        alpha = settings.get("lora_alpha")
        return cls(
            rank=rank_of(settings),
            alpha=float(alpha) if isinstance(alpha, int | float) and alpha > 0 else None,
            continued=settings,
            embedding_ids=tuple(start.embedding_ids),
            head_ids=tuple(start.head_ids),
            dropout=(settings.get("lora_dropout") or 0.0) if is_lora(settings) else 0.0,
        )

    def with_tokens(self, ids: Sequence[int]) -> "AddLora":
        """Also train these tokens' rows, which come after those that it has already."""
        embedding_ids = tuple(dict.fromkeys([*self.embedding_ids, *ids]))
        return replace(self, embedding_ids=embedding_ids, head_ids=tuple(dict.fromkeys([*self.head_ids, *ids])))

    @property
    def has_dropout(self) -> bool:
        """Whether it is of another kind than LoRA, and has dropout that peft draws."""
        return bool(dropout_keys(self.continued or {})) and not self.dropout

    def __call__(self, model: nn.Module) -> nn.Module:
        adapted = self._wrap(model, {}).get_base_model()
        for name, layer in list(adapted.named_modules()):
            _use_own_dropout_and_dora(name, layer)
        if self.dora and not any(parameter.is_meta for parameter in adapted.parameters()):
            # peft rounds them to the type of the frozen weights.
            weights = {stock_name(name): parameter for name, parameter in adapted.named_parameters()}
            for name, values in initial_magnitudes(adapted, weights.__getitem__).items():
                adapted.get_parameter(name).data = values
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
            if "ParamWrapper" in str(error) and (self.dropout or self.dora):
                option = "--dora" if self.dora else "--lora-dropout"
                raise UserError(
                    f"peft has no {option} for experts that are stacked in one tensor, as this model's are. "
                    f"Give --lora-targets attention, or leave out {option}."
                ) from error
            raise UserError(f"peft cannot add adapters to this model: {error} Train it without --lora.") from error
        for parameter in quantized_parameters(wrapped):
            if parameter.requires_grad:  # peft has copied it to train it, as it does the embedding.
                set_data(parameter, parameter.dequantize(torch.float32))
        return wrapped

    def _new_config(self, model: Any) -> Any:
        from peft import LoraConfig

        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [name for name, module in model.named_modules() if module in ends]
        alpha = self.alpha or 2 * self.rank
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=alpha,
            lora_dropout=self.dropout,
            use_rslora=self.rslora,
            use_dora=self.dora,
            **find_targets(model, self.targets).peft_settings(self.rank, alpha),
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


def _use_own_dropout_and_dora(name: str, layer: Any) -> None:
    """peft's dropout would depend on the micro-batch, and its DoRA expands the whole weight in every pass."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or layer.lora_bias.get(ADAPTER):
        return
    is_dora = type(layer.lora_variant.get(ADAPTER)).__name__ == "DoraLinearVariant"
    if layer.lora_variant and not is_dora:
        return
    if isinstance(layer.lora_dropout[ADAPTER], nn.Dropout):
        layer.lora_dropout[ADAPTER] = KeyedDropout(layer.lora_dropout[ADAPTER].p, name)
    if is_dora:
        layer.atoll_dora = Dora(layer, ADAPTER)
        layer.forward = layer.atoll_dora.forward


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
