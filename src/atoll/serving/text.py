"""An answer's tokens as text, as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from atoll.serving.messages import Finish, Score, Update

_CONTEXT_TOKENS = 4
_BROKEN = "\ufffd"


@dataclass
class Delta:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    finish: Finish | None = None
    error: str = ""

    def add(self, more: "Delta") -> None:
        self.text, self.finish, self.error = self.text + more.text, more.finish, more.error
        self.tokens += more.tokens
        self.scores += more.scores
        self.prompt_scores += more.prompt_scores


def held_back(text: str, markers: Sequence[str]) -> int:
    """How much of the end of `text` may be the beginning of a marker."""
    longest = 0
    for marker in markers:
        start = max(len(text) - len(marker) + 1, 0)
        while (start := text.find(marker[0], start)) >= 0 and not marker.startswith(text[start:]):
            start += 1
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest


class Writer:
    def __init__(
        self, decode: Callable[[list[int]], str], before: Sequence[int], stops: Sequence[str], stop_ids: Collection[int]
    ) -> None:
        """`before` is a prompt that the text goes on from. Some tokenizers drop the space that begins a text."""
        self._decode, self._stops, self._stop_ids = decode, stops, stop_ids
        self._context, self._new = list(before[-_CONTEXT_TOKENS:]), list[int]()
        self._context = [] if decode(self._context).endswith(_BROKEN) else self._context
        self._held, self._num_taken = Delta(), 0

    def take(self, update: Update) -> Delta:
        """What may be shown now. Tokens and their scores wait until all their text is out."""
        held = self._held
        held.prompt_scores += update.prompt_scores
        for index, token in enumerate(update.tokens):
            held.tokens.append(token)
            held.scores += update.scores[index : index + 1]
            self._new += [] if token in self._stop_ids else [token]
            if self._finds_stop(self._fresh_text(is_last=False)):
                break
        if update.finish and not held.finish and not self._finds_stop(self._fresh_text(is_last=True)):
            held.finish, held.error = update.finish, update.error
        kept = 0 if held.finish else held_back(held.text, self._stops)
        if held.finish or not (kept or self._new):
            self._held = Delta()
            return held
        shown, held.text = held.text[: len(held.text) - kept], held.text[len(held.text) - kept :]
        prompt_scores, held.prompt_scores = held.prompt_scores, []
        return Delta(shown, prompt_scores=prompt_scores)

    def _fresh_text(self, is_last: bool) -> str:
        text = self._decode(self._context + self._new)[len(self._decode(self._context)) :]
        if text.endswith(_BROKEN) and not is_last:
            # The next token may complete the last character. What precedes it is settled.
            settled = len(text.rstrip(_BROKEN))
            fresh, self._num_taken = text[self._num_taken : settled], max(settled, self._num_taken)
            return fresh
        fresh, self._num_taken = text[self._num_taken :], 0
        self._context, self._new = self._new if text else (self._context + self._new)[:_CONTEXT_TOKENS], []
        return fresh

    def _finds_stop(self, fresh: str) -> bool:
        self._held.text = text = self._held.text + fresh
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self._held.text, self._held.finish = text[: min(places)], "stop"
        return bool(places)
