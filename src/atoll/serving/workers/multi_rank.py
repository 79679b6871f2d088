"""The runner of a replica with several ranks. Rank 0 drives it, and the others see hidden states but no token ids."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from atoll.serving.messages import Lora, SetAdapter
from atoll.serving.runner.base import PagedRunner
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import Stage
from atoll.serving.workers.all_reduce import StarHub, run_later_stage
from atoll.serving.workers.channel import (
    BroadcastStep,
    BroadcastWeight,
    ForwardStep,
    PartialSum,
    Ping,
    RoutedTokens,
    WeightChunk,
    WorkerChannel,
)
from atoll.serving.workers.gpu_group import GpuGroup


class MultiRankRunner(PagedRunner):
    """Tensor, pipeline and expert parallelism.

    Each later pipeline stage has a thread here, so as many batches as stages are in flight, unpadded (EnergonAI).
    """

    def __init__(
        self, stage: Stage, plan: ServingPlan, channels: list[WorkerChannel], gpu_groups: Mapping[int, GpuGroup]
    ) -> None:
        """`channels` lead to the ranks from 1 on. `gpu_groups` are by the first rank of their stage."""
        super().__init__(stage)
        tp = plan.tp
        self.depth = len(plan.stages)
        self._channels = channels
        self._first_stage_channels = channels[: tp - 1]
        self._hub = StarHub(self._first_stage_channels, plan)
        self._group = gpu_groups.get(0)
        self._later_stages = [
            (ThreadPoolExecutor(1, "atoll-stage"), channels[first - 1 : first - 1 + tp], gpu_groups.get(first))
            for first in range(tp, tp * self.depth, tp)
        ]
        stage.loaded.experts.ask = self._send_to_experts
        self._widths = plan.traits.widths

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        super().set_adapter(adapter, lora)
        self._drain_pipeline()
        for channel in self._channels:
            channel.send(SetAdapter(adapter, lora))

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Sends one whole tensor at a time, of which each rank keeps its shard."""
        self._drain_pipeline()
        for name, whole in weights:
            for channel in self._channels:
                if self._group and channel in self._group.channels:
                    channel.send(BroadcastWeight(name, list(whole.shape)))
                else:
                    channel.send(WeightChunk(name, list(whole.shape)), whole)
            if self._group:
                whole = self._group.broadcast(whole.to(self.stage.cache.device, torch.float32).contiguous())
            self.stage.loaded.update_weight(name, whole)
            self.check()

    def check(self) -> None:
        for channel in self._channels:
            channel.send(Ping())
        for channel in self._channels:
            channel.expect(Ping)

    def confirm(self) -> None:
        if self._group:
            self._group.confirm()

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        first_output = self._run_first_stage(spans, hidden)

        def first_stage_output() -> Tensor:
            return first_output

        wait_for_output: Callable[[], Tensor] = first_stage_output
        for thread, channels, group in self._later_stages:
            wait_for_output = thread.submit(run_later_stage, channels, group, spans, wait_for_output).result
        return wait_for_output

    def _run_first_stage(self, spans: list[SequenceSpan], hidden: Tensor) -> Tensor:
        if self._group:
            for channel in self._first_stage_channels:
                channel.send(BroadcastStep(spans, list(hidden.shape)))
            return self.stage.run(spans, self._group.broadcast(hidden.float().contiguous()), self._group)
        for channel in self._first_stage_channels:
            channel.send(ForwardStep(spans, list(hidden.shape)), hidden)
        return self.stage.run(spans, hidden, self._hub)

    def _send_to_experts(self, rank: int, block: int, tokens: Tensor) -> Callable[[], Tensor]:
        channel = self._channels[rank - 1]
        channel.send(RoutedTokens(block, list(tokens.shape)), tokens)
        return partial(channel.expect_tensor, PartialSum, tokens[:, : self._widths[block]])

    def _drain_pipeline(self) -> None:
        """A change of weights must come after the batches in flight, and never between two all-reduces."""
        for thread, _, _ in self._later_stages:
            thread.submit(lambda: None).result()
