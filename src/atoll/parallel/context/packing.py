"""Packs one rank's micro-batch under context parallelism: its chunks of the split samples, then its whole samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from atoll.core.device import upload
from atoll.kernels.base import Backend
from atoll.kernels.reference.tiled_attention import ScoreSettings
from atoll.models.attention import PackedMask, attend
from atoll.models.dropout import token_keys
from atoll.models.linear_attention import recur
from atoll.models.packing import DUMMY_SAMPLE, MaskedSample, Packing, pack, run_length, upload_indices
from atoll.parallel.context.group import ContextGroup, num_tokens
from atoll.parallel.context.linear_attention import StatePassing, linear_attention
from atoll.parallel.context.methods import MethodName, choose_method
from atoll.parallel.context.ring import Ring, ring_attention
from atoll.parallel.context.ulysses import ulysses_attention
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor.sublayer import Heads


@dataclass(frozen=True)
class SplitSamples:
    """Samples, and the ranks of a `cp` group that share them.

    All ranks must take their `SplitSamples` in the same order, or they would wait for each other.
    """

    ranks: tuple[int, ...]
    samples: Sequence[MaskedSample]


@dataclass(frozen=True)
class ContextPacker:
    backend: Backend
    group: RankGroup
    ranks_per_machine: int
    method: MethodName
    state_passing: StatePassing
    needs_last_position: bool
    """Some rotary embeddings depend on the last position in a micro-batch, which only one rank holds."""

    def pack(
        self,
        split: Sequence[SplitSamples],
        whole: Sequence[MaskedSample],
        device: torch.device,
        min_length: int,
        lora_dropout_seed: int | None = None,
    ) -> Packing:
        rings = [self._ring(each) for each in split]
        chunks = _pack_chunks(split, rings, device, lora_dropout_seed)
        unsplit = [pack(whole, device, min_length, lora_dropout_seed)] if whole else []
        if self.needs_last_position or len(chunks.ids) < max(min_length, 1):
            filler = pack([DUMMY_SAMPLE], device, min_length, lora_dropout_seed).uncounted().cut_to(0)
            last_position = max(length for ring in rings for length in ring.layout.lengths) - 1
            unsplit.append(replace(filler, positions=torch.full_like(filler.positions, last_position)))
        parts = [chunks, *unsplit]
        attention = _ContextAttention(self, rings, unsplit)
        starts = np.cumsum([0, *(len(part.ids) for part in parts)]).tolist()
        keys = [part.lora_dropout_keys for part in parts if part.lora_dropout_keys is not None]
        return Packing(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.positions for part in parts]),
            torch.cat([part.predictors + start for part, start in zip(parts, starts, strict=False)]),
            torch.cat([part.targets for part in parts]),
            starts[-1:],
            copies=torch.cat([part.counts for part in parts]),
            target_indices=upload(torch.from_numpy(_target_indices(split, rings, whole)), device),
            attend=attention.attend,
            recur=attention.recur,
            lora_dropout_keys=torch.cat(keys) if keys else None,
        )

    def _ring(self, split: SplitSamples) -> Ring:
        lengths = tuple(map(run_length, split.samples))
        return Ring(self.group, split.ranks, ContextGroup(lengths, len(split.ranks)))


def _pack_chunks(
    split: Sequence[SplitSamples], rings: Sequence[Ring], device: torch.device, lora_dropout_seed: int | None
) -> Packing:
    columns = []
    keys = []
    for each, ring in zip(split, rings, strict=True):
        for index, chunk in enumerate(ring.chunks):
            sample_ids, loss_mask = each.samples[index // 2]
            at = np.asarray(chunk, np.int64)
            columns.append((sample_ids[at], at, sample_ids[at + 1], loss_mask[at + 1]))
            if lora_dropout_seed is not None:
                keys.append(token_keys(sample_ids, lora_dropout_seed)[at])
    ids, positions, next_ids, predicts = (np.concatenate(column) for column in zip(*columns, strict=True))
    predictors = np.flatnonzero(predicts)
    tensor = partial(upload_indices, device=device)
    return Packing(
        tensor(ids),
        tensor(positions),
        tensor(predictors),
        tensor(next_ids[predictors]),
        [len(ids)],
        lora_dropout_keys=tensor(np.concatenate(keys)) if keys else None,
    )


def _target_indices(split: Sequence[SplitSamples], rings: Sequence[Ring], whole: Sequence[MaskedSample]) -> np.ndarray:
    """The indices of this rank's targets among those of all the split samples and then the whole ones."""
    local = []
    start = 0
    for each, ring in zip(split, rings, strict=True):
        by_sample = []
        for _, loss_mask in each.samples:
            is_target = loss_mask[1:]
            by_sample.append(np.where(is_target, start + np.cumsum(is_target) - 1, -1))
            start += int(is_target.sum())
        for index, chunk in enumerate(ring.chunks):
            indices = by_sample[index // 2][np.asarray(chunk, np.int64)]
            local.append(indices[indices >= 0])
    local.append(start + np.arange(sum(int(loss_mask[1:].sum()) for _, loss_mask in whole)))
    return np.concatenate(local).astype(np.int64)


@dataclass(frozen=True)
class _ContextAttention:
    """Softmax and linear attention of a packed micro-batch: across ranks for each ring, and locally for the rest."""

    packer: ContextPacker
    rings: Sequence[Ring]
    unsplit: Sequence[Packing]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        backend = self.packer.backend
        scores = backend.block_attention(window, scale or query.shape[-1] ** -0.5, softcap)
        functions = [partial(self._attend_across_ranks, ring, scores) for ring in self.rings]
        functions += [
            partial(attend, mask=PackedMask(each, window, backend), scale=scale, softcap=softcap)
            for each in self.unsplit
        ]
        return self._apply_to_parts(functions, query.to(value.dtype), key.to(value.dtype), value)

    def recur(self, query: Tensor, key: Tensor, value: Tensor, rates: Tensor) -> Tensor:
        functions = [partial(linear_attention, ring, self.packer.state_passing, rates) for ring in self.rings]
        functions += [partial(recur, rates=rates, packing=each) for each in self.unsplit]
        return self._apply_to_parts(functions, query, key, value)

    def _apply_to_parts(self, functions: Sequence[Callable[..., Tensor]], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if len(functions) == 1:
            return functions[0](q, k, v)
        sizes = [num_tokens(ring.chunks) for ring in self.rings] + [len(packing.ids) for packing in self.unsplit]
        parts = zip(functions, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
        return torch.cat([function(query, key, value) for function, query, key, value in parts])

    def _attend_across_ranks(self, ring: Ring, scores: ScoreSettings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = Heads(q.shape[1], k.shape[1], q.shape[2])
        machines = tuple(ring.group.ranks[rank] // self.packer.ranks_per_machine for rank in ring.ranks)
        method = choose_method(self.packer.method, ring.layout, heads, scores.window, machines)

        def in_ring(ring: Ring, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return ring_attention(ring, scores, method.moves_queries, q, k, v)

        if method.ulysses_size == 1:
            return in_ring(ring, q, k, v).flatten(1)
        return ulysses_attention(ring, method.ulysses_size, in_ring, q, k, v).flatten(1)
