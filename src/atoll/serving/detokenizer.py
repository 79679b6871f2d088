"""Turns a completion's tokens into text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from atoll.core.errors import UserError
from atoll.serving.messages import FinishReason, RequestUpdate, TokenLogprobs

_CONTEXT_LENGTHS = (4, 5, 6, 7, 64)
"""How many of a prompt's last tokens to try as context. One of the first four begins with a whole character."""
_MAX_PENDING_TOKENS = 64
_MAX_SPECIAL_STOPS = 64
_BROKEN = "\ufffd"
_FIRST_SURROGATE = 0xD800


class TextDelta(Struct, array_like=True):
    """A stretch of a completion, as text and as tokens."""

    text: str = ""
    tokens: list[int] = []
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    finish: FinishReason | None = None
    error: str = ""
    is_bad_request: bool = False

    def add(self, more: "TextDelta") -> None:
        self.text += more.text
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.prompt_logprobs += more.prompt_logprobs
        self.finish = more.finish
        self.error = more.error
        self.is_bad_request = more.is_bad_request


def partial_match_length(text: str, markers: Sequence[str]) -> int:
    """How much of the end of `text` may be the beginning of a marker."""
    longest = 0
    for marker in markers:
        start = max(len(text) - len(marker) + 1, 0)
        start = text.find(marker[0], start)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class Detokenizer:
    """Incremental decoding. The parts that it returns add up to `decode` of all the tokens."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int], byte_ids: Collection[int]) -> None:
        self._decode = decode
        self._byte_ids = byte_ids
        self._context = _context_of(decode, before)
        """Tokens whose text is out. SentencePiece drops the space that begins a text, so new ones follow these."""
        self._context_chars = len(decode(self._context))
        self._new: list[int] = []
        self._text = ""
        """The text of the new tokens."""
        self._num_returned = 0
        self._is_in_bytes = False

    @property
    def is_settled(self) -> bool:
        return not self._new

    @property
    def unsettled(self) -> str:
        """The whole characters that `flush` would return."""
        return self._text[self._num_returned :].rstrip(_BROKEN)

    def add(self, token: int) -> str:
        """The text that no later token can change."""
        self._new.append(token)
        text = self._decode(self._context + self._new)[self._context_chars :]
        self._is_in_bytes = token in self._byte_ids or (self._is_in_bytes and text == self._text)
        self._text = text
        # Bytes that never make a character would otherwise be decoded again for every later token.
        is_overdue = len(self._new) >= _MAX_PENDING_TOKENS
        if self._is_in_bytes:
            # One bad byte turns a whole run of SentencePiece's byte tokens into replacement characters.
            is_garbage = len(self._new) >= _MAX_PENDING_TOKENS + 4
            return self.flush() if is_garbage or (is_overdue and not text.endswith(_BROKEN)) else ""
        if text.endswith(_BROKEN) and not (is_overdue and text.endswith(_BROKEN * 4)):
            # The next token may complete the last character. What precedes it is settled.
            settled = self.unsettled
            self._num_returned += len(settled)
            return settled
        return self.flush()

    def flush(self) -> str:
        rest = self._text[self._num_returned :]
        if self._text:
            self._context = self._new
            self._context_chars = len(self._decode(self._context))
        else:
            self._context += [token for token in self._new if token not in self._context]
        self._new = []
        self._text = ""
        self._num_returned = 0
        self._is_in_bytes = False
        return rest


def _context_of(decode: Callable[[list[int]], str], prompt: Sequence[int]) -> list[int]:
    for length in _CONTEXT_LENGTHS:
        context = list(prompt[-length:])
        text = decode(context)
        if (text or length >= len(prompt)) and not text.endswith(_BROKEN):
            return context
    # The prompt's text ends in a broken character, or long before its last token.
    return next(([token] for token in reversed(context) if decode([token]).strip(_BROKEN)), [])


class TextStream:
    """One completion's text, up to its first stop string."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        before: Sequence[int],
        stops: Sequence[str],
        stop_ids: Collection[int],
        *,
        byte_ids: Collection[int] = (),
        skipped: Mapping[int, str] = {},
        includes_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`before` is a prompt that the text goes on from, and `byte_ids` are SentencePiece's byte fallback tokens.

        `skipped` has the special tokens that `stops` spell and `decode` leaves out. No stop string counts that ends
        within the first `min_tokens`.
        """
        self._detokenizer = Detokenizer(decode, before, byte_ids)
        # While stop strings are sought, a skipped token is a lone surrogate, which no decoded text holds.
        self._placeholders = {token: chr(_FIRST_SURROGATE + index) for index, token in enumerate(skipped)}
        self._no_placeholders = dict.fromkeys(map(ord, self._placeholders.values()))
        self._stops = list(dict.fromkeys([*stops, *(self._with_placeholders(stop, skipped) for stop in stops)]))
        self._unwritten_ids = () if includes_stop else stop_ids
        self._includes_stop = includes_stop
        self._num_exempt_tokens = min_tokens
        self._num_exempt_chars = 0
        """Counted from the start of the held text."""
        self._held = TextDelta()

    def take(self, update: RequestUpdate) -> TextDelta:
        """What may be shown now. Tokens and their log-probabilities wait until all their text is out."""
        held = self._held
        if update.finish == "error":
            return TextDelta(finish="error", error=update.error, is_bad_request=update.is_bad_request)
        held.prompt_logprobs += update.prompt_logprobs
        for index, token in enumerate(update.tokens):
            held.tokens.append(token)
            held.logprobs += update.logprobs[index : index + 1]
            if token in self._placeholders:
                held.text += self._detokenizer.flush() + self._placeholders[token]
            elif token not in self._unwritten_ids:
                held.text += self._detokenizer.add(token)
            if self._stops and self._cut_at_stop():
                break
        if update.finish and not held.finish:
            held.text += self._detokenizer.flush()
            held.finish = update.finish
        return self._release()

    def _release(self) -> TextDelta:
        held = self._held
        num_kept = 0 if held.finish else partial_match_length(held.text, self._stops)
        if held.finish or (not num_kept and self._detokenizer.is_settled):
            shown = held
            self._held = TextDelta()
        else:
            end = len(held.text) - num_kept
            shown = TextDelta(held.text[:end], prompt_logprobs=held.prompt_logprobs)
            held.text = held.text[end:]
            held.prompt_logprobs = []
        self._num_exempt_chars -= len(shown.text)
        if self._placeholders:
            shown.text = shown.text.translate(self._no_placeholders)
        return shown

    def _cut_at_stop(self) -> bool:
        text = self._held.text + self._detokenizer.unsettled
        if self._num_exempt_tokens:
            self._num_exempt_tokens -= 1
            self._num_exempt_chars = len(text)
            return False
        matches = [(text.find(stop, max(self._num_exempt_chars - len(stop) + 1, 0)), len(stop)) for stop in self._stops]
        found = [(start, length) for start, length in matches if start >= 0]
        if not found:
            return False
        start, length = min(found)
        self._held.text = text[: start + length if self._includes_stop else start]
        self._held.finish = "stop"
        return True

    def _with_placeholders(self, stop: str, skipped: Mapping[int, str]) -> str:
        for token in sorted(skipped, key=lambda token: -len(skipped[token])):
            stop = stop.replace(skipped[token], self._placeholders[token])
        return stop


class TextStreamFactory:
    """Makes the `TextStream`s for one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._special = {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        pieces = [f"<0x{byte:02X}>" for byte in range(256)]
        self._byte_ids = frozenset(tokenizer.convert_tokens_to_ids(pieces)) - {None, tokenizer.unk_token_id}
        self._spelled_in = lru_cache(16)(self._find_special)

    def __call__(
        self,
        decode: Callable[[list[int]], str],
        before: Sequence[int],
        stops: Sequence[str],
        stop_ids: Collection[int],
        includes_stop: bool = False,
        min_tokens: int = 0,
    ) -> TextStream:
        skipped = {token: self._special[token] for token in self._spelled_in("\0".join(stops)) if not decode([token])}
        return TextStream(
            decode,
            before,
            stops,
            stop_ids,
            byte_ids=self._byte_ids,
            skipped=skipped,
            includes_stop=includes_stop,
            min_tokens=min_tokens,
        )

    def _find_special(self, text: str) -> list[int]:
        found = [token for token, content in self._special.items() if content in text]
        if len(found) > _MAX_SPECIAL_STOPS:
            raise UserError(f"The stop strings spell more than {_MAX_SPECIAL_STOPS} special tokens. Give fewer.")
        return found
