"""The borders of a split region: all tokens go in, and the ranks' partial results come out summed."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atoll.parallel.group import RankGroup
from atoll.parallel.tensor_cut import spans


class Turn:
    """The right to compute inside a region. A pass that runs alone always has it."""

    def take(self) -> None:
        pass

    def give(self) -> None:
        pass


@dataclass(frozen=True)
class RegionComm:
    """One pass's way to the rest of its tensor team. Tokens run along a tensor's last dimension but one."""

    team: RankGroup
    dtype: torch.dtype
    shards: Sequence[slice] | None
    """With sequence parallelism, the tokens that each rank has between regions."""
    turn: Turn

    @classmethod
    def of(cls, team: RankGroup, dtype: torch.dtype, num_tokens: int, sequence: bool) -> "RegionComm":
        return cls(team, dtype, spans(num_tokens, team.size) if sequence and team.peers else None, Turn())

    def own(self, x: Tensor) -> Tensor:
        return x[..., self.shards[self.team.rank], :] if self.shards else x

    def gather(self, x: Tensor) -> Tensor:
        """From this rank's tokens to all."""
        if not self.shards:
            return x
        whole = x.new_empty(self.shards[-1].stop, x.shape[-1])
        whole[self.shards[self.team.rank]] = x.flatten(0, -2)
        self.team.all_gather([whole[shard] for shard in self.shards]).wait()
        return whole.view(*x.shape[:-2], *whole.shape)

    def sum(self, x: Tensor) -> Callable[[], Tensor]:
        """Start summing over the ranks. The function waits for this rank's tokens."""
        if not self.shards:
            return self.team.sum(x)
        team = self.team
        flat = x.flatten(0, -2).contiguous()
        own = flat[self.shards[team.rank]]
        receives = {peer: torch.empty_like(own) for peer in team.peers}
        flight = team.swap({peer: flat[self.shards[peer]] for peer in team.peers}, receives)

        def result() -> Tensor:
            flight.wait()
            return sum(receives.values(), own).view(*x.shape[:-2], *own.shape)

        return result


current: ContextVar[RegionComm] = ContextVar("wire")


def _open(wire: RegionComm, x: Tensor) -> Tensor:
    x = wire.gather(x.to(wire.dtype))
    wire.turn.take()
    return x


def _close(wire: RegionComm, x: Tensor) -> Tensor:
    total = wire.sum(x.to(wire.dtype))
    wire.turn.give()
    return total()


class _Border(torch.autograd.Function):
    """Each way across is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inwards: bool) -> Tensor:
        ctx.wire = current.get()
        ctx.back = _close if inwards else _open
        # Not a view to autograd, since the model may change it in place.
        return (_open if inwards else _close)(ctx.wire, x).to(x.dtype).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.back(ctx.wire, dy), None


def _enter(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if arguments:
        return (_Border.apply(arguments[0], True), *arguments[1:]), options
    return arguments, options | {"hidden_states": _Border.apply(options["hidden_states"], True)}


def _leave(_module: nn.Module, _arguments: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _Border.apply(output[0], False), *output[1:]
    return _Border.apply(output, False)


def add_borders(entry: nn.Module, exit: nn.Module) -> None:
    entry.register_forward_pre_hook(_enter, with_kwargs=True)
    exit.register_forward_hook(_leave)
