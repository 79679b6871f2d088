"""What keeps a continued adapter from running outside one whole model. Each answer is a clause, or empty.

All take a model that `AddLora` has changed, which may be on the meta device.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from atoll.models.adapters.dora import dora_of
from atoll.models.adapters.token_rows import token_rows_of
from atoll.models.experts import can_run_experts
from atoll.models.transforms import ADAPTER, blocks, ends_of, is_plain_lora_layer, stock_name

_MERGED_IN_PLACE = [f"peft.tuners.{kind}.layer" for kind in ("lora", "ia3", "loha", "lokr")]


def obstacle_to_merging_each_step(model: Any) -> str:
    """For rl, whose engines get the trained tensors and merge them into the files' weights."""
    embedding, head = ends_of(model)
    was_tied = _stock_weight(model.get_input_embeddings()) is _stock_weight(model.get_output_embeddings())
    rows = token_rows_of(model)
    is_adapted = hasattr(embedding, "base_layer") or hasattr(head, "base_layer")
    if was_tied and (is_adapted or embedding.weight is not head.weight or (rows and rows.head is not rows.embedding)):
        return "its adapter unties the embedding from the head"
    if not all(type(layer).__module__ in _MERGED_IN_PLACE for layer in _adapter_layers(model)):
        return "its adapter is none of LoRA, DoRA, IA3, LoHa and LoKr"
    return _untrained_state(model)


def obstacle_to_unmerged_rollouts(model: Any, quantized_names: Collection[str]) -> str:
    """For rl on a quantized base, whose engines keep those weights packed and add the adapter's output to theirs."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and stock_name(name) in quantized_names:
            return f"it trains all of {stock_name(name)}"
    for path, layer in model.named_modules():
        if "base_layer" not in layer._modules:
            continue
        name = stock_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}")
        if name not in quantized_names:
            continue
        is_end = layer in (model.get_input_embeddings(), model.get_output_embeddings())
        is_unknown_parameter = hasattr(layer, "parameter_name") and not can_run_experts(layer)
        if is_end or is_unknown_parameter or not is_plain_lora_layer(layer, with_dropout=True):
            return f"its adapter on {name} is not plain LoRA on a linear layer or on experts"
    return ""


def obstacle_to_offloading(model: Any, dropout: bool) -> str:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if hasattr(embedding, "base_layer") or hasattr(head, "base_layer"):
        return "its adapter has layers on the embedding or the head"
    if hasattr(embedding, "modules_to_save") and head.weight is _stock_weight(embedding):
        return "its adapter trains the embedding apart from the head that is tied to it"
    if dropout or any(isinstance(each, nn.Dropout) for layer in _adapter_layers(model) for each in layer.modules()):
        return "its adapter has dropout, which --no-dropout turns off"
    return _untrained_state(model)


def obstacle_to_sharding(model: Any, dropout: bool) -> str:
    if not all(is_plain_lora_layer(layer, with_dropout=True) or dora_of(layer) for layer in _adapter_layers(model)):
        return "its adapter is not plain LoRA or DoRA"
    ends = {parameter for end in ends_of(model) for parameter in end.parameters()}
    in_blocks = {parameter for block in blocks(model) for parameter in block.parameters()}
    for name, parameter in model.named_parameters():
        is_known = ".lora_" in name or name.startswith("token_rows.") or parameter in ends
        is_whole_on_every_rank = parameter.ndim == 1 and parameter not in in_blocks
        if parameter.requires_grad and not (is_known or is_whole_on_every_rank):
            return f"its adapter also trains {name.replace(f'.modules_to_save.{ADAPTER}', '')}"
    return obstacle_to_offloading(model, dropout)


def _adapter_layers(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if "base_layer" in module._modules]


def _untrained_state(model: Any) -> str:
    for layer in _adapter_layers(model):
        tensors = [*layer.named_parameters(), *layer.named_buffers()]
        if any(not tensor.requires_grad and "base_layer" not in name for name, tensor in tensors):
            return "its adapter has frozen tensors of its own"
    return ""


def _stock_weight(end: Any) -> nn.Parameter:
    return getattr(end, "original_module", end).weight
