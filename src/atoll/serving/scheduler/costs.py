"""How long a forward pass takes, fitted to the passes so far."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import partial

import numpy as np

from atoll.serving.scheduler.sequence import ScheduledChunk

_KEPT = 0.99
_RIDGE = 1e-4
_PASS_FEATURES = (1, 0, 0, 0, 0)
_NUM_FEATURES = len(_PASS_FEATURES)


def _features(start: int, count: int) -> tuple[float, ...]:
    """No pass, but one sequence, its tokens, the keys that they read from memory, and the query-key pairs."""
    return 0, 1, count, start, count * (start + count / 2)


class PassCostModel:
    """Least squares on the relative error, with no negative term, and a memory of about a hundred passes."""

    def __init__(self) -> None:
        self._weights = [0.0] * _NUM_FEATURES
        self._gram = np.zeros((_NUM_FEATURES, _NUM_FEATURES))
        self._moments = np.zeros(_NUM_FEATURES)

    @property
    def base_s(self) -> float:
        return self._weights[0]

    def piece_s(self, start: int, count: int) -> float:
        return sum(w * x for w, x in zip(self._weights, _features(start, count), strict=True))

    def pass_s(self, pieces: Iterable[ScheduledChunk]) -> float:
        return self.base_s + sum(self.piece_s(piece.start, len(piece.tokens)) for piece in pieces)

    def tokens_in(self, seconds: float, start: int, most: int) -> int:
        return bisect_right(range(1, most + 1), seconds, key=partial(self.piece_s, start))

    def observe(self, pieces: Iterable[ScheduledChunk], seconds: float) -> None:
        rows = [_features(piece.start, len(piece.tokens) + len(piece.guesses)) for piece in pieces]
        x = np.sum([_PASS_FEATURES, *rows], axis=0) / max(seconds, 1e-6)
        self._gram = _KEPT * self._gram + np.outer(x, x)
        self._moments = _KEPT * self._moments + x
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
