"""A Hugging Face model whose parameters are views of slots. Only those of the loaded units hold valid values."""

import copy

import torch
from torch import Tensor, nn

from atoll.models.adapters.token_rows import token_rows_of
from atoll.models.head import Head
from atoll.models.loading.weights import fill_placeholders
from atoll.models.meta_model import MetaModel
from atoll.models.staged import StagedModel
from atoll.models.transforms import ends_of
from atoll.parallel.offload.units import OffloadUnit, OffloadUnits, WeightSlots
from atoll.parallel.weight_storage import alias_parameter, storage_of, stored_as


class WindowedModel:
    def __init__(
        self, meta_model: MetaModel, units: OffloadUnits, weights: WeightSlots, gradients: WeightSlots | None
    ) -> None:
        self.units = units
        self.weights = weights
        self.gradients = gradients
        model = meta_model.model
        for unit in (units.rest, *units.blocks):
            gradient_views = gradients.parts(unit) if gradients else {}
            for span, values in weights.parts(unit).items():
                parameter = units.parameters[span.name]
                weight = stored_as(values.view(storage_of(parameter).shape), parameter)
                torch.utils.swap_tensors(parameter, alias_parameter(weight, requires_grad=False))
                _attach_gradient(parameter, gradient_views.get(span))
        self.tiles = {
            tile: stored_as(values.view(len(tile.rows), -1), units.parameters[span.name])
            for tile in (*units.embedding, *units.head)
            for span, values in weights.parts(tile).items()
        }
        """The rows of each tile of the embedding and the head, while it is loaded."""
        fill_placeholders(model, meta_model.backend.device)
        self.staged = StagedModel(model, meta_model.backend, meta_model.traits)
        self._embedding = ends_of(model)[0]
        self.padding_idx = self._embedding.padding_idx
        self._embedding.padding_idx = None
        full = Head(model, meta_model.backend)
        self.heads = {tile: self._head_of(full, tile) for tile in units.head}

    def embed(self, rows: nn.Parameter) -> Tensor:
        """Run the embedding module on these rows of its matrix, one for each token. Some models scale them there."""
        full = self._embedding.weight
        self._embedding.weight = rows
        try:
            return self.staged.look_up(torch.arange(len(rows), device=rows.device)[None]).float()
        finally:
            self._embedding.weight = full

    def _head_of(self, full: Head, tile: OffloadUnit) -> Head:
        head = copy.copy(full)
        rows = slice(tile.rows.start, tile.rows.stop)
        head.weight = alias_parameter(self.tiles[tile], requires_grad=False)
        _attach_gradient(head.weight, self.gradients.parts(tile).get(tile.spans[0]) if self.gradients else None)
        head.first_token = rows.start
        trained = token_rows_of(self.staged.model)
        head.rows = trained.of_head(rows.start, rows.stop) if trained else None
        if full.bias is not None:
            head.bias = alias_parameter(full.bias.detach()[rows], requires_grad=False)
            _attach_gradient(head.bias, None if full.bias.grad is None else full.bias.grad[rows])
        return head


def _attach_gradient(parameter: nn.Parameter, gradient: Tensor | None) -> None:
    if gradient is not None:
        parameter.requires_grad_().grad = gradient.view(parameter.shape)
