"""Attention in tiles, whose partial results merge by their log-sum-exps (lse), as in FlashAttention.

Long sequences use it with a window or a soft cap, and ring attention for keys that arrive in blocks.
Tensors are (tokens, heads, head size).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# A tile's sides on a CPU, where no fused kernel takes the whole block. An accelerator's are 4 times as long.
_TILE_QUERIES = 256
_TILE_KEYS = 512
_FLASH_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class AttentionBlock(NamedTuple):
    """Queries that each see at least one of the keys, as positions in the sequence and as rows of their tensors."""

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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, blocks: Iterable[AttentionBlock], total: Tensor) -> None:
        """Merge the blocks' results into `total`, an accumulator from `empty_accumulator`."""
        for tile in self._tiles(q, v, blocks):
            inputs = _batched(q[tile.queries], k[tile.keys], v[tile.keys])
            if self._is_fused(q, v):
                output, lse = _FLASH_FORWARD(*inputs, 0.0, tile.is_causal, attn_mask=tile.mask, scale=self.scale)
            else:
                scores = self._scores(inputs[0], inputs[1], tile)[0]
                lse = scores.logsumexp(-1)
                output = _grouped_matmul(scores.sub_(lse[..., None]).exp_(), inputs[2])
            merge_attention(total[tile.queries], output[0].transpose(0, 1), lse[0].T[..., None])

    def backward(
        self, inputs: Iterable[Tensor], blocks: Iterable[AttentionBlock], dq: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        """Add to the three gradients. `inputs` are q, k, v, the whole output, its gradient and its log-sum-exps."""
        q, k, v, output, d_output, lse = inputs
        for tile in self._tiles(q, v, blocks):
            rows = tile.queries
            columns = tile.keys
            batch = _batched(d_output[rows], q[rows], k[columns], v[columns], output[rows], lse[rows])
            if self._is_fused(q, v):
                terms = _FLASH_BACKWARD(*batch, 0.0, tile.is_causal, attn_mask=tile.mask, scale=self.scale)
            else:
                terms = self._plain_backward(tile, *batch)
            for total, term in zip((dq[rows], dk[columns], dv[columns]), terms, strict=True):
                total += term[0].transpose(0, 1)

    def _is_fused(self, q: Tensor, v: Tensor) -> bool:
        """Only this private kernel both gives and takes the log-sum-exps."""
        return q.is_cpu and self.softcap is None and q.shape[-1] == v.shape[-1]

    def _tiles(self, q: Tensor, v: Tensor, blocks: Iterable[AttentionBlock]) -> Iterator[AttentionTile]:
        is_fused = self._is_fused(q, v)
        factor = 1 if q.is_cpu else 4
        height = _TILE_QUERIES * factor
        width = _TILE_KEYS * factor
        for queries, keys, rows, columns in blocks:
            window = self.window or queries.stop
            if is_fused and queries[-1] - keys[0] < window and (queries == keys or keys[-1] <= queries[0]):
                yield AttentionTile(rows, columns, queries == keys, None)
                continue
            for top in queries[::height]:
                visible_keys = range(max(keys.start, top + 1 - window), min(keys.stop, top + height, queries.stop))
                for left in visible_keys[::width]:
                    tile_keys = range(left, min(left + width, visible_keys.stop))
                    tile_queries = range(max(top, left), min(top + height, queries.stop, tile_keys[-1] + window))
                    yield AttentionTile(
                        _within(tile_queries, queries, rows),
                        _within(tile_keys, keys, columns),
                        False,
                        _mask(tile_queries, tile_keys, window, q),
                    )

    def _scores(self, q: Tensor, k: Tensor, tile: AttentionTile) -> tuple[Tensor, Tensor | float]:
        """The scores, and their derivative by the product of q and k."""
        scores = _grouped_matmul(q, k.mT).float().mul_(self.scale)
        slope: Tensor | float = self.scale
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_()
            slope = (1 - scores.square()) * self.scale
            scores.mul_(self.softcap)
        return scores if tile.mask is None else scores.add_(tile.mask), slope

    def _plain_backward(
        self, tile: AttentionTile, d_output: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        def by_key(weights: Tensor, x: Tensor) -> Tensor:
            return _grouped(weights, k).to(x.dtype).mT @ _grouped(x, k)

        scores, slope = self._scores(q, k, tile)
        probabilities = scores.sub_(lse[..., None]).exp_()
        row_sums = (d_output.float() * output).sum(-1, keepdim=True)
        d_scores = _grouped_matmul(d_output, v.mT).float().sub_(row_sums).mul_(probabilities).mul_(slope)
        return _grouped_matmul(d_scores, k), by_key(d_scores, q), by_key(probabilities, d_output)


class AttentionKernel(Protocol):
    """Runs the attention of some queries to all their keys, wherever those are."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None: ...

    def gradients(self, *saved: Tensor) -> Sequence[Tensor]:
        """The gradients of q, k and v, from the inputs of `ScoreSettings.backward`."""
        ...


@dataclass(frozen=True)
class WholeSequence:
    """An `AttentionKernel` for a sequence that this rank holds whole."""

    scores: ScoreSettings
    length: int

    @property
    def _blocks(self) -> list[AttentionBlock]:
        return [AttentionBlock(range(self.length), range(self.length), slice(0, self.length), slice(0, self.length))]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None:
        self.scores.attend(q, k, v, self._blocks, total)

    def gradients(self, *saved: Tensor) -> Sequence[Tensor]:
        gradients = [torch.zeros_like(x, dtype=torch.float32) for x in saved[:3]]
        self.scores.backward(saved, self._blocks, *gradients)
        return gradients


class TiledAttention(torch.autograd.Function):
    """Differentiable attention by an `AttentionKernel`. It keeps no scores for backward."""

    @staticmethod
    def forward(ctx: Any, kernel: AttentionKernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        total = empty_accumulator(q, v.shape[-1])
        with torch.autocast(q.device.type, enabled=False):
            kernel.attend(q, k, v, total)
        output = total[..., :-1].to(v.dtype).contiguous()
        ctx.kernel = kernel
        ctx.save_for_backward(q, k, v, output, total[..., -1].clone())
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, lse = ctx.saved_tensors
        return None, *ctx.kernel.gradients(*inputs, d_output.contiguous(), lse)


def empty_accumulator(q: Tensor, width: int) -> Tensor:
    """An accumulator that has seen no key: outputs of `width` in fp32, followed by the log-sum-exp of the scores."""
    total = torch.zeros(*q.shape[:2], width + 1, device=q.device)
    total[..., -1] = -torch.inf
    return total


def merge_attention(total: Tensor, output: Tensor, lse: Tensor) -> None:
    """Add the attention to further keys to an accumulator. `lse` must be finite."""
    total[..., -1:] = torch.logaddexp(total[..., -1:], lse)
    total[..., :-1].lerp_(output.float(), torch.exp(lse - total[..., -1:]))


def _batched(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """The heads that share a key head, one below the other."""
    return x.reshape(1, keys.shape[1], -1, x.shape[-1])


def _grouped_matmul(x: Tensor, keys: Tensor) -> Tensor:
    return (_grouped(x, keys).to(keys.dtype) @ keys).view(*x.shape[:-1], -1)


def _within(part: range, whole: range, rows: slice) -> slice:
    return slice(rows.start + part.start - whole.start, rows.start + part.stop - whole.start)


def _mask(queries: range, keys: range, window: int, like: Tensor) -> Tensor | None:
    if keys[-1] <= queries[0] and queries[-1] - keys[0] < window:
        return None
    ahead = queries.start - keys.start
    visible = like.new_ones(len(queries), len(keys), dtype=torch.bool).tril_(ahead).triu_(ahead + 1 - window)
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
