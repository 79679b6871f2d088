"""The interface between the engine and a model, and the runner for a replica of one rank."""

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from atoll.serving.kv_cache.block_pool import blocks_for
from atoll.serving.messages import Lora
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.stage import SingleRank, Stage
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence


class Runner(Protocol):
    """Any method may raise `PeerLost`, after which the runner is of no more use."""

    depth: int
    """How many forward passes may be in flight."""

    def start(self, chunks: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        """Start a forward pass. The returned function waits for the logits of the chunks and their draft tokens."""
        ...

    def confirm(self) -> None:
        """Call it once the host has read a pass's results. A rank that was lost meanwhile may have left garbage."""

    def forget(self, sequence: Sequence) -> None: ...

    def set_adapter(self, adapter: int, lora: Lora | None) -> None: ...

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replace weights with whole tensors, by transformers' names. The model must have been loaded for that."""

    def check(self) -> None:
        """Notice a lost rank while the engine is idle."""

    def prompt_kv_cache(self, sequence: Sequence) -> bytes:
        """The KV cache of the prompt, for the `cache` of a request to another replica."""
        ...


class PagedRunner:
    """The runner of a replica with one rank. Subclasses in `serving/workers/` add further ranks."""

    depth = 1

    def __init__(self, stage: Stage) -> None:
        assert stage.loaded.ends
        self.stage = stage
        self._ends = stage.loaded.ends

    def start(self, chunks: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        spans = []
        ids: list[int] = []
        positions: list[int] = []
        adapters: list[int] = []
        logit_indices: list[int] = []
        for chunk in chunks:
            sequence = chunk.sequence
            request = sequence.request
            stop = chunk.stop + len(chunk.draft_tokens)
            count = stop - chunk.start
            if chunk.imports_kv_cache:
                block_table = sequence.block_table[
                    blocks_for(sequence.num_cached_tokens) : blocks_for(len(request.prompt))
                ]
                self.stage.cache.write(block_table, request.cache)
            is_decode = count == 1 and chunk.start >= len(request.prompt)
            block_table = sequence.block_table[: blocks_for(stop)]
            spans.append(SequenceSpan(chunk.start, count, block_table, is_decode=is_decode, adapter=request.adapter))
            ids += chunk.tokens + chunk.draft_tokens
            positions += range(chunk.start, stop)
            adapters += [request.adapter] * (len(ids) - len(adapters))
            logit_indices += range(len(ids) - chunk.num_logits - len(chunk.draft_tokens), len(ids))
        wait_for_blocks = self._blocks(spans, self._ends.embed(ids, positions, adapters))

        def logits() -> Tensor | None:
            hidden = wait_for_blocks()
            if not logit_indices:
                return None
            return self._ends.logits(hidden, positions, logit_indices, [adapters[index] for index in logit_indices])

        return logits

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        output = self.stage.run(spans, hidden, SingleRank())
        return lambda: output

    def confirm(self) -> None:
        pass

    def forget(self, sequence: Sequence) -> None:
        pass

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        self.stage.loaded.adapters.set(adapter, lora)

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            self.stage.loaded.update_weight(name, whole)

    def check(self) -> None:
        pass

    def prompt_kv_cache(self, sequence: Sequence) -> bytes:
        return self.stage.cache.read(sequence.block_table[: blocks_for(len(sequence.request.prompt))])
