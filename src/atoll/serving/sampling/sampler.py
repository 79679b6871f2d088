"""Samples tokens from logits. The randomness depends on the request's seed and the position, never on the batch."""

from collections import Counter, abc
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import EpsilonLogitsWarper, EtaLogitsWarper, TopHLogitsWarper, TypicalLogitsWarper

from atoll.serving.messages import SamplingParams, TokenLogprobs
from atoll.serving.sampling.token_rules import processor_of
from atoll.serving.scheduler.sequence import Sequence

_BUCKET_SIZE = 256
_TOP_P_CANDIDATES = 256
"""How many tokens top-p looks at first. Sorting the whole vocabulary is rarely needed."""
_GREEDY_TEMPERATURE = 1e-5
_MIN_LOGPROB = -9999.0
"""JSON has no infinity."""
_logit_biases: WeakKeyDictionary[Sequence, tuple[Tensor, Tensor]] = WeakKeyDictionary()


@dataclass
class SampleRequest:
    """What one row of logits is sampled for."""

    sequence: Sequence
    draft_tokens: abc.Sequence[int] = ()
    """Tokens that stand between the sequence and the one to sample."""
    allowed: Tensor | None = None
    """For each token of the vocabulary, whether the grammar allows it."""
    logprob: float = 0.0
    """Set by `sample`: the log-probability with which the token was sampled."""
    bans_all_tokens: bool = False
    """Set by `sample`: whether the request's rules and grammar have left no token."""

    @property
    def params(self) -> SamplingParams:
        return self.sequence.request.sampling


def sample(logits: Tensor, requests: abc.Sequence[SampleRequest]) -> list[int | None]:
    """A token for each row, or None where the row's largest logit is not finite. It overwrites `logits`."""
    for row, request in enumerate(requests):
        _process_logits(logits, row, request)
    tokens, is_finite = _argmax(logits)
    random_rows = [
        row
        for row, request in enumerate(requests)
        if request.params.temperature > _GREEDY_TEMPERATURE and is_finite[row]
    ]
    if random_rows:
        random_logits = logits if len(random_rows) == len(requests) else logits[random_rows]
        tokens[random_rows] = _sample_randomly(random_logits, [requests[row] for row in random_rows])
    return [token if finite else None for token, finite in zip(tokens.tolist(), is_finite, strict=True)]


def token_logprobs(logprobs: Tensor, token: int, num_top: int) -> TokenLogprobs:
    top_values, top_tokens = logprobs.topk(min(num_top, len(logprobs)))
    top_values = top_values.nan_to_num(_MIN_LOGPROB).clamp(min=_MIN_LOGPROB)
    top_logprobs = list(zip(top_tokens.tolist(), top_values.tolist(), strict=True))
    return TokenLogprobs(max(_MIN_LOGPROB, logprobs[token].item()), top_logprobs)


def _argmax(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each row's most likely token, and whether its logit is finite."""
    if logits.is_cpu:  # numpy is ten times as fast.
        values = logits.numpy()
        best = values.argmax(1)
        return best, np.isfinite(values[np.arange(len(best)), best])
    peaks, tokens = logits.max(1)
    return tokens.cpu().numpy(), peaks.isfinite().cpu().numpy()


def _process_logits(logits: Tensor, row: int, request: SampleRequest) -> None:
    """Applies biases, penalties and bans in place. A request that has none costs no tensor operation."""
    params = request.params
    sequence = request.sequence
    if params.rules:
        history = [*sequence.tokens, *request.draft_tokens] if request.draft_tokens else sequence.tokens
        processor_of(sequence).bias(logits[row], history)
    if params.repetition_penalty != 1:
        _apply_repetition_penalty(logits[row], request)
    if params.logit_bias:
        tokens, biases = _logit_bias(sequence, logits)
        logits[row].index_add_(0, tokens, biases)
    if params.presence_penalty or params.frequency_penalty:
        _apply_presence_and_frequency_penalties(logits[row], request)
    if params.rules:
        processor_of(sequence).restrict(logits[row], history)
    if request.allowed is not None:
        logits[row].masked_fill_(~request.allowed[: logits.shape[1]].to(logits.device), -torch.inf)
    if params.rules:
        request.bans_all_tokens = bool(logits[row].amax() == -torch.inf)


def _apply_repetition_penalty(logits: Tensor, request: SampleRequest) -> None:
    seen = torch.tensor(sorted({*request.sequence.tokens, *request.draft_tokens}), device=logits.device)
    seen = seen[seen < len(logits)]
    values = logits[seen]
    penalty = request.params.repetition_penalty
    logits[seen] = torch.where(values > 0, values / penalty, values * penalty)


def _apply_presence_and_frequency_penalties(logits: Tensor, request: SampleRequest) -> None:
    params = request.params
    sequence = request.sequence
    generated = Counter([*sequence.tokens[len(sequence.request.prompt) :], *request.draft_tokens])
    vocab_size = len(logits)
    penalties = {
        token: -params.presence_penalty - count * params.frequency_penalty
        for token, count in generated.items()
        if token < vocab_size
    }
    if penalties:
        logits[list(penalties)] += torch.tensor(list(penalties.values()), device=logits.device)


def _logit_bias(sequence: Sequence, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Built once for a sequence. With thousands of entries, that takes longer than a small model's forward pass."""
    if sequence not in _logit_biases:
        given = sequence.request.sampling.logit_bias
        tokens = torch.from_numpy(np.fromiter(given, np.int64))
        biases = torch.from_numpy(np.fromiter(given.values(), np.float32))
        _logit_biases[sequence] = tokens, biases
    tokens, biases = _logit_biases[sequence]
    known = tokens < logits.shape[1]  # A draft model's vocabulary may be smaller.
    return tokens[known].to(logits.device), biases[known].to(logits)


def _sample_randomly(logits: Tensor, requests: list[SampleRequest]) -> list[int]:
    """Takes the argmax of probability over exponential noise twice: among buckets of tokens, then within the winner.

    Rounding rarely changes an argmax, and a draft model that uses the same noise mostly finds the same token.
    """
    temperatures = torch.tensor([[request.params.temperature] for request in requests], device=logits.device)
    probs = logits.div_(temperatures).softmax(1)
    for row, request in zip(probs, requests, strict=True):
        _truncate(row, request.params)

    padding = -probs.shape[1] % _BUCKET_SIZE
    padded = F.pad(probs, (0, padding)) if padding else probs
    buckets = padded.view(len(requests), -1, _BUCKET_SIZE)
    noise = _exponential_noise(requests, _BUCKET_SIZE + buckets.shape[1]).to(logits.device)
    best_buckets = (buckets.sum(2) / noise[:, _BUCKET_SIZE:]).argmax(1)
    candidates = buckets[torch.arange(len(requests), device=logits.device), best_buckets]
    tokens = best_buckets * _BUCKET_SIZE + (candidates / noise[:, :_BUCKET_SIZE]).argmax(1)

    logprobs = probs.gather(1, tokens[:, None]).log_()[:, 0].tolist()
    for request, logprob in zip(requests, logprobs, strict=True):
        request.logprob = logprob
    return tokens.tolist()


def _exponential_noise(requests: list[SampleRequest], size: int) -> Tensor:
    seeds = [(request.params.seed, request.sequence.num_output + len(request.draft_tokens)) for request in requests]
    noise = np.stack([np.random.default_rng(seed).standard_exponential(size) for seed in seeds])
    return torch.from_numpy(noise).float().clamp_(min=1e-30)


def _truncate(probs: Tensor, params: SamplingParams) -> None:
    """Zeroes the probabilities that top-k, top-p and their like leave out, in transformers' order."""
    warpers = params.warpers
    if "top_h" in warpers:
        _warp(probs, TopHLogitsWarper(warpers["top_h"]))
    if params.top_k or params.top_p < 1:
        probs.masked_fill_(probs < _top_k_top_p_threshold(probs, params), 0)
    if params.min_p:
        probs.masked_fill_(probs < params.min_p * probs.amax(), 0)
    if "typical_p" in warpers:
        _warp(probs, TypicalLogitsWarper(warpers["typical_p"]))
    if "epsilon_cutoff" in warpers:
        _warp(probs, EpsilonLogitsWarper(warpers["epsilon_cutoff"]))
    if "eta_cutoff" in warpers:
        _warp(probs, EtaLogitsWarper(warpers["eta_cutoff"], device=str(probs.device)))


def _warp(probs: Tensor, warper: Any) -> None:
    probs.copy_(warper(None, probs.log()[None])[0].softmax(0))


def _top_k_top_p_threshold(probs: Tensor, params: SamplingParams) -> Tensor:
    """The smallest probability that is kept, ties included. As in transformers, top-p applies to what top-k leaves."""
    largest = probs.topk(min(params.top_k or _TOP_P_CANDIDATES, len(probs))).values
    mass = params.top_p * (largest.sum() if params.top_k else 1.0)
    while not params.top_k and largest.sum() < mass and len(largest) < len(probs):
        largest = probs.topk(min(16 * len(largest), len(probs))).values
    if params.top_p == 1:
        return largest[-1]
    return largest[(largest.cumsum(0)[:-1] < mass).sum()]
