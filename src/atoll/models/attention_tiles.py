"""Attention to some of a query's keys, as terms that merge into the whole. Tensors are (tokens, heads, size)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_QUERIES, _KEYS = 256, 512
"""A tile's sides on a CPU, where no fused kernel takes the whole meeting. An accelerator's are 4 times as long."""
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class AttentionBlock(NamedTuple):
    """Queries that each see at least one of the keys. The first two are positions, and the others a tensor's rows."""

    queries: range
    keys: range
    query_rows: slice
    key_rows: slice


@dataclass(frozen=True)
class AttentionTile:
    queries: slice
    keys: slice
    is_causal: bool
    mask: Tensor | None


@dataclass(frozen=True)
class ScoreSettings:
    window: int | None
    scale: float
    softcap: float | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, meetings: Iterable[AttentionBlock], total: Tensor) -> None:
        """Merge the terms into a `total` that `nothing` has made."""
        for tile in self._tiles(q, v, meetings):
            inputs = _batched(q[tile.queries], k[tile.keys], v[tile.keys])
            if self._is_fused(q, v):
                output, mass = _FORWARD(*inputs, 0.0, tile.is_causal, attn_mask=tile.mask, scale=self.scale)
            else:
                scores = self._scores(inputs[0], inputs[1], tile)[0]
                mass = scores.logsumexp(-1)
                output = _times(scores.sub_(mass[..., None]).exp_(), inputs[2])
            merge(total[tile.queries], output[0].transpose(0, 1), mass[0].T[..., None])

    def backward(
        self, inputs: Iterable[Tensor], meetings: Iterable[AttentionBlock], dq: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        """Add to the three gradients. `inputs` are q, k, v, the whole output, its gradient and its log-sum-exps."""
        q, k, v, output, d_output, mass = inputs
        for tile in self._tiles(q, v, meetings):
            rows = tile.queries
            columns = tile.keys
            batch = _batched(d_output[rows], q[rows], k[columns], v[columns], output[rows], mass[rows])
            if self._is_fused(q, v):
                terms = _BACKWARD(*batch, 0.0, tile.is_causal, attn_mask=tile.mask, scale=self.scale)
            else:
                terms = self._plain_backward(tile, *batch)
            for total, term in zip((dq[rows], dk[columns], dv[columns]), terms, strict=True):
                total += term[0].transpose(0, 1)

    def _is_fused(self, q: Tensor, v: Tensor) -> bool:
        """Only this private kernel both gives and takes the log-sum-exps."""
        return q.is_cpu and self.softcap is None and q.shape[-1] == v.shape[-1]

    def _tiles(self, q: Tensor, v: Tensor, meetings: Iterable[AttentionBlock]) -> Iterator[AttentionTile]:
        is_fused, (height, width) = self._is_fused(q, v), (side * (1 if q.is_cpu else 4) for side in (_QUERIES, _KEYS))
        for queries, keys, rows, columns in meetings:
            reach = self.window or queries.stop
            if is_fused and queries[-1] - keys[0] < reach and (queries == keys or keys[-1] <= queries[0]):
                yield AttentionTile(rows, columns, queries == keys, None)
                continue
            for top in queries[::height]:
                seen = range(max(keys.start, top + 1 - reach), min(keys.stop, top + height, queries.stop))
                for left in seen[::width]:
                    across = range(left, min(left + width, seen.stop))
                    down = range(max(top, left), min(top + height, queries.stop, across[-1] + reach))
                    yield AttentionTile(
                        _within(down, queries, rows),
                        _within(across, keys, columns),
                        False,
                        _mask(down, across, reach, q),
                    )

    def _scores(self, q: Tensor, k: Tensor, tile: AttentionTile) -> tuple[Tensor, Tensor | float]:
        """With their slope."""
        scores = _times(q, k.mT).float().mul_(self.scale)
        slope: Tensor | float = self.scale
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_()
            slope = (1 - scores.square()) * self.scale
            scores.mul_(self.softcap)
        return scores if tile.mask is None else scores.add_(tile.mask), slope

    def _plain_backward(
        self, tile: AttentionTile, d_output: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, mass: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        def by_key(weights: Tensor, x: Tensor) -> Tensor:
            return _grouped(weights, k).to(x.dtype).mT @ _grouped(x, k)

        scores, slope = self._scores(q, k, tile)
        odds = scores.sub_(mass[..., None]).exp_()
        along = (d_output.float() * output).sum(-1, keepdim=True)
        d_scores = _times(d_output, v.mT).float().sub_(along).mul_(odds).mul_(slope)
        return _times(d_scores, k), by_key(d_scores, q), by_key(odds, d_output)


class AttentionKernel(Protocol):
    """How queries meet all their keys."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None: ...

    def gradients(self, *saved: Tensor) -> Sequence[Tensor]:
        """Of q, k and v, from the inputs of `ScoreSettings.backward`."""
        ...


@dataclass(frozen=True)
class WholeRow:
    scores: ScoreSettings
    length: int

    @property
    def _meetings(self) -> list[AttentionBlock]:
        return [AttentionBlock(range(self.length), range(self.length), slice(0, self.length), slice(0, self.length))]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None:
        self.scores.attend(q, k, v, self._meetings, total)

    def gradients(self, *saved: Tensor) -> Sequence[Tensor]:
        gradients = [torch.zeros_like(x, dtype=torch.float32) for x in saved[:3]]
        self.scores.backward(saved, self._meetings, *gradients)
        return gradients


class TiledAttention(torch.autograd.Function):
    """Its backward keeps no scores."""

    @staticmethod
    def forward(ctx: Any, way: AttentionKernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        total = nothing(q, v.shape[-1])
        with torch.autocast(q.device.type, enabled=False):
            way.attend(q, k, v, total)
        output = total[..., :-1].to(v.dtype).contiguous()
        ctx.way = way
        ctx.save_for_backward(q, k, v, output, total[..., -1].clone())
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mass = ctx.saved_tensors
        return None, *ctx.way.gradients(*inputs, d_output.contiguous(), mass)


def nothing(q: Tensor, width: int) -> Tensor:
    """Attention to no key: outputs of `width` in fp32, and after them the log-sum-exp of the scores."""
    total = torch.zeros(*q.shape[:2], width + 1, device=q.device)
    total[..., -1] = -torch.inf
    return total


def merge(total: Tensor, output: Tensor, mass: Tensor) -> None:
    """`mass` must be finite."""
    total[..., -1:] = torch.logaddexp(total[..., -1:], mass)
    total[..., :-1].lerp_(output.float(), torch.exp(mass - total[..., -1:]))


def _batched(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """The heads that share a key head, one below the other."""
    return x.reshape(1, keys.shape[1], -1, x.shape[-1])


def _times(x: Tensor, keys: Tensor) -> Tensor:
    return (_grouped(x, keys).to(keys.dtype) @ keys).view(*x.shape[:-1], -1)


def _within(part: range, whole: range, rows: slice) -> slice:
    return slice(rows.start + part.start - whole.start, rows.start + part.stop - whole.start)


def _mask(queries: range, keys: range, reach: int, like: Tensor) -> Tensor | None:
    if keys[-1] <= queries[0] and queries[-1] - keys[0] < reach:
        return None
    ahead = queries.start - keys.start
    visible = like.new_ones(len(queries), len(keys), dtype=torch.bool).tril_(ahead).triu_(ahead + 1 - reach)
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
