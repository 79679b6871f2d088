"""Folders that another library has quantized. Their matrices are converted to block types once, in the cache."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.quantization import weights_file
from atoll.quantization.prequantized.base import Method, Parts
from atoll.quantization.prequantized.methods import read_method, split_tensors

_KEY = "quantization_config"
_RULES_VERSION = "1"
"""It keys the cache, so raise it with any change to what a conversion writes."""
_QUICK_BYTES = 200e6
_CONV1D_MODELS = ("gpt2", "openai-gpt")
"""Their blocks' matrices are (inputs, outputs), and quantizers store them the other way round."""


def is_prequantized(folder: Path) -> bool:
    """Whether the config says so."""
    return bool(_quantization_config(_read_config(folder)))


def refuse_random_weights(folder: Path) -> None:
    """For a folder without weights. Random ones would be saved beside a config that calls them quantized."""
    if is_prequantized(folder):
        raise UserError(
            f"{folder} has the config of a quantized model, but no weights. Copy or download them there, "
            f"or remove {_KEY} from config.json to train from random weights."
        )


def strip_config(config: Any, folder: Path) -> None:
    """Checks the `quantization_config` and removes it, or transformers would ask for its library and save it again."""
    for each in (config, config.get_text_config()):
        settings = vars(each).pop(_KEY, None)
        if settings:
            _method(settings, folder)


def converted_tensors(folder: Path, files: list[Path], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of `files`, with one mapped tensor for the parts of each quantized weight."""
    config = _read_config(folder)
    method = _method(_quantization_config(config), folder)
    quantized, plain = split_tensors(method, stored)
    key = hash_of(files, _RULES_VERSION, type(method).__name__, msgspec.json.encode(method).decode())
    cached = cached_folder("prequantized", key, lambda out: _write(method, quantized, out))
    try:
        converted = weights_file.open_quantized(cached / weights_file.NAME)
    except Exception as error:  # The system's, the library's and our own.
        raise UserError(f"The cached conversion of {folder} is damaged. Delete {cached}.") from error
    if config.get("model_type") in _CONV1D_MODELS:
        converted = {name: tensor if "lm_head" in name else tensor.T for name, tensor in converted.items()}
    return plain | converted


def _write(method: Method, quantized: Mapping[str, Parts], out: Path) -> None:
    say = ProgressDisplay().say
    num_bytes = sum(tensor.nbytes for parts in quantized.values() for tensor in parts.tensors.values())
    if num_bytes > _QUICK_BYTES:
        say(f"Converting {num_bytes / 1e9:.1f} GB of quantized weights to atoll's layout. This is done only once.")

    # Conversions hold their unpacked scales, so each is made once for the file's header and again for its data.
    like = {}
    for name, parts in quantized.items():
        like[name] = method.convert(parts).like()
        _release(parts)
    expanded = [name for name, tensor in like.items() if not isinstance(tensor, QuantizedTensor)]
    if expanded:
        say(
            f"{len(expanded)} of {len(like)} quantized matrices, such as {expanded[0]}, are expanded to floats. "
            "No block type holds their groups or zero points, as with GPTQ's desc_act."
        )

    def pieces_of(name: str) -> Iterator[Tensor]:
        for piece in method.convert(quantized[name]).pieces(name):
            yield piece
            _release(quantized[name])

    weights_file.stream_quantized(out / weights_file.NAME, like, pieces_of)


def _release(parts: Parts) -> None:
    for tensor in parts.tensors.values():
        mapped.release(tensor)


def _method(settings: Any, folder: Path) -> Method:
    try:
        return read_method(settings)
    except ValueError as error:
        raise UserError(
            f"Cannot use the {_KEY} in {folder}: {error}. Give --model the unquantized model, or a GGUF file of it."
        ) from None


def _read_config(folder: Path) -> dict[str, Any]:
    """A damaged one counts as empty, since loading it says what is wrong."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _quantization_config(config: dict[str, Any]) -> Any:
    text_config = config.get("text_config")
    return config.get(_KEY) or (text_config.get(_KEY) if isinstance(text_config, dict) else None)
