"""Finds a model's hidden matrices: the trained weights that its blocks multiply activations by."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from atoll.models.transforms import blocks


def hidden_matrix_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """By name. LoRA's factors count, and a parameter of three dimensions holds one matrix for each expert."""
    found = {
        parameter
        for block in blocks(model)
        for module in block.modules()
        for parameter in module.parameters(recurse=False)
        if parameter.requires_grad and _is_matrix(module, parameter)
    }
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters() if parameter in found}


def _is_matrix(module: nn.Module, parameter: nn.Parameter) -> bool:
    if parameter.ndim == 2:
        is_multiplied = isinstance(module, nn.Linear | Conv1D)
    else:
        is_multiplied = parameter.ndim == 3 and not isinstance(module, nn.Conv1d)
    return is_multiplied and min(parameter.shape[-2:]) > 1
