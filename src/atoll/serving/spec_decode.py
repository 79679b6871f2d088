"""Speculative decoding. A draft token is accepted only if the model samples that very token, so no output changes."""

from array import array
from typing import NamedTuple, Protocol

from atoll.serving.runner.base import Runner
from atoll.serving.sampling.request import SampleRequest
from atoll.serving.sampling.sampler import sample
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_MAX_NGRAM = 4
_MIN_NGRAM = 2


class Proposer(Protocol):
    def propose(self, chunks: list[ScheduledChunk]) -> None:
        """Gives each chunk up to `num_draft_slots` draft tokens."""

    def extend(self, sequence: Sequence, drafts: list[int], count: int) -> list[int]:
        """Up to `count` draft tokens to follow `drafts`, which it has proposed for the sequence as it is now."""
        ...


class PromptLookup:
    """Proposes the tokens that followed the sequence's last n-gram when it last appeared."""

    def propose(self, chunks: list[ScheduledChunk]) -> None:
        for chunk in chunks:
            if chunk.num_draft_slots:
                chunk.draft_tokens = ngram_continuation(chunk.sequence.tokens, chunk.num_draft_slots)

    def extend(self, sequence: Sequence, drafts: list[int], count: int) -> list[int]:
        return ngram_continuation(sequence.tokens + drafts, count)


def ngram_continuation(tokens: list[int], count: int) -> list[int]:
    """The `count` tokens after the latest earlier occurrence of the longest n-gram that ends `tokens`, if any."""
    packed = array("i", tokens)
    haystack = packed.tobytes()
    token_size = packed.itemsize
    for length in range(_MAX_NGRAM, _MIN_NGRAM - 1, -1):
        ngram = haystack[-length * token_size :]
        offset = haystack.rfind(ngram, 0, len(haystack) - token_size)
        while offset >= 0 and offset % token_size:  # That match begins inside a token.
            offset = haystack.rfind(ngram, 0, offset + len(ngram) - 1)
        if offset >= 0:
            start = offset // token_size + length
            continuation = tokens[start : start + count]
            # If it lies so close that it runs into the end, the text is taken to repeat.
            return (continuation * count)[:count]
    return []


class _DraftInput(NamedTuple):
    """What the draft model reads next for one of the target model's chunks."""

    target: ScheduledChunk
    start: int
    tokens: list[int]


class DraftModel:
    """Proposes tokens with a small model. Its KV cache uses the target model's block tables, so it sees every chunk."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """Both models know the tokens below `vocab_size`."""
        self._runner = runner
        self._vocab_size = vocab_size

    def propose(self, chunks: list[ScheduledChunk]) -> None:
        inputs = []
        for chunk in chunks:
            # It has never read its own last draft token, which may have been accepted. So it starts one token early.
            start = max(chunk.start - 1, 0) if chunk.sequence.num_output else chunk.start
            inputs.append(_DraftInput(chunk, start, chunk.sequence.tokens[start : chunk.stop]))
        while inputs:
            inputs = self._step(inputs)

    def extend(self, sequence: Sequence, drafts: list[int], count: int) -> list[int]:
        last = len(sequence.tokens) - 1
        target = ScheduledChunk(sequence, last, sequence.tokens[last:], 1, len(drafts) + count, list(drafts))
        inputs = [_DraftInput(target, last + len(drafts), drafts[-1:])]
        while inputs:
            inputs = self._step(inputs)
        return target.draft_tokens[len(drafts) :]

    def _step(self, inputs: list[_DraftInput]) -> list[_DraftInput]:
        """Adds one draft token to each chunk that has a slot for it, and returns the next step's inputs."""
        logits = self._runner.start([self._own_chunk(each) for each in inputs])()
        if logits is None:
            return []
        drafting = [each.target for each in inputs if each.target.num_draft_slots]
        requests = [SampleRequest(chunk.sequence, chunk.draft_tokens) for chunk in drafting]
        tokens = sample(logits[:, : self._vocab_size], requests)
        next_inputs = []
        for chunk, token in zip(drafting, tokens, strict=True):
            chunk.draft_tokens.append(token or 0)
            if len(chunk.draft_tokens) < chunk.num_draft_slots:
                next_inputs.append(
                    _DraftInput(chunk, chunk.stop + len(chunk.draft_tokens) - 1, chunk.draft_tokens[-1:])
                )
        return next_inputs

    def _own_chunk(self, given: _DraftInput) -> ScheduledChunk:
        known_tokens = [token if token < self._vocab_size else 0 for token in given.tokens]
        num_logits = 1 if given.target.num_draft_slots else 0
        return ScheduledChunk(given.target.sequence, given.start, known_tokens, num_logits)
