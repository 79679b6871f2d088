"""For models with state of their own, such as Mamba: the stock model, with transformers' cache for each request."""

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
    """Requests take turns within a pass. Not all such models can go on from a part of a prompt, so it is run whole."""

    depth = 1

    def __init__(self, model: Any, device: torch.device, say: Callable[[str], None]) -> None:
        self._model = model.to(device).eval()
        self._device = device
        self._say = say
        self._takes = signature(model.forward).parameters
        self._states: dict[Sequence, tuple[int, dict[str, Any]]] = {}

    def start(self, pieces: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        # One that has given up its pages gives up its state too.
        self._states = {sequence: state for sequence, state in self._states.items() if sequence.pages}
        rows = [self._logits(piece) for piece in pieces if piece.num_logits]
        return lambda: torch.cat(rows) if rows else None

    def _logits(self, piece: ScheduledChunk) -> Tensor:
        done, state = self._states.pop(piece.sequence, (0, {}))
        done, state = (done, state) if done == piece.start == piece.stop - 1 and state else (0, {})
        ids = torch.tensor([piece.sequence.tokens[done : piece.stop]], device=self._device)
        # A model would count positions by its first layer's keys, and a linear one keeps none.
        positions = torch.arange(done, piece.stop, device=self._device)[None]
        given = {"logits_to_keep": piece.num_logits, "position_ids": positions}
        given = {name: value for name, value in given.items() if name in self._takes}
        try:
            output = self._model(input_ids=ids, use_cache=True, **state, **given)
        except (RuntimeError, IndexError, ValueError) as error:
            # Such as memory or positions running out. The other requests are none the worse.
            self._say(f"The model failed on a request of {piece.stop:,} tokens: {describe_failure(error)}.")
            vocabulary = self._model.config.get_text_config().vocab_size
            return torch.full((piece.num_logits, vocabulary), torch.nan, device=self._device)
        self._states[piece.sequence] = piece.stop, {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return output.logits[0, -piece.num_logits :].float()

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        raise NotImplementedError

    def set_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            self._model.get_parameter(name).copy_(whole)

    def check(self) -> None:
        pass

    def cache_of(self, sequence: Sequence) -> bytes:
        return b""  # The other replica computes the prompt again.
