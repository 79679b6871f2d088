"""The Hessian of a linear layer's squared output error: the second moments of its inputs, ordered and factored."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.kernels.base import Backend

SPAN = 32
"""So many neighboring columns stay together in the order, as do the halves of each. So every type's groups do."""
_TILE = 512
_MIN_DAMPING = 0.1
"""Ten times GPTQ's usual value. It costs little on text like the calibration text, and gains much on any other."""
_DAMPING_PER_COLUMN = 2.0
"""Times the columns per token. Few tokens give false correlations, and rounding would lean on them."""
_PRIOR_TOKENS = 64
"""With fewer tokens than this, the columns count as about equally important."""


@dataclass(frozen=True)
class Hessian:
    """`matrix` = `lower` @ diag(`pivots`) @ `lower`.T. Their columns are in `order`, the most important last."""

    order: Tensor
    matrix: Tensor
    """In the type that large matmuls are made in."""
    lower: Tensor
    pivots: Tensor
    """What an error in a column costs once the columns before it have made up for it."""

    @classmethod
    def of(cls, moments: Tensor, num_tokens: int, dtype: torch.dtype = torch.float32) -> "Hessian":
        """`moments` is the sum of the inputs' outer products, and is overwritten."""
        order = _order(moments.diagonal())
        matrix = torch.index_select(moments.index_select(0, order), 1, order, out=moments)
        diagonal = matrix.diagonal()
        typical = diagonal.sort().values[len(diagonal) // 2].item() or diagonal.mean().item() or 1.0
        matrix /= typical
        undamped = diagonal.clone()
        damping = _MIN_DAMPING + _DAMPING_PER_COLUMN * len(matrix) / num_tokens
        while True:
            # It weakens all correlations, and makes room for columns that the text has left quiet.
            diagonal.copy_(undamped + damping * (undamped + 1 + _PRIOR_TOKENS / num_tokens))
            lower, failure = torch.linalg.cholesky_ex(matrix)
            if not failure.item():
                break
            if damping > 16 * len(matrix):
                raise FloatingPointError("The inputs of a matrix are not finite.")
            del lower
            damping *= 4
        roots = lower.diagonal().clone()
        return cls(order, matrix.to(dtype), lower.div_(roots), roots.square())

    def remaining_shares(self) -> Tensor:
        """For each column in its own place, the share of its rounding error that the other columns cannot cancel."""
        return (self.pivots / self.matrix.diagonal().float())[self.order.argsort()]

    def errors(self, differences: Tensor) -> Tensor:
        """Each row's error, for a change of the weights that is (columns in `order`, rows)."""
        return ((self.matrix @ differences.to(self.matrix.dtype)).float() * differences).sum(0)


def second_moments(inputs: Iterable[Tensor], width: int, backend: Backend) -> Tensor:
    """The sum of `x.T @ x`, in fp32. Only the tiles of one triangle are multiplied."""
    moments = torch.zeros(width, width, device=backend.device)
    starts = range(0, width, _TILE)
    for x in inputs:
        for start in starts:
            stop = start + _TILE
            backend.add_weight_gradient(moments[start:stop, :stop], x[:, start:stop], x[:, :stop])
    for start in starts[1:]:
        moments[:start, start : start + _TILE] = moments[start : start + _TILE, :start].T
    return moments


def _order(sizes: Tensor) -> Tensor:
    """Activation order that keeps groups whole, so that a group's scale can be fitted when its turn comes."""
    order = torch.arange(len(sizes), device=sizes.device)
    for outer, inner in ((SPAN // 2, 1), (SPAN, SPAN // 2), (len(sizes), SPAN)):
        runs = order.view(-1, outer // inner, inner)
        ranks = sizes[runs].amax(2).argsort(dim=1, stable=True)
        order = runs.gather(1, ranks[..., None].expand_as(runs)).flatten()
    return order
