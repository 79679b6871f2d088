"""Applies a request's `TokenRules` to logits, with the result of transformers' logits processors.

It keeps nothing about the tokens so far, so draft tokens, preemption and a move to another replica need no care.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from atoll.serving.messages import TokenRules
from atoll.serving.sampling.batching import to_device_of
from atoll.serving.scheduler.sequence import Sequence


@dataclass
class _SuffixNode:
    """A trie of token sequences without their last token, read backwards."""

    biases: dict[int, float] = field(default_factory=dict)
    """By the last token, for the sequences that lead here."""
    earlier: dict[int, "_SuffixNode"] = field(default_factory=dict)


class _SuffixBiases:
    """Biases for the token that would complete a sequence. A step costs only as much as the text's end matches."""

    def __init__(self, biases: dict[tuple[int, ...], float]) -> None:
        self._root = _SuffixNode()
        for (*prefix, last), bias in biases.items():
            node = self._root
            for token in reversed(prefix):
                node = node.earlier.setdefault(token, _SuffixNode())
            node.biases[last] = bias

    def add_to(self, row: Tensor, tokens: list[int]) -> None:
        matched = [self._root]
        for token in reversed(tokens):
            if token not in matched[-1].earlier:
                break
            matched.append(matched[-1].earlier[token])
        ids = np.array([token for node in matched for token in node.biases], np.int64)
        if len(ids):
            biases = np.array([bias for node in matched for bias in node.biases.values()], np.float32)
            row.index_add_(0, _indices(ids, row), to_device_of(row, biases[ids < len(row)], np.float32))


@lru_cache(32)
def _bans(bad_words: tuple[tuple[int, ...], ...]) -> _SuffixBiases:
    """The prompts of one request may differ in their other rules."""
    return _SuffixBiases(dict.fromkeys(bad_words, -torch.inf))


class RuleProcessor:
    """Each method changes one row of logits in place. `tokens` are the prompt and all that follows it."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._sequence_bias = _SuffixBiases(dict(rules.sequence_bias))
        self._bad_words = _bans(rules.bad_words)
        self._allowed = np.array(rules.allowed, np.int64)

    def bias(self, row: Tensor, tokens: list[int]) -> None:
        """It comes before the repetition penalty, which scales the sum."""
        self._sequence_bias.add_to(row, tokens)

    def restrict(self, row: Tensor, tokens: list[int]) -> None:
        rules = self._rules
        self._bad_words.add_to(row, tokens)
        if rules.no_repeat_ngram_size:
            row.index_fill_(0, _indices(_repeating(tokens, rules.no_repeat_ngram_size), row), -torch.inf)
        for position, banned in rules.banned_before:
            if len(tokens) < position:
                row.index_fill_(0, _indices(np.array(banned, np.int64), row), -torch.inf)
        for position, forced in rules.forced_at:
            if len(tokens) == position:
                row.fill_(-torch.inf)
                row.index_fill_(0, _indices(np.array(forced, np.int64), row), 0)
        if rules.allowed:
            allowed = _indices(self._allowed, row)
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept


_shared = lru_cache(32)(RuleProcessor)
_processors: WeakKeyDictionary[Sequence, RuleProcessor] = WeakKeyDictionary()


def processor_of(sequence: Sequence) -> RuleProcessor:
    """Built once for all the choices of a request, and hashed once for each."""
    if sequence not in _processors:
        _processors[sequence] = _shared(sequence.request.sampling.rules)
    return _processors[sequence]


def _repeating(tokens: list[int], size: int) -> np.ndarray:
    """The tokens that would complete an n-gram which `tokens` already hold."""
    ids = np.array(tokens, np.int64)
    starts = np.arange(max(len(ids) - size + 1, 0))
    for offset in range(size - 1):
        if not len(starts):
            break
        starts = starts[ids[starts + offset] == ids[len(ids) - size + 1 + offset]]
    return ids[starts + size - 1]


def _indices(tokens: np.ndarray, row: Tensor) -> Tensor:
    """A draft model's vocabulary may be smaller."""
    return to_device_of(row, tokens[tokens < len(row)], np.int64)
