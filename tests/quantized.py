"""Quantized weights and models for tests."""

import shutil

import torch

from atoll.kernels.quantized.block_types import Q4_0
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.loading import source
from atoll.quantization import weights_file
from atoll.quantization.rounding import quantize

_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
"""Where a block has its fp16 numbers, if not just at its start."""


def random_blocks(block_type, *shape, seed=0):
    """A tensor whose every bit is random, but for scales of a sensible size."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel() // block_type.size
    blocks = torch.randint(256, (count, block_type.num_bytes), generator=generator, dtype=torch.uint8)
    if block_type.name == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 4 + 118
    elif block_type.name in ("NF4", "FP8"):
        blocks[:, :4] = (0.01 * torch.rand(count, 1, generator=generator)).view(torch.uint8)
        if block_type.name == "FP8":
            blocks[:, 4:] &= 0xFE  # 0x7F and 0xFF are NaN.
    else:
        for start in _HALVES.get(block_type.name, (0,)):
            blocks[:, start : start + 2] = (0.002 * torch.randn(count, 1, generator=generator)).half().view(torch.uint8)
    return QuantizedTensor(blocks.view(*shape[:-1], -1), block_type)


def quantized_twins(folder, out, block_type=Q4_0):
    """Two folders with the same values: one packed, and one in fp32 that stock transformers loads."""
    model = source.load_model(folder)
    tensors = model.state_dict()
    for name in dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys():
        del tensors[name]
    for name, parameter in model.named_parameters():
        is_router = name.endswith(("gate.weight", "router.weight"))
        if parameter.ndim > 1 and parameter.shape[-1] % block_type.size == 0 and not is_router:
            tensors[name] = quantize(parameter, block_type)
            parameter.data = dequantized(tensors[name])
    packed = out / "packed"
    expanded = out / "expanded"
    for twin in (packed, expanded):
        shutil.copytree(folder, twin, ignore=shutil.ignore_patterns("*.safetensors*"))
    weights_file.write_quantized(packed / weights_file.NAME, tensors)
    model.save_pretrained(expanded)
    return packed, expanded
