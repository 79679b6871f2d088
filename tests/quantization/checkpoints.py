"""Writers of other libraries' quantized layers, from their formats' definitions, with Python's integers.

Each takes a layer's shape, and gives its stored tensors by suffix, and the values that they stand for.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from atoll.kernels.quantized.block_types import NF4_LEVELS

FP4_LEVELS = [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
E2M1_LEVELS = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def words_of(fields, bits):
    """Each row as one long number, cut into int32."""
    size = -(-fields.shape[1] * bits // 32) * 4
    numbers = [sum(field << bits * index for index, field in enumerate(row)) for row in fields.tolist()]
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(len(fields), -1).clone()


def _integers(shape, bits, group_size, symmetric, scattered=False, dtype=torch.float16, lowest_zero=0):
    height, width = shape
    groups = torch.arange(width) // (group_size if group_size > 0 else width)
    if scattered:
        groups = groups[torch.randperm(width)]
    grid = height, int(groups.max()) + 1
    codes = torch.randint(2**bits, shape)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(lowest_zero, 2**bits, grid)
    scales = ((0.5 + torch.rand(grid)) * 0.2 / 2**bits).to(dtype)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(shape, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    is_first_format = checkpoint_format == "gptq"
    lowest_zero = int(is_first_format and bits == 3)
    codes, zeros, scales, groups, values = _integers(shape, bits, group_size, sym, desc_act, lowest_zero=lowest_zero)
    zero_words = words_of(zeros.T, bits)
    if lowest_zero:
        zero_words = words_of(zeros.T - 1, bits)
    elif is_first_format:
        zero_words -= words_of(torch.ones_like(zeros.T), bits)
    stored = {".qweight": words_of(codes, bits).T, ".qzeros": zero_words, ".scales": scales.T, ".g_idx": groups.int()}
    return stored, values


def awq(shape, group_size=32):
    codes, zeros, scales, _, values = _integers(shape, 4, group_size, False)
    order = torch.arange(shape[0]).view(-1, 4, 2).mT.flatten()
    stored = {".qweight": words_of(codes[order].T, 4), ".qzeros": words_of(zeros[order].T, 4), ".scales": scales.T}
    return stored, values


def packed_integers(shape, num_bits=4, group_size=32, symmetric=True, actorder=None):
    codes, zeros, scales, groups, values = _integers(shape, num_bits, group_size, symmetric, actorder, torch.bfloat16)
    stored = {
        ".weight_packed": words_of(codes, num_bits),
        ".weight_scale": scales,
        ".weight_shape": torch.tensor(shape),
    }
    if not symmetric:
        stored[".weight_zero_point"] = words_of(zeros.T, num_bits).T
    if actorder:
        stored[".weight_g_idx"] = groups.int()
    return stored, values


def int8(shape, suffix=".weight_scale"):
    codes, _, scales, _, values = _integers(shape, 8, -1, True, dtype=torch.float32)
    return {".weight": (codes - 128).char(), suffix: 127 * scales[:, 0] if suffix == ".SCB" else scales}, values


def fp8(shape, suffix=".weight_scale", tile=(1, 10**6)):
    weight = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
    rows, columns = (torch.arange(size) // side for size, side in zip(shape, tile, strict=True))
    scales = (0.5 + torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1)) / 500
    stored = {".weight": weight, suffix: scales.squeeze() if scales.numel() == 1 else scales}
    return stored | {".input_scale": torch.ones(1)}, weight.float() * scales[rows][:, columns]


def mxfp4(shape):
    codes = torch.randint(16, shape)
    exponents = torch.randint(120, 124, (*shape[:-1], shape[-1] // 32))
    values = torch.tensor(E2M1_LEVELS)[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, -1)
    return {
        ".weight_packed": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        ".weight_scale": exponents.byte(),
    }, values


def bnb4(shape, kind="nf4", blocksize=64, nested=False, storage=torch.uint8):
    count = shape[0] * shape[1]
    levels = torch.tensor(NF4_LEVELS if kind == "nf4" else FP4_LEVELS)
    codes = torch.randint(16, (count + count % 2,))
    absmax = 0.1 + 0.1 * torch.rand(-(-count // blocksize))
    state = {"quant_type": kind, "blocksize": blocksize, "dtype": "float16", "shape": list(shape)}
    stored = {".weight": (16 * codes[::2] + codes[1::2]).byte().view(storage)[:, None], ".weight.absmax": absmax}
    if nested:
        table = torch.linspace(-1, 1, 256) ** 3
        indices = torch.randint(256, absmax.shape)
        outer = 0.1 * torch.rand(-(-len(absmax) // 16))
        absmax = table[indices] * outer.repeat_interleave(16)[: len(absmax)] + 0.15
        state |= {"nested_blocksize": 16, "nested_dtype": "float32", "nested_offset": 0.15}
        stored |= {".weight.absmax": indices.byte(), ".weight.nested_absmax": outer, ".weight.nested_quant_map": table}
    stored[".weight.quant_map"] = levels
    stored[f".weight.quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode())).byte()
    return stored, (levels[codes[:count]] * absmax.repeat_interleave(blocksize)[:count]).view(shape)


def replace_weights(folder, out, tensors, settings=None):
    """`out` becomes a copy of the model in `folder`, with these tensors and this `quantization_config`."""
    out.mkdir()
    for path in folder.glob("*.j*"):
        (out / path.name).write_bytes(path.read_bytes())
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, out / "model.safetensors")
    if settings:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
        (out / "config.json").write_text(json.dumps(config))
    return out


def prequantized_twins(folder, out, write, settings):
    """A quantized folder, and a plain one with its values. The first layer's o_proj is left unquantized."""
    torch.manual_seed(0)
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for name, weight in plain.items():
        layer = name.removesuffix(".weight")
        if layer.endswith(("_proj", "w1", "w2", "w3", "c_attn", "c_fc")) and "0.self_attn.o_proj" not in name:
            is_conv1d = ".c_" in name
            del stored[name]
            parts, values = write(weight.T.shape if is_conv1d else weight.shape)
            stored |= {layer + suffix: tensor for suffix, tensor in parts.items()}
            plain[name] = values.T if is_conv1d else values
    return replace_weights(folder, out / "packed", stored, settings), replace_weights(folder, out / "plain", plain)
