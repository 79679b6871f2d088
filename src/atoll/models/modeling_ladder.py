"""Ladder variants of transformers' causal models. This file is copied into exports, so it imports nothing of atoll.

Number the sublayers (attention, MLP, attention, ...) from 1. A stock one computes x[i] = x[i-1] + f(x[i-1]). In the
last `ladder_layers` blocks it computes x[i] = x[i-1] + f(x[i-2]), and so need not wait for the one before it.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

TYPE_PREFIX = "ladder_"
_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_DROPOUTS = ("resid_attn_dropout", "resid_mlp_dropout")
_CODE = Path(__file__)
_README = """\
# A model with Ladder residuals

The last {config.ladder_layers} of its {config.num_hidden_layers} blocks are wired differently from {stock}'s.
It needs torch, transformers (it was saved with {release}) and `{code}` from this folder:

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

The weights have {stock}'s names, but that class, and any engine or converter that takes them for its own,
computes another function. atoll loads this folder with no flag, and does not run its code.
"""


def first_ladder_block(config: Any) -> int | None:
    """None for a model that has none, such as a stock one."""
    count = getattr(config, "ladder_layers", 0) if config.model_type.startswith(TYPE_PREFIX) else 0
    return config.num_hidden_layers - count if count else None


def sublayer(block: Any, index: int, x: Tensor, **block_kwargs: Any) -> Tensor:
    """What a block's attention (0) or MLP (1) adds to the stream when it reads `x`, its norm included."""
    if index == 0:
        y = block.self_attn(hidden_states=block.input_layernorm(x), **block_kwargs)[0]
    else:
        y = block.mlp(block.post_attention_layernorm(x))
    if hasattr(block, _DROPOUTS[index]):
        y = getattr(block, _DROPOUTS[index])(y)
    return y * block.residual_multiplier if hasattr(block, "residual_multiplier") else y


def has_plain_parts(model: Any) -> bool:
    """Whether `sublayer` runs everything that is in the model's blocks."""
    blocks = getattr(model.base_model, "layers", ())
    return bool(blocks) and all(set(dict(block.named_children())) - set(_DROPOUTS) == _PARTS for block in blocks)


class _Block:
    """A ladder block, or the one before the first. Two streams travel side by side, so the family's loop can stay."""

    is_ladder: bool
    takes_pair: bool
    gives_pair: bool

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        earlier = x = hidden_states
        if self.takes_pair:
            earlier, x = (half.contiguous() for half in hidden_states.chunk(2, dim=-1))
        attended = x + sublayer(self, 0, earlier, **kwargs)
        mixed = attended + sublayer(self, 1, x if self.is_ladder else attended)
        return torch.cat([attended, mixed], dim=-1) if self.gives_pair else mixed


@cache
def _block_class(stock: type) -> type:
    # Device maps find the blocks that they must not split by this name.
    return type(stock.__name__, (_Block, stock), {})


def _rewire(model: Any) -> None:
    if not has_plain_parts(model):
        raise ValueError(f"the blocks of {type(model).__name__} cannot have Ladder residuals.")
    if (first := first_ladder_block(model.config)) is None:
        return
    blocks = model.base_model.layers
    for index in range(max(first - 1, 0), len(blocks)):
        block = blocks[index]
        block.__class__ = _block_class(block.__class__)
        block.is_ladder = index >= first
        block.takes_pair = block.is_ladder and index > 0
        block.gives_pair = index < len(blocks) - 1


@cache
def ladder_classes(stock_config: Any) -> tuple[Any, Any]:
    """The config class and the causal model of a family's Ladder variant."""
    stock_model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[stock_config]
    stem = "Ladder" + stock_config.__name__.removesuffix("Config")
    names = {"AutoConfig": f"{stem}Config", "AutoModelForCausalLM": f"{stem}ForCausalLM"}

    class Config(stock_config):
        model_type = TYPE_PREFIX + stock_config.model_type
        ladder_layers: int = 0

        def __init__(self, ladder_layers: int = 0, **kwargs: Any) -> None:
            super().__init__(**kwargs)
            if type(ladder_layers) is not int or not 0 <= ladder_layers <= self.num_hidden_layers:
                raise ValueError(f"ladder_layers is {ladder_layers!r}, but must be 0 to {self.num_hidden_layers}.")
            self.ladder_layers = ladder_layers
            self.architectures = [names["AutoModelForCausalLM"]]
            self.auto_map = {auto: f"{_CODE.stem}.{name}" for auto, name in names.items()}

        def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
            """The code and a note on loading go wherever the config does."""
            super().save_pretrained(save_directory, *args, **kwargs)
            copy_code(Path(save_directory))
            facts = {"stock": stock_model.__name__, "release": transformers.__version__, "code": _CODE.name}
            # A README.md there may be the user's.
            Path(save_directory, "README_LADDER.md").write_text(_README.format(config=self, **facts), encoding="utf-8")

    class Model(stock_model):
        config_class = Config

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            _rewire(self)

        @classmethod
        def _can_set_experts_implementation(cls) -> bool:
            # transformers looks for the answer in the source file of the class.
            return stock_model._can_set_experts_implementation()

    for made, name in zip((Config, Model), names.values(), strict=True):
        made.__name__ = made.__qualname__ = name
    # Some families, such as Mixtral, have other tensors on disk than in memory.
    if conversions := get_checkpoint_conversion_mapping(stock_config.model_type):
        register_checkpoint_conversion_mapping(Config.model_type, conversions, overwrite=True)
    return Config, Model


def copy_code(folder: Path) -> None:
    code = _CODE.read_bytes()
    target = folder / _CODE.name
    # Removed first, since it may be a link into a cache that other models share.
    target.unlink(missing_ok=True)
    target.write_bytes(code)


def __getattr__(name: str) -> Any:
    """The classes that `auto_map` names, such as LadderLlamaConfig, are made when they are asked for."""
    for index, suffix in enumerate(("Config", "ForCausalLM")):
        if name.startswith("Ladder") and name.endswith(suffix):
            return ladder_classes(getattr(transformers, name[len("Ladder") : -len(suffix)] + "Config"))[index]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
