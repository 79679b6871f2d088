"""Serving under `cp`: the ranks share the tokens of a long pass, and swap their keys and values in each layer.

All have the weights and the cache. A short pass runs on the first rank alone, and the others are sent the pages that it
wrote only if a long pass reads them.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from atoll.parallel.context.group import ContextGroup, num_tokens
from atoll.serving.kv_cache.block_pool import pages_for
from atoll.serving.kv_cache.cache import CacheSlots
from atoll.serving.runner.batch import ForwardBatch, SequenceSpan
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import PART_TOKENS, SingleRank, Stage
from atoll.serving.workers.channel import ForwardStep, KVPages, PartialSum, StepDone, WorkerChannel
from atoll.serving.workers.multi_rank import MultiRankRunner

Gather = Callable[[Tensor, Sequence[int]], list[Tensor]]
"""From this rank's rows, and how many each rank has, to every rank's."""
_PAGES_AT_ONCE = 64


class ContextRunner(MultiRankRunner):
    def __init__(self, stage: Stage, division: ServingPlan, channels: list[WorkerChannel]) -> None:
        super().__init__(stage, division, channels)
        self._size = division.cp
        self._unshared = set[int]()

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        written = {page for span in spans for page in span.pages[pages_for(span.start + 1) - 1 :]}
        if sum(span.count for span in spans if span.count >= PART_TOKENS) < PART_TOKENS * self._size:
            self._unshared |= written
            return super()._blocks(spans, hidden)
        self._share(self._unshared & {page for span in spans for page in span.pages[: pages_for(span.start)]})
        self._unshared -= written
        rows = [_rows(ContextGroup((hidden.shape[1],), self._size), rank) for rank in range(self._size)]
        parts = [hidden[:, own] for own in rows]
        for channel, part in zip(self._channels, parts[1:], strict=True):
            channel.send(ForwardStep(spans, list(part.shape)), part)
        last = [run_part(self.stage, spans, parts[0], 0, self._size, self._gather)]
        last += [
            channel.expect_tensor(StepDone, last[0].new_empty(1, len(own), last[0].shape[2]))
            for channel, own in zip(self._channels, rows[1:], strict=True)
        ]
        whole = torch.cat(last, 1)[:, torch.cat(rows).argsort()]
        return lambda: whole

    def _share(self, pages: set[int]) -> None:
        self._unshared, listed = self._unshared - pages, sorted(pages)
        for start in range(0, len(listed), _PAGES_AT_ONCE):
            message = KVPages(some := listed[start : start + _PAGES_AT_ONCE], self.stage.cache.read(some))
            for channel in self._channels:
                channel.send(message)

    def _gather(self, own: Tensor, counts: Sequence[int]) -> list[Tensor]:
        parts: list[Tensor] = []
        for source, count in zip([None, *self._channels], counts, strict=True):
            parts.append(source.expect_tensor(PartialSum, own.new_empty(count, *own.shape[1:])) if source else own)
            for channel in self._channels:
                if channel is not source:
                    channel.send(PartialSum(list(parts[-1].shape)), parts[-1])
        return parts


def help_with(
    channel: WorkerChannel, stage: Stage, spans: list[SequenceSpan], hidden: Tensor, rank: int, size: int
) -> None:
    """On any rank but the first."""

    def gather(own: Tensor, counts: Sequence[int]) -> list[Tensor]:
        channel.send(PartialSum(list(own.shape)), own)
        return [
            own if other == rank else channel.expect_tensor(PartialSum, own.new_empty(count, *own.shape[1:]))
            for other, count in enumerate(counts)
        ]

    last = run_part(stage, spans, hidden, rank, size, gather)
    channel.send(StepDone(list(last.shape)), last)


def run_part(stage: Stage, spans: list[SequenceSpan], hidden: Tensor, rank: int, size: int, gather: Gather) -> Tensor:
    """One rank's tokens of a pass, as training would share them out."""
    batch = ForwardBatch(spans)
    circle = ContextGroup((batch.firsts[-1],), size)
    counts = [num_tokens(circle.runs(other)) for other in range(size)]
    slots = CacheSlots(
        [batch.slots[row] for other in range(size) for run in circle.runs(other) for row in run], stage.cache
    )
    layers = iter(stage.cache.layers)

    def attend(within: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *settings: object) -> Tensor:
        everyone = torch.cat(gather(torch.cat([key, value], -1).float(), counts))
        slots.write(next(layers), *everyone.split([key.shape[-1], value.shape[-1]], -1))
        return within(query, key, value, *settings)

    own = [span for run in circle.runs(rank) for span in batch.between(run.start, run.stop)]
    return stage.run(own, hidden, SingleRank(), lambda within: partial(attend, within))


def _rows(circle: ContextGroup, rank: int) -> Tensor:
    return torch.tensor([row for run in circle.runs(rank) for row in run])
