"""Checks a GGUF model whole, and says which of its tensors makes which of transformers'."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.models.gguf.architectures import FUSED_EXPERTS, HEAD, Architecture, architecture_named, expert_halves
from atoll.models.gguf.header import GgufHeader, Metadata, read_header
from atoll.models.gguf.pre_tokenizers import QWEN2, pre_tokenizer_named
from atoll.models.gguf.rope import ROPE_TENSORS
from atoll.models.gguf.settings import decode_config, tensor_shapes
from atoll.models.gguf.tensors import FLOAT_TYPES, GgufWeight, TensorInfo
from atoll.models.gguf.vocabulary import PREFIX, Vocabulary

_SIZES_FROM_TENSORS = {
    "expert_feed_forward_length": "blk.0.ffn_down_exps.weight",
    "expert_shared_feed_forward_length": "blk.0.ffn_down_shexp.weight",
}
"""Older files lack these keys."""


@dataclass(frozen=True)
class GgufModel:
    config: Any
    vocabulary: Vocabulary
    weights: dict[str, GgufWeight]
    """By the loaded model's names. A tied head is left out."""


@contextmanager
def refusing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, StrictDataclassError) as error:
        raise UserError(f"Cannot use {file}: {' '.join(str(error).split()).rstrip('.')}.") from None


def read_model(files: Sequence[Path]) -> GgufModel:
    headers = []
    tensors: dict[str, TensorInfo] = {}
    for number, file in enumerate(files):
        with refusing(file):
            headers.append(read_header(file, number))
            _check_split(headers[-1], headers[0], number, len(files))
            if repeated := tensors.keys() & headers[-1].tensors.keys():
                raise ValueError(f"it has the tensor {min(repeated)!r}, which an earlier part of the model has too")
            tensors |= headers[-1].tensors
    with refusing(files[0]):
        metadata = headers[0].metadata
        architecture = _architecture(metadata)
        if "token_embd.weight" not in tensors:
            raise ValueError("it has no tensor token_embd.weight, so it is no whole language model")
        vocabulary = Vocabulary(metadata)
        rope_tensors = {name: _vector(name, tensors.pop(name), files) for name in ROPE_TENSORS if name in tensors}
        config = _config(architecture, metadata, tensors, rope_tensors, vocabulary)
        return GgufModel(config, vocabulary, _weight_sources(architecture, config, tensors))


def _check_split(header: GgufHeader, first: GgufHeader, number: int, count: int) -> None:
    stated_count = header.metadata.optional("split.count", int) or 1
    stated_number = header.metadata.or_default("split.no", 0)
    if (stated_number, stated_count) != (number, count):
        raise ValueError(
            f"it is part {stated_number + 1} of {stated_count} of a model. The parts must lie in one folder, "
            "with names such as NAME-00001-of-00002.gguf"
        )
    if header.metadata.optional("split.tensors.count", int) != first.metadata.optional("split.tensors.count", int):
        raise ValueError("it is a part of another model than the first file")


def _architecture(metadata: Metadata) -> Architecture:
    kind = metadata.or_default("general.type", "model")
    if kind == "adapter":
        raise ValueError("it is a LoRA adapter for llama.cpp. Give a whole model, or the adapter's peft folder")
    if kind == "mmproj" or metadata.optional("general.architecture", str) == "clip":
        raise ValueError("it is a multimodal projector (mmproj). Give the language model's file")
    if kind != "model":
        raise ValueError(f"its general.type is {kind[:60]!r}, so it is no model")
    name = metadata.required("general.architecture", str)
    architecture = architecture_named(name, bool(metadata.optional(f"{name}.expert_count", int)))
    # transformers gives every model of this type Qwen's pre-tokenizer, whatever the tokenizer's files say.
    if name == "qwen2" and pre_tokenizer_named(metadata.optional(PREFIX + "pre", str)) is not QWEN2:
        raise ValueError(f"transformers cannot give a qwen2 model the pre-tokenizer {metadata[PREFIX + 'pre']}")
    return architecture


def _vector(name: str, info: TensorInfo, files: Sequence[Path]) -> Tensor:
    if info.type_name not in FLOAT_TYPES or len(info.shape) != 1 or info.shape[0] > 1 << 16:
        raise ValueError(f"its {name} is not a short vector of floats")
    return info.view(mapped.file_bytes(files[info.file_number], 0)).to(torch.float32, copy=True)


def _config(
    architecture: Architecture,
    metadata: Metadata,
    tensors: Mapping[str, TensorInfo],
    rope_tensors: Mapping[str, Tensor],
    vocabulary: Vocabulary,
) -> Any:
    prefix = f"{architecture.name}."
    settings = Metadata({key: tensors[name].shape[-1] for key, name in _SIZES_FROM_TENSORS.items() if name in tensors})
    settings |= {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    settings["vocab_size"] = len(vocabulary.tokens)
    num_layers = settings.required("block_count", int)
    if f"blk.{num_layers - 1}.attn_norm.weight" not in tensors or num_layers > len(tensors):
        raise ValueError(f"it lacks tensors for some of its {num_layers:,} layers")
    known: dict[str, Any] = {name: f"blk.0.{tensor}" in tensors for name, tensor in architecture.biases.items()}
    known["tie_word_embeddings"] = architecture.head == "tied" or "output.weight" not in tensors
    known |= {f"{role}_token_id": index for role, index in vocabulary.special_ids().items() if role != "unk"}
    bytes_by_type: Counter[str] = Counter()
    for info in tensors.values():
        bytes_by_type[info.type_name] += info.num_bytes
    known["dtype"] = FLOAT_TYPES.get(bytes_by_type.most_common(1)[0][0], torch.float32)
    config = decode_config(architecture, settings, rope_tensors, **known)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


def _weight_sources(
    architecture: Architecture, config: Any, tensors: Mapping[str, TensorInfo]
) -> dict[str, GgufWeight]:
    try:
        shapes = tensor_shapes(config)
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"its sizes do not make a model: {error}") from None
    if config.tie_word_embeddings:
        del shapes[HEAD]
    unused = dict(tensors)
    sources = {}
    for name, shape in shapes.items():
        stored_name = architecture.tensor_name(name)
        assert stored_name, name
        if FUSED_EXPERTS in stored_name and stored_name not in tensors:
            half_shape = (shape[0], shape[1] // 2, shape[2])
            parts = [_take(unused, half, half_shape) for half in expert_halves(stored_name)]
            if parts[0].type_name != parts[1].type_name:
                raise ValueError(
                    f"{' and '.join(expert_halves(stored_name))} differ in type, and atoll holds them as one tensor. "
                    "Use another quantization of the model, such as Q4_K_M"
                )
        else:
            parts = [_take(unused, stored_name, shape)]
        sources[name] = GgufWeight(parts, architecture.interleaved_heads(name, config), architecture.added_to(name))
    if unused:
        raise ValueError(f"it has the tensor {min(unused)!r}, which transformers' {config.model_type} has no place for")
    return sources


def _take(tensors: dict[str, TensorInfo], name: str, shape: tuple[int, ...]) -> TensorInfo:
    if name not in tensors:
        raise ValueError(f"it lacks the tensor {name}")
    info = tensors.pop(name)
    # To llama.cpp, every tensor has four dimensions, and the outer ones are 1 unless the file gives them.
    if (1, 1, 1, *info.shape)[-4:] != (1, 1, 1, *shape)[-4:]:
        raise ValueError(f"its tensor {name} has the shape {info.shape}, and its settings call for {shape}")
    if len(shape) == 1 and info.type_name not in FLOAT_TYPES:
        raise ValueError(f"its vector {name} is quantized")
    return TensorInfo(info.type_name, shape, info.offset, info.file_number)
