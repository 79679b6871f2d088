"""Compares atoll's reading of pre-quantized weights with the libraries that write them. It needs bitsandbytes."""

import argparse
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import bitsandbytes
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.loading import source
from atoll.models.loading.weights import resident_model, stored_tensors
from atoll.quantization.prequantized.methods import read_method, split_tensors

SHAPE = 256, 384
GROUP = 128
TOLERANCE = 4e-3
"""The libraries dequantize in 16 bits."""


def compare(label, settings, parts, expected):
    method = read_method(settings)
    quantized, _ = split_tensors(method, {f"layer.{name}": each for name, each in parts.items() if each is not None})
    conversion = method.convert(quantized["layer.weight"])
    weight = torch.cat(list(conversion.pieces("layer.weight")))
    if not isinstance(conversion.target, torch.dtype):
        weight = QuantizedTensor(weight, conversion.target)
    error = float((dequantized(weight, torch.float32) - expected).abs().max() / expected.abs().max())
    print(f"{label:58} {getattr(conversion.target, 'name', conversion.target)!s:15} {error:.1e}")
    return error < TOLERANCE


def load_file_as_module(path):
    """These packages' `__init__` files import what only an older transformers has."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def check_bitsandbytes():
    settings = {"quant_method": "bitsandbytes"}
    weight = torch.randn(SHAPE)
    for kind, size, nested, storage in (
        ("nf4", 64, False, torch.uint8),
        ("nf4", 256, True, torch.bfloat16),
        ("fp4", 64, True, torch.uint8),
    ):
        options = {"blocksize": size, "compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
        packed, state = bitsandbytes.functional.quantize_4bit(weight, **options)
        parts = {"weight": packed} | {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        expected = bitsandbytes.functional.dequantize_4bit(packed, state)
        yield compare(f"bitsandbytes {kind}, blocks of {size}, nested {nested}", settings, parts, expected)
    codes, scales, _ = bitsandbytes.functional.int8_vectorwise_quant(weight.half())
    expected = bitsandbytes.functional.int8_vectorwise_dequant(codes, scales)
    yield compare("bitsandbytes LLM.int8", settings, {"weight": codes, "SCB": scales}, expected)


def random_layer(bits, symmetric, groups):
    """A layer whose weights lie on their levels, with its scales and zeros."""
    grid = SHAPE[0], SHAPE[1] // GROUP
    scales = (0.01 + 0.01 * torch.rand(grid)).half().float()
    zeros = (torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, grid)).float()
    layer = torch.nn.Linear(*SHAPE[::-1], bias=False)
    layer.weight.data = (torch.randint(2**bits, SHAPE) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def check_gptq(packages):
    library = load_file_as_module(packages / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    for bits, symmetric, desc_act in ((2, 0, 0), (3, 0, 0), (4, 1, 0), (4, 0, 0), (4, 0, 1), (8, 1, 0), (8, 0, 0)):
        groups = (torch.randperm(SHAPE[1]) if desc_act else torch.arange(SHAPE[1])).int() // GROUP
        packed = library.QuantLinear(bits, GROUP, *SHAPE[::-1], bias=False)
        packed.pack(*random_layer(bits, symmetric, groups), groups)
        settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": bool(desc_act)}
        label = f"AutoGPTQ {bits} bits, sym {symmetric}, desc_act {desc_act}"
        yield compare(label, settings, packed.state_dict(), packed(torch.eye(SHAPE[1])).T)


def check_awq(packages):
    library = load_file_as_module(packages / "awq/utils/packing_utils.py")
    grid = SHAPE[1] // GROUP, SHAPE[0]
    words, zeros = (torch.randint(-(2**31), 2**31, (rows, SHAPE[0] // 8)).int() for rows in (SHAPE[1], grid[0]))
    parts = {"qweight": words, "qzeros": zeros, "scales": torch.rand(grid).half()}
    expected = library.dequantize_gemm(*parts.values(), 4, GROUP).T
    yield compare("AutoAWQ gemm", {"quant_method": "awq", "group_size": GROUP}, parts, expected)


def check_compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    for preset, name, tile in (
        ("W4A16", "pack-quantized", (1, GROUP)),
        ("W4A16_ASYM", "pack-quantized", (1, GROUP)),
        ("W8A8", "int-quantized", (1, SHAPE[1])),
        ("FP8", "float-quantized", SHAPE),
        ("FP8_DYNAMIC", "float-quantized", (1, SHAPE[1])),
        ("FP8_BLOCK", "float-quantized", (GROUP, GROUP)),
        ("MXFP4A16", "mxfp4-pack-quantized", (1, 32)),
    ):
        scheme = preset_name_to_scheme(preset, ["Linear"])
        weight = torch.randn(SHAPE).bfloat16()
        tiles = weight.view(SHAPE[0] // tile[0], tile[0], -1, tile[1])
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
        compressor = BaseCompressor.get_value_from_registry(name)
        parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        groups = {"group_0": scheme.model_dump(mode="json")}
        settings = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}
        yield compare(f"compressed-tensors {preset}", settings, parts, compressor.decompress(parts, scheme)["weight"])


@torch.no_grad()
def check_model(name, folder):
    """The reference is stock transformers, with the weights that bitsandbytes dequantizes from the saved folder."""
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"],
    )
    origin = source.resolve(name)
    options = {"device_map": "cpu", "dtype": torch.float32}
    AutoModelForCausalLM.from_pretrained(origin, quantization_config=settings, **options).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(origin)
    tokenizer.save_pretrained(folder)
    ids = tokenizer("The capital of France is Paris, and that of Italy is", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(folder, **options).dequantize()(ids).logits
    start = time.perf_counter()
    stored_tensors(folder)
    seconds = time.perf_counter() - start
    error = float((resident_model(folder, torch.float32)(ids).logits - expected).abs().max())
    print(f"{name} in NF4: read in {seconds:.1f} s; logits of up to {expected.abs().max():.0f} differ by {error:.1e}")
    return error < 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, help="a folder with compressed-tensors, auto-gptq and autoawq")
    parser.add_argument("--model", help="an unquantized model to save in NF4")
    parser.add_argument("--keep", type=Path, help="where to keep that NF4 folder")
    arguments = parser.parse_args()
    source.quiet_libraries()
    torch.manual_seed(0)
    print(f"{'written by':58} {'kept as':15} largest error, as a share of the largest weight")
    passed = list(check_bitsandbytes())
    if arguments.packages:
        sys.path.append(str(arguments.packages))
        passed += [*check_gptq(arguments.packages), *check_awq(arguments.packages), *check_compressed_tensors()]
    if arguments.model:
        with tempfile.TemporaryDirectory() as scratch:
            passed.append(check_model(arguments.model, arguments.keep or Path(scratch)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
