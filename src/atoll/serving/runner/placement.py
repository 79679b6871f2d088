"""Which rank serves which expert, by the affinity of experts on sample prompts (ExFlow).

Tokens stay with their KV cache on rank 0. So a token makes one trip to each other rank that has any of its experts, and
trips are saved by keeping busy experts on rank 0, and those that are chosen together on one rank.
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.files import cache_dir
from atoll.models.experts import find_experts
from atoll.models.loading.mapped_mode import ReleaseMappedMode
from atoll.models.loading.weights import mapped_model
from atoll.parallel.tensor_cut import spans

_TRACED_TOKENS = 4096
_MAX_PROMPT_TOKENS = 256


def contiguous_placement(num_experts: int, size: int) -> list[int]:
    """Each expert's rank, if `size` ranks hold consecutive experts."""
    return [rank for rank, span in enumerate(spans(num_experts, size)) for _ in range(span.start, span.stop)]


def affinity_placement(chosen: Tensor, start: list[int]) -> list[int]:
    """Swap experts between ranks for as long as that saves trips. `chosen` is (tokens, experts of each).

    Two choices on one rank count as 2/k of a trip saved, which is exact if a token has two, or all lie together.
    """
    ranks = torch.tensor(start)
    uses = torch.zeros(len(chosen), len(start), dtype=torch.float64).scatter_(1, chosen, 1)
    loads = uses.sum(0)
    together = (uses.T @ uses).fill_diagonal_(0) * (2 / chosen.shape[1])
    while True:
        is_remote = (ranks > 0).double()
        on_same_rank = (ranks[:, None] == ranks).double()
        # What expert i would save in the place of expert j.
        saved = (together @ on_same_rank - together - loads[:, None]) * is_remote
        move_gains = saved - saved.diagonal()[:, None]
        gains = (move_gains + move_gains.T) * (1 - on_same_rank)
        first, second = divmod(int(gains.argmax()), len(ranks))
        if gains[first, second] < 1e-6:
            return min(start, ranks.tolist(), key=lambda placed: mean_remote_ranks(chosen, placed))
        ranks[[first, second]] = ranks[[second, first]]


def mean_remote_ranks(chosen: Tensor, ranks: list[int]) -> float:
    """The mean number of ranks, other than 0, that a token is sent to."""
    is_visited = torch.zeros(len(chosen), max(ranks) + 1).scatter_(1, torch.tensor(ranks)[chosen], 1)
    return is_visited[:, 1:].sum(1).mean().item()


@torch.no_grad()
def trace_expert_choices(
    folder: Path, prompts: Iterable[list[int]], seed: int, trust_remote_code: bool
) -> dict[int, Tensor]:
    """By block, the experts that the first of these tokens choose. The stock model runs from its files."""
    model = mapped_model(folder, mapped.MmapAllocator(cache_dir("scratch")), seed, trust_remote_code).eval()
    chosen = {index: list[Tensor]() for index in find_experts(model)}
    left = _TRACED_TOKENS
    for index, module in find_experts(model).items():
        module.register_forward_pre_hook(lambda _module, arguments, seen=chosen[index]: seen.append(arguments[1]))
    for ids in prompts:
        traced = ids[:_MAX_PROMPT_TOKENS]
        with ReleaseMappedMode():
            model.base_model(input_ids=torch.tensor([traced]), use_cache=False)
        left -= len(traced)
        if left <= 0:
            break
    return {index: torch.cat(seen) for index, seen in chosen.items()}
