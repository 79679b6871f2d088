"""From a model's folder to the folder of its quantized version, which is made once and kept in the cache."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.calibration import memory, text
from atoll.calibration.matrices import WeightMatrix, find_matrices
from atoll.calibration.quantizer import Quantizer
from atoll.calibration.streamed_model import BATCH_TOKENS, StreamedModel, in_batches
from atoll.calibration.target import QuantizationTarget, is_four_bit
from atoll.config.options import listed, size_bytes
from atoll.config.sections import QuantizationOptions
from atoll.core.device import free_memory, pick_dtype, release_memory, reuse_buffers
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.core.memory_limit import enforce_memory_limit, memory_too_low_error, runtime_bytes
from atoll.core.units import scaled
from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.kernels.select import select_backend
from atoll.models.adapters import virtual_tokens
from atoll.models.adapters.starting_point import ADAPTER_WEIGHTS
from atoll.models.loading import source
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.models.loading.chat_template import read_chat_template
from atoll.models.loading.weights import open_weights, stored_tensors
from atoll.quantization import weights_file

_METHOD_VERSION = 1
"""Raise this whenever the same input would give other weights, so that no cache holds the old ones."""
_TOKENS_PER_COLUMN = 16
_DEFAULT_TOKENS = 24_576
"""The default is at most this, and less for a model whose matrices are narrow."""
_MAX_TUNED_ON_CPU = 250_000_000
"""Tuning takes most of the time. On a CPU, a model with more weights is tuned only if many tokens are asked for."""
_MANY_TOKENS = 65_536


def quantized_folder(
    folder: Path,
    options: QuantizationOptions,
    say: Callable[[str], None],
    default_text: Sequence[Tensor] | None = None,
    device: torch.device | None = None,
    memory_bytes: int | None = None,
) -> Path:
    """`folder` itself without `--quantize`, or if its weights are that narrow already.

    `default_text` has sequences of token ids to calibrate on, unless `--calibrate` names other text.
    """
    if not options.quantize:
        return folder
    if not stays_quantized(folder, options):
        return quantized_as(
            folder, options, QuantizationTarget(options.quantize), say, default_text, device, memory_bytes
        )
    if options.calibrate or options.calibrate_tokens or options.quantize_size:
        say("The model is quantized already, so it is used as it is, without calibration or a new size.")
    return folder


def stays_quantized(folder: Path, options: QuantizationOptions) -> bool:
    """Whether `folder` has quantized weights that `--quantize`, if it is given, leaves as they are."""
    if not source.is_quantized(folder):
        return False
    with source.reading_files(f"the weights in {folder}"):
        return options.quantize != "int4" or is_four_bit(stored_tensors(folder))


def quantized_as(
    folder: Path,
    options: QuantizationOptions,
    target: QuantizationTarget,
    say: Callable[[str], None],
    default_text: Sequence[Tensor] | None = None,
    device: torch.device | None = None,
    memory_bytes: int | None = None,
) -> Path:
    """As `quantized_folder`, but for any `target`, whatever the types in `folder` and whatever `--quantize` says."""
    target = replace(target, max_bytes=target.max_bytes or size_bytes(options.quantize_size))
    # At eight bits, calibration has nothing to gain.
    calibrates = listed(options.calibrate) != [text.NO_TEXT] and target.mix not in ("int8", "q8_0")
    if default_text is not None and calibrates and not options.calibrate:
        num_tokens = max(options.calibrate_tokens or _DEFAULT_TOKENS, text.MIN_TOKENS)
        default_text = text.draw(default_text, num_tokens, BATCH_TOKENS)

    device = device or torch.device("cpu")
    dtype = pick_dtype("auto", device)
    # Sums of squares would overflow fp16.
    dtype = torch.float32 if dtype == torch.float16 else dtype
    small_files = _small_files(folder)

    words = [str(_METHOD_VERSION), target.mix, str(target.max_bytes), str(target.tunes), *small_files]
    if not source.weight_files(folder):
        words.append(f"seed {options.seed}")
    if calibrates:
        words += [device.type, str(dtype), *_text_key(options, default_text)]
    files = [*source.weight_files(folder), *(folder / name for name in small_files)]
    files += source.weight_files(target.base) if target.base else []
    key = hash_of(files, *words)

    def write(out: Path) -> None:
        sequences = partial(text.calibration_text, folder, options, default_text=default_text) if calibrates else None
        # Loading seeds torch, which the caller must not notice: on its next start this does not run.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            tensors = _quantize(folder, options, target, sequences, select_backend(device, dtype), memory_bytes, say)
        weights_file.write_quantized(out / weights_file.NAME, tensors)
        for name in small_files:
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, out / name)
        say(f"The quantized weights take {_describe(tensors)}.")
        del tensors
        release_memory()

    return cached_folder("quantized", key, write)


def _text_key(options: QuantizationOptions, default_text: Sequence[Tensor] | None) -> list[str]:
    template = read_chat_template(options.chat_template, options.trust_remote_code) if options.chat_template else ""
    words = [f"tokens {options.calibrate_tokens}", template, text.built_in_id()]
    if options.calibrate:
        return words + text.content_ids(options)
    return words + [hashlib.sha256(ids.numpy().tobytes()).hexdigest() for ids in default_text or []]


def _quantize(
    folder: Path,
    options: QuantizationOptions,
    target: QuantizationTarget,
    sequences: Callable[[int], list[Tensor]] | None,
    backend: Backend,
    memory_bytes: int | None,
    say: Callable[[str], None],
) -> dict[str, Tensor]:
    trusted = options.trust_remote_code
    config = source.load_config(folder, trusted)
    device = backend.device
    if not memory_bytes:
        reuse_buffers()
    with ExitStack() as stack:
        stack.enter_context(enforce_memory_limit(memory_bytes))
        weights = dict(stack.enter_context(open_weights(folder, cache_dir("scratch"), options.seed, trusted)))
        base = stack.enter_context(open_weights(target.base, cache_dir("scratch"), 0, trusted)) if target.base else {}
        matrices = find_matrices(source.empty_model(config, trusted), weights)
        if not matrices:
            raise UserError("This model has no matrix whose width is a multiple of 32, so --quantize cannot apply.")
        quantizer = Quantizer(weights, matrices, target, base, backend, say)
        model = _streamed(config, weights, backend, trusted, say) if sequences else None
        if not (model and sequences):
            _require_memory(memory.rounding_bytes(matrices), memory_bytes, device, "to quantize this model")
            return quantizer.round()

        batches = in_batches(sequences(_num_tokens(options, matrices)), model.packs, device)
        reason = "to calibrate this model, though --calibrate none needs less"
        _require_memory(memory.calibration_bytes(matrices, backend.dtype), memory_bytes, device, reason)
        is_small = sum(matrix.num_weights for matrix in matrices) <= _MAX_TUNED_ON_CPU
        tunes = is_small or device.type != "cpu" or (options.calibrate_tokens or 0) >= _MANY_TOKENS
        num_tokens = sum(len(batch.ids) for batch in batches)
        say(f"Quantizing the model, calibrated on {num_tokens:,} tokens. The result is kept in the cache.")
        return quantizer.calibrate(model, batches, tunes if target.tunes is None else target.tunes)


def _streamed(
    config: Any, weights: Mapping[str, Tensor], backend: Backend, trusted: bool, say: Callable[[str], None]
) -> StreamedModel | None:
    try:
        return StreamedModel(config, weights, backend, trusted)
    except NotImplementedError as error:
        say(f"This model is quantized without calibration, since it cannot be run block by block: {error}.")
        return None


def _num_tokens(options: QuantizationOptions, matrices: Sequence[WeightMatrix]) -> int:
    """An expert sees only a few of the tokens."""
    widest = max(matrix.width * min(matrix.num_experts, 4) for matrix in matrices)
    return max(options.calibrate_tokens or min(_TOKENS_PER_COLUMN * widest, _DEFAULT_TOKENS), text.MIN_TOKENS)


def _require_memory(needed_bytes: int, memory_bytes: int | None, device: torch.device, reason: str) -> None:
    if device.type != "cpu":
        if needed_bytes > free_memory(device):
            raise UserError(f"The GPU has too little memory free {reason}. It needs {scaled(needed_bytes, 'B')}.")
        return
    in_use = runtime_bytes()
    if in_use + needed_bytes > (memory_bytes or in_use + free_memory(device)):
        asked = f"{memory_bytes / 1e6:.0f}MB" if memory_bytes else None
        raise memory_too_low_error(asked, in_use + needed_bytes, reason)


def _small_files(folder: Path) -> list[str]:
    """The paths within `folder` of the config, the tokenizer, any adapter and the model's own code."""
    paths = [*folder.glob("additional_chat_templates/*.jinja")]
    adapter_files = (virtual_tokens.FILE, ADAPTER_WEIGHTS)
    for path in set(folder.iterdir()).difference(source.weight_files(folder)):
        is_weights = path.name.endswith((".safetensors", ".index.json")) and path.name not in adapter_files
        if path.is_file() and not is_weights and (source.SAFE_FILE.fullmatch(path.name) or path.suffix == ".py"):
            paths.append(path)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _describe(tensors: Mapping[str, Tensor]) -> str:
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        if isinstance(tensor, QuantizedTensor):
            counts[tensor.block_type.name.partition(".")[0]] += tensor.numel()
    num_weights = sum(tensor.numel() for tensor in tensors.values())
    num_bytes = sum(tensor.nbytes for tensor in tensors.values())
    shares = ", ".join(f"{count / num_weights:.0%} {name}" for name, count in counts.most_common())
    return f"{scaled(num_bytes, 'B')}, or {8 * num_bytes / num_weights:.2f} bits each: {shares}"
