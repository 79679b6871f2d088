"""The text that a model is calibrated on."""

import hashlib
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atoll.calibration.streamed_model import BATCH_TOKENS
from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate, leading_ids
from atoll.chat.tokenizer import ensure_template
from atoll.config.options import column_names, listed
from atoll.config.sections import QuantizationOptions
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN, ReadOptions, prepare
from atoll.data.readers.builtin import builtin_text
from atoll.data.schemas import ColumnMapping
from atoll.data.sources import find_parts
from atoll.models.loading import source
from atoll.models.loading.chat_template import read_chat_template
from atoll.models.loading.context_length import context_length

NO_TEXT = "none"
"""The value of `--calibrate` that asks for plain rounding."""
MIN_TOKENS = 1024
_LONGEST_SAMPLE = 8192
_OVERSAMPLING = 4
"""Pieces are drawn from samples with so many times their tokens, so that they come from many."""
_PASSAGES = Path(__file__).with_name("model_written_passages.txt")
"""A language model wrote them, to cover many subjects, styles and languages. Their names and facts may be invented."""
_REQUEST = "Request: "
_TEMPLATE_DATE = date(2025, 1, 1)
"""For a chat template that prints the date, which must not change the result."""


class CorpusText(Sequence[Tensor]):
    """The token ids of a corpus's samples, or of some `rows` of it, read when they are asked for."""

    def __init__(self, corpus: Corpus, rows: Sequence[int] | np.ndarray | None = None) -> None:
        self._corpus = corpus
        self._rows = range(len(corpus)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return CorpusText(self._corpus, self._rows[index])
        return torch.from_numpy(self._corpus[int(self._rows[index])].ids)


def calibration_text(
    folder: Path, options: QuantizationOptions, num_tokens: int, default_text: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Sequences from `--calibrate`, or else from `default_text`. Built-in text makes up for too little."""
    config = source.load_config(folder, options.trust_remote_code)
    tokenizer = source.load_tokenizer(folder, options.trust_remote_code)
    if options.chat_template:
        tokenizer.chat_template = read_chat_template(options.chat_template, options.trust_remote_code)
    limit = context_length(config) or _LONGEST_SAMPLE
    reading = ReadOptions(min(limit, _LONGEST_SAMPLE), today=_TEMPLATE_DATE, allow_dropped_text=True)
    has_template = not ensure_template(tokenizer)
    own = _read(options, tokenizer, reading) if options.calibrate else default_text or []
    length = min(limit, BATCH_TOKENS)
    sequences = draw(own, num_tokens, length)
    wanted = max(num_tokens // 4, MIN_TOKENS) if sequences else num_tokens
    if _count(sequences) < wanted:
        sequences += draw(_passages(tokenizer, has_template), wanted - _count(sequences), length)
        if not options.calibrate_tokens:
            # Python's documentation is all of one kind, and too much of it makes other text worse.
            wanted = min(wanted, max(_count(sequences) * 3 // 2, MIN_TOKENS))
        if _count(sequences) + 1 < wanted:
            sequences += draw(CorpusText(prepare(BUILTIN, tokenizer, reading)), wanted - _count(sequences), length)
        random.Random(0).shuffle(sequences)
    vocabulary = config.get_text_config().vocab_size
    largest = max(int(ids.max()) for ids in sequences)
    if largest >= vocabulary:
        raise UserError(
            f"The calibration text has token {largest}, but the model has {vocabulary} embeddings. "
            "Use the model's own tokenizer, or --calibrate none."
        )
    return sequences


def draw(samples: Sequence[Tensor], num_tokens: int, length: int) -> list[Tensor]:
    """At most `num_tokens` tokens in shuffled pieces of at most `length`. They depend on nothing but the arguments.

    Each piece begins with its sample's first token, since models treat the token that opens a sequence apart.
    """
    generator = random.Random(0)
    pieces = []
    total = 0
    for index in generator.sample(range(len(samples)), min(len(samples), num_tokens)):
        ids = samples[index].cpu().long()
        pieces += [torch.cat([ids[:1], rest]) for rest in ids[1:].split(length - 1) if len(rest)]
        total += len(ids)
        if total >= _OVERSAMPLING * num_tokens:
            break
    generator.shuffle(pieces)
    drawn = []
    for piece in pieces:
        if num_tokens < 2:
            break
        drawn.append(piece[:num_tokens])
        num_tokens -= len(piece)
    return drawn


def content_ids(options: QuantizationOptions) -> list[str]:
    """What identifies the files of `--calibrate` and the way that they are read, without tokenizing them."""
    columns = _columns(options)
    try:
        parts = find_parts(listed(options.calibrate), ColumnMapping(columns).is_header, ReadNotes(), "train")
    except OSError as error:
        raise UserError(f"Cannot read --calibrate {error.filename}: {error.strerror or error}.") from None
    return [*(f"{part.content_id} {part.split_spec}" for part in parts), str(columns)]


def built_in_id() -> str:
    """A hash of the built-in text, which can make up for any other. Python's documentation differs by version."""
    return hashlib.sha256((_PASSAGES.read_text("utf-8") + builtin_text(BUILTIN)).encode()).hexdigest()


def _count(sequences: Sequence[Tensor]) -> int:
    return sum(map(len, sequences))


def _columns(options: QuantizationOptions) -> dict[str, str]:
    return column_names(getattr(options, "columns", None))


def _read(options: QuantizationOptions, tokenizer: Any, reading: ReadOptions) -> CorpusText:
    sources = listed(options.calibrate)
    if _columns(options):
        with suppress(UserError):  # `--columns` is for the verb's own data, which this file need not be like.
            return CorpusText(prepare(sources, tokenizer, replace(reading, columns=_columns(options))))
    return CorpusText(prepare(sources, tokenizer, reading))


def _passages(tokenizer: Any, has_template: bool) -> list[Tensor]:
    template = None
    if has_template:
        with suppress(UserError):
            template = ChatTemplate(tokenizer, _TEMPLATE_DATE)
    passages = _PASSAGES.read_text("utf-8").split("\n* * *\n")
    return [torch.tensor(_encode(passage, tokenizer, template)) for passage in passages]


def _encode(passage: str, tokenizer: Any, template: ChatTemplate | None) -> list[int]:
    """A request and its response go through the chat template, so that its own tokens are calibrated too."""
    if template and passage.startswith(_REQUEST):
        request, _, response = passage.removeprefix(_REQUEST).partition("\n")
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": response}]
        with suppress(UserError, BadRecord):
            return template.encode(template.prompt(Chat(messages, []), add_generation_prompt=False))
    return [*leading_ids(tokenizer), *tokenizer.encode(passage, add_special_tokens=False)]
