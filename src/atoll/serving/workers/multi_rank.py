"""A replica of several ranks, as its first process drives it. The others see hidden states, and no token ids."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torch import Tensor

from atoll.serving.messages import Lora, SetAdapter
from atoll.serving.runner.base import PagedRunner
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import Stage
from atoll.serving.workers.channel import ForwardStep, PartialSum, Ping, RoutedTokens, WeightChunk, WorkerChannel
from atoll.serving.workers.star import StarHub, relay


class MultiRankRunner(PagedRunner):
    """Each later stage has a thread here, so as many passes as stages are in flight, with no padding (EnergonAI)."""

    def __init__(self, stage: Stage, division: ServingPlan, channels: list[WorkerChannel]) -> None:
        """`channels` lead to the ranks from 1 on."""
        super().__init__(stage)
        tp = division.tp
        self.depth = len(division.stages)
        self._channels = channels
        self._team = channels[: tp - 1]
        self._hub = StarHub(channels[: tp - 1], division)
        starts = range(tp - 1, tp * self.depth - 1, tp)
        self._stages = [(ThreadPoolExecutor(1, "atoll-stage"), channels[first : first + tp]) for first in starts]
        stage.loaded.experts.ask = self._ask
        self._widths = division.traits.widths

    def _ask(self, rank: int, block: int, parcel: Tensor) -> Callable[[], Tensor]:
        (channel := self._channels[rank - 1]).send(RoutedTokens(block, list(parcel.shape)), parcel)
        return partial(channel.expect_tensor, PartialSum, parcel[:, : self._widths[block]])

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        for channel in self._team:
            channel.send(ForwardStep(spans, list(hidden.shape)), hidden)
        first = self.stage.run(spans, hidden, self._hub)

        def arrival() -> Tensor:
            return first

        last: Callable[[], Tensor] = arrival
        for thread, channels in self._stages:
            last = thread.submit(relay, channels, spans, last).result
        return last

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        super().set_adapter(adapter, lora)
        self._land()
        for channel in self._channels:
            channel.send(SetAdapter(adapter, lora))

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Each rank takes its cut of a tensor, and only one is on its way at a time."""
        self._land()
        for name, whole in weights:
            for channel in self._channels:
                channel.send(WeightChunk(name, list(whole.shape)), whole)
            self.stage.loaded.refill(name, whole)
            self.check()

    def _land(self) -> None:
        """A change must come after the passes in flight, and never between two sums."""
        for thread, _ in self._stages:
            thread.submit(int).result()

    def check(self) -> None:
        for channel in self._channels:
            channel.send(Ping())
        for channel in self._channels:
            channel.expect(Ping)
