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
from atoll.serving.schedule.sequence import Sequence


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
        node = self._root
        _add(row, node.biases)
        for token in reversed(tokens):
            if token not in node.earlier:
                return
            node = node.earlier[token]
            _add(row, node.biases)


class RuleProcessor:
    """Each method changes one row of logits in place. `tokens` are the prompt and all that follows it."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._sequence_bias = _SuffixBiases(dict(rules.sequence_bias))
        self._bad_words = _SuffixBiases(dict.fromkeys(rules.bad_words, -torch.inf))
        self._allowed = np.array(rules.allowed, np.int64)

    def bias(self, row: Tensor, tokens: list[int]) -> None:
        """It comes before the repetition penalty, which scales the sum."""
        self._sequence_bias.add_to(row, tokens)

    def restrict(self, row: Tensor, tokens: list[int]) -> None:
        rules = self._rules
        self._bad_words.add_to(row, tokens)
        if rules.no_repeat_ngram_size:
            row[_indices(_repeating(tokens, rules.no_repeat_ngram_size), row)] = -torch.inf
        for position, banned in rules.banned_before:
            if len(tokens) < position:
                row[_indices(np.array(banned, np.int64), row)] = -torch.inf
        for position, forced in rules.forced_at:
            if len(tokens) == position:
                row.fill_(-torch.inf)
                row[_indices(np.array(forced, np.int64), row)] = 0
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


def _add(row: Tensor, biases: dict[int, float]) -> None:
    if biases:
        tokens = np.fromiter(biases, np.int64)
        values = np.fromiter(biases.values(), np.float32)[tokens < len(row)]
        row.index_add_(0, _indices(tokens, row), torch.from_numpy(values).to(row))


def _indices(tokens: np.ndarray, row: Tensor) -> Tensor:
    """A draft model's vocabulary may be smaller."""
    return torch.from_numpy(tokens[tokens < len(row)]).to(row.device)
