"""Applies biases, penalties and bans to a batch's logits in place. A kind that no request has costs no operation."""

from collections import Counter
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from atoll.serving.sampling.batching import to_device_of
from atoll.serving.sampling.grammar import token_mask
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.sampling.request import RequestsByRow, SampleRequest
from atoll.serving.sampling.token_rules import processor_of
from atoll.serving.scheduler.sequence import Sequence

_TokenValues = tuple[np.ndarray, np.ndarray]
"""Distinct tokens, and a value for each."""

_logit_biases: WeakKeyDictionary[Sequence, _TokenValues] = WeakKeyDictionary()


def process_logits(logits: Tensor, requests: RequestsByRow) -> None:
    histories = {
        row: [*request.sequence.tokens, *request.draft_tokens] if request.draft_tokens else request.sequence.tokens
        for row, request in requests.items()
        if request.params.rules
    }
    repetitions = {}
    biases = {}
    penalties = {}
    grammar_states = {}
    for row, request in requests.items():
        params = request.params
        if params.repetition_penalty != 1:
            repetitions[row] = _repetition_penalties(request)
        if params.logit_bias:
            biases[row] = _logit_bias(request.sequence)
        if params.presence_penalty or params.frequency_penalty:
            penalties[row] = _presence_and_frequency_penalties(request)
        if request.grammar_state:
            grammar_states[row] = request.grammar_state

    for row, history in histories.items():
        processor_of(requests[row].sequence).bias(logits[row], history)
    if repetitions:
        index, factors = _entries(logits, repetitions)
        seen = logits[index]
        logits[index] = torch.where(seen > 0, seen / factors, seen * factors)
    for terms in (biases, penalties):
        if terms:
            index, values = _entries(logits, terms)
            logits[index] += values
    for row, history in histories.items():
        processor_of(requests[row].sequence).restrict(logits[row], history)
    if grammar_states:
        _apply_grammars(logits, grammar_states)


def _entries(logits: Tensor, by_row: Mapping[int, _TokenValues]) -> tuple[tuple[Tensor, ...], Tensor]:
    """An index into `logits`, and a value for each of its elements."""
    rows = np.repeat(list(by_row), [len(tokens) for tokens, _ in by_row.values()])
    tokens, values = (np.concatenate(arrays) for arrays in zip(*by_row.values(), strict=True))
    known = tokens < logits.shape[1]  # A draft model's vocabulary may be smaller.
    index = to_device_of(logits, np.stack([rows[known], tokens[known]]), np.int64)
    return index.unbind(), to_device_of(logits, values[known], np.float32)


def _repetition_penalties(request: SampleRequest) -> _TokenValues:
    seen = np.fromiter({*request.sequence.tokens, *request.draft_tokens}, np.int64)
    return seen, np.full(len(seen), request.params.repetition_penalty)


def _presence_and_frequency_penalties(request: SampleRequest) -> _TokenValues:
    params = request.params
    sequence = request.sequence
    generated = Counter([*sequence.tokens[len(sequence.request.prompt) :], *request.draft_tokens])
    counts = np.fromiter(generated.values(), np.int64)
    return np.fromiter(generated, np.int64), -params.presence_penalty - counts * params.frequency_penalty


def _logit_bias(sequence: Sequence) -> _TokenValues:
    """Built once for a sequence. With thousands of entries, that takes longer than a small model's forward pass."""
    if sequence not in _logit_biases:
        given = sequence.request.sampling.logit_bias
        _logit_biases[sequence] = np.fromiter(given, np.int64), np.fromiter(given.values(), np.float32)
    return _logit_biases[sequence]


def _apply_grammars(logits: Tensor, states: Mapping[int, MatcherState]) -> None:
    vocab_size = logits.shape[1]
    if logits.is_cpu:  # numpy unpacks bits far faster than torch, and the other rows need not be read.
        for row, state in states.items():
            logits[row].masked_fill_(~token_mask(state)[:vocab_size], -torch.inf)
        return
    bitmasks = np.full((len(logits), -(-vocab_size // 8)), 255, np.uint8)
    for row, state in states.items():
        bitmasks[row] = np.frombuffer(state.bitmask, np.uint8, bitmasks.shape[1])
    bits = to_device_of(logits, bitmasks, np.uint8)[:, :, None] & to_device_of(logits, 1 << np.arange(8), np.uint8)
    logits.masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -torch.inf)
