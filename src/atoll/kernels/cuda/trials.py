"""The `Trial` of each training kernel. The reference runs on the CPU, so a fault of the GPU cannot spoil both.

A trial's arguments after the device are the kernel's variant. The other sizes are odd, and span several programs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.base import LogitSettings, PackedSequences
from atoll.kernels.cuda.attention import MaskKind, VarlenCall, VarlenKernel
from atoll.kernels.reference.adamw8bit import MAX_ROOT_CODE, ROOT_BITS, AdamW8bitStep
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.kernels.reference.tiled_attention import AttentionBlock, ScoreSettings, empty_accumulator

Pairs = Iterator[tuple[Tensor, Tensor]]

_CPU = torch.device("cpu")
_REFERENCE = ReferenceBackend(_CPU, torch.float32)
_TOKENS = 37
_LOGITS_TOKENS = 5
_EPS = 0.25
"""Large enough to show if it is left out."""
_SEQUENCE_LENGTHS = (1, 131, 18, 67)
_GROUP_SIZES = (13, 0, 1, 150, 0)
_FLAT_VALUES = 4099


def triton_kernels() -> Any:
    """Only a trial may be the first to call this, since Triton may be missing."""
    from atoll.kernels.cuda import triton_kernels

    return triton_kernels


class _Random:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=_CPU).to(dtype)


def _on(device: torch.device, *arguments: Any) -> list[Any]:
    return [each.to(device) if isinstance(each, Tensor) else each for each in arguments]


def _pairs(fast: Sequence[Tensor | None], reference: Sequence[Tensor | None]) -> Pairs:
    for ours, expected in zip(fast, reference, strict=True):
        if expected is not None:
            assert ours is not None
            yield ours, expected


def rms_norm(
    device: torch.device,
    width: int,
    x_dtype: torch.dtype,
    term_dtype: torch.dtype | None,
    weight_dtype: torch.dtype,
    dtype: torch.dtype,
) -> Pairs:
    random = _Random()
    term = None if term_dtype is None else random(term_dtype, _TOKENS, width)
    arguments = random(x_dtype, _TOKENS, width), term, random(weight_dtype, width), _EPS, dtype
    return _pairs(triton_kernels().norm.forward(*_on(device, *arguments)), _REFERENCE.add_rms_norm(*arguments))


def rms_norm_backward(
    device: torch.device,
    width: int,
    dy_dtype: torch.dtype,
    d_total_dtype: torch.dtype | None,
    total_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    term_dtype: torch.dtype | None,
    trains_weight: bool,
) -> Pairs:
    random = _Random()
    total = random(total_dtype, _TOKENS, width)
    weight = random(weight_dtype, width)
    _, inverse_rms = _REFERENCE.rms_norm(total, weight, _EPS)
    # A part along the input, without which that term of the gradient would be too small to check.
    dy = random(dy_dtype, _TOKENS, width) + (total * weight).to(dy_dtype)
    d_total = None if d_total_dtype is None else random(d_total_dtype, _TOKENS, width)
    arguments = dy, d_total, total, weight, inverse_rms, term_dtype, trains_weight
    return _pairs(
        triton_kernels().norm.backward(*_on(device, *arguments)), _REFERENCE.add_rms_norm_backward(*arguments)
    )


def rope(device: torch.device, layouts: Sequence[tuple[Any, ...]], is_backward: bool) -> Pairs:
    """`layouts` has the type, the shape of one token and the strides of q, k, v, cos and sin."""
    random = _Random()
    on_host = []
    on_device = []
    for dtype, shape, strides in layouts:
        sizes = (_TOKENS, *shape)
        memory = random(dtype, 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)))
        on_host.append(memory.as_strided(sizes, strides).float())
        on_device.append(memory.to(device).as_strided(sizes, strides))
    fast = triton_kernels().rope.rotate(on_device[:3], on_device[3], on_device[4], is_backward)
    return _pairs(fast, _REFERENCE.rope_qkv(on_host[:3], on_host[3], on_host[4], is_backward))


def adamw8bit(device: torch.device) -> Pairs:
    random = _Random()
    weights = torch.zeros(_FLAT_VALUES, device=_CPU)
    codes = torch.zeros(_FLAT_VALUES, dtype=torch.int16, device=_CPU)
    first, second = (
        AdamW8bitStep.of(0.5, 0.25, (0.9, 0.95), _EPS, torch.tensor(count, device=_CPU)) for count in (0.0, 1.0)
    )
    _REFERENCE.adamw8bit_update(weights, random(torch.float32, _FLAT_VALUES), codes, first)
    gradients = random(torch.float32, _FLAT_VALUES)
    fast_weights, fast_gradients, fast_codes, coefficients = _on(device, weights, gradients, codes, second.coefficients)
    triton_kernels().adamw8bit.update(
        fast_weights, fast_gradients, fast_codes, replace(second, coefficients=coefficients)
    )
    _REFERENCE.adamw8bit_update(weights, gradients, codes, second)
    yield fast_weights, weights

    # A difference in the last bit may round a few moments to the neighboring code.
    fast_codes = fast_codes.cpu()
    ratio_errors = (fast_codes >> ROOT_BITS) - (codes >> ROOT_BITS)
    root_errors = (fast_codes & MAX_ROOT_CODE) - (codes & MAX_ROOT_CODE)
    errors = torch.maximum(ratio_errors.abs(), root_errors.abs())
    is_excused = (errors == 1) & (errors.count_nonzero() < _FLAT_VALUES // 100)
    yield torch.where(is_excused, codes, fast_codes), codes


def swiglu(device: torch.device, width: int, dtype: torch.dtype) -> Pairs:
    gate_up = _Random()(dtype, _TOKENS, width)
    yield triton_kernels().swiglu.forward(gate_up.to(device)), _REFERENCE.swiglu(gate_up.float())


def swiglu_backward(device: torch.device, width: int, dy_dtype: torch.dtype, dtype: torch.dtype) -> Pairs:
    random = _Random()
    dy = random(dy_dtype, _TOKENS, width // 2)
    gate_up = random(dtype, _TOKENS, width)
    fast = triton_kernels().swiglu.backward(dy.to(device), gate_up.to(device))
    return _pairs(fast, _REFERENCE.swiglu_backward(dy.float(), gate_up.float()))


def cross_entropy(device: torch.device, width: int, dtype: torch.dtype, has_softcap: bool) -> Pairs:
    random = _Random()
    settings = LogitSettings(dtype, first_token=3, scale=1.5, softcap=4.0 if has_softcap else None, temperature=0.8)
    logits = random(dtype, _LOGITS_TOKENS, width)
    # The slice's ends, its middle, and tokens of other slices.
    targets = settings.first_token + torch.tensor([0, width - 1, width // 2, -1, width])
    factors = 100 * random(torch.float32, _LOGITS_TOKENS, 1)
    fast, fast_targets = triton_kernels().softmax.partial_softmax(*_on(device, logits, targets), settings)
    reference, reference_targets = _REFERENCE.partial_softmax(logits, targets, settings)
    logsumexp = reference.logsumexp()
    yield fast_targets, reference_targets
    yield (fast.logsumexp().cpu() - logsumexp).exp(), torch.ones_like(logsumexp)
    d_logits, _ = fast.gradient(*_on(device, logsumexp, targets, settings, factors))
    expected, remaining = reference.gradient(logsumexp, targets, settings, factors)
    expected = expected if remaining is None else expected * remaining
    yield d_logits, expected
    # Rows without a target show the probabilities alone, which are far smaller than a target's gradient.
    yield d_logits[-2:], expected[-2:]


def weight_gradient(device: torch.device, dtype: torch.dtype) -> Pairs:
    random = _Random()
    total = random(torch.float32, 24, 40) * 5
    dy = random(dtype, _TOKENS, 48)
    x = random(dtype, _TOKENS, 40)
    fast = total.to(device)
    torch.addmm(fast, dy.to(device)[:, 8:32].T, x.to(device), out_dtype=torch.float32, out=fast)
    yield fast, total + dy[:, 8:32].float().T @ x.float()


def grouped_mm(device: torch.device, dtype: torch.dtype) -> Pairs:
    """Both layouts of the matrices, and their gradient, which must be zero for a group with no rows."""
    random = _Random()
    x = random(dtype, sum(_GROUP_SIZES), 24)
    dy = random(dtype, sum(_GROUP_SIZES), 40)
    matrices = random(dtype, len(_GROUP_SIZES), 24, 40)
    ends = torch.tensor(list(accumulate(_GROUP_SIZES)), dtype=torch.int32)
    groups = list(zip(x.float().split(_GROUP_SIZES), dy.float().split(_GROUP_SIZES), matrices.float(), strict=True))
    x, dy, matrices, ends = _on(device, x, dy, matrices, ends)
    yield F.grouped_mm(x, matrices, offs=ends), torch.cat([rows @ matrix for rows, _, matrix in groups])
    yield F.grouped_mm(dy, matrices.mT, offs=ends), torch.cat([d_rows @ matrix.T for _, d_rows, matrix in groups])
    # The allocator is likely to give the next output this memory again.
    torch.full_like(matrices, torch.nan)
    yield F.grouped_mm(x.T, dy, offs=ends), torch.stack([rows.T @ d_rows for rows, d_rows, _ in groups])


def attention(
    device: torch.device,
    kernel: VarlenKernel,
    dtype: torch.dtype,
    sizes: tuple[int, int],
    is_grouped: bool,
    mask: MaskKind,
) -> Pairs:
    """One block of ring attention, with its log-sum-exps, and then packed sequences if they can have this mask."""
    scores = ScoreSettings({"window": 29, "shifted window": 200}.get(mask), 1.2 * sizes[0] ** -0.5, None)
    is_diagonal = mask in ("causal", "window")
    queries = range(100, 231)
    keys = queries if is_diagonal else range(45)
    block = AttentionBlock(queries, keys, slice(0, len(queries)), slice(0, len(keys)))
    call = VarlenCall.of_block(block, scores.window, scores.scale, device)
    assert call.mask == mask
    inputs, output, lse, gradients = _attention_case(scores, [block], dtype, sizes, is_grouped)
    q, k, v, d_output = _on(device, *inputs)
    fast_output, fast_lse = kernel.forward(call, q, k, v)
    yield fast_output, output
    yield (kernel.lse_by_token(fast_lse, len(q)).cpu() - lse).exp(), torch.ones_like(lse)
    given_lse = kernel.lse_for_backward(lse.to(device))
    yield from _pairs(kernel.backward(call, q, k, v, fast_output, d_output, given_lse), gradients)
    if not is_diagonal:
        return

    spans = [slice(start, stop) for start, stop in pairwise([0, *accumulate(_SEQUENCE_LENGTHS)])]
    blocks = [AttentionBlock(range(s.start, s.stop), range(s.start, s.stop), s, s) for s in spans]
    call = VarlenCall.of_sequences(PackedSequences(list(_SEQUENCE_LENGTHS), device), scores.window, scores.scale)
    inputs, output, _, gradients = _attention_case(scores, blocks, dtype, sizes, is_grouped)
    q, k, v, d_output = _on(device, *inputs)
    fast_output, fast_lse = kernel.forward(call, q, k, v)
    yield fast_output, output
    yield from _pairs(kernel.backward(call, q, k, v, fast_output, d_output, fast_lse), gradients)


def _attention_case(
    scores: ScoreSettings, blocks: list[AttentionBlock], dtype: torch.dtype, sizes: tuple[int, int], is_grouped: bool
) -> tuple[list[Tensor], Tensor, Tensor, list[Tensor]]:
    """q, k, v and the output's gradient. Then the reference's output, log-sum-exps and gradients."""
    random = _Random()
    key_size, value_size = sizes
    query_shape = blocks[-1].query_rows.stop, 4 if is_grouped else 2
    key_shape = blocks[-1].key_rows.stop, 2
    shapes = [(*query_shape, key_size), (*key_shape, key_size), (*key_shape, value_size), (*query_shape, value_size)]
    inputs = [random(dtype, *shape) for shape in shapes]
    q, k, v, d_output = (x.float() for x in inputs)
    total = empty_accumulator(q, value_size)
    scores.attend(q, k, v, blocks, total)
    output = total[..., :-1].contiguous()
    lse = total[..., -1].contiguous()
    gradients = [torch.zeros_like(x) for x in (q, k, v)]
    scores.backward([q, k, v, output, d_output, lse], blocks, *gradients)
    return inputs, output, lse, gradients
