"""Turns documents and rendered chats into rows, tokenising many at once."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from atoll.chat.escaping import ESCAPE, literal_tokenizer
from atoll.chat.loss_mask import Span
from atoll.chat.template import leading_ids
from atoll.core.errors import UserError
from atoll.data.corpus import Row

PIECE_CHARS = 1 << 14
_CONTEXT_CHARS = 32
_BATCH_CHARS = 1 << 17
_BATCH_TEXTS = 1024
# Where tokenizers do not merge, best first: before the space between two words; after a line; after punctuation.
_LAST_SEAMS = [re.compile(f"(?s).+{seam}") for seam in (r"\w(?= \w)", r"\S\n(?=\w)", r"\w(?=[^\w\s'])")]


def tokenizer_definition(tokenizer: Any) -> str:
    """Everything that decides a text's tokens, as JSON, without the settings that earlier calls leave behind."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError("The model's tokenizer cannot say where its tokens lie. Use a model with a tokenizer.json.")
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    # The post-processor adds special tokens, which is done here instead, and trims blanks from offsets.
    return json.dumps({**definition, "truncation": None, "padding": None, "post_processor": None})


class Encoder:
    """Hands rows to `emit` in the order of the input. Some wait until `flush`."""

    def __init__(self, tokenizer: Any, definition: str, seq_len: int, drop: bool, emit: Callable[[Row], None]) -> None:
        self.rows_cut = self.rows_dropped = self.rows_unscored = 0
        self._backend = Tokenizer.from_str(definition)
        self._definition = definition
        self._bos = leading_ids(tokenizer)
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._seq_len = seq_len
        self._drop = drop
        self._emit = emit
        self._waiting: list[tuple[str, bool, Callable[[Encoding], None]]] = []
        self._waiting_chars = 0
        self._window: list[int] = []

    def add_chat(self, text: str, answers: list[Span]) -> None:
        if not answers:
            self.rows_unscored += 1
            return
        # Of a huge chat, only as much is tokenised as is sure to overfill a row.
        chars = PIECE_CHARS + 8 * self._seq_len
        while chars < len(text) and len(self._backend.encode(text[:chars])) < 2 * self._seq_len:
            chars *= 4
        self._queue(text[:chars], partial(self._chat_row, answers), is_escaped=ESCAPE in text)

    def add_document(self, blocks: Iterable[str], ends_in_eos: bool) -> None:
        """A long document is tokenised in pieces, each behind a little of the text before it."""
        context = rest = ""
        for block in blocks:
            rest = rest + block
            start = 0
            while len(rest) - start > PIECE_CHARS:
                piece = _up_to_seam(rest[start : start + PIECE_CHARS])
                self._queue(context + piece, partial(self._piece, context, piece, None))
                context = piece[-_CONTEXT_CHARS:]
                start = start + len(piece)
            rest = rest[start:]
        if context or rest.strip():
            self._queue(context + rest, partial(self._piece, context, rest, self._eos if ends_in_eos else []))
        else:
            self.rows_unscored += 1

    def flush(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._waiting_chars = 0
        encodings = self._backend.encode_batch([text for text, _, _ in waiting], add_special_tokens=False)
        for (text, is_escaped, use), encoding in zip(waiting, encodings, strict=True):
            use(self._literal_backend.encode(text, add_special_tokens=False) if is_escaped else encoding)

    @cached_property
    def _literal_backend(self) -> Tokenizer:
        return literal_tokenizer(self._definition)

    def _queue(self, text: str, use: Callable[[Encoding], None], is_escaped: bool = False) -> None:
        self._waiting.append((text, is_escaped, use))
        self._waiting_chars += len(text)
        if self._waiting_chars >= _BATCH_CHARS or len(self._waiting) >= _BATCH_TEXTS:
            self.flush()

    def _chat_row(self, answers: list[Span], encoding: Encoding) -> None:
        overlong = len(encoding) > self._seq_len
        if overlong and self._drop:
            self.rows_dropped += 1
            return
        self.rows_cut += overlong
        ids = np.array(encoding.ids[: self._seq_len], np.int64)
        offsets = encoding.offsets
        scored = np.zeros(len(ids), bool)
        for start, end in answers:
            # Every token that overlaps an answer, so also one that begins in the prompt.
            first = bisect_right(offsets, start, key=itemgetter(1))
            scored[first : bisect_left(offsets, end, key=itemgetter(0))] = True
        self._row(ids, scored)

    def _piece(self, context: str, piece: str, ending: list[int] | None, encoding: Encoding) -> None:
        """`ending` is None unless the piece is its document's last."""
        ids = encoding.ids
        if context:
            # The context takes whatever a tokenizer does at the start of a text, such as adding a space.
            known = self._backend.encode(context).ids
            ids = ids[len(known) :] if ids[: len(known)] == known else self._backend.encode(piece).ids
        elif ids[:1] != self._bos:
            ids = self._bos + ids
        if ending and ids[-1:] != ending:
            ids += ending
        tokens = self._window + ids
        end = len(tokens) if ending is not None else len(tokens) - len(tokens) % self._seq_len
        for start in range(0, end, self._seq_len):
            window = np.array(tokens[start : start + self._seq_len], np.int64)
            self._row(window, np.ones(len(window), bool))
        self._window = tokens[end:]

    def _row(self, ids: np.ndarray, scored: np.ndarray) -> None:
        scored[:1] = False
        if scored.any():
            self._emit(Row(ids, scored))
        else:
            self.rows_unscored += 1


def _up_to_seam(text: str) -> str:
    for seam in _LAST_SEAMS:
        if found := seam.match(text, len(text) // 2):
            return text[: found.end()]
    return text
