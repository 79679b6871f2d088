"""Trials of a model that does not fit, on a stand-in with its code and shapes whose weights are one run of noise."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from atoll.models.kernels import Kernels
from atoll.models.loss_model import LossModel, run_packed, trial_rows
from atoll.models.packing import pack
from atoll.models.staged import ModelTraits, StagedModel
from atoll.models.transforms import blocks
from atoll.models.virtual_tokens import require_no_virtual_tokens
from atoll.models.weights import skeleton

_VOCABULARY = 256


def stand_in(config: Any, trust_remote_code: bool = False) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.vocab_size = min(text.vocab_size, _VOCABULARY)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if getattr(text, name, None) is not None:
            setattr(text, name, 0)
    model = skeleton(config, trust_remote_code).float()
    parameters = list(model.parameters())
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(max(p.numel() for p in parameters) + len(parameters), generator=generator)
    # Small enough that the values stay near 1, however deep the model is.
    noise *= model.get_input_embeddings().weight.shape[1] ** -0.5 / 2
    for index, parameter in enumerate(parameters):
        values = noise[index : index + parameter.numel()].view(parameter.shape)
        torch.utils.swap_tensors(parameter, nn.Parameter(values + 1 if values.ndim < 2 else values, False))
    return model.eval()


def open_stand_in(model: Any, dropout: bool) -> StagedModel:
    """This uses up the stand-in. It raises `NotImplementedError`, with a clause, if the model cannot be opened."""
    require_no_virtual_tokens(model.config)
    kernels = Kernels(torch.device("cpu"), torch.float32)
    loss_model = LossModel(model, kernels, dropout)
    layers = blocks(model)
    if not (loss_model.head and layers):
        raise NotImplementedError("it is not a list of blocks under one linear head")
    packing = pack(trial_rows(_VOCABULARY)[:1], kernels.device)
    outputs = list[Any]()
    hooks = [layer.register_forward_hook(lambda _m, _i, output: outputs.append(output)) for layer in layers]
    with torch.no_grad():
        stock = run_packed(model.base_model, packing, kernels, loss_model.packed)[0][0][packing.predictors]
    for hook in hooks:
        hook.remove()
    returns = 0 if isinstance(outputs[0], Tensor) else len(outputs[0])
    shapes = [(output[0] if returns else output).shape for output in outputs]
    if len(shapes) != len(layers) or any(shape[:-1] != (1, len(packing.ids)) for shape in shapes):
        raise NotImplementedError("its blocks do not each give one vector for each token")
    widths = tuple(shape[-1] for shape in shapes)
    opened = StagedModel(
        model.requires_grad_(), kernels, ModelTraits(loss_model.packed, loss_model.random, returns, widths)
    )
    try:
        hidden, calls = opened.enter(packing, opened.look_up(packing.ids[None]))
        # Later stages make the calls without the embeddings, and send no gradient back through them.
        apart = not any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(calls))
        with torch.no_grad():
            for index in range(len(layers)):
                hidden = opened.block(index, hidden, opened.enter(packing)[1][index] if index < 4 else calls[index])
            apart &= bool((opened.leave(packing, hidden) - stock).norm() <= 1e-4 * stock.norm())
    except Exception:
        apart = False  # The model's own code may fail in any way.
    if not apart:
        raise NotImplementedError("more than the hidden state passes between its blocks")
    return opened
