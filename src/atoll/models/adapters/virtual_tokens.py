"""peft's prompt tuning, P-tuning and prefix tuning, for inference: each is a fixed KV cache before every prompt.

A folder for such an adapter has the base model's weights, that cache in a file, and a key in its config.
"""

from collections.abc import Mapping
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from atoll.core.errors import UserError
from atoll.core.tensor_file import open_tensors

FILE = "virtual_tokens.safetensors"
CONFIG_KEY = "atoll_virtual_tokens"
"""Its value is a hash of the adapter, so that two adapters on one base model have different configs."""


def has_virtual_tokens(model_config: Any) -> bool:
    return bool(getattr(model_config, CONFIG_KEY, None))


def require_no_virtual_tokens(model_config: Any) -> None:
    """For paths that run the blocks themselves. They fall back to the stock model, or refuse, with this clause."""
    if has_virtual_tokens(model_config):
        raise NotImplementedError("its adapter's virtual tokens need transformers' own KV cache")


@torch.no_grad()
def kv_cache_of(wrapped: Any) -> dict[str, Tensor]:
    """The keys and values of the virtual tokens of peft's own model."""
    prompt = wrapped.get_prompt(batch_size=1)
    if isinstance(prompt, Tensor):
        output = wrapped.get_base_model()(inputs_embeds=prompt, use_cache=True)
        prompt = next(value for value in output.values() if isinstance(value, Cache))
    tensors = {}
    for index, layer in enumerate(prompt.layers):
        tensors[f"{index}.keys"] = layer.keys.contiguous()
        tensors[f"{index}.values"] = layer.values.contiguous()
    return tensors


def load_virtual_tokens(model: Any, folder: Path) -> None:
    """For a whole model that was loaded from `folder`. Most have none."""
    if not has_virtual_tokens(model.config):
        return
    if not (folder / FILE).is_file():
        raise UserError(f"{folder} lacks {FILE}. Give --model the adapter itself.")
    prepend_kv_cache(model, open_tensors(folder / FILE))


def prepend_kv_cache(model: Any, tensors: Mapping[str, Tensor]) -> None:
    # The argument has either name among the supported releases of transformers, and among its models.
    argument = "cache" if "cache" in signature(model.base_model.forward).parameters else "past_key_values"
    model.base_model.register_forward_pre_hook(partial(_begin_with, tensors, argument), with_kwargs=True)


def _begin_with(
    tensors: Mapping[str, Tensor], argument: str, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Before the forward pass of one sequence."""
    if not any(isinstance(value, Cache) for value in options.values()):
        cache = DynamicCache(config=model.config)
        for index in range(len(tensors) // 2):
            keys, values = (tensors[f"{index}.{part}"].to(model.device, model.dtype) for part in ("keys", "values"))
            cache.update(keys, values, index)
        options[argument] = cache
    if options.get("position_ids") is not None:
        options["position_ids"] = options["position_ids"] + tensors["0.keys"].shape[-2]
    return arguments, options
