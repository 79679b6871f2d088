"""A dummy model has a model's code and shapes in almost no memory: its weights are views of one random vector.

Trial runs use it in place of a model that may not fit.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from atoll.kernels.select import select_backend
from atoll.models.adapters.virtual_tokens import require_no_virtual_tokens
from atoll.models.loading.weights import make_meta_model
from atoll.models.loss_model import LossModel, run_packed, trial_samples
from atoll.models.packing import Packing, pack
from atoll.models.staged import ModelTraits, StagedModel
from atoll.models.transforms import blocks

_VOCABULARY = 256
_BLOCKS_TRIED_ALONE = 4
"""So many blocks are each tried as the first of a pipeline stage, with a call of their own."""


def make_dummy_model(config: Any, trust_remote_code: bool = False) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.vocab_size = min(text.vocab_size, _VOCABULARY)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if getattr(text, name, None) is not None:
            setattr(text, name, 0)
    model = make_meta_model(config, trust_remote_code).float()
    parameters = list(model.parameters())
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(max(p.numel() for p in parameters) + len(parameters), generator=generator)
    # Small enough that the values stay near 1, however deep the model is.
    noise *= model.get_input_embeddings().weight.shape[1] ** -0.5 / 2
    for index, parameter in enumerate(parameters):
        values = noise[index : index + parameter.numel()].view(parameter.shape)
        torch.utils.swap_tensors(parameter, nn.Parameter(values + 1 if values.ndim < 2 else values, False))
    return model.eval()


def stage_dummy_model(model: Any, dropout: bool) -> StagedModel:
    """Stages the dummy model, in place. Raises `NotImplementedError`, with a clause that says why, if it cannot be."""
    require_no_virtual_tokens(model.config)
    backend = select_backend(torch.device("cpu"), torch.float32)
    loss_model = LossModel(model, backend, dropout)
    layers = blocks(model)
    if not (loss_model.head and layers):
        raise NotImplementedError("it is not a list of blocks under one linear head")
    packing = pack(trial_samples(_VOCABULARY)[:1], backend.device)
    outputs = list[Any]()
    hooks = [layer.register_forward_hook(lambda _m, _i, output: outputs.append(output)) for layer in layers]
    with torch.no_grad():
        expected = run_packed(model.base_model, packing, backend, loss_model.packed)[0][0][packing.predictors]
    for hook in hooks:
        hook.remove()

    tuple_length = 0 if isinstance(outputs[0], Tensor) else len(outputs[0])
    shapes = [(output[0] if tuple_length else output).shape for output in outputs]
    if len(shapes) != len(layers) or any(shape[:-1] != (1, len(packing.ids)) for shape in shapes):
        raise NotImplementedError("its blocks do not each give one vector for each token")
    traits = ModelTraits(loss_model.packed, loss_model.random, tuple_length, tuple(shape[-1] for shape in shapes))
    staged = StagedModel(model.requires_grad_(), backend, traits)
    if not _blocks_are_independent(staged, packing, expected):
        raise NotImplementedError("more than the hidden state passes between its blocks")
    return staged


def _blocks_are_independent(staged: StagedModel, packing: Packing, expected: Tensor) -> bool:
    try:
        hidden, calls = staged.enter(packing, staged.look_up(packing.ids[None]))
        # Later stages make the calls without the embeddings, and send no gradient back through them.
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(calls)):
            return False
        with torch.no_grad():
            for index in range(len(staged.blocks)):
                call = staged.enter(packing)[1][index] if index < _BLOCKS_TRIED_ALONE else calls[index]
                hidden = staged.block(index, hidden, call)
            return bool((staged.leave(packing, hidden) - expected).norm() <= 1e-4 * expected.norm())
    except Exception:
        return False  # The model's own code may fail in any way.
