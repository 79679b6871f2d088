"""A peft adapter as llama.cpp applies one: a pair of matrices for each linear layer, and nothing else."""

import math
import re
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from atoll.core.errors import UserError
from atoll.models.adapters.folder import AdapterFolder
from atoll.models.adapters.peft_model import loading
from atoll.models.adapters.peft_settings import init_changes_base, is_lora, is_plain_lora, peft_config

LoraMatrices = dict[str, tuple[Tensor, Tensor]]
"""A and B by the name of the base model's weight, to which B @ A is added. B holds peft's scaling."""

_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_TOKEN_ROWS = "trainable_tokens"


def lora_matrices(adapter: AdapterFolder, model: Any) -> LoraMatrices:
    """`model` is the base model, perhaps empty. Raises `UserError` for an adapter that does more."""
    from peft.utils.other import get_pattern_key

    _require_plain(adapter)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module not in ends}
    for key in adapter.tensors:
        found = _MATRIX.fullmatch(key)
        if _TOKEN_ROWS in key:
            raise _refusal("trains the embeddings of some tokens", " Or train with --train-tokens none.")
        if not found:
            raise _refusal(f"trains {key.removeprefix('base_model.model.')}, such as with --train-embeddings")
        if found[1] not in linears:
            raise _refusal(f"adapts {found[1]}, which is not a linear layer in the model's blocks")
    matrices = {}
    with loading(adapter):
        config = peft_config(adapter.settings)
        for layer in sorted(linears):
            names = [f"base_model.model.{layer}.lora_{letter}.weight" for letter in "AB"]
            if any(name in adapter.tensors for name in names):
                a, b = (adapter.tensors[name].float() for name in names)
                if (len(b), a.shape[1]) != model.get_submodule(layer).weight.shape:
                    raise ValueError(f"size mismatch for {layer}")
                alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
                matrices[f"{layer}.weight"] = a, b * alpha / (math.sqrt(len(a)) if config.use_rslora else len(a))
    return matrices


def _require_plain(adapter: AdapterFolder) -> None:
    settings = adapter.settings
    if not is_lora(settings):
        raise _refusal(f"is of the kind {settings.get('peft_type')}")
    if not is_plain_lora(settings):
        raise _refusal("is DoRA" if settings.get("use_dora") else "is a variant of LoRA")
    if init_changes_base(settings):
        raise _refusal(f"changes its base model's weights ({settings['init_lora_weights']})")


def _refusal(problem: str, more_advice: str = "") -> UserError:
    return UserError(
        f"A GGUF adapter holds only plain LoRA matrices, and this adapter {problem}. "
        f"Leave out --adapter to merge it into the model.{more_advice}"
    )


def attach(matrices: LoraMatrices, model: Any) -> None:
    def add(a: Tensor, b: Tensor, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], a), b)

    for name, (a, b) in matrices.items():
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(partial(add, a, b))
