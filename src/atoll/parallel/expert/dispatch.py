"""The all-to-all dispatch and combine around a layer's experts. No token is dropped.

A token is sent once to each rank that has any of its experts, and that rank returns their weighted sum. Tokens are sent
in chunks (Tutel). A rank computes its local tokens first, and then each chunk as it arrives (Comet).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atoll.core.device import best_seconds, upload
from atoll.kernels.base import ExpertStack
from atoll.models.experts import ExpertLayer
from atoll.parallel.expert.replicas import ExpertReplicas
from atoll.parallel.expert.tuning import best_chunks
from atoll.parallel.group import RankGroup
from atoll.parallel.transfer_cost import TransferCost

_TIMED_TOKENS = (8, 256)


class _ExpertGraph(NamedTuple):
    x: Tensor
    router_weights: Tensor
    y: Tensor


@dataclass
class _DispatchState:
    """Where one forward pass sent its tokens. Backward sends their gradients the same way."""

    token_indices: dict[int, Tensor]
    """By peer, the tokens that go there."""
    send_lengths: dict[int, list[int]]
    """By peer, the lengths of the chunks."""
    receive_lengths: dict[int, list[int]]
    graphs: list[_ExpertGraph] = field(default_factory=list)
    """That of the local tokens, and then one for each round of chunks."""


class ExpertDispatcher:
    """Replaces the experts' `forward`. Every `ep` rank must call it, even with no token for the others."""

    def __init__(
        self,
        experts: ExpertLayer,
        experts_by_rank: Sequence[slice],
        dispatch_group: RankGroup,
        combine_group: RankGroup,
        replicas: ExpertReplicas,
        chunks: int | TransferCost,
    ) -> None:
        """`chunks` is their number, or the cost of the link to choose it by."""
        self._experts = experts
        self._experts_by_rank = experts_by_rank
        self._dispatch_group = dispatch_group
        self._combine_group = combine_group
        self.replicas = replicas
        self._chunks = chunks
        self._compute_cost: TransferCost | None = None
        self._owners = [rank for rank, own in enumerate(experts_by_rank) for _ in range(own.start, own.stop)]

    def __call__(self, x: Tensor, expert_ids: Tensor, router_weights: Tensor) -> Tensor:
        cast = x.to(self._experts.backend.dtype)
        return _Dispatch.apply(self, torch.is_grad_enabled(), expert_ids, cast, router_weights.float()).to(x.dtype)

    def forward(
        self, x: Tensor, expert_ids: Tensor, router_weights: Tensor, needs_backward: bool
    ) -> tuple[Tensor, _DispatchState]:
        group = self._dispatch_group
        top_k = expert_ids.shape[1]
        rank_of_expert = torch.tensor(self._owners)
        rank_of_expert[list(self.replicas.hot)] = group.rank
        destinations = upload(rank_of_expert, x.device)[expert_ids]
        token_indices = {peer: (destinations == peer).any(1).nonzero()[:, 0] for peer in group.peers}
        state = self._exchange_lengths(token_indices, x, top_k)

        def ids_for(rank: int) -> Tensor:
            """Other ranks' experts get the id after the last, which `ExpertLayer.run` skips."""
            return expert_ids.masked_fill(destinations != rank, self._experts.count)

        def run_experts(x: Tensor, expert_ids: Tensor, router_weights: Tensor, *replicas: ExpertStack) -> Tensor:
            x = x.detach().requires_grad_(needs_backward)
            router_weights = router_weights.detach().requires_grad_(needs_backward)
            with torch.set_grad_enabled(needs_backward):
                y = self._experts.run(x, expert_ids, router_weights, [self._own_experts(), *replicas])
            if needs_backward:
                state.graphs.append(_ExpertGraph(x, router_weights, y))
            return y.detach()

        def compute_local() -> Tensor:
            self.replicas.wait()
            return run_experts(x, ids_for(group.rank), router_weights, *self.replicas.stacks())

        def compute_received(message: Tensor) -> Tensor:
            tokens, routes = _unpack(message, x.shape[1])
            return run_experts(tokens, routes[:, :top_k].long(), routes[:, top_k:])

        messages = {
            peer: _pack(x[indices], torch.cat([ids_for(peer), router_weights], 1)[indices])
            for peer, indices in token_indices.items()
        }
        total, replies = self._dispatch_and_combine(state, messages, x.shape[1], compute_local, compute_received)
        total = total.to(torch.float32, copy=True)
        for peer, indices in token_indices.items():
            total.index_add_(0, indices, replies[peer].float())
        return total, state

    def backward(self, state: _DispatchState, dy: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients of `x` and of the router's weights."""
        dy = dy.to(state.graphs[0].x.dtype)
        width = dy.shape[1]
        top_k = state.graphs[0].router_weights.shape[1]
        reply_width = width + top_k * 4 // dy.itemsize

        def compute(dy: Tensor) -> Tensor:
            graph = state.graphs.pop(0)
            if graph.y.requires_grad:
                graph.y.backward(dy)
            return _pack(_gradient_of(graph.x), _gradient_of(graph.router_weights))

        messages = {peer: dy[indices] for peer, indices in state.token_indices.items()}
        local, replies = self._dispatch_and_combine(state, messages, reply_width, partial(compute, dy), compute)
        dx, d_router_weights = _unpack(local, width)
        dx = dx.float()
        for peer, indices in state.token_indices.items():
            dx_term, d_router_term = _unpack(replies[peer], width)
            dx.index_add_(0, indices, dx_term.float())
            d_router_weights.index_add_(0, indices, d_router_term)
        return dx, d_router_weights

    def _exchange_lengths(self, token_indices: dict[int, Tensor], x: Tensor, top_k: int) -> _DispatchState:
        """Each sender chooses its own number of chunks and announces it, so the ranks need not agree."""
        num_chunks = self._num_chunks(sum(map(len, token_indices.values())), x, top_k)
        sent = {peer: torch.tensor([len(each), num_chunks], device=x.device) for peer, each in token_indices.items()}
        received = {peer: torch.empty_like(header) for peer, header in sent.items()}
        self._dispatch_group.send_and_receive(sent, received).wait_on_host()
        send_lengths = {peer: _chunk_lengths(header) for peer, header in sent.items()}
        receive_lengths = {peer: _chunk_lengths(header) for peer, header in received.items()}
        return _DispatchState(token_indices, send_lengths, receive_lengths)

    def _num_chunks(self, num_tokens: int, x: Tensor, top_k: int) -> int:
        if isinstance(self._chunks, int):
            return self._chunks
        if self._compute_cost is None:
            self._compute_cost = self._measure_compute(x)
        return best_chunks(self._chunks, self._compute_cost, num_tokens, x[0].nbytes + 8 * top_k)

    def _measure_compute(self, x: Tensor) -> TransferCost:
        own = self._experts_by_rank[self._dispatch_group.rank]
        timings = []
        for num_tokens in _TIMED_TOKENS:
            tokens = x.new_ones(num_tokens, x.shape[1])
            expert_ids = own.start + torch.arange(num_tokens, device=x.device)[:, None] % (own.stop - own.start)
            run = partial(self._experts.run, tokens, expert_ids, expert_ids.float(), [self._own_experts()])
            timings.append((num_tokens, best_seconds(run, x.device, repeats=1)))
        small, large = timings
        return TransferCost.through(small, large)

    def _dispatch_and_combine(
        self,
        state: _DispatchState,
        messages: dict[int, Tensor],
        reply_width: int,
        compute_local: Callable[[], Tensor],
        compute_received: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the result of `compute_local`, and each peer's reply to its message."""
        replies = {peer: message.new_empty(len(message), reply_width) for peer, message in messages.items()}
        like = next(iter(messages.values()))

        def chunk_of_each(tensors: dict[int, Tensor], index: int) -> dict[int, Tensor]:
            return {
                peer: tensors[peer].split(lengths)[index]
                for peer, lengths in state.send_lengths.items()
                if index < len(lengths)
            }

        num_rounds = max(map(len, [*state.send_lengths.values(), *state.receive_lengths.values()]))
        rounds = []
        for index in range(num_rounds):
            lengths = {peer: each[index] for peer, each in state.receive_lengths.items() if index < len(each)}
            received = like.new_empty(sum(lengths.values()), like.shape[1])
            dispatch = self._dispatch_group.send_and_receive(
                chunk_of_each(messages, index), _split_by_peer(received, lengths)
            )
            combine = self._combine_group.receive(chunk_of_each(replies, index))
            rounds.append((dispatch, received, lengths, combine))
        local = compute_local()
        for dispatch, received, lengths, combine in rounds:
            dispatch.wait()
            combine.send(_split_by_peer(compute_received(received), lengths) if len(received) else {})
        for *_, combine in rounds:
            combine.wait()
        return local, replies

    def _own_experts(self) -> ExpertStack:
        own = self._experts_by_rank[self._dispatch_group.rank]
        return self._experts.stack(range(own.start, own.stop))


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        dispatcher: ExpertDispatcher,
        needs_backward: bool,
        expert_ids: Tensor,
        x: Tensor,
        router_weights: Tensor,
    ) -> Tensor:
        ctx.dispatcher = dispatcher
        total, ctx.state = dispatcher.forward(x, expert_ids, router_weights, needs_backward)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_router_weights = ctx.dispatcher.backward(ctx.state, dy)
        return None, None, None, dx, d_router_weights


def _gradient_of(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _chunk_lengths(header: Tensor) -> list[int]:
    """Nearly equal lengths, without empty chunks."""
    num_tokens, num_chunks = header.tolist()
    lengths = [(num_tokens + index) // num_chunks for index in range(num_chunks)]
    return [length for length in lengths if length]


def _split_by_peer(tensor: Tensor, lengths: dict[int, int]) -> dict[int, Tensor]:
    return dict(zip(lengths, tensor.split(list(lengths.values())), strict=True)) if lengths else {}


def _pack(tokens: Tensor, extra: Tensor) -> Tensor:
    """One tensor, in which `extra` keeps its fp32 bits whatever the dtype of the `tokens`."""
    return torch.cat([tokens, extra.contiguous().view(tokens.dtype)], 1)


def _unpack(message: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return message[:, :width], message[:, width:].clone(memory_format=torch.contiguous_format).view(torch.float32)
