"""Decides which samples context parallelism splits, over which ranks, and in which micro-batch.

A sample is split only if it does not fit one rank, or if that makes the step faster (ByteScale). A cost model picks the
number of ranks (FlexSP), and they lie on one machine if they can (Zeppelin).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from atoll.models.experts import stacked_parameters
from atoll.models.linear_attention import linear_layers
from atoll.models.transforms import blocks

DataRanks = tuple[int, ...]
"""Ranks as `data_rank` numbers them."""

_MIN_SPEEDUP = 1.05
"""Each wider split must promise this much."""
_MIN_TOKENS_PER_RANK = 64
"""With fewer, a split is not worth its messages."""
_MULTIPLIES_PER_LOCAL_BYTE = 32
"""What a core computes while one byte goes through loopback."""


@dataclass(frozen=True)
class ContextCosts:
    """Times, in units of the time that one token takes in a block's matmuls."""

    attention_pair: float
    """Of one query with one key, in an average block."""
    window: int | None
    local_transfer: float
    """Of sending one token's keys and values on, and their gradients back, within a machine."""
    remote_transfer: float
    """The same between two machines."""

    def of(self, length: int, num_ranks: int = 1, crosses_machines: bool = False) -> float:
        """A sample's time on each of its ranks. Transfers overlap only with attention."""
        reach = min(self.window or length, length)
        attention = self.attention_pair * reach * (length - reach / 2) / num_ranks
        per_token = self.remote_transfer if crosses_machines else self.local_transfer
        transfer = per_token * min(length * (num_ranks - 1) / num_ranks, 2 * reach)
        return length / num_ranks + max(attention, transfer)


class _Candidate(NamedTuple):
    end: float
    """When the sample would be finished."""
    cost: float
    """On each of the ranks."""
    ranks: DataRanks


@dataclass(frozen=True)
class ContextPlacer:
    cp_groups: Sequence[DataRanks]
    machines: Sequence[int]
    """The machine of each data rank."""
    capacity: int
    """The most tokens of one sample that one rank can hold."""
    costs: ContextCosts

    def cost(self, length: int, ranks: DataRanks) -> float:
        crosses_machines = len({self.machines[rank] for rank in ranks}) > 1
        return self.costs.of(length, len(ranks), crosses_machines)

    def place(self, lengths: Sequence[int], splits_all: bool) -> list[DataRanks]:
        """The ranks of each sample. Longest first, each goes where it is finished soonest.

        The step cannot end before an even share of the work is done, so finishing sooner than that is no gain.
        """
        loads = np.zeros(len(self.machines))
        cp_size = len(self.cp_groups[0])
        even_share = sum(map(self.costs.of, lengths)) / len(loads)
        placements: list[DataRanks] = [()] * len(lengths)
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            length = lengths[index]
            min_ranks = cp_size if splits_all else min(-(-length // self.capacity), cp_size)
            max_ranks = max(min_ranks, min(cp_size, length // _MIN_TOKENS_PER_RANK))
            best = _Candidate(math.inf, 0.0, ())
            for num_ranks in range(min_ranks, max_ranks + 1):
                candidate = min(self._candidates(loads, length, num_ranks))
                end = max(candidate.end, even_share)
                if end * _MIN_SPEEDUP < best.end:
                    best = candidate._replace(end=end)
                if best.end <= even_share * _MIN_SPEEDUP:
                    break
            loads[list(best.ranks)] += best.cost
            placements[index] = best.ranks
        return placements

    def _candidates(self, loads: np.ndarray, length: int, num_ranks: int) -> Iterator[_Candidate]:
        for ranks in self._least_loaded(loads, num_ranks):
            cost = self.cost(length, ranks)
            yield _Candidate(loads[list(ranks)].max() + cost, cost, ranks)

    def _least_loaded(self, loads: np.ndarray, num_ranks: int) -> Iterator[DataRanks]:
        """For each `cp` group: its least loaded ranks on each machine, and those that fill its idlest machines."""
        if num_ranks == 1:
            yield (int(loads.argmin()),)
            return
        for group in self.cp_groups:
            by_machine: dict[int, list[int]] = {}
            for rank in sorted(group, key=loads.__getitem__):
                by_machine.setdefault(self.machines[rank], []).append(rank)
            across_machines = [rank for ranks in by_machine.values() for rank in ranks]
            for ranks in (*by_machine.values(), across_machines):
                if len(ranks) >= num_ranks:
                    yield tuple(sorted(ranks[:num_ranks]))


def context_costs(model: Any, value_bytes: int, multiplies_per_remote_byte: float | None) -> ContextCosts:
    """`multiplies_per_remote_byte` is what a rank computes while one byte crosses to another machine."""
    config = model.config.get_text_config()
    layers = blocks(model)
    experts = stacked_parameters(model)
    top_k = getattr(config, "num_experts_per_tok", None) or 1
    active_weights = sum(
        top_k * parameter.numel() // len(parameter) if parameter in experts else parameter.numel()
        for layer in layers
        for parameter in layer.parameters()
    )
    # Backward has twice the multiplications of forward in the matmuls, and two and a half times in attention.
    multiplies = 3 * active_weights
    num_heads = config.num_attention_heads
    num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    num_softmax_layers = len(layers) - len(linear_layers(model))
    bytes_per_multiply = 4.5 * num_kv_heads * head_dim * value_bytes * num_softmax_layers / multiplies
    # Rounded to a power of two, so that a run seldom depends on its timings.
    per_remote_byte = 2 ** round(math.log2(max(multiplies_per_remote_byte or 0, _MULTIPLIES_PER_LOCAL_BYTE)))
    is_windowed = "full_attention" not in (getattr(config, "layer_types", None) or ())
    return ContextCosts(
        attention_pair=7 * num_heads * head_dim * num_softmax_layers / multiplies,
        window=getattr(config, "sliding_window", None) if is_windowed else None,
        local_transfer=bytes_per_multiply * _MULTIPLIES_PER_LOCAL_BYTE,
        remote_transfer=bytes_per_multiply * per_remote_byte,
    )


@dataclass
class _SplitMicroBatch:
    samples: dict[DataRanks, list[int]] = field(default_factory=dict)
    tokens_by_rank: dict[int, float] = field(default_factory=dict)

    def fits(self, ranks: DataRanks, tokens: float, max_tokens: int) -> bool:
        """A rank that has nothing yet can take any number of tokens."""
        return all(self.tokens_by_rank[rank] + tokens <= max_tokens for rank in ranks if rank in self.tokens_by_rank)

    def add(self, index: int, ranks: DataRanks, tokens: float) -> None:
        self.samples.setdefault(ranks, []).append(index)
        for rank in ranks:
            self.tokens_by_rank[rank] = self.tokens_by_rank.get(rank, 0.0) + tokens


def split_micro_batches(
    placements: Sequence[DataRanks], lengths: Sequence[int], max_tokens: int, min_micro_batches: int
) -> list[dict[DataRanks, list[int]]]:
    """For each micro-batch, the indices of its split samples, by the ranks that share them.

    A rank with more than `max_tokens` of a sample has it alone. A pipeline gets its `min_micro_batches`, if there are
    enough samples.
    """
    tokens_per_rank = {index: lengths[index] / len(ranks) for index, ranks in enumerate(placements) if len(ranks) > 1}
    micro_batches: list[_SplitMicroBatch] = []
    for index, tokens in sorted(tokens_per_rank.items(), key=lambda pair: -pair[1]):
        ranks = placements[index]
        fitting = [each for each in micro_batches if each.fits(ranks, tokens, max_tokens)]
        if fitting and len(micro_batches) >= min_micro_batches:
            chosen = min(fitting, key=lambda each: sum(each.tokens_by_rank.values()))
        else:
            chosen = _SplitMicroBatch()
            micro_batches.append(chosen)
        chosen.add(index, ranks, tokens)
    return [micro_batch.samples for micro_batch in micro_batches]
