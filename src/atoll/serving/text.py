"""An answer's tokens as text, as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from atoll.serving.messages import Finish, Score, Update

_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 64
_BROKEN = "\ufffd"


class Delta(Struct, array_like=True):
    text: str = ""
    tokens: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []
    finish: Finish | None = None
    error: str = ""
    is_bad_request: bool = False

    def add(self, more: "Delta") -> None:
        self.text += more.text
        self.tokens += more.tokens
        self.scores += more.scores
        self.prompt_scores += more.prompt_scores
        self.finish = more.finish
        self.error = more.error
        self.is_bad_request = more.is_bad_request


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
        if update.finish == "error":
            return Delta(finish="error", error=update.error, is_bad_request=update.is_bad_request)
        held.prompt_scores += update.prompt_scores
        for index, token in enumerate(update.tokens):
            held.tokens.append(token)
            held.scores += update.scores[index : index + 1]
            self._new += [] if token in self._stop_ids else [token]
            if self._finds_stop(self._fresh_text(is_last=False)):
                break
        if update.finish and not held.finish and not self._finds_stop(self._fresh_text(is_last=True)):
            held.finish = update.finish
        kept = 0 if held.finish else held_back(held.text, self._stops)
        if held.finish or not (kept or self._new):
            self._held = Delta()
            return held
        shown, held.text = held.text[: len(held.text) - kept], held.text[len(held.text) - kept :]
        prompt_scores, held.prompt_scores = held.prompt_scores, []
        return Delta(shown, prompt_scores=prompt_scores)

    def _fresh_text(self, is_last: bool) -> str:
        text = self._decode(self._context + self._new)[len(self._decode(self._context)) :]
        # Bytes that never make a character would otherwise be decoded again for every later token.
        is_garbage = len(self._new) >= _MAX_PENDING_TOKENS and text.endswith(_BROKEN * 4)
        if text.endswith(_BROKEN) and not (is_last or is_garbage):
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
