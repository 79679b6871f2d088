"""Output that has been generated and not yet sent: kept compact, and under one limit for all requests."""

import threading
from collections import deque
from collections.abc import Callable

import msgspec

from atoll.config.serve import ServeConfig
from atoll.serving.detokenizer import TextDelta

_LIMIT_BYTES = 1 << 30
_LIMIT_UNDER_CEILING_BYTES = 64 << 20
"""Half of the margin that `--memory` leaves unplanned."""
_DELTA_BYTES = 64
"""What Python adds to each packed delta."""
_FORMATTED_LOGPROB_BYTES = 300
"""While a choice is being turned into JSON."""
_DECODER = msgspec.msgpack.Decoder(TextDelta)


class OutputDropped(Exception):
    """The buffer was emptied to keep within the budget."""


class OutputBudget:
    """When the buffers together pass the limit, the largest is dropped. So a request pays only for its own size."""

    def __init__(self, limit_bytes: int) -> None:
        self.lock = threading.RLock()
        self._limit_bytes = limit_bytes
        self._sizes: dict[OutputBuffer, int] = {}
        self._total_bytes = 0

    @classmethod
    def of(cls, config: ServeConfig) -> "OutputBudget":
        return cls(_LIMIT_UNDER_CEILING_BYTES if config.memory else _LIMIT_BYTES)

    def charge(self, buffer: "OutputBuffer", num_bytes: int) -> None:
        self._sizes[buffer] = self._sizes.get(buffer, 0) + num_bytes
        self._total_bytes += num_bytes
        while self._total_bytes > self._limit_bytes:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            largest.close()
            largest.on_overflow()

    def release(self, buffer: "OutputBuffer") -> None:
        self._total_bytes -= self._sizes.pop(buffer, 0)


class OutputBuffer:
    """One request's deltas, for each of its choices. Packed, they take a tenth of the memory of objects."""

    def __init__(self, budget: OutputBudget, num_choices: int, streams: bool, on_overflow: Callable[[], None]) -> None:
        self.on_overflow = on_overflow
        self._budget = budget
        self._streams = streams
        self._packed: list[deque[bytes]] | None = [deque() for _ in range(num_choices)]
        self._num_logprobs = [0] * num_choices
        self._most_logprobs = 0

    def add(self, index: int, delta: TextDelta) -> None:
        packed = msgspec.msgpack.encode(delta)
        with self._budget.lock:
            if self._packed is None:
                return
            self._packed[index].append(packed)
            num_bytes = len(packed) + _DELTA_BYTES
            if not self._streams:
                # A whole response is formatted one choice at a time, so there must be room for the longest.
                self._num_logprobs[index] += sum(
                    1 + len(each.top_logprobs) for each in delta.logprobs + delta.prompt_logprobs
                )
                growth = max(self._num_logprobs[index] - self._most_logprobs, 0)
                self._most_logprobs += growth
                num_bytes += growth * _FORMATTED_LOGPROB_BYTES
            self._budget.charge(self, num_bytes)

    def take(self, index: int) -> TextDelta:
        """The oldest delta of this choice."""
        with self._budget.lock:
            if self._packed is None:
                raise OutputDropped
            packed = self._packed[index].popleft()
            self._budget.charge(self, -len(packed) - _DELTA_BYTES)
        return _DECODER.decode(packed)

    def take_all(self, index: int) -> TextDelta:
        """The whole of a choice that has finished."""
        whole = TextDelta()
        texts = []
        while not whole.finish:
            delta = self.take(index)
            texts.append(delta.text)
            delta.text = ""
            whole.add(delta)
        whole.text = "".join(texts)
        return whole

    def close(self) -> None:
        with self._budget.lock:
            self._packed = None
            self._budget.release(self)
