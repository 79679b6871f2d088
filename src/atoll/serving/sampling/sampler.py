"""Samples tokens from logits. The randomness depends on the request's seed and the position, never on the batch.

Each step handles all rows at once, and the host reads no value before the end. So a batch takes one host sync.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.serving.messages import TokenLogprobs
from atoll.serving.sampling.batching import download, take_rows, to_device_of
from atoll.serving.sampling.processors import process_logits
from atoll.serving.sampling.request import RequestsByRow, SampleRequest
from atoll.serving.sampling.truncation import truncate

_BUCKET_SIZE = 256
_GREEDY_TEMPERATURE = 1e-5
_MIN_LOGPROB = -9999.0
"""JSON has no infinity."""


def sample(logits: Tensor, requests: Sequence[SampleRequest]) -> list[int | None]:
    """A token for each row, or None where the row's largest logit is not finite. It overwrites `logits`."""
    sampled = {row: request for row, request in enumerate(requests) if request.prompt_token is None}
    random = {row: request for row, request in sampled.items() if request.params.temperature > _GREEDY_TEMPERATURE}
    scored = {row: request for row, request in enumerate(requests) if request.num_top_logprobs is not None}
    raw_logprobs = take_rows(logits, scored).log_softmax(1) if scored else None

    process_logits(logits, sampled)
    peaks, tokens = _max(logits)
    results = {"peaks": peaks, "tokens": tokens}
    if random:
        random_tokens, results["sampled_logprobs"] = _sample_randomly(take_rows(logits, random), list(random.values()))
        tokens[to_device_of(logits, list(random), np.int64)] = random_tokens
    if len(sampled) < len(requests):
        given = {row: request.prompt_token for row, request in enumerate(requests) if row not in sampled}
        rows, prompt_tokens = to_device_of(logits, [list(given), list(given.values())], np.int64)
        tokens[rows] = prompt_tokens
    if raw_logprobs is not None:
        results |= _score(raw_logprobs, take_rows(tokens, scored), scored)

    values = download(results)
    for request, peak in zip(requests, values["peaks"], strict=True):
        request.bans_all_tokens = bool(request.params.rules) and peak == -math.inf
    for index, request in enumerate(random.values()):
        request.logprob = values["sampled_logprobs"][index]
    for index, request in enumerate(scored.values()):
        top = zip(values["top_tokens"][index], map(_finite, values["top_logprobs"][index]), strict=True)
        request.token_logprobs = TokenLogprobs(_finite(values["logprobs"][index]), [*top][: request.num_top_logprobs])
    return [
        token if math.isfinite(peak) else None for token, peak in zip(values["tokens"], values["peaks"], strict=True)
    ]


def _max(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, and its token."""
    if logits.is_cpu:  # numpy is ten times as fast.
        values = logits.numpy()
        best = values.argmax(1)
        return torch.from_numpy(values[np.arange(len(best)), best]), torch.from_numpy(best)
    return logits.max(1)


def _score(logprobs: Tensor, tokens: Tensor, requests: RequestsByRow) -> dict[str, Tensor]:
    num_top = max(request.num_top_logprobs or 0 for request in requests.values())
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    own = logprobs.gather(1, tokens[:, None])[:, 0]
    return {"logprobs": own, "top_logprobs": top.values, "top_tokens": top.indices}


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB  # NaN fails the comparison too.


def _sample_randomly(logits: Tensor, requests: list[SampleRequest]) -> tuple[Tensor, Tensor]:
    """Each row's token, and the log-probability with which it was sampled.

    It takes the argmax of probability over exponential noise twice: among buckets of tokens, then within the winner.
    Rounding rarely changes an argmax, and a draft model that uses the same noise mostly finds the same token.
    """
    params = [request.params for request in requests]
    probs = logits.div_(to_device_of(logits, [[each.temperature] for each in params], np.float32)).softmax(1)
    truncate(probs, params)

    padding = -probs.shape[1] % _BUCKET_SIZE
    padded = F.pad(probs, (0, padding)) if padding else probs
    buckets = padded.view(len(requests), -1, _BUCKET_SIZE)
    noise = to_device_of(logits, _exponential_noise(requests, _BUCKET_SIZE + buckets.shape[1]), np.float32)
    best_buckets = (buckets.sum(2) / noise[:, _BUCKET_SIZE:]).argmax(1)
    candidates = buckets[torch.arange(len(requests), device=logits.device), best_buckets]
    tokens = best_buckets * _BUCKET_SIZE + (candidates / noise[:, :_BUCKET_SIZE]).argmax(1)
    return tokens, probs.gather(1, tokens[:, None]).log_()[:, 0]


def _exponential_noise(requests: list[SampleRequest], size: int) -> np.ndarray:
    """Drawn on the host, so that every device gets the same. A GPU is still busy with the forward pass meanwhile."""
    seeds = [(request.params.seed, request.sequence.num_output + len(request.draft_tokens)) for request in requests]
    noise = np.stack([np.random.default_rng(seed).standard_exponential(size) for seed in seeds])
    return np.maximum(noise, 1e-30, out=noise)
