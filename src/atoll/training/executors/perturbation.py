"""A random direction in the space of the weights. It is never stored, and any device can make any part of it.

Drawing a normal number for each weight would take longer than a forward pass of hundreds of tokens. So each direction
draws one pool of them, and each window of a tensor reads the pool at a random offset, with a random sign. Its values
are still standard normal and uncorrelated, which is all that the estimate of a gradient rests on.

A zeroth-order run's log of slopes means nothing without this very function, so it must never change.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from atoll.core.seeds import derive

WINDOW = 2**17


def direction_key(seed: int, step: int, index: int) -> int:
    return derive(seed, "direction", step, index)


class Direction:
    def __init__(self, key: int, device: torch.device) -> None:
        # numpy promises that this generator's numbers stay the same. torch's differ between devices.
        pool = np.random.RandomState(divmod(key, 2**32)).standard_normal(2 * WINDOW)
        self._key = key
        self._pool = torch.from_numpy(pool).to(device, torch.float32)

    def add(self, name: str, start: int, values: Tensor, scale: float, out: Tensor) -> Tensor:
        """out = values + scale x the direction, from `start` on in the flat tensor `name`. `out` may be `values`."""
        for span, noise, sign in self._windows(name, start, start + len(values)):
            torch.add(values[span], noise, alpha=sign * scale, out=out[span])
        return out

    def values(self, name: str, start: int, stop: int) -> Tensor:
        zeros = self._pool.new_zeros(stop - start)
        return self.add(name, start, zeros, 1.0, zeros)

    def _windows(self, name: str, start: int, stop: int) -> Iterator[tuple[slice, Tensor, int]]:
        for window in range(start // WINDOW, -(-stop // WINDOW)):
            low = max(start, window * WINDOW)
            high = min(stop, (window + 1) * WINDOW)
            flip, offset = divmod(derive(self._key, name, window) % (2 * WINDOW), WINDOW)
            noise = self._pool.narrow(0, offset + low % WINDOW, high - low)
            yield slice(low - start, high - start), noise, 1 - 2 * flip


@dataclass(frozen=True)
class Perturbation:
    """weights = shrink x weights + scale x a direction. Only matrices shrink."""

    key: int
    scale: float
    shrink: float = 1.0
