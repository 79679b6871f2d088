"""What the serving loop sees of a model."""

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from atoll.serving.kv_cache.block_pool import pages_for
from atoll.serving.messages import Lora
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.stage import SingleRank, Stage
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence


class Runner(Protocol):
    """Any method may raise `PeerLost`, after which the runner is of no more use."""

    depth: int
    """How many passes may be in flight."""

    def start(self, pieces: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        """The function waits for the logits that the pieces ask for, and those of their guesses, in order."""
        ...

    def forget(self, sequence: Sequence) -> None: ...

    def set_adapter(self, adapter: int, lora: Lora | None) -> None: ...

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Whole tensors by their stock names, for a model that was loaded to take them."""

    def check(self) -> None:
        """Called while there is nothing to do."""

    def cache_of(self, sequence: Sequence) -> bytes:
        """Of its prompt, for the `cache` of a request to another replica."""
        ...


class PagedRunner:
    """For a replica of one process. `cluster/crew.py` adds further ranks."""

    depth = 1

    def __init__(self, stage: Stage) -> None:
        assert stage.loaded.ends
        self.stage = stage
        self._ends = stage.loaded.ends

    def start(self, pieces: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        spans = []
        ids = list[int]()
        positions = list[int]()
        wanted = list[int]()
        adapters: list[int] = []
        for piece in pieces:
            sequence = piece.sequence
            stop = piece.stop + len(piece.guesses)
            if piece.brings_cache:
                pages = sequence.pages[pages_for(sequence.cached) : pages_for(len(sequence.request.prompt))]
                self.stage.cache.write(pages, sequence.request.cache)
            pages = sequence.pages[: pages_for(stop)]
            decodes = stop - piece.start == 1 and piece.start >= len(sequence.request.prompt)
            spans.append(SequenceSpan(piece.start, stop - piece.start, pages, sequence.request.adapter, decodes))
            ids += piece.tokens + piece.guesses
            adapters += [sequence.request.adapter] * (len(ids) - len(adapters))
            positions += range(piece.start, stop)
            wanted += range(len(ids) - piece.num_logits - len(piece.guesses), len(ids))
        hidden = self._blocks(spans, self._ends.enter(ids, positions, adapters))

        def logits() -> Tensor | None:
            last = hidden()
            return self._ends.logits(last, positions, wanted, [adapters[row] for row in wanted]) if wanted else None

        return logits

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        last = self.stage.run(spans, hidden, SingleRank())
        return lambda: last

    def forget(self, sequence: Sequence) -> None:
        pass

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        self.stage.loaded.adapters.set(adapter, lora)

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            self.stage.loaded.refill(name, whole)

    def check(self) -> None:
        pass

    def cache_of(self, sequence: Sequence) -> bytes:
        return self.stage.cache.read(sequence.pages[: pages_for(len(sequence.request.prompt))])
