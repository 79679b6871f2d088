"""The collectives around a tensor-parallel region: all tokens go in, and the ranks' partial results come out summed.

A region is an attention or an MLP, from its column-parallel layers to its row-parallel layer. The two collectives are
Megatron's `f` and `g`. With sequence parallelism they are an all-gather and a reduce-scatter.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from atoll.parallel.group import PendingTensor, RankGroup
from atoll.parallel.tensor_cut import spans


class Turn:
    """The right to compute inside a region. A micro-batch that is not split in halves always has it."""

    def acquire(self) -> None:
        pass

    def release(self) -> None:
        pass


class RegionComm:
    """The collectives of one micro-batch, where every rank has all tokens between regions.

    Tokens run along a tensor's second-to-last dimension. They are sent as `dtype`.
    """

    def __init__(self, all_reduce: Callable[[Tensor], PendingTensor], dtype: torch.dtype, turn: Turn) -> None:
        self._all_reduce = all_reduce
        self.dtype = dtype
        self.turn = turn

    def num_local_tokens(self, num_tokens: int) -> int:
        return num_tokens

    def scatter(self, x: Tensor) -> Tensor:
        """From all tokens to this rank's."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """From this rank's tokens to all."""
        return x

    def start_sum(self, x: Tensor) -> PendingTensor:
        """Start summing over the ranks. The result has this rank's tokens."""
        return self._all_reduce(x)

    def sum_whole(self, x: Tensor) -> Tensor:
        """The sum over the ranks of a tensor that has no tokens."""
        return self._all_reduce(x)()


class SequenceParallelComm(RegionComm):
    """The collectives of one micro-batch, where each rank has only its shard of the tokens between regions."""

    def __init__(self, group: RankGroup, num_tokens: int, dtype: torch.dtype, turn: Turn) -> None:
        super().__init__(group.start_sum, dtype, turn)
        self.group = group
        self.num_tokens = num_tokens
        self.shards = spans(num_tokens, group.size)
        self.local_shard = self.shards[group.rank]

    def num_local_tokens(self, num_tokens: int) -> int:
        return self.local_shard.stop - self.local_shard.start

    def scatter(self, x: Tensor) -> Tensor:
        return x[..., self.local_shard, :]

    def gather(self, x: Tensor) -> Tensor:
        full = x.new_empty(self.num_tokens, x.shape[-1])
        full[self.local_shard] = x.flatten(0, -2)
        self.group.all_gather([full[shard] for shard in self.shards]).wait()
        return full.view(*x.shape[:-2], *full.shape)

    def start_sum(self, x: Tensor) -> PendingTensor:
        group = self.group
        flat = x.flatten(0, -2).contiguous()
        local = flat[self.local_shard]
        receives = {peer: torch.empty_like(local) for peer in group.peers}
        work = group.send_and_receive({peer: flat[self.shards[peer]] for peer in group.peers}, receives)

        def result() -> Tensor:
            work.wait()
            return sum(receives.values(), local).view(*x.shape[:-2], *local.shape)

        return result


current_comm: ContextVar[RegionComm] = ContextVar("current_comm")
"""Of the micro-batch that this thread is running."""


def _enter_region(comm: RegionComm, x: Tensor) -> Tensor:
    x = comm.gather(x.to(comm.dtype))
    comm.turn.acquire()
    return x


def _leave_region(comm: RegionComm, x: Tensor) -> Tensor:
    total = comm.start_sum(x.to(comm.dtype))
    comm.turn.release()
    return total()


class _RegionBoundary(torch.autograd.Function):
    """Entering and leaving a region are each other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_entry: bool) -> Tensor:
        ctx.comm = current_comm.get()
        ctx.is_entry = is_entry
        y = _enter_region(ctx.comm, x) if is_entry else _leave_region(ctx.comm, x)
        # Not a view to autograd, since the model may change it in place.
        return y.to(x.dtype).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = _leave_region(ctx.comm, dy) if ctx.is_entry else _enter_region(ctx.comm, dy)
        return dx, None


def _entry_hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (_RegionBoundary.apply(args[0], True), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _RegionBoundary.apply(kwargs["hidden_states"], True)}


def _exit_hook(_module: nn.Module, _args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _RegionBoundary.apply(output[0], False), *output[1:]
    return _RegionBoundary.apply(output, False)


def add_region_hooks(entry: nn.Module, exit: nn.Module) -> None:
    entry.register_forward_pre_hook(_entry_hook, with_kwargs=True)
    exit.register_forward_hook(_exit_hook)
