"""Matmuls on a GPU with packed weights, which are expanded for each call and a bounded number of rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

ExpandRows = Callable[[slice], Tensor]
"""Gives those rows of the weights, in the type of the matmul."""

MAX_EXPANDED_BYTES = 128 << 20
"""Any matrix in a block of an 8B model fits in 16 bits."""
_ROW_MULTIPLE = 16


def row_spans(num_rows: int, row_bytes: int) -> list[slice]:
    step = max(MAX_EXPANDED_BYTES // (row_bytes * _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
    return [slice(first, min(first + step, num_rows)) for first in range(0, num_rows, step)]


def by_outputs(x: Tensor, spans: list[slice], outputs_of: Callable[[slice], Tensor]) -> Tensor:
    """The outputs of all spans, side by side."""
    if len(spans) == 1:
        return outputs_of(spans[0])
    y = x.new_empty(*x.shape[:-1], spans[-1].stop)
    for span in spans:
        y[..., span] = outputs_of(span)
    return y


def summed(spans: list[slice], term_of: Callable[[slice], Tensor]) -> Tensor:
    """The terms of all spans, added in fp32."""
    first = term_of(spans[0])
    if len(spans) == 1:
        return first
    total = first.to(torch.float32)
    for span in spans[1:]:
        total += term_of(span)
    return total.to(first.dtype)


def expanded_linear(x: Tensor, num_outputs: int, expand: ExpandRows, bias: Tensor | None) -> Tensor:
    def outputs_of(span: slice) -> Tensor:
        return F.linear(x, expand(span), None if bias is None else bias[span].to(x.dtype))

    return by_outputs(x, row_spans(num_outputs, x.shape[-1] * x.itemsize), outputs_of)


def expanded_input_gradient(dy: Tensor, num_inputs: int, expand: ExpandRows) -> Tensor:
    return summed(row_spans(dy.shape[-1], num_inputs * dy.itemsize), lambda span: dy[..., span] @ expand(span))
