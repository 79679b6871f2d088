"""Speculation. A guess is kept only if the model draws that very token, so answers are the same as without it."""

from array import array
from typing import Protocol

from atoll.serving.runner.base import Runner
from atoll.serving.sampling.sampler import SampleRequest, sample
from atoll.serving.scheduler.sequence import ScheduledChunk

_LONGEST = 4
_SHORTEST = 2


class Proposer(Protocol):
    def guess(self, pieces: list[ScheduledChunk]) -> None:
        """Give each piece as many guesses as it has room for, or fewer."""


class PromptLookup:
    """What followed the last few tokens when they last appeared."""

    def guess(self, pieces: list[ScheduledChunk]) -> None:
        for piece in pieces:
            if piece.room:
                piece.guesses = what_followed(piece.sequence.tokens, piece.room)


def what_followed(tokens: list[int], count: int) -> list[int]:
    words = array("i", tokens)
    text = words.tobytes()
    size = words.itemsize
    for length in range(_LONGEST, _SHORTEST - 1, -1):
        ending = text[-length * size :]
        end = len(text) - size
        while (found := text.rfind(ending, 0, end)) >= 0 and found % size:
            end = found + len(ending) - 1
        if found >= 0:
            # If it lies so close that it runs into the end, the text is taken to repeat.
            return (tokens[found // size + length :][:count] * count)[:count]
    return []


class DraftModel:
    """A small model. Its cache has the same pages as the large one's, so it sees every piece."""

    def __init__(self, runner: Runner, vocabulary: int) -> None:
        """Both models know the tokens below `vocabulary`."""
        self._runner = runner
        self._vocabulary = vocabulary

    def guess(self, pieces: list[ScheduledChunk]) -> None:
        # It has never seen its own last guess, which may have been kept. So it starts one token early.
        starts = [max(piece.start - bool(piece.sequence.num_output), 0) for piece in pieces]
        steps = [(p, start, p.sequence.tokens[start : p.stop]) for p, start in zip(pieces, starts, strict=True)]
        while steps:
            own = [
                ScheduledChunk(p.sequence, start, self._known(tokens), int(p.room > 0)) for p, start, tokens in steps
            ]
            if (logits := self._runner.start(own)()) is None:
                return
            guessing = [piece for piece, _, _ in steps if piece.room]
            steps = []
            tokens = sample(logits[:, : self._vocabulary], [SampleRequest(p.sequence, p.guesses) for p in guessing])
            for piece, token in zip(guessing, tokens, strict=True):
                piece.guesses.append(token or 0)
                if len(piece.guesses) < piece.room:
                    steps.append((piece, piece.stop + len(piece.guesses) - 1, piece.guesses[-1:]))

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocabulary else 0 for token in tokens]
