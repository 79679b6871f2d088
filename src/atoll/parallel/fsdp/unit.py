"""An FSDP unit: parameters that are all-gathered and reduce-scattered together, as one flat tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from atoll.codecs.dense import Dense
from atoll.core.flat_index import FlatIndex
from atoll.core.memory_model import has_working_copy
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.flat_params import WorkingCopy
from atoll.parallel.fsdp.collectives import AsyncCollective, HierarchicalCollectives, Transfers
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor_cut import TensorCut
from atoll.parallel.weight_storage import alias_parameter, storage_of, stored_as


@dataclass(frozen=True)
class LocalParameter:
    """What tensor and expert parallelism leave of a parameter on this rank."""

    parameter: nn.Parameter
    full_shape: tuple[int, ...]
    cut: TensorCut | None = None
    tp_gradient_scale: float | None = None
    """If other `tp` ranks hold the same values, the gradient is this times the sum of theirs and this rank's."""
    experts: slice | None = None
    """This rank's experts, if the parameter stacks experts along its first dimension and `ep` divides them."""

    @property
    def is_packed(self) -> bool:
        return isinstance(self.parameter, QuantizedTensor)


@dataclass(frozen=True)
class Sharding:
    """Over how many levels the weights and the gradients are sharded. The optimizer state is sharded over all."""

    weight_depth: int = 0
    gradient_depth: int = 0
    weight_codec: type[Dense] | None = None
    gradient_codec: type[Dense] | None = None
    keeps_secondary: bool = False
    """Keep the weights sharded within the machine until the step ends (ZeRO++'s secondary partition)."""


@dataclass(eq=False)
class FsdpUnit:
    """Its parameters are either all plain or all quantized. The flat tensor then holds their packed bytes."""

    params: dict[str, LocalParameter]
    dtype: torch.dtype
    collectives: HierarchicalCollectives
    sharding: Sharding
    pp_group: RankGroup | None = None
    """The pipeline ranks that hold this same unit, as the first and the last do with tied embeddings."""
    add_replica_gradients: Callable[[dict[Tensor, Tensor]], Transfers[None]] | None = None
    """Given the gradients by parameter, it adds those that other ranks have computed on replicas of experts."""
    local_shard: Tensor = field(init=False)
    """The values that this rank owns: fp32 master weights, or frozen weights."""

    def __post_init__(self) -> None:
        collectives = self.collectives
        self.is_packed = any(param.is_packed for param in self.params.values())
        if self.is_packed:
            self.sharding = replace(self.sharding, weight_codec=None)
        self.layout = FlatIndex({name: tuple(storage_of(each.parameter).shape) for name, each in self.params.items()})
        self.size = -(-self.layout.size // collectives.num_ranks) * collectives.num_ranks
        """Of the flat tensor, which is padded to divide evenly."""
        self.trained = any(param.parameter.requires_grad for param in self.params.values())
        self.span = collectives.span(self.size, collectives.num_levels if self.trained else self.sharding.weight_depth)
        """Where `local_shard` lies in the flat tensor."""
        self._all_gather: AsyncCollective | None = None
        self._refresh: AsyncCollective | None = None
        self._secondary_shard: Tensor | None = None
        self._full_gradient: Tensor | None = None
        self._working_copy: WorkingCopy | None = None

    def allocate(self, device: torch.device, master: Tensor, master_gradient: Tensor) -> None:
        """Give the parameters memory. A frozen unit ignores `master` and `master_gradient`."""
        depth = self.sharding.weight_depth
        dtype = torch.uint8 if self.is_packed else self.dtype
        self._master_gradient = master_gradient
        if self.trained and depth == self.collectives.num_levels:
            self._weight_shard = master
        else:
            self._weight_shard = torch.zeros(self._shard_size(depth), dtype=dtype, device=device)
        self.local_shard = master if self.trained else self._weight_shard
        self._full_weights = torch.empty(self.size, dtype=dtype, device=device) if depth else self._weight_shard
        for name, view in self.layout.views(self._full_weights).items():
            parameter = self.params[name].parameter
            weight = stored_as(view, parameter, self.dtype)
            torch.utils.swap_tensors(parameter, alias_parameter(weight, parameter.requires_grad))
            if self.trained:
                parameter.grad_dtype = torch.float32
        if self._full_weights is master and has_working_copy(self.dtype.itemsize, device.type == "cpu"):
            # No all-gather casts these weights.
            self._working_copy = WorkingCopy(master, self.dtype, (param.parameter for param in self.params.values()))
        self.reshard(is_needed_again=False)
        if self.trained:
            size = self._shard_size(self.sharding.gradient_depth)
            self._gradient_shard = master_gradient if size == len(master_gradient) else master_gradient.new_zeros(size)
            if not self.sharding.gradient_depth:
                self._attach_gradient(self._gradient_shard)

    @property
    def num_bytes(self) -> int:
        """What the unit keeps between steps, beside the master weights and their gradient."""
        total = self._working_copy.values.nbytes if self._working_copy else 0
        if not self.trained or self._weight_shard is not self.local_shard:
            total += self._weight_shard.nbytes
        if self.trained and self._gradient_shard is not self._master_gradient:
            total += self._gradient_shard.nbytes
        return total

    def start_refresh(self) -> None:
        """Start all-gathering the master weights, which have changed, into the weights that compute uses."""
        if self._working_copy:
            self._working_copy.cast()
        if self._weight_shard is self.local_shard:
            return
        transfers = self.collectives.all_gather(
            self._weight_shard,
            self.sharding.weight_depth,
            self.local_shard,
            self.collectives.num_levels,
            self.sharding.weight_codec,
        )
        self._refresh = AsyncCollective(transfers)

    def wait_for_refresh(self) -> None:
        if self._refresh:
            self._refresh.finish()

    def prefetch(self) -> None:
        """Start all-gathering the parameters."""
        if not self.sharding.weight_depth or self._all_gather:
            return
        self.wait_for_refresh()
        self._full_weights.untyped_storage().resize_(self._full_weights.nbytes)
        shard = self._weight_shard
        depth = self.sharding.weight_depth
        if self._secondary_shard is not None:
            shard = self._secondary_shard
            depth = self.collectives.num_local_levels
        transfers = self.collectives.all_gather(self._full_weights, 0, shard, depth, self.sharding.weight_codec)
        self._all_gather = AsyncCollective(transfers)

    def unshard(self) -> None:
        """Return once the parameters are whole."""
        self.wait_for_refresh()
        self.prefetch()
        if self._all_gather:
            self._all_gather.finish()

    def reshard(self, is_needed_again: bool) -> None:
        """Free the all-gathered parameters. `is_needed_again` refers to this step."""
        if not self.sharding.weight_depth:
            return
        local_depth = self.collectives.num_local_levels
        crosses_machines = local_depth < self.sharding.weight_depth
        if not (is_needed_again and self.sharding.keeps_secondary and crosses_machines):
            self._secondary_shard = None
        elif self._secondary_shard is None:
            self._secondary_shard = self._full_weights[self.collectives.span(self.size, local_depth)].clone()
        self._all_gather = None
        self._full_weights.untyped_storage().resize_(0)

    def zero_gradient(self) -> None:
        self._gradient_shard.zero_()

    def allocate_gradient(self) -> None:
        if self._full_gradient is None:
            self._attach_gradient(self._gradient_shard.new_zeros(self.size))

    def reduce_gradient(self, tp_group: RankGroup, dp_group: RankGroup, is_last: bool) -> Transfers[None]:
        """After the step's last use of the unit, this leaves the sum over all samples in the master gradient."""
        collectives = self.collectives
        depth = self.sharding.gradient_depth
        codec = self.sharding.gradient_codec
        gradient = self._full_gradient
        assert gradient is not None
        if depth:
            self._full_gradient = None
            for param in self.params.values():
                param.parameter.grad = None
        if is_last and self.add_replica_gradients:
            yield from self.add_replica_gradients(self._by_parameter(gradient))
        if depth or is_last:
            yield from self._all_reduce_replicated(gradient, tp_group)
        # The reduced shards get no name, since each is a view that would keep the full gradient alive.
        if depth:
            self._gradient_shard.add_((yield from collectives.reduce_scatter(gradient, 0, depth, codec)))
        del gradient
        if is_last and depth < collectives.num_levels:
            transfers = collectives.reduce_scatter(self._gradient_shard, depth, collectives.num_levels, codec)
            self._master_gradient.copy_((yield from transfers))
        if is_last and dp_group.peers:
            yield dp_group.all_reduce(self._master_gradient)

    def _shard_size(self, depth: int) -> int:
        span = self.collectives.span(self.size, depth)
        return span.stop - span.start

    def _by_parameter(self, flat: Tensor) -> dict[Tensor, Tensor]:
        return {self.params[name].parameter: view for name, view in self.layout.views(flat).items()}

    def _attach_gradient(self, gradient: Tensor) -> None:
        self._full_gradient = gradient
        for parameter, view in self._by_parameter(gradient).items():
            # In a split backward, autograd has already made the gradients that cannot be deferred.
            if parameter.grad is not None:
                view.copy_(parameter.grad)
            parameter.grad = view

    def _all_reduce_replicated(self, gradient: Tensor, tp_group: RankGroup) -> Transfers[None]:
        """Sum the gradients of the parameters that several `tp` ranks hold."""
        replicated = {name: param for name, param in self.params.items() if param.tp_gradient_scale}
        if not (replicated and tp_group.peers):
            return
        shapes = {name: each.full_shape if each.cut else self.layout.shapes[name] for name, each in replicated.items()}
        layout = FlatIndex(shapes)
        total = gradient.new_zeros(layout.size)
        full = layout.views(total)
        local = self.layout.views(gradient)
        for name, param in replicated.items():
            local[name].mul_(param.tp_gradient_scale or 1.0)
            if param.cut:
                param.cut.put(full[name], local[name])
            else:
                full[name].copy_(local[name])
        yield tp_group.all_reduce(total)
        for name, param in replicated.items():
            local[name].copy_(param.cut.take(full[name]) if param.cut else full[name])
