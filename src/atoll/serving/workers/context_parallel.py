"""Context parallelism: the ranks split the tokens of a long prefill, and all-gather keys and values in each layer.

Every rank has all the weights and a whole KV cache. A short batch runs on rank 0 alone, and the other ranks are sent
the blocks that it wrote only when a long prefill reads them.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from atoll.parallel.context.group import ContextGroup, num_tokens
from atoll.serving.kv_cache.block_pool import blocks_for
from atoll.serving.runner.batch import ForwardBatch, SequenceSpan
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import MIN_SPLIT_TOKENS, SingleRank, Stage
from atoll.serving.workers.channel import ForwardStep, KVBlocks, PartialSum, StepDone, WorkerChannel
from atoll.serving.workers.multi_rank import MultiRankRunner

AllGather = Callable[[Tensor, Sequence[int]], list[Tensor]]
"""An all-gather. It takes this rank's tokens and how many each rank has, and returns every rank's."""
_BLOCKS_PER_MESSAGE = 64


class ContextRunner(MultiRankRunner):
    def __init__(self, stage: Stage, plan: ServingPlan, channels: list[WorkerChannel]) -> None:
        super().__init__(stage, plan, channels, {})
        self._num_ranks = plan.cp
        self._unsent_blocks = set[int]()
        """Blocks that only rank 0 has written."""

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        written = {block for span in spans for block in span.pages[blocks_for(span.start + 1) - 1 :]}
        if sum(span.count for span in spans if span.count >= MIN_SPLIT_TOKENS) < MIN_SPLIT_TOKENS * self._num_ranks:
            self._unsent_blocks |= written
            return super()._blocks(spans, hidden)
        self._send_blocks(
            self._unsent_blocks & {block for span in spans for block in span.pages[: blocks_for(span.start)]}
        )
        self._unsent_blocks -= written

        group = ContextGroup((hidden.shape[1],), self._num_ranks)
        indices = [_token_indices(group, rank) for rank in range(self._num_ranks)]
        parts = [hidden[:, own] for own in indices]
        for channel, part in zip(self._channels, parts[1:], strict=True):
            channel.send(ForwardStep(spans, list(part.shape)), part)
        own_output = run_part(self.stage, spans, parts[0], 0, self._num_ranks, self._all_gather)
        outputs = [own_output]
        for channel, own in zip(self._channels, indices[1:], strict=True):
            outputs.append(channel.expect_tensor(StepDone, own_output.new_empty(1, len(own), own_output.shape[2])))
        whole = torch.cat(outputs, 1)[:, torch.cat(indices).argsort()]
        return lambda: whole

    def _send_blocks(self, blocks: set[int]) -> None:
        self._unsent_blocks -= blocks
        ordered = sorted(blocks)
        for start in range(0, len(ordered), _BLOCKS_PER_MESSAGE):
            block_ids = ordered[start : start + _BLOCKS_PER_MESSAGE]
            message = KVBlocks(block_ids, self.stage.cache.read(block_ids))
            for channel in self._channels:
                channel.send(message)

    def _all_gather(self, own: Tensor, counts: Sequence[int]) -> list[Tensor]:
        parts: list[Tensor] = []
        for source, count in zip([None, *self._channels], counts, strict=True):
            parts.append(source.expect_tensor(PartialSum, own.new_empty(count, *own.shape[1:])) if source else own)
            for channel in self._channels:
                if channel is not source:
                    channel.send(PartialSum(list(parts[-1].shape)), parts[-1])
        return parts


def run_follower_part(
    channel: WorkerChannel, stage: Stage, spans: list[SequenceSpan], hidden: Tensor, rank: int, num_ranks: int
) -> None:
    """Runs this rank's tokens of a long prefill, on any rank but 0."""

    def all_gather(own: Tensor, counts: Sequence[int]) -> list[Tensor]:
        channel.send(PartialSum(list(own.shape)), own)
        return [
            own if other == rank else channel.expect_tensor(PartialSum, own.new_empty(count, *own.shape[1:]))
            for other, count in enumerate(counts)
        ]

    last = run_part(stage, spans, hidden, rank, num_ranks, all_gather)
    channel.send(StepDone(list(last.shape)), last)


def run_part(
    stage: Stage, spans: list[SequenceSpan], hidden: Tensor, rank: int, num_ranks: int, all_gather: AllGather
) -> Tensor:
    """Runs one rank's tokens of a batch. They are split among the ranks as in training."""
    batch = ForwardBatch(spans)
    group = ContextGroup((batch.num_tokens,), num_ranks)
    counts = [num_tokens(group.chunks_of(other)) for other in range(num_ranks)]
    slots = stage.cache.writer(
        [batch.slots[row] for other in range(num_ranks) for run in group.chunks_of(other) for row in run]
    )
    layers = iter(stage.cache.layers)

    def attend(inner: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *settings: object) -> Tensor:
        gathered = torch.cat(all_gather(torch.cat([key, value], -1).float(), counts))
        slots.write(next(layers), *gathered.split([key.shape[-1], value.shape[-1]], -1))
        return inner(query, key, value, *settings)

    own = [span for run in group.chunks_of(rank) for span in batch.between(run.start, run.stop)]
    return stage.run(own, hidden, SingleRank(), lambda inner: partial(attend, inner))


def _token_indices(group: ContextGroup, rank: int) -> Tensor:
    return torch.tensor([row for run in group.chunks_of(rank) for row in run])
