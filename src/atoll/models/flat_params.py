"""All trainable weights in one flat fp32 tensor, and their gradients in another."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from atoll.core.flat_index import FlatIndex
from atoll.models.adapters.token_rows import EMBEDDING_ROWS


def place_together(parameters: Sequence[Tensor]) -> None:
    """Move `parameters` end to end into one storage, so that `joined` can view them as one."""
    merged = torch.cat([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, merged.split([len(p) for p in parameters]), strict=True):
        parameter.data = part


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors that lie end to end, concatenated without a copy."""
    first = tensors[0].detach()
    if len(tensors) == 1:
        return first
    assert tensors[1].data_ptr() == first.data_ptr() + first.nbytes
    return first.as_strided((sum(len(tensor) for tensor in tensors), *first.shape[1:]), first.stride())


def parameters_in_storage_order(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters, with those that were placed together still together. They may be on the meta device."""
    storages: dict[torch.UntypedStorage, list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        storages.setdefault(parameter.untyped_storage(), []).append((name, parameter))
    ordered: dict[str, nn.Parameter] = {}
    for group in storages.values():
        ordered.update(sorted(group, key=lambda named: named[1].storage_offset()))
    if EMBEDDING_ROWS in ordered:
        # Gradient buckets are sent from the end of the layout, and backward finishes this gradient last.
        return {EMBEDDING_ROWS: ordered.pop(EMBEDDING_ROWS), **ordered}
    return ordered


class FlatParams:
    """Parameters keep their names and become views, as do their `.grad`.

    The optimizer, clipping and the exchange then each make one pass over one tensor, and no step allocates a gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: p for name, p in parameters_in_storage_order(model).items() if p.requires_grad}
        self.layout = FlatIndex({name: tuple(parameter.shape) for name, parameter in self.parameters.items()})
        device = next(iter(self.parameters.values())).device
        self.weights = torch.empty(self.layout.size, device=device)
        for name, view in self.layout.views(self.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].data)
        self._in_use = self.weights
        self.gradients = torch.empty(0, device=device)
        self.renew_gradients()

    def use(self, flat: Tensor) -> None:
        """From now on the model computes with these weights, which are laid out like `weights`."""
        if flat is not self._in_use:
            self._in_use = flat
            for name, view in self.layout.views(flat).items():
                self.parameters[name].data = view

    def renew_gradients(self) -> None:
        """Zero the gradients by giving them new memory. `gradients` stays the same object."""
        self.gradients.data = torch.zeros_like(self.weights)
        for name, view in self.layout.views(self.gradients).items():
            self.parameters[name].grad = view
