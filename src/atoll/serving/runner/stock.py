"""The runner for models with state of their own, such as Mamba: transformers' model, with a cache per request."""

from collections.abc import Callable, Iterable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from atoll.core.errors import describe_failure
from atoll.serving.messages import Lora
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence


class StockRunner:
    """It runs one sequence at a time. A prompt is run whole, since not all such models can continue from a chunk."""

    depth = 1

    def __init__(self, model: Any, device: torch.device, say: Callable[[str], None]) -> None:
        self._model = model.to(device).eval()
        self._device = device
        self._say = say
        self._forward_parameters = signature(model.forward).parameters
        self._states: dict[Sequence, tuple[int, dict[str, Any]]] = {}

    def start(self, chunks: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        # A sequence that was preempted has lost its pages, and loses its state too.
        self._states = {sequence: state for sequence, state in self._states.items() if sequence.block_table}
        logits = [self._logits(chunk) for chunk in chunks if chunk.num_logits]
        return lambda: torch.cat(logits) if logits else None

    def _logits(self, chunk: ScheduledChunk) -> Tensor:
        num_computed, state = self._states.pop(chunk.sequence, (0, {}))
        is_next_token = num_computed == chunk.start == chunk.stop - 1
        if not (is_next_token and state):
            num_computed = 0
            state = {}
        ids = torch.tensor([chunk.sequence.tokens[num_computed : chunk.stop]], device=self._device)
        # A model would count positions by its first layer's keys, and a linear one keeps none.
        positions = torch.arange(num_computed, chunk.stop, device=self._device)[None]
        options = {"logits_to_keep": chunk.num_logits, "position_ids": positions}
        options = {name: value for name, value in options.items() if name in self._forward_parameters}
        try:
            output = self._model(input_ids=ids, use_cache=True, **state, **options)
        except (RuntimeError, IndexError, ValueError) as error:
            # Such as memory or positions running out. The other requests go on.
            self._say(f"The model failed on a request of {chunk.stop:,} tokens: {describe_failure(error)}.")
            vocabulary = self._model.config.get_text_config().vocab_size
            return torch.full((chunk.num_logits, vocabulary), torch.nan, device=self._device)
        self._states[chunk.sequence] = chunk.stop, {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return output.logits[0, -chunk.num_logits :].float()

    def confirm(self) -> None:
        pass

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        raise NotImplementedError

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            self._model.get_parameter(name).copy_(whole)

    def check(self) -> None:
        pass

    def prompt_kv_cache(self, sequence: Sequence) -> bytes:
        return b""  # The other replica computes the prompt again.
