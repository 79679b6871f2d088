"""The narrow formats of the KV cache, written out once more in float64 from their description."""

import torch

PAGE_SIZE = 16
BITS = {"int8": 8, "int4": 4}


def poison(layer):
    for tensor in layer:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 119)


def rotation(size, bits):
    """From a head to its stored features."""
    width = next(width for width in range(size, size + 32) if width % (128 // bits) == 0)
    block = next(block for block in (64, 32, 16) if width % block == 0)
    signs = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(block)] for row in range(block)])
    return torch.kron(torch.eye(width // block), signs).double()[:size] / block**0.5


def to_bfloat16(x):
    return x.float().bfloat16().double()


def quantized(x, bits):
    matrix = rotation(x.shape[-1], bits)
    x = x @ matrix
    limit = 2 ** (bits - 1)
    peak = x.gather(-1, x.abs().argmax(-1, keepdim=True))
    levels = (x / to_bfloat16(-peak / limit)).nan_to_num().round().clamp(-limit, limit - 1)
    scale = to_bfloat16((levels * x).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True)).nan_to_num()
    return (levels * scale) @ matrix.T


def as_cached(key, value, cache_dtype):
    """A sequence's keys and values (tokens, heads, size), as a cache of this type should give them back."""
    key, value = key.double(), value.double()
    if cache_dtype == "bfloat16":
        return to_bfloat16(key), to_bfloat16(value)
    if cache_dtype not in BITS:
        return key, value
    anchors = to_bfloat16(key[::PAGE_SIZE]).repeat_interleave(PAGE_SIZE, 0)[: len(key)]
    along = to_bfloat16((key * anchors).sum(-1, keepdim=True) / anchors.square().sum(-1, keepdim=True)) * anchors
    return along + quantized(key - along, BITS[cache_dtype]), quantized(value, BITS[cache_dtype])


def read_back(layer, pages, key, value):
    """What the pages hold for as many tokens, and for heads as wide, as `key` and `value` have."""
    keys, values, _, anchors, scales = (tensor.cpu()[pages] if tensor.numel() else None for tensor in layer)

    def by_token(x):
        return x.transpose(1, 2).flatten(0, 1)[: len(key)].double()

    keys, values = by_token(keys.mT), by_token(values)
    if scales is None:
        return keys, values[..., : value.shape[-1]]
    bits = 4 if layer.keys.dtype == torch.uint8 else 8
    if bits == 4:
        keys, values = ((torch.cat([x % 16, x // 16], -1) + 8) % 16 - 8 for x in (keys, values))
    key_scales, anchor_weights, value_scales = by_token(scales.mT).split(1, -1)
    anchors = anchors.double().repeat_interleave(PAGE_SIZE, 0)[: len(key)]
    return (
        anchor_weights * anchors + (keys * key_scales) @ rotation(key.shape[-1], bits).T,
        (values * value_scales) @ rotation(value.shape[-1], bits).T,
    )


def assert_quantized(stored, key, value, cache_dtype):
    """Nearly every head is as `as_cached` says. In a few, fp32 has rounded a near tie the other way."""
    for ours, wanted, given in zip(stored, as_cached(key, value, cache_dtype), (key, value), strict=True):
        errors = (ours - wanted).norm(dim=-1) / given.double().norm(dim=-1)
        assert (errors > 1e-5).sum() <= 1 + 0.02 * errors.numel()
        assert errors.max() <= {"int8": 0.03, "int4": 0.3}.get(cache_dtype, 0)
