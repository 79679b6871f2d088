"""A model of how long a forward pass takes, fitted online to the passes so far."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import partial

import numpy as np

from atoll.serving.scheduler.sequence import ScheduledChunk

_DECAY = 0.99
_RIDGE = 1e-4
_PASS_FEATURES = (1, 0, 0, 0, 0)
_NUM_FEATURES = len(_PASS_FEATURES)


def _chunk_features(start: int, num_tokens: int) -> tuple[float, ...]:
    """The numbers of forward passes, sequences, tokens, cached keys to read, and query-key pairs."""
    return 0, 1, num_tokens, start, num_tokens * (start + num_tokens / 2)


class PassCostModel:
    """Least squares on the relative error, with no negative term, and a memory of about a hundred passes."""

    def __init__(self) -> None:
        self._weights = [0.0] * _NUM_FEATURES
        self._gram = np.zeros((_NUM_FEATURES, _NUM_FEATURES))
        self._moments = np.zeros(_NUM_FEATURES)

    @property
    def base_s(self) -> float:
        """The cost of a forward pass apart from its chunks."""
        return self._weights[0]

    def chunk_s(self, start: int, num_tokens: int) -> float:
        return sum(w * x for w, x in zip(self._weights, _chunk_features(start, num_tokens), strict=True))

    def pass_s(self, chunks: Iterable[ScheduledChunk]) -> float:
        return self.base_s + sum(self.chunk_s(chunk.start, len(chunk.tokens)) for chunk in chunks)

    def tokens_within(self, seconds: float, start: int, max_tokens: int) -> int:
        return bisect_right(range(1, max_tokens + 1), seconds, key=partial(self.chunk_s, start))

    def observe(self, chunks: Iterable[ScheduledChunk], seconds: float) -> None:
        rows = [_chunk_features(chunk.start, len(chunk.tokens) + len(chunk.draft_tokens)) for chunk in chunks]
        x = np.sum([_PASS_FEATURES, *rows], axis=0) / max(seconds, 1e-6)
        self._gram = _DECAY * self._gram + np.outer(x, x)
        self._moments = _DECAY * self._moments + x
        self._weights = _fit(self._gram, self._moments)


def _fit(gram: np.ndarray, moments: np.ndarray) -> list[float]:
    """Solves the normal equations outright, leaving out the most negative term until none is negative.

    The first passes look alike, so an iterative method would need hundreds of them to tell the terms apart. The
    ridge shares the time among terms that cannot be told apart yet, so that none of them seems free.
    """
    scales = np.sqrt(np.maximum(gram.diagonal(), 1e-12))
    system = gram / np.outer(scales, scales) + _RIDGE * np.eye(_NUM_FEATURES)
    targets = moments / scales
    weights = np.linalg.solve(system, targets)
    while weights.min() < 0:
        dropped = weights.argmin()
        system[dropped, :] = 0
        system[:, dropped] = 0
        system[dropped, dropped] = 1
        targets[dropped] = 0
        weights = np.linalg.solve(system, targets)
    return (weights / scales).tolist()
