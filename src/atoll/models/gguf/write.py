"""Writes models and LoRA adapters as GGUF files that stock llama.cpp and Ollama read, a few MB at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from atoll.core.errors import UserError
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.gguf.architectures import (
    EMBEDDING,
    FUSED_EXPERTS,
    HEAD,
    Architecture,
    architecture_of,
    expert_halves,
)
from atoll.models.gguf.header import ALIGNMENT, encode_header
from atoll.models.gguf.settings import encode_config, query_correction, tensor_shapes
from atoll.models.gguf.tensors import FLOAT_TYPES, TensorInfo, pieces, reordered_heads, stored_values, write_pieces
from atoll.models.gguf.vocabulary import PENALTY_KEY, SAMPLING_KEYS, TEMPLATE
from atoll.models.gguf.vocabulary_export import encode_vocabulary, template_entries

_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
_IN_MULTIMODAL = re.compile(r"^model\.language_model\.")


@dataclass(frozen=True)
class _Output:
    """A tensor of the file: `(tensor + offset) * scale`, with the rows of its heads in llama.cpp's order."""

    tensor: Tensor
    dtype: torch.dtype | None
    """None keeps the blocks of a quantized tensor."""
    interleaved_heads: int = 0
    offset: float = 0.0
    scale: float = 1.0

    @property
    def type_name(self) -> str:
        if self.dtype:
            return _TYPE_NAMES[self.dtype]
        assert isinstance(self.tensor, QuantizedTensor)
        return self.tensor.block_type.name

    def converted_pieces(self) -> Iterator[Tensor]:
        heads = self.interleaved_heads
        for piece in reordered_heads(self.tensor, heads, interleave=True) if heads else pieces(self.tensor):
            if self.offset or self.scale != 1:
                piece = (dequantized(piece, torch.float32) + self.offset) * self.scale
            if self.dtype:
                piece = dequantized(piece, self.dtype)
            if self.dtype == torch.float16 and piece.isinf().any():
                raise ValueError("some of its weights are too large for float16. Write it in bfloat16 or float32")
            yield piece


def check_writable(config: Any, tokenizer: Any) -> None:
    """Raises `UserError` unless llama.cpp has this architecture, these settings and this tokenizer."""
    with _refusing("model"):
        text_config = config.get_text_config()
        architecture = architecture_of(text_config)
        encode_config(architecture, text_config)
        _require_head_fits(architecture, config.tie_word_embeddings)
        encode_vocabulary(tokenizer, text_config, "")


def write_gguf(
    path: Path,
    config: Any,
    tokenizer: Any,
    tensors: Mapping[str, Tensor],
    *,
    name: str,
    end_tokens: Sequence[int] = (),
    generation: Any = None,
    dtype: torch.dtype | None = None,
    chat_template: str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes the text model. `tensors` have the loaded model's names, and quantized ones keep their bits.

    Plain matrices are written in `dtype`, by default their own, and vectors and routers in fp32. `end_tokens` are the
    ids that end a completion, `generation` is a `GenerationConfig`, and the keys of `metadata` precede the vocabulary.
    """
    with _refusing("model"):
        text_config = config.get_text_config()
        architecture = architecture_of(text_config)
        settings, rope_tensors = encode_config(architecture, text_config)
        vocabulary = encode_vocabulary(tokenizer, text_config, name, end_tokens)
        if chat_template:
            kept = {key: value for key, value in vocabulary.items() if not key.startswith(TEMPLATE)}
            vocabulary.clear()
            vocabulary |= kept | template_entries(chat_template)
        outputs = {key: _Output(divisors, torch.float32) for key, divisors in rope_tensors.items()}
        for weight_name, tensor in _text_weights(architecture, config, tensors).items():
            outputs |= _weight_outputs(architecture, text_config, weight_name, tensor, dtype)
        entries = {"general.architecture": architecture.name, "general.type": "model", **(metadata or {})}
        entries |= {"general.file_type": _file_type(outputs), "general.quantization_version": GGML_QUANT_VERSION}
        entries |= _sampling_entries(generation)
        entries |= {f"{architecture.name}.{key}": value for key, value in settings.items()}
        _write(path, entries | vocabulary, outputs)


def write_gguf_adapter(
    path: Path,
    config: Any,
    matrices: Mapping[str, tuple[Tensor, Tensor]],
    *,
    name: str,
    dtype: torch.dtype = torch.float32,
    alpha: float | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """`matrices` maps the name of a base weight to A and B, which add `B @ A` to it, times `alpha / rank` if given."""
    with _refusing("adapter"):
        text_config = config.get_text_config()
        architecture = architecture_of(text_config)
        shapes = tensor_shapes(text_config)
        outputs: dict[str, _Output] = {}
        for given_name, (down, up) in matrices.items():
            weight_name = _IN_MULTIMODAL.sub("model.", given_name)
            if weight_name in (EMBEDDING, HEAD) and config.tie_word_embeddings:
                raise ValueError(f"it changes {given_name}, and llama.cpp cannot adapt tied embeddings")
            if shapes.get(weight_name) != (*up.shape[:-1], down.shape[-1]) or up.shape[-1] != down.shape[-2]:
                raise ValueError(f"it changes {given_name}, and llama.cpp's model has no such matrix")
            outputs |= _adapter_outputs(architecture, text_config, weight_name, down, up, dtype)
        entries = {"general.architecture": architecture.name, "general.type": "adapter", **(metadata or {})}
        entries |= {"general.name": name, "general.file_type": _file_type(outputs)}
        # With an alpha of 0, llama.cpp does not scale.
        _write(path, entries | {"adapter.type": "lora", "adapter.lora.alpha": float(alpha or 0)}, outputs)


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, StrictDataclassError) as error:
        raise UserError(f"Cannot write this {what} as GGUF: {' '.join(str(error).split()).rstrip('.')}.") from None


def _require_head_fits(architecture: Architecture, is_tied: bool) -> None:
    if architecture.head == "tied" and not is_tied:
        raise ValueError(f"its head is not its embedding, and llama.cpp's {architecture.name} always ties the two")


def _text_weights(architecture: Architecture, config: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All that the file needs, in the model's order."""
    text_config = config.get_text_config()
    given = {_IN_MULTIMODAL.sub("model.", name): tensor for name, tensor in tensors.items()}
    if EMBEDDING in given and config.tie_word_embeddings:
        given.setdefault(HEAD, given[EMBEDDING])
    shapes = tensor_shapes(text_config)
    for name, shape in shapes.items():
        if name not in given or given[name].shape != shape:
            raise ValueError(f"it has no tensor {name} of the shape {shape}")
    # What a multimodal model has besides are its towers.
    if text_config is config and (unknown := given.keys() - shapes.keys()):
        raise ValueError(f"llama.cpp has no place for its tensor {min(unknown)}")
    weights = {name: given[name] for name in shapes}
    is_tied = config.tie_word_embeddings and _are_equal(weights[EMBEDDING], weights[HEAD])
    _require_head_fits(architecture, is_tied)
    if is_tied and architecture.head != "required":
        del weights[HEAD]
    return weights


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if getattr(first, "block_type", None) != getattr(second, "block_type", None):
        return False
    pairs = zip(pieces(stored_values(first)), pieces(stored_values(second)), strict=True)
    return first is second or all(torch.equal(*pair) for pair in pairs)


def _weight_outputs(
    architecture: Architecture, config: Any, name: str, tensor: Tensor, dtype: torch.dtype | None
) -> dict[str, _Output]:
    stored_name = architecture.tensor_name(name)
    assert stored_name, name
    scale = query_correction(architecture, config, name)
    stored_dtype: torch.dtype | None
    if tensor.ndim == 1 or "ffn_gate_inp" in stored_name:
        stored_dtype = torch.float32
    elif isinstance(tensor, QuantizedTensor) and scale == 1:
        stored_dtype = None
        if tensor.block_type.name not in GGMLQuantizationType.__members__:
            raise ValueError(f"{name} is quantized as {tensor.block_type.name}, which GGUF has no type for")
    else:
        stored_dtype = dtype or (tensor.dtype if tensor.dtype in _TYPE_NAMES else torch.float32)
    heads = architecture.interleaved_heads(name, config)
    return _with_experts_split(stored_name, _Output(tensor, stored_dtype, heads, architecture.added_to(name), scale))


def _adapter_outputs(
    architecture: Architecture, config: Any, name: str, down: Tensor, up: Tensor, dtype: torch.dtype
) -> dict[str, _Output]:
    stored_name = architecture.tensor_name(name)
    assert stored_name, name
    if name == EMBEDDING:
        down, up = up, down.T  # llama.cpp looks up rows in the first, and multiplies them by the second.
    heads = architecture.interleaved_heads(name, config)
    whole = _Output(up, dtype, heads, scale=query_correction(architecture, config, name))
    outputs = {}
    for part_name, part in _with_experts_split(stored_name, whole).items():
        outputs[f"{part_name}.lora_a"] = _Output(down, dtype)
        outputs[f"{part_name}.lora_b"] = part
    return outputs


def _with_experts_split(name: str, output: _Output) -> dict[str, _Output]:
    if FUSED_EXPERTS not in name:
        return {name: output}
    halves = output.tensor.split(output.tensor.shape[1] // 2, dim=1)
    return {key: replace(output, tensor=half) for key, half in zip(expert_halves(name), halves, strict=True)}


def _file_type(outputs: Mapping[str, _Output]) -> int:
    """The label for the type that most weights of the blocks have."""
    counts: Counter[str] = Counter()
    for name, output in outputs.items():
        counts[output.type_name] += output.tensor.numel() if name.startswith("blk.") else 0
    most = counts.most_common(1)[0][0] if counts else "F32"
    labels = (f"MOSTLY_{most}", f"MOSTLY_{most}_M", f"MOSTLY_{most}_MOE", "ALL_F32")
    return next(int(LlamaFileType[label]) for label in labels if label in LlamaFileType.__members__)


def _sampling_entries(generation: Any) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, key in SAMPLING_KEYS.items():
        value = getattr(generation, name, None)
        if value is not None and generation.do_sample:
            entries[f"general.sampling.{key}"] = np.int32(value) if name == "top_k" else float(value)
    if getattr(generation, "repetition_penalty", None) not in (None, 1):
        entries[PENALTY_KEY] = float(generation.repetition_penalty)
    return entries


def _write(path: Path, metadata: Mapping[str, Any], outputs: Mapping[str, _Output]) -> None:
    infos = {}
    offset = 0
    for name, output in outputs.items():
        infos[name] = TensorInfo(output.type_name, tuple(output.tensor.shape), offset)
        offset += infos[name].num_bytes + -infos[name].num_bytes % ALIGNMENT
    with path.open("wb") as file, torch.no_grad():
        file.write(encode_header(metadata, infos))
        for output in outputs.values():
            write_pieces(file, output.converted_pieces(), ALIGNMENT)
