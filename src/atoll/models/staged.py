"""A model's own forward pass, cut at its blocks, so that a rank can run any part of it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atoll.kernels.base import Backend
from atoll.models.loss_model import predicting_rows, run_packed
from atoll.models.packing import Packing, current_packing, packed
from atoll.models.transforms import blocks


class BlockCall(NamedTuple):
    """What the model hands a block beside its hidden state, such as the mask and the positions."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    packing: Packing


@dataclass(frozen=True)
class ModelTraits:
    """Properties of a model that only a trial run shows."""

    packed: bool
    """Whether several samples may share a forward pass."""
    random: bool
    """Whether training has dropout, or draws other random numbers."""
    returns: int
    """The length of the tuple that a block returns, or 0 for a tensor."""
    widths: tuple[int, ...]
    """The width of each block's output."""


class _ReachedLastBlock(Exception):
    """Ends the model's forward pass once all its block calls are recorded."""


class StagedModel:
    """Runs a model in three parts: `enter`, each `block`, and `leave`.

    The embedding and the blocks are replaced with stubs that record their arguments. So whatever the model does before
    its first block and after its last, such as scaling, is still done by its own code.
    """

    def __init__(self, model: Any, backend: Backend, traits: ModelTraits, gives_mask: bool = False) -> None:
        """With `gives_mask`, the model gets an attention mask of ones, which atoll's attention does not read.

        Given no mask, transformers searches the positions for packed sequences. On a GPU that is a host sync.
        """
        self._gives_mask = gives_mask
        self.model = model
        self.backend = backend
        self.traits = traits
        self.blocks = blocks(model)
        self.embedding = model.get_input_embeddings()
        self.embedding_width: int = self.embedding.weight.shape[1]
        self.look_up = self.embedding.forward
        self._block_forwards = [block.forward for block in self.blocks]
        self._embedded = torch.empty(0)
        self._first_input = torch.empty(0)
        self._last_output: Tensor | None = None
        self._calls: list[BlockCall] = []
        self.embedding.forward = lambda _: self._embedded
        for index, block in enumerate(self.blocks):
            block.forward = partial(self._block_stub, index)

    def enter(self, packing: Packing, embedded: Tensor | None = None) -> tuple[Tensor, list[BlockCall]]:
        """The first block's input, which means nothing without `embedded`, and each block's call."""
        try:
            self._run(packing, embedded, None)
        except _ReachedLastBlock:
            first = self._first_input
            self._first_input = torch.empty(0)
            return first.float(), self._calls
        raise NotImplementedError("its forward does not reach its last block")

    def block(self, index: int, hidden: Tensor, call: BlockCall) -> Tensor:
        with packed(call.packing), self.backend.autocast():
            output = self._block_forwards[index](hidden, *call.arguments, **call.options)
        return output[0] if self.traits.returns else output

    def leave(self, packing: Packing, hidden: Tensor) -> Tensor:
        """From the last block's output to the head's input, at the positions that predict something."""
        return predicting_rows(self._run(packing, None, hidden)[0][0], packing, self.backend)

    def _run(self, packing: Packing, embedded: Tensor | None, last: Tensor | None) -> Any:
        shape = 1, len(packing.ids), self.embedding_width
        # A copy, since some models scale it in place.
        self._embedded = torch.zeros(shape, device=self.backend.device) if embedded is None else embedded.clone()
        self._last_output = last
        self._calls = []
        options = {"attention_mask": torch.ones_like(packing.ids[None], dtype=torch.bool)} if self._gives_mask else {}
        try:
            return run_packed(self.model.base_model, packing, self.backend, self.traits.packed, **options)
        finally:
            self._embedded = torch.empty(0)
            self._last_output = None

    def _block_stub(self, index: int, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        self._calls.append(BlockCall(arguments, options, current_packing()))
        if index == len(self.blocks) - 1:
            if self._last_output is None:
                self._first_input = hidden_states
                raise _ReachedLastBlock
            hidden_states = self._last_output
        if not self.traits.returns:
            return hidden_states
        padding = [None] * (self.traits.returns - 1)
        return hidden_states, *padding
