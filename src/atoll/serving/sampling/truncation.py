"""Zeroes the probabilities that top-k, top-p and their like leave out, in transformers' order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EpsilonLogitsWarper, EtaLogitsWarper, TopHLogitsWarper, TypicalLogitsWarper

from atoll.serving.messages import SamplingParams
from atoll.serving.sampling.batching import take_rows, to_device_of

_TOP_P_CANDIDATES = 256
"""How many tokens top-p looks at first on a CPU. Sorting the whole vocabulary is rarely needed."""


def truncate(probs: Tensor, params: Sequence[SamplingParams]) -> None:
    """`params` has one entry for each row. transformers' own warpers run a row at a time, and may sync."""
    warped = {row: each.warpers for row, each in enumerate(params) if each.warpers}
    for row, warpers in warped.items():
        if "top_h" in warpers:
            _warp(probs[row], TopHLogitsWarper(warpers["top_h"]))
    if probs.is_cpu:
        for row_probs, each in zip(probs, params, strict=True):
            _truncate_row(row_probs, each)
    else:
        _truncate_batch(probs, params)
    for row, warpers in warped.items():
        if "typical_p" in warpers:
            _warp(probs[row], TypicalLogitsWarper(warpers["typical_p"]))
        if "epsilon_cutoff" in warpers:
            _warp(probs[row], EpsilonLogitsWarper(warpers["epsilon_cutoff"]))
        if "eta_cutoff" in warpers:
            _warp(probs[row], EtaLogitsWarper(warpers["eta_cutoff"], device=str(probs.device)))


def _warp(probs: Tensor, warper: Any) -> None:
    # A row without a finite logit is all NaN, which some warpers refuse. Its token is dropped later.
    probs.copy_(warper(None, probs.nan_to_num(1.0).log_()[None])[0].softmax(0))


def _truncate_row(probs: Tensor, params: SamplingParams) -> None:
    if params.top_k or params.top_p < 1:
        probs.masked_fill_(probs < _row_threshold(probs, params), 0)
    if params.min_p:
        probs.masked_fill_(probs < params.min_p * probs.amax(), 0)


def _row_threshold(probs: Tensor, params: SamplingParams) -> Tensor:
    """The smallest probability that is kept, ties included. As in transformers, top-p applies to what top-k leaves."""
    largest = probs.topk(min(params.top_k or _TOP_P_CANDIDATES, len(probs))).values
    mass = params.top_p * (largest.sum() if params.top_k else 1.0)
    while not params.top_k and largest.sum() < mass and len(largest) < len(probs):
        largest = probs.topk(min(16 * len(largest), len(probs))).values
    if params.top_p == 1:
        return largest[-1]
    return largest[(largest.cumsum(0)[:-1] < mass).sum()]


def _truncate_batch(probs: Tensor, params: Sequence[SamplingParams]) -> None:
    """`_truncate_row` for all rows at once."""
    limited = {row: each for row, each in enumerate(params) if each.top_k or each.top_p < 1}
    has_min_p = any(each.min_p for each in params)
    if not (limited or has_min_p):
        return
    thresholds = probs.new_zeros(len(probs), 1)
    if limited:
        own = _batch_thresholds(take_rows(probs, limited), list(limited.values()))
        thresholds[to_device_of(probs, list(limited), np.int64)] = own
    if has_min_p:
        min_p = to_device_of(probs, [[each.min_p] for each in params], np.float32)
        thresholds = torch.maximum(thresholds, min_p * probs.amax(1, keepdim=True))
    probs.masked_fill_(probs < thresholds, 0)


def _batch_thresholds(probs: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Without top-k it sorts the whole vocabulary, since asking whether fewer candidates will do takes a host sync."""
    vocab_size = probs.shape[1]
    counts = [min(each.top_k or vocab_size, vocab_size) for each in params]
    width = max(counts)
    largest = probs.topk(width).values if width < vocab_size else probs.sort(descending=True).values
    last = to_device_of(probs, [[count - 1] for count in counts], np.int64)
    # The sum may stop growing by rounding, and a top-p of 1 must still keep all of top-k's tokens.
    top_p = to_device_of(probs, [[each.top_p if each.top_p < 1 else np.inf] for each in params], np.float32)
    cumulative = largest.cumsum(1)
    reached = torch.searchsorted(cumulative, top_p * cumulative.gather(1, last))
    return largest.gather(1, torch.minimum(reached, last))
