"""From a model's folder to the folder of its quantized version, which is made once and kept in the cache."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from atoll.config.sections import QuantizationOptions
from atoll.core.files import cache_dir
from atoll.kernels.quantized.block_types import Q4_0, Q8_0
from atoll.models.adapters.peft_model import cached_folder, hash_of, small_files
from atoll.models.loading import source
from atoll.models.loading.weights import open_weights
from atoll.quantization import weights_file
from atoll.quantization.rounding import quantize


def quantized_folder(
    folder: Path,
    options: QuantizationOptions,
    say: Callable[[str], None],
    default_text: Sequence[Tensor] | None = None,
    device: torch.device | None = None,
    memory_bytes: int | None = None,
) -> Path:
    """`folder` itself without `--quantize`, or if its weights are quantized already.

    `default_text` has sequences of token ids to calibrate on, unless `--calibrate` names other text.
    """
    if not options.quantize or source.is_quantized(folder):
        return folder
    block_type = Q4_0 if options.quantize == "int4" else Q8_0

    def write(out: Path) -> None:
        with open_weights(folder, cache_dir("scratch"), options.seed, options.trust_remote_code) as weights:
            first_names = {tensor: name for name, tensor in reversed(list(weights.items()))}
            tensors = {
                name: quantize(tensor, block_type) if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 else tensor
                for tensor, name in first_names.items()
            }
            weights_file.write_quantized(out / weights_file.NAME, tensors)
        for path in small_files(folder):
            shutil.copyfile(path, out / path.name)

    key = hash_of([*source.weight_files(folder), *small_files(folder)], options.quantize, str(options.seed))
    return cached_folder("quantized", key, write)
