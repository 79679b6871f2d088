"""Fused RMSNorm, dropout from the device's generator, and histograms of integers."""

import torch

from strict.dispatch import Kernel, lazily
from strict.generators import default_generator
from strict.rules import require
from strict.settings import settings


def _widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms_norm(inputs, normalized_shape, weight, eps):
    require(weight is None or weight.dtype == inputs.dtype, "expected the weight to have the scalar type of the input")
    wide = _widen(inputs)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    inverse_rms = (wide.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True) + eps).rsqrt()
    normalized = wide * inverse_rms
    scaled = normalized if weight is None else normalized * _widen(weight)
    return scaled.to(inputs.dtype).contiguous(), inverse_rms


def _rms_norm_backward(output_gradient, inputs, normalized_shape, inverse_rms, weight, needed):
    given = [output_gradient] if weight is None else [output_gradient, weight]
    require(all(each.dtype == inputs.dtype for each in given), "expected all tensors to have the type of the input")
    dims = list(range(-len(normalized_shape), 0))
    inverse_rms = inverse_rms.reshape(*inputs.shape[: dims[0]], *[1] * len(dims))
    normalized = _widen(inputs) * inverse_rms
    gradient = _widen(output_gradient)
    scaled = gradient if weight is None else gradient * _widen(weight)
    input_gradient = (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True)) * inverse_rms
    weight_gradient = (gradient * normalized).reshape(-1, *normalized_shape).sum(0)
    return (
        input_gradient.to(inputs.dtype).contiguous() if needed[0] else None,
        weight_gradient.to(inputs.dtype) if needed[1] and weight is not None else None,
    )


def _histc(values, *args):
    if values.is_floating_point() or settings().kind != "cuda":
        return torch.histc(values, *args)
    return torch.histc(values.double(), *args).to(values.dtype)


FORMULAS = {"_fused_rms_norm": _rms_norm, "_fused_rms_norm_backward": _rms_norm_backward, "histc": _histc}


def _dropout_formula(inputs, p, is_training, generator):
    if is_training is False:
        p = 0.0
    mask = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return inputs * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


_dropout = lazily(Kernel, "native_dropout", _dropout_formula)


def native_dropout(inputs, p, is_training):
    """The op has no argument for a generator, so the CPU's kernel would draw from the CPU's."""
    return _dropout(inputs, p, is_training, generator=default_generator(inputs.device))
