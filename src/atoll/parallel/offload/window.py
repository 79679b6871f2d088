"""A stock model whose parameters are views of slots. Only the units that are in their slots mean anything."""

import copy

import torch
from torch import Tensor, nn

from atoll.models.head import Head
from atoll.models.meta_model import MetaModel
from atoll.models.staged import StagedModel
from atoll.models.token_rows import token_rows_of
from atoll.models.transforms import ends_of
from atoll.models.weights import fill_placeholders
from atoll.parallel.offload.units import OffloadUnit, OffloadUnits, WeightSlots


class WindowedModel:
    def __init__(
        self, outline: MetaModel, units: OffloadUnits, weights: WeightSlots, gradients: WeightSlots | None
    ) -> None:
        self.units = units
        self.weights = weights
        self.gradients = gradients
        model = outline.model
        for unit in (units.rest, *units.blocks):
            own = gradients.parts(unit) if gradients else {}
            for span, values in weights.parts(unit).items():
                parameter = units.parameters[span.name]
                torch.utils.swap_tensors(parameter, _alias(values.view(parameter.shape)))
                _attach(parameter, own.get(span))
        fill_placeholders(model, outline.kernels.device)
        self.opened = StagedModel(model, outline.kernels, outline.traits)
        self._embedding = ends_of(model)[0]
        self.padding = self._embedding.padding_idx
        self._embedding.padding_idx = None
        whole = Head(model, outline.kernels)
        self.heads = {tile: self._head_of(whole, tile) for tile in units.head}

    def embed(self, rows: nn.Parameter) -> Tensor:
        """What the model's embedding makes of these rows of its matrix, one for each token. Some scale them."""
        whole = self._embedding.weight
        self._embedding.weight = rows
        try:
            return self.opened.look_up(torch.arange(len(rows), device=rows.device)[None]).float()
        finally:
            self._embedding.weight = whole

    def _head_of(self, whole: Head, tile: OffloadUnit) -> Head:
        head = copy.copy(whole)
        rows = slice(tile.rows.start, tile.rows.stop)
        head.weight = _alias(self.weights.of(tile).view(len(tile.rows), -1))
        _attach(head.weight, self.gradients.parts(tile).get(tile.spans[0]) if self.gradients else None)
        head.first_token = rows.start
        trained = token_rows_of(self.opened.model)
        head.rows = trained.of_head(rows.start, rows.stop) if trained else None
        if whole.bias is not None:
            head.bias = _alias(whole.bias.detach()[rows])
            _attach(head.bias, None if whole.bias.grad is None else whole.bias.grad[rows])
        return head


def _alias(view: Tensor) -> nn.Parameter:
    """Not a view to autograd, which would take each load for a change of what backward needs."""
    alias = view.new_empty(0).set_(view.untyped_storage(), view.storage_offset(), view.shape, view.stride())
    return nn.Parameter(alias, requires_grad=False)


def _attach(parameter: nn.Parameter, gradient: Tensor | None) -> None:
    if gradient is not None:
        parameter.requires_grad_().grad = gradient.view(parameter.shape)
