"""From a `quantization_config` to its reader, and from a model's stored tensors to its quantized weights."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from torch import Tensor

from atoll.quantization.prequantized.base import Method, Parts, require_supported
from atoll.quantization.prequantized.bitsandbytes import Bitsandbytes
from atoll.quantization.prequantized.compressed_tensors import CompressedTensors
from atoll.quantization.prequantized.floats import Fp8, Mxfp4
from atoll.quantization.prequantized.gptq import Awq, Gptq

_METHODS: dict[str, type[Method]] = {
    "bitsandbytes": Bitsandbytes,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
}
_OF_ACTIVATIONS = re.compile(r".*(\.(input|output|q|k|v|kv)|[._]activation)_(scale|scale_ub|zero_point)")
"""For quantizing activations and the KV cache, which atoll does in its own way or not at all."""
_PLAIN_SUFFIXES = (".weight", "_proj")


def read_method(settings: Any) -> Method:
    """Raises `ValueError`, with a clause, for a method or a variant that atoll does not read."""
    if not isinstance(settings, dict):
        raise ValueError("it is not a JSON object")
    name = settings.get("quant_method")
    if not name and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        name = "bitsandbytes"
    require_supported("quant_method", name, *_METHODS)
    try:
        return msgspec.convert(settings, _METHODS[str(name)])
    except msgspec.ValidationError as error:
        raise ValueError(f"the method is {name}, but {error}") from None


def split_tensors(method: Method, stored: Mapping[str, Tensor]) -> tuple[dict[str, Parts], dict[str, Tensor]]:
    """The parts of each quantized weight by its name, and the other tensors. It reads no tensor's values."""
    plain = {name: tensor for name, tensor in stored.items() if not _OF_ACTIVATIONS.fullmatch(name)}
    quantized = {}
    for name in list(plain):
        marker = next((each for each in method.markers if name.endswith(each)), None)
        if marker:
            prefix = name.removesuffix(marker)
            suffixes = [each for each in (marker, *method.suffixes) if prefix + each in plain]
            parts = Parts(prefix, {suffix: plain.pop(prefix + suffix) for suffix in suffixes})
            quantized[method.weight_name(parts)] = parts

    # transformers would ignore these, or take their codes for weights.
    own_suffixes = tuple(suffix for suffix in method.suffixes if suffix not in _PLAIN_SUFFIXES)
    for name, tensor in plain.items():
        holds_codes = name.endswith(_PLAIN_SUFFIXES) and (tensor.itemsize == 1 or not tensor.is_floating_point())
        if name.endswith(".act.scales"):
            raise ValueError(f"{name[:200]} scales an activation function, which atoll does not support.")
        if holds_codes or name.endswith(own_suffixes) or name in quantized:
            raise ValueError(f"{name[:200]} is not part of a complete quantized matrix.")
    if not quantized:
        raise ValueError("none is quantized as config.json says. If they are plain, remove its quantization_config.")
    return quantized, plain
