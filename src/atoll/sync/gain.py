"""How much longer an island's own Adam step must be, for the islands' mean step to be as long as the exact one.

Adam divides by the gradient's size. An island's gradient is noisier, so larger, than the whole batch's, and the mean
of the islands' steps comes out short: by nothing if their gradients agree, by the root of their number if they are
pure noise. The signs of a few coordinates tell how well they agree.
"""

import math

import torch
from torch import Tensor

from atoll.core.seeds import derive

NUM_SIGNS = 256
_MEMORY = 0.9


def sample_signs(gradients: Tensor, step: int) -> Tensor:
    """The same coordinates on every island, and other ones at every step."""
    generator = torch.Generator().manual_seed(derive("signs", step))
    indices = torch.randint(len(gradients), (NUM_SIGNS,), generator=generator)
    return gradients[indices.to(gradients.device)].nan_to_num_().sign_().to(torch.int8)


class Gain:
    def __init__(self) -> None:
        self.state = torch.tensor([0.0, 0.0, 1.0], dtype=torch.float64)
        """Over pairs of islands, with a fading memory: the sum of their signs' products, and how many were not zero.
        Then the factor that follows from these.
        """

    @property
    def factor(self) -> float:
        return self.state[2].item()

    def observe(self, signs: Tensor) -> None:
        """`signs` has a row for each island."""
        totals, counts = signs.sum(0), signs.abs().sum(0)
        self.state[:2].mul_(_MEMORY).add_(torch.stack([totals**2 - counts, counts**2 - counts]).sum(1).cpu())
        products, count = self.state[:2].tolist()
        # Two normal variables with correlation c have signs whose product has the mean 2 asin(c) / pi.
        correlation = math.sin(math.pi / 2 * max(products / count, 0.0)) if count else 1.0
        self.state[2] = math.sqrt(len(signs) / (1 + (len(signs) - 1) * correlation))
