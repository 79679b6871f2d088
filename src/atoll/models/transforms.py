"""Changes to a model. Their order matters: adapters, then fusing, then recomputation."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from atoll.core.errors import UserError
from atoll.core.seeds import derive

ADAPTER = "default"
"""peft's name for a model's only one."""


class Transform(Protocol):
    def __call__(self, model: nn.Module) -> nn.Module:
        """The changed model, which may be the same object. It computes the same function as before."""
        ...


@dataclass(frozen=True)
class AddLora:
    """peft's adapters on every linear layer but the head. All else is frozen."""

    rank: int
    alpha: float | None = None
    train_embeddings: bool = False
    seed: int = 0

    def __call__(self, model: nn.Module) -> nn.Module:
        return self.wrap(model).get_base_model()

    def wrap(self, model: Any) -> Any:
        """peft's own model object, which can save and merge the adapter."""
        from peft import LoraConfig, get_peft_model

        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [name for name, module in model.named_modules() if module in ends]
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            target_modules=_linear_names(model),
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
            modules_to_save=[name.rpartition(".")[2] for name in names] if self.train_embeddings else None,
            ensure_weight_tying=self.train_embeddings and ends[0].weight is ends[1].weight,
        )
        torch.manual_seed(derive(self.seed, "lora"))
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"peft cannot add adapters to this model: {error} Train it without --lora.") from error


def _linear_names(model: Any) -> str | list[str]:
    if "mamba" not in model.config.model_type:
        return "all-linear"
    # These models read their other layers' weights directly, which would bypass an adapter.
    return ["in_proj"]


@dataclass(frozen=True)
class Recompute:
    """Keep only each block's input, and run the block again during backward."""

    def __call__(self, model: nn.Module) -> nn.Module:
        for block in blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        return model


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the list that holds the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def ends_of(model: Any) -> tuple[Any, Any]:
    """The embedding and the head: the copies that peft trains, if it has made any."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (end.modules_to_save[ADAPTER] if hasattr(end, "modules_to_save") else end for end in ends)
    return embedding, head
