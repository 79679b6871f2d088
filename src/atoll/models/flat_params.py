"""All trainable weights in one flat fp32 tensor, their gradients in another, and their working copy in a third."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from atoll.core.flat_index import FlatIndex
from atoll.core.memory_model import has_working_copy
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


def working_weights(parameters: Sequence[Tensor]) -> Tensor:
    """What a matmul reads of parameters that lie end to end: their 16-bit working copy, or else themselves."""
    copy = getattr(parameters[0], "atoll_working_copy", None)
    return joined(parameters) if copy is None else copy.of(joined(parameters))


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


class WorkingCopy:
    """Flat master weights in the compute type. They are cast in one launch, at the latest when they are first read."""

    def __init__(self, master: Tensor, dtype: torch.dtype, parameters: Iterable[Any]) -> None:
        """`parameters` are views of `master`."""
        self.values = torch.empty_like(master, dtype=dtype)
        self.follow(master)
        for parameter in parameters:
            parameter.atoll_working_copy = self

    def follow(self, master: Tensor) -> None:
        """The parameters are now views of this tensor, or its values have changed."""
        self._master = master
        self._is_stale = True

    def cast(self) -> None:
        self.values.copy_(self._master)
        self._is_stale = False

    def of(self, view: Tensor) -> Tensor:
        """The counterpart of a view of the master weights."""
        if self._is_stale:
            self.cast()
        offset = view.storage_offset() - self._master.storage_offset()
        return self.values.as_strided(view.shape, view.stride(), offset)


class FlatParams:
    """Parameters keep their names and become views, as do their `.grad`.

    The optimizer, clipping and the exchange then each make one pass over one tensor, and no step allocates a gradient.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is the one that matmuls run in."""
        self.parameters = {name: p for name, p in parameters_in_storage_order(model).items() if p.requires_grad}
        self.layout = FlatIndex({name: tuple(parameter.shape) for name, parameter in self.parameters.items()})
        device = next(iter(self.parameters.values())).device
        self.weights = torch.empty(self.layout.size, device=device)
        for name, view in self.layout.views(self.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].data)
        self.in_use = self.weights
        self.gradients = torch.empty(0, device=device)
        self.renew_gradients()
        self._working_copy = None
        if has_working_copy(dtype.itemsize, device.type == "cpu"):
            self._working_copy = WorkingCopy(self.weights, dtype, self.parameters.values())

    def use(self, flat: Tensor) -> None:
        """From now on the model computes with these weights, which are laid out like `weights`."""
        if flat is not self.in_use:
            self.in_use = flat
            for name, view in self.layout.views(flat).items():
                self.parameters[name].data = view
        self.expire_working_copy()

    def expire_working_copy(self) -> None:
        """Call it before the model runs, whenever anything may have written to the weights."""
        if self._working_copy:
            self._working_copy.follow(self.in_use)

    def renew_gradients(self) -> None:
        """Zero the gradients by giving them new memory. `gradients` stays the same object."""
        self.gradients.data = torch.zeros_like(self.weights)
        for name, view in self.layout.views(self.gradients).items():
            self.parameters[name].grad = view
