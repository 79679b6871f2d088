"""Reads peft's LoRA adapters to serve them unmerged, and refuses any whose output would differ from peft's."""

import math
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from atoll.config.serve import EngineConfig
from atoll.core.errors import UserError
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.adapters import peft_model
from atoll.models.adapters.folder import CONFIG, AdapterFolder
from atoll.models.adapters.peft_settings import init_changes_base, is_plain_lora
from atoll.models.adapters.token_rows import end_paths, trainable_token_ids
from atoll.models.gguf.locate import is_gguf
from atoll.models.loading import hub, source
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.models.loading.weights import stored_tensors
from atoll.models.transforms import blocks
from atoll.parallel.tensor.rules import is_transposed
from atoll.quantization import weights_file
from atoll.serving.messages import Lora
from atoll.serving.model_info import ModelInfo
from atoll.serving.runner.meta_shard import is_linear

MAX_BYTES = 1 << 30
_KEY = re.compile(r"(.+)\.lora_([AB])\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"
_MERGE_IT = "Give it to --model, which merges it."
_COMPARED_VALUES = 4096
_MAX_QUANTIZATION_ERROR = 0.5
"""Relative to the weights' norm. Two bits reach about 0.35, and unrelated weights differ by 1.4."""


def open_adapter(name: str) -> AdapterFolder:
    """`name` is an adapter's folder, or a run's."""
    folder = Path(name).expanduser()
    return AdapterFolder.open(folder / "adapter" if (folder / "adapter" / CONFIG).is_file() else folder)


def read_lora(adapter: AdapterFolder, meta_model: Any) -> Lora:
    """`meta_model` is the served model without its weights."""
    folder = adapter.path
    settings = adapter.settings
    if not is_plain_lora(settings) or settings.get("target_parameters"):
        raise UserError(f"{folder} is not a plain LoRA adapter. {_MERGE_IT}")
    if init_changes_base(settings):
        raise UserError(
            f"{folder} was initialized with {settings['init_lora_weights']}, which changes the base model's weights "
            f"too. {_MERGE_IT}"
        )
    if adapter.weights.stat().st_size > MAX_BYTES:
        raise UserError(f"{adapter.weights} has more than {MAX_BYTES >> 20:,} MiB. {_MERGE_IT}")
    inside = {module for block in blocks(meta_model) for module in block.modules() if is_linear(module)}
    layers = {path: module for path, module in meta_model.named_modules() if module in inside}
    try:
        factors = {}
        rows = {}
        for key, tensor in _by_model_names(adapter, meta_model).items():
            match = _KEY.fullmatch(key)
            if match and match[1] in layers:
                factors[f"{match[1]}.{match[2]}"] = tensor.contiguous().clone()
            elif key.endswith(_ROWS):
                rows[key.removesuffix(_ROWS)] = tensor
            else:
                raise UserError(f"{folder} changes {key}, which is no linear layer of this model's blocks. {_MERGE_IT}")
        scales = {path: _scale(path, layers[path], factors, settings) for path in {key[:-2] for key in factors}}
        token_rows = _token_rows(adapter, rows, meta_model)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise UserError(f"Cannot read {folder} as an adapter of this model: {error}") from None
    if not scales:
        raise UserError(f"{adapter.weights} is empty.")
    return Lora(scales, save(factors | token_rows))


def require_same_base(adapter: AdapterFolder, model: str, folder: Path) -> None:
    """Compares the weights if this machine has the model that the adapter names, and otherwise the names."""
    name = adapter.base_name()
    if not (name and source.weight_files(folder)):
        return
    named = hub.parse(name)
    theirs = source.cached_snapshot(name) if named else Path(name).expanduser()
    if theirs and is_gguf(theirs):
        theirs = source.resolve(name)
    if theirs and source.weight_files(theirs) and all(path.is_file() for path in source.weight_files(theirs)):
        is_same = _have_same_weights(theirs, folder)
    else:
        served = hub.origin_of_snapshot(folder)
        is_same = Path(named.repo if named else name).name == Path(served.repo if served else model).absolute().name
        if served and named and re.fullmatch("[0-9a-f]{40}", named.revision or ""):
            is_same = is_same and named.revision == served.revision
    if not is_same:
        is_kept = theirs and (theirs / weights_file.NAME).exists()  # The settings then name the unquantized model.
        trained_on = name
        if not is_kept:
            trained_on = hub.at_commit(adapter.settings["base_model_name_or_path"], named and named.revision)
        raise UserError(
            f"{adapter.path} was trained on {trained_on[:300]}, which is another model than this server's. Serve that "
            f"model. If it is the same under another name, correct base_model_name_or_path in {CONFIG}."
        )


def model_info_of(adapter: AdapterFolder, base: ModelInfo, config: EngineConfig, trust_remote_code: bool) -> ModelInfo:
    """`base` with the adapter's own chat template, stop tokens and sampling defaults, if it has any."""
    has_generation_config = (adapter.tokenizer_folder / "generation_config.json").is_file()
    if not (adapter.has_vocabulary or adapter.chat_template() or has_generation_config):
        return base
    if adapter.has_vocabulary:
        tokenizer = source.load_tokenizer(adapter.tokenizer_folder, trust_remote_code)
        tokenizer.chat_template = tokenizer.chat_template or adapter.chat_template() or base.tokenizer.chat_template
    else:
        tokenizer = adapter.tokenizer(base.folder, config.trust_remote_code)
    if tokenizer.get_vocab() != base.tokenizer.get_vocab():
        raise UserError(f"{adapter.path} has other tokens than this server's model. {_MERGE_IT}")
    is_alike = all(getattr(tokenizer, key) == getattr(base.tokenizer, key) for key in ("chat_template", "eos_token"))
    if is_alike and not has_generation_config:
        return base

    def write(out: Path) -> None:
        for path in [base.folder / "config.json", *(base.folder.glob("*.py") if config.trust_remote_code else ())]:
            shutil.copyfile(path, out / path.name)
        peft_model.save_small_files(tokenizer, [base.folder, adapter.tokenizer_folder], out)

    own_files = [path for path in adapter.files if not path.name.startswith("adapter_")]
    key = hash_of([*peft_model.small_files(base.folder), *own_files])
    return ModelInfo(config, cached_folder("tokenizers", key, write))


def _by_model_names(adapter: AdapterFolder, meta_model: Any) -> dict[str, Tensor]:
    mapping = peft_model.key_mapping(adapter, meta_model) or {}

    def renamed(key: str) -> str:
        key = key.removeprefix("base_model.model.")
        return next((re.sub(old, new, key) for old, new in mapping.items() if re.search(old, key)), key)

    return {renamed(key): tensor for key, tensor in adapter.tensors.items()}


def _token_rows(adapter: AdapterFolder, rows: dict[str, Tensor], meta_model: Any) -> dict[str, Tensor]:
    """peft's trainable tokens, as `BatchedLora` takes them."""
    if not rows:
        return {}
    if getattr(meta_model.get_output_embeddings(), "bias", None) is not None:
        raise UserError(f"{adapter.path} trains tokens' rows, in a model whose head has a bias. {_MERGE_IT}")
    size, width = meta_model.get_input_embeddings().weight.shape
    embedding, head = end_paths(meta_model)
    # Tied rows are saved once.
    values = {"embedding": rows.get(embedding), "head": rows.get(head, rows.get(embedding))}
    tensors = {}
    for (end, tensor), ids in zip(values.items(), trainable_token_ids(adapter.settings, meta_model), strict=True):
        if not ids:
            continue
        if max(ids) >= size:
            raise UserError(f"{adapter.path} has added tokens. {_MERGE_IT}")
        if tensor is None or tensor.shape != (len(ids), width):
            raise ValueError(f"its rows of the {end} have another shape")
        tensors[f"{end}.ids"] = torch.tensor(ids)
        tensors[f"{end}.rows"] = tensor.to(torch.float32, copy=True).contiguous()
    return tensors


def _have_same_weights(first: Path, second: Path) -> bool:
    """Compares the start of each tensor, and in bf16, since a copy may have been saved in another type."""
    if first.resolve() == second.resolve():
        return True
    with source.reading_files("the weights of the adapter's base model"):
        ours = stored_tensors(first)
        theirs = stored_tensors(second)
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(_starts_alike(ours[name], theirs[name]) for name in shared)


def _starts_alike(first: Tensor, second: Tensor) -> bool:
    """Quantization leaves the norms' weights as they are, so those still tell a model from its fine-tunes."""
    if not (isinstance(first, QuantizedTensor) or isinstance(second, QuantizedTensor)):
        return _start(first).equal(_start(second))
    ours = _start(first).float()
    theirs = _start(second).float()
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _MAX_QUANTIZATION_ERROR * ours.norm())


def _start(tensor: Tensor) -> Tensor:
    rows = tensor.flatten(0, -2)[: -(-_COMPARED_VALUES // tensor.shape[-1])] if tensor.ndim > 1 else tensor
    return dequantized(rows).flatten()[:_COMPARED_VALUES].bfloat16()


def _scale(path: str, layer: Any, tensors: dict[str, Tensor], settings: dict[str, Any]) -> float:
    down = tensors[f"{path}.A"]
    up = tensors[f"{path}.B"]
    outputs, inputs = layer.weight.T.shape if is_transposed(layer) else layer.weight.shape
    rank = len(down)
    if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
        raise ValueError(f"its {path} has another shape")
    patterns = dict(settings.get("alpha_pattern") or {}).items()
    alpha = next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", path)), settings.get("lora_alpha", 8))
    return float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
