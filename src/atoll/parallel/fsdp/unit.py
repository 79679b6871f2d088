"""Parameters that are gathered and summed together, as one flat tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from atoll.codecs.dense import Dense
from atoll.core.flat_index import FlatIndex
from atoll.parallel.fsdp.levels import AsyncCollective, HierarchicalCollectives, Steps
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor_cut import TensorCut


@dataclass(frozen=True)
class HeldParameter:
    """A parameter as this process's part of the model has it."""

    parameter: nn.Parameter
    whole: tuple[int, ...]
    cut: TensorCut | None = None
    share: float | None = None
    """If others of the tensor team hold it too: its gradient is this times the sum of theirs."""
    experts: slice | None = None
    """Those that it holds, if it stacks experts along its first dimension and they are divided."""


@dataclass(frozen=True)
class Sharding:
    """The depths at which weights and gradients are kept. The optimiser's state is cut at every level."""

    weights: int = 0
    gradients: int = 0
    weight_code: type[Dense] | None = None
    gradient_code: type[Dense] | None = None
    secondary: bool = False
    """Keep the slice that this machine has gathered until the step ends."""


@dataclass(eq=False)
class FsdpUnit:
    held: dict[str, HeldParameter]
    dtype: torch.dtype
    levels: HierarchicalCollectives
    sharding: Sharding
    twins: RankGroup | None = None
    """Processes of other stages that hold the same unit."""
    lent: Callable[[dict[Tensor, Tensor]], Steps[None]] | None = None
    """It adds to each parameter's gradient what others have made with copies of it."""
    home: Tensor = field(init=False)
    """The slice that this process answers for: fp32 master weights, or frozen ones."""

    def __post_init__(self) -> None:
        self.layout = FlatIndex({name: tuple(held.parameter.shape) for name, held in self.held.items()})
        self.size = -(-self.layout.size // self.levels.size) * self.levels.size
        self.trained = any(held.parameter.requires_grad for held in self.held.values())
        self.span = self.levels.span(self.size, self.levels.depth if self.trained else self.sharding.weights)
        """Where `home` lies in the flat tensor."""
        self._task: AsyncCollective | None = None
        self._refreshing: AsyncCollective | None = None
        self._secondary: Tensor | None = None
        self._gradient: Tensor | None = None

    def place(self, device: torch.device, master: Tensor, master_gradient: Tensor) -> None:
        """Give the parameters memory. A frozen unit has no use for the two tensors."""
        levels = self.levels
        depth = self.sharding.weights
        self._master_gradient = master_gradient
        if self.trained and depth == levels.depth:
            self._kept = master
        else:
            self._kept = torch.zeros(_length(levels.span(self.size, depth)), dtype=self.dtype, device=device)
        self.home = master if self.trained else self._kept
        self._full = torch.empty(self.size, dtype=self.dtype, device=device) if depth else self._kept
        for name, view in self.layout.views(self._full).items():
            # Not a view to autograd, which would take each gather for a change of what backward needs.
            alias = view.new_empty(0).set_(view.untyped_storage(), view.storage_offset(), view.shape, view.stride())
            parameter = self.held[name].parameter
            torch.utils.swap_tensors(parameter, nn.Parameter(alias, parameter.requires_grad))
            if self.trained:
                parameter.grad_dtype = torch.float32
        self.drop(again=False)
        if self.trained:
            size = _length(levels.span(self.size, self.sharding.gradients))
            self._summed = master_gradient if size == len(master_gradient) else master_gradient.new_zeros(size)
            if not self.sharding.gradients:
                self._attach(self._summed)

    @property
    def num_bytes(self) -> int:
        """What it keeps between steps, beside the master weights and their gradient."""
        own = self._kept.nbytes * (not self.trained or self._kept is not self.home)
        return own + (self._summed.nbytes if self.trained and self._summed is not self._master_gradient else 0)

    def refresh(self) -> None:
        """Start spreading the master weights, which have changed."""
        if self._kept is not self.home:
            sharding = self.sharding
            steps = self.levels.gather(self._kept, sharding.weights, self.home, self.levels.depth, sharding.weight_code)
            self._refreshing = AsyncCollective(steps)

    def settle(self) -> None:
        if self._refreshing:
            self._refreshing.finish()

    def prefetch(self) -> None:
        if self.sharding.weights and not self._task:
            self.settle()
            self._full.untyped_storage().resize_(self._full.nbytes)
            own = self._kept
            depth = self.sharding.weights
            code = self.sharding.weight_code
            if self._secondary is not None:
                own = self._secondary
                depth = self.levels.num_near
            self._task = AsyncCollective(self.levels.gather(self._full, 0, own, depth, code))

    def fetch(self) -> None:
        """Make the parameters whole."""
        self.settle()
        self.prefetch()
        if self._task:
            self._task.finish()

    def drop(self, again: bool) -> None:
        """Free the whole parameters. They may be needed `again` within this step."""
        if not self.sharding.weights:
            return
        if not (again and self.sharding.secondary and self.levels.num_near < self.sharding.weights):
            self._secondary = None
        elif self._secondary is None:
            self._secondary = self._full[self.levels.span(self.size, self.levels.num_near)].clone()
        self._task = None
        self._full.untyped_storage().resize_(0)

    def clear_gradient(self) -> None:
        self._summed.zero_()

    def open_gradient(self) -> None:
        if self._gradient is None:
            self._attach(self._summed.new_zeros(self.size))

    def sum_gradient(self, tensor_team: RankGroup, replicas: RankGroup, last: bool) -> Steps[None]:
        """After the step's `last` pass, this leaves the sum over all rows with the master weights."""
        levels = self.levels
        depth = self.sharding.gradients
        code = self.sharding.gradient_code
        gradient = self._gradient
        assert gradient is not None
        if depth:
            self._gradient = None
            for held in self.held.values():
                held.parameter.grad = None
        if last and self.lent:
            yield from self.lent({self.held[n].parameter: view for n, view in self.layout.views(gradient).items()})
        if depth or last:
            yield from self._sum_shared(gradient, tensor_team)
        if depth:
            self._summed.add_((yield from levels.sum(gradient, 0, depth, code)))
        del gradient
        if last and depth < levels.depth:
            self._master_gradient.copy_((yield from levels.sum(self._summed, depth, levels.depth, code)))
        if last and replicas.peers:
            yield replicas.all_reduce(self._master_gradient)

    def _attach(self, gradient: Tensor) -> None:
        self._gradient = gradient
        for name, view in self.layout.views(gradient).items():
            parameter = self.held[name].parameter
            # In a split backward, autograd has already made the gradients of layers that cannot wait.
            parameter.grad = view if parameter.grad is None else view.copy_(parameter.grad)

    def _sum_shared(self, gradient: Tensor, team: RankGroup) -> Steps[None]:
        shared = {name: held for name, held in self.held.items() if held.share}
        if not (shared and team.peers):
            return
        layout = FlatIndex(
            {name: held.whole if held.cut else self.layout.shapes[name] for name, held in shared.items()}
        )
        total = gradient.new_zeros(layout.size)
        wholes = layout.views(total)
        owns = self.layout.views(gradient)
        for name, held in shared.items():
            own = owns[name].mul_(held.share or 1.0)
            held.cut.put(wholes[name], own) if held.cut else wholes[name].copy_(own)
        yield team.all_reduce(total)
        for name, held in shared.items():
            owns[name].copy_(held.cut.take(wholes[name]) if held.cut else wholes[name])


def _length(span: slice) -> int:
    return span.stop - span.start
