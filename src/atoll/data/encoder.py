"""Turns documents and rendered chats into samples: token ids with a loss mask."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from atoll.chat.escaping import ESCAPE, literal_tokenizer
from atoll.chat.loss_mask import Span
from atoll.chat.template import leading_ids
from atoll.core.errors import UserError
from atoll.data.corpus import Sample

PIECE_CHARS = 1 << 14
_CONTEXT_CHARS = 32
_BATCH_CHARS = 1 << 17
_BATCH_TEXTS = 1024
# Where tokenizers do not merge, best first: before the space between two words; after a line; after punctuation.
_UP_TO_LAST_BOUNDARY = [
    re.compile(f"(?s).+{boundary}") for boundary in (r"\w(?= \w)", r"\S\n(?=\w)", r"\w(?=[^\w\s'])")
]


def tokenizer_definition(tokenizer: Any) -> str:
    """Everything that decides a text's tokens, as JSON, without the settings that earlier calls leave behind."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError("The model's tokenizer cannot say where its tokens lie. Use a model with a tokenizer.json.")
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    # The post-processor adds special tokens, which is done here instead, and trims blanks from offsets.
    return json.dumps({**definition, "truncation": None, "padding": None, "post_processor": None})


class RenderedText(NamedTuple):
    text: str
    answers: list[Span]
    """The spans of the text that are trained on."""
    is_plain: bool = False
    """Whether no chat template wrote it, so that it may lack the BOS token."""


class _PendingText(NamedTuple):
    text: str
    is_escaped: bool
    on_encoded: Callable[[Encoding], None]


class SampleEncoder:
    """Tokenizes texts in batches, and hands the rows to `emit` in input order. The last ones wait for `flush`.

    `emit` is called as `CorpusWriter.add` is.
    """

    def __init__(
        self, tokenizer: Any, definition: str, seq_len: int, drop_overlong: bool, emit: Callable[..., None]
    ) -> None:
        self.num_cut = 0
        self.num_dropped = 0
        self.num_without_loss = 0
        self.num_equal_pairs = 0
        self._backend = Tokenizer.from_str(definition)
        self._definition = definition
        self._bos = leading_ids(tokenizer)
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._seq_len = seq_len
        self._drop_overlong = drop_overlong
        self._emit = emit
        self._pending: list[_PendingText] = []
        self._pending_chars = 0
        self._partial_window: list[int] = []
        """The current document's tokens that do not fill a sample yet."""

    @property
    def has_overlong(self) -> bool:
        return self.num_cut > 0 or self.num_dropped > 0

    def add_chat(self, text: str, answers: list[Span]) -> None:
        self.add_row([RenderedText(text, answers)])

    def add_row(self, texts: Sequence[RenderedText], label: bool | None = None) -> None:
        """One text, or the two of a preference pair. The row is left out unless each keeps a loss token."""
        if not all(rendered.answers for rendered in texts):
            self.num_without_loss += 1
            return
        encodings: list[Encoding] = []

        def on_encoded(encoding: Encoding) -> None:
            encodings.append(encoding)
            if len(encodings) == len(texts):
                self._emit_row(texts, encodings, label)

        for rendered in texts:
            self._queue(self._enough_of(rendered.text), on_encoded, is_escaped=ESCAPE in rendered.text)

    def add_document(self, blocks: Iterable[str], ends_in_eos: bool) -> None:
        """A long document is tokenized in pieces, each behind a little of the text before it."""
        context = ""
        rest = ""
        for block in blocks:
            rest += block
            start = 0
            while len(rest) - start > PIECE_CHARS:
                piece = _up_to_boundary(rest[start : start + PIECE_CHARS])
                self._queue(context + piece, partial(self._emit_windows, context, piece, None))
                context = piece[-_CONTEXT_CHARS:]
                start += len(piece)
            rest = rest[start:]
        if context or rest.strip():
            ending = self._eos if ends_in_eos else []
            self._queue(context + rest, partial(self._emit_windows, context, rest, ending))
        else:
            self.num_without_loss += 1

    def flush(self) -> None:
        batch = self._pending
        self._pending = []
        self._pending_chars = 0
        encodings = self._backend.encode_batch([pending.text for pending in batch], add_special_tokens=False)
        for pending, encoding in zip(batch, encodings, strict=True):
            if pending.is_escaped:
                encoding = self._literal_backend.encode(pending.text, add_special_tokens=False)
            pending.on_encoded(encoding)

    @cached_property
    def _literal_backend(self) -> Tokenizer:
        return literal_tokenizer(self._definition)

    def _enough_of(self, text: str) -> str:
        """Of a huge chat, only as much is tokenized as is sure to exceed the sequence length."""
        num_chars = PIECE_CHARS + 8 * self._seq_len
        while num_chars < len(text) and len(self._backend.encode(text[:num_chars])) < 2 * self._seq_len:
            num_chars *= 4
        return text[:num_chars]

    def _queue(self, text: str, on_encoded: Callable[[Encoding], None], is_escaped: bool = False) -> None:
        self._pending.append(_PendingText(text, is_escaped, on_encoded))
        self._pending_chars += len(text)
        if self._pending_chars >= _BATCH_CHARS or len(self._pending) >= _BATCH_TEXTS:
            self.flush()

    def _emit_row(self, texts: Sequence[RenderedText], encodings: Sequence[Encoding], label: bool | None) -> None:
        whole = [self._masked(rendered, encoding) for rendered, encoding in zip(texts, encodings, strict=True)]
        if any(len(sample.ids) > self._seq_len for sample in whole):
            if self._drop_overlong:
                self.num_dropped += 1
                return
            self.num_cut += 1
        samples = [Sample(ids[: self._seq_len], loss_mask[: self._seq_len]) for ids, loss_mask in whole]
        if not all(sample.loss_mask.any() for sample in samples):
            self.num_without_loss += 1
            return
        if len(samples) == 2:
            if texts[0].answers[0][0] == texts[1].answers[0][0]:
                _start_together(*samples)
            if np.array_equal(samples[0].ids, samples[1].ids):
                self.num_equal_pairs += 1
        self._emit(*samples, label=label)

    def _masked(self, rendered: RenderedText, encoding: Encoding) -> Sample:
        ids = np.array(encoding.ids, np.int64)
        offsets = encoding.offsets
        loss_mask = np.zeros(len(ids), bool)
        for start, end in rendered.answers:
            # Every token that overlaps an answer, so also one that begins in the prompt.
            first = bisect_right(offsets, start, key=itemgetter(1))
            stop = bisect_left(offsets, end, key=itemgetter(0))
            loss_mask[first:stop] = True
        if rendered.is_plain and self._bos and ids[:1].tolist() != self._bos:
            ids = np.insert(ids, 0, self._bos)
            loss_mask = np.insert(loss_mask, 0, False)
        loss_mask[:1] = False
        return Sample(ids, loss_mask)

    def _emit_windows(self, context: str, piece: str, ending: list[int] | None, encoding: Encoding) -> None:
        """Cut a piece of a document into samples. `ending` is None unless the piece is the document's last."""
        ids = encoding.ids
        if context:
            # The context takes whatever a tokenizer does at the start of a text, such as adding a space.
            context_ids = self._backend.encode(context).ids
            is_separable = ids[: len(context_ids)] == context_ids
            ids = ids[len(context_ids) :] if is_separable else self._backend.encode(piece).ids
        elif ids[:1] != self._bos:
            ids = self._bos + ids
        if ending and ids[-1:] != ending:
            ids += ending
        tokens = self._partial_window + ids
        end = len(tokens)
        if ending is None:
            end -= len(tokens) % self._seq_len
        for start in range(0, end, self._seq_len):
            window = np.array(tokens[start : start + self._seq_len], np.int64)
            self._emit_sample(window, np.ones(len(window), bool))
        self._partial_window = tokens[end:]

    def _emit_sample(self, ids: np.ndarray, loss_mask: np.ndarray) -> None:
        loss_mask[:1] = False
        if loss_mask.any():
            self._emit(Sample(ids, loss_mask))
        else:
            self.num_without_loss += 1


def _start_together(chosen: Sample, rejected: Sample) -> None:
    """Where one response's first token takes in the end of the prompt, the other's loss covers that text too."""
    starts = [int(sample.loss_mask.argmax()) for sample in (chosen, rejected)]
    earliest = min(starts)
    if np.array_equal(chosen.ids[:earliest], rejected.ids[:earliest]):
        chosen.loss_mask[earliest : starts[0]] = True
        rejected.loss_mask[earliest : starts[1]] = True


def _up_to_boundary(text: str) -> str:
    """The text up to the last point in its second half that no token spans, or all of it if there is none."""
    for pattern in _UP_TO_LAST_BOUNDARY:
        found = pattern.match(text, len(text) // 2)
        if found:
            return text[: found.end()]
    return text
