"""From logits to tokens. A draw is keyed by the request's seed and the token's place, whatever the batch."""

from collections import Counter
from collections.abc import Sequence as Listed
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

_BUCKET = 256
_FIRST_TRY = 256
_LEAST_TEMPERATURE = 1e-5
_LEAST_LOGPROB = -9999.0
_biases: WeakKeyDictionary[Sequence, tuple[Tensor, Tensor]] = WeakKeyDictionary()


@dataclass
class SampleRequest:
    sequence: Sequence
    guesses: Listed[int] = ()
    """What is taken to follow its tokens."""
    allowed: Tensor | None = None
    """For each token of the vocabulary, whether a grammar allows it."""
    logprob: float = 0.0
    """`sample` sets it, for the token that it has drawn."""
    is_ruled_out: bool = False
    """`sample` sets it, if the request's rules and grammar have left no token."""


def sample(logits: Tensor, draws: Listed[SampleRequest]) -> list[int | None]:
    """A token for each row, or None where the row holds no finite choice. It spoils `logits`."""
    for index, draw in enumerate(draws):
        _adjust(logits, index, draw)
    if logits.is_cpu:  # numpy is ten times as fast.
        best = (values := logits.numpy()).argmax(1)
        is_finite = np.isfinite(values[np.arange(len(best)), best])
    else:
        peaks, places = logits.max(1)
        best = places.cpu().numpy()
        is_finite = peaks.isfinite().cpu().numpy()
    rows = [i for i, draw in enumerate(draws) if _settings(draw).temperature > _LEAST_TEMPERATURE and is_finite[i]]
    if rows:
        best[rows] = _drawn(logits if len(rows) == len(draws) else logits[rows], [draws[row] for row in rows])
    return [token if fine else None for token, fine in zip(best.tolist(), is_finite, strict=True)]


def score(log_p: Tensor, token: int, count: int) -> TokenLogprobs:
    """JSON has no infinity."""
    values, tokens = log_p.topk(min(count, len(log_p)))
    likeliest = zip(tokens.tolist(), values.nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB).tolist(), strict=True)
    return TokenLogprobs(max(_LEAST_LOGPROB, log_p[token].item()), list(likeliest))


def _settings(draw: SampleRequest) -> SamplingParams:
    return draw.sequence.request.sampling


def _adjust(logits: Tensor, index: int, draw: SampleRequest) -> None:
    settings = _settings(draw)
    sequence = draw.sequence
    if settings.rules:
        so_far = [*sequence.tokens, *draw.guesses] if draw.guesses else sequence.tokens
        processor_of(sequence).bias(logits[index], so_far)
    if settings.repetition_penalty != 1:
        seen = torch.tensor(sorted({*sequence.tokens, *draw.guesses}), device=logits.device)
        values = logits[index, seen := seen[seen < logits.shape[1]]]
        penalty = settings.repetition_penalty
        logits[index, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if settings.logit_bias:
        tokens, biases = _logit_bias(sequence, logits)
        logits[index].index_add_(0, tokens, biases)
    changes: dict[int, float] = {}
    if settings.presence_penalty or settings.frequency_penalty:
        for token, count in Counter([*sequence.tokens[len(sequence.request.prompt) :], *draw.guesses]).items():
            changes[token] = -settings.presence_penalty - count * settings.frequency_penalty
    if changes := {token: change for token, change in changes.items() if token < logits.shape[1]}:
        logits[index, list(changes)] += torch.tensor(list(changes.values()), device=logits.device)
    if settings.rules:
        processor_of(sequence).restrict(logits[index], so_far)
    if draw.allowed is not None:
        logits[index].masked_fill_(~draw.allowed[: logits.shape[1]].to(logits.device), -torch.inf)
    if settings.rules:
        draw.is_ruled_out = bool(logits[index].amax() == -torch.inf)


def _logit_bias(sequence: Sequence, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Built once for a sequence. With thousands of entries, that takes longer than a small model's forward pass."""
    if sequence not in _biases:
        given = sequence.request.sampling.logit_bias
        tokens = torch.from_numpy(np.fromiter(given, np.int64))
        _biases[sequence] = tokens, torch.from_numpy(np.fromiter(given.values(), np.float32))
    tokens, biases = _biases[sequence]
    known = tokens < logits.shape[1]  # A draft model's vocabulary may be smaller.
    return tokens[known].to(logits.device), biases[known].to(logits)


def _drawn(logits: Tensor, draws: list[SampleRequest]) -> list[int]:
    """Two races with exponential clocks: among buckets of tokens, then within the winner.

    Rounding rarely changes a race's winner, and a draft model that runs the same race mostly finds the same one.
    """
    temperatures = torch.tensor([[_settings(draw).temperature] for draw in draws], device=logits.device)
    chances = logits.div_(temperatures).softmax(1)
    for row, draw in zip(chances, draws, strict=True):
        _truncate(row, _settings(draw))
    spare = -chances.shape[1] % _BUCKET
    buckets = (F.pad(chances, (0, spare)) if spare else chances).view(len(draws), -1, _BUCKET)
    keys = [(_settings(draw).seed, draw.sequence.num_output + len(draw.guesses)) for draw in draws]
    times = np.stack([np.random.default_rng(key).standard_exponential(_BUCKET + buckets.shape[1]) for key in keys])
    clocks = torch.from_numpy(times).float().clamp_(min=1e-30).to(logits.device)
    winners = (buckets.sum(2) / clocks[:, _BUCKET:]).argmax(1)
    within = (buckets[torch.arange(len(draws), device=logits.device), winners] / clocks[:, :_BUCKET]).argmax(1)
    tokens = winners * _BUCKET + within
    for draw, logprob in zip(draws, chances.gather(1, tokens[:, None]).log_()[:, 0].tolist(), strict=True):
        draw.logprob = logprob
    return tokens.tolist()


def _truncate(chances: Tensor, settings: SamplingParams) -> None:
    """In transformers' order."""
    warpers = settings.warpers
    if "top_h" in warpers:
        _warp(chances, TopHLogitsWarper(warpers["top_h"]))
    if settings.top_k or settings.top_p < 1:
        chances.masked_fill_(chances < _least_kept(chances, settings), 0)
    if settings.min_p:
        chances.masked_fill_(chances < settings.min_p * chances.amax(), 0)
    if "typical_p" in warpers:
        _warp(chances, TypicalLogitsWarper(warpers["typical_p"]))
    if "epsilon_cutoff" in warpers:
        _warp(chances, EpsilonLogitsWarper(warpers["epsilon_cutoff"]))
    if "eta_cutoff" in warpers:
        _warp(chances, EtaLogitsWarper(warpers["eta_cutoff"], device=str(chances.device)))


def _warp(chances: Tensor, warper: Any) -> None:
    chances.copy_(warper(None, chances.log()[None])[0].softmax(0))


def _least_kept(chances: Tensor, settings: SamplingParams) -> Tensor:
    """As in transformers, top-p applies to what top-k leaves. Tokens that tie with the last are kept too."""
    largest = chances.topk(min(settings.top_k or _FIRST_TRY, len(chances))).values
    wanted = settings.top_p * (largest.sum() if settings.top_k else 1.0)
    while not settings.top_k and largest.sum() < wanted and len(largest) < len(chances):
        largest = chances.topk(min(16 * len(largest), len(chances))).values
    return largest[-1] if settings.top_p == 1 else largest[(largest.cumsum(0)[:-1] < wanted).sum()]
