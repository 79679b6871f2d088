"""How long a pass takes, fitted to the passes so far."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import partial

from atoll.serving.schedule.sequence import Piece

_KEPT, _SWEEPS = 0.99, 4
_FEATURES = range(4)


def _features(start: int, count: int) -> tuple[float, ...]:
    """No pass, but the tokens, the keys that they read from memory, and the pairs of a query and a key."""
    return 0, count, start, count * (start + count / 2)


class Costs:
    """Least squares on the relative error, with no negative term, and a memory of about a hundred passes."""

    def __init__(self) -> None:
        self._weights = [0.0 for _ in _FEATURES]
        self._gram, self._moments = [[0.0 for _ in _FEATURES] for _ in _FEATURES], [0.0 for _ in _FEATURES]

    @property
    def base_s(self) -> float:
        return self._weights[0]

    def piece_s(self, start: int, count: int) -> float:
        return sum(w * x for w, x in zip(self._weights, _features(start, count), strict=True))

    def pass_s(self, pieces: Iterable[Piece]) -> float:
        return self.base_s + sum(self.piece_s(piece.start, len(piece.tokens)) for piece in pieces)

    def tokens_in(self, seconds: float, start: int, most: int) -> int:
        return bisect_right(range(1, most + 1), seconds, key=partial(self.piece_s, start))

    def observe(self, pieces: Iterable[Piece], seconds: float) -> None:
        rows = [(1, 0, 0, 0), *(_features(piece.start, len(piece.tokens) + len(piece.guesses)) for piece in pieces)]
        x = [sum(column) / max(seconds, 1e-6) for column in zip(*rows, strict=True)]
        gram, moments, weights = self._gram, self._moments, self._weights
        for i in _FEATURES:
            gram[i] = [_KEPT * gram[i][j] + x[i] * x[j] for j in _FEATURES]
            moments[i] = _KEPT * moments[i] + x[i]
        for i in [*_FEATURES] * _SWEEPS:
            if gram[i][i] > 1e-12:
                rest = moments[i] - sum(g * w for g, w in zip(gram[i], weights, strict=True))
                weights[i] = max(weights[i] + rest / gram[i][i], 0.0)
