"""Faults on cue, for a `Server` to `prepare`."""

from served import TOKENIZER

from atoll.serving import output_processor
from atoll.serving.api import buffers
from atoll.serving.detokenizer import TextStream
from atoll.serving.runner.base import PagedRunner

_CUE = TOKENIZER.encode("!")


def fail_forward(patch=setattr):
    """Every pass that holds a prompt which ends in "!" raises, before it has written anything."""
    start = PagedRunner.start

    def failing(self, pieces):
        if any(piece.sequence.request.prompt[-1:] == _CUE for piece in pieces):
            raise RuntimeError("planted")
        return start(self, pieces)

    patch(PagedRunner, "start", failing)


def fail_sampling():
    sample = output_processor.sample

    def failing(logits, draws):
        if any(draw.sequence.request.prompt[-1:] == _CUE for draw in draws):
            raise TypeError("planted")
        return sample(logits, draws)

    output_processor.sample = failing


def fail_decoding():
    """For requests that have a stop string."""
    take = TextStream.take

    def failing(self, update):
        if self._stops and update.tokens:
            raise ValueError("planted")
        return take(self, update)

    TextStream.take = failing


def small_output_budget():
    buffers._LIMIT_BYTES = 300_000
