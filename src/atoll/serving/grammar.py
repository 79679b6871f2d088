"""Answers that follow a JSON schema, by llguidance."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from atoll.core.errors import UserError


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: list[int]) -> None:
        self._tokenizer, self._vocabulary, self._stop_ids = tokenizer, max(vocabulary, len(tokenizer)), stop_ids

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """It takes a second to build."""
        try:
            return from_tokenizer(self._tokenizer, self._vocabulary, self._stop_ids)
        except (ValueError, TypeError) as error:
            raise UserError(f"This model's tokenizer cannot follow a schema: {error}") from None

    def compile(self, schema: dict[str, Any]) -> str:
        written = json.dumps(schema, ensure_ascii=False)
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and token.content in written:
                raise UserError(f"The schema holds {token.content}, which is a special token of this model. Remove it.")
        # With free white space, a small model may write nothing else.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=spacing)
            (first := self.matcher(grammar, [])).compute_bitmask()
            problem = first.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise UserError(f"The schema cannot be followed: {problem.splitlines()[0][:300]}")
        return grammar

    def matcher(self, grammar: str, output: list[int]) -> LLMatcher:
        (matcher := LLMatcher(self.tokenizer, grammar, log_level=0)).consume_tokens(output)
        return matcher


def allowed_by(matcher: LLMatcher) -> Tensor:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return torch.from_numpy(bits.view(bool))
