"""peft's adapter folders: read to run beside a model, or merged into it."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import cache_dir, remembered_sha256, replace_folder
from atoll.models import hub, source
from atoll.models.save import save_model
from atoll.models.spill import Releasing
from atoll.models.transforms import blocks
from atoll.models.weights import make_writable, mapped_model
from atoll.parallel.tensor.rules import is_transposed
from atoll.serving.messages import Lora
from atoll.serving.model.loading import is_linear

MAX_BYTES = 1 << 30
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MERGE_IT = "Give it to --model, which merges it."
_BEYOND_LORA = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")


def resolve(model: str | None, trust_remote_code: bool) -> Path:
    """As `source.resolve`. An adapter is merged into its base model, once, in the cache."""
    if not model:
        raise UserError("Give --model: a hub name, a folder, a run or an adapter.")
    folder = source.resolve_adapter(model)
    if not folder:
        return source.resolve(model, trust_remote_code=trust_remote_code)
    source.quiet_libraries()
    settings = _settings(folder)
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{folder / _CONFIG} does not name its base model. Set base_model_name_or_path there.")
    base = source.resolve(hub.at_commit(name, settings.get("revision")), trust_remote_code=trust_remote_code)
    files = [*source.weight_files(base), *sorted(p for f in (base, folder) for p in f.glob("*.j*")), folder / _WEIGHTS]
    merged = cache_dir("merged") / hashlib.sha256("".join(map(remembered_sha256, files)).encode()).hexdigest()[:24]
    with FileLock(merged.with_suffix(".lock")):
        if not merged.exists():
            with source._reading(f"the adapter in {folder}"), replace_folder(merged) as scratch:
                _merge(base, folder, scratch, trust_remote_code)
    return merged


def _merge(base: Path, folder: Path, out: Path, trusted: bool) -> None:
    from peft import PeftModel
    from transformers import GenerationConfig

    model = mapped_model(base, shelf := mapped.Shelf(out), trust_remote_code=trusted)
    make_writable(model, shelf)
    with Releasing():
        wrapped = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        if unused := wrapped.load_adapter(folder, "default", torch_device="cpu").unexpected_keys:
            raise ValueError(f"its base model has no place for {unused[0]}.")
        if not hasattr(wrapped.base_model, "merge_and_unload"):
            raise ValueError("this kind cannot be merged.")
        model = wrapped.merge_and_unload()
    model.generation_config = GenerationConfig()
    save_model(model, out, shelf)
    (saved := out / "generation_config.json").unlink()
    if (base / saved.name).exists():
        saved.write_bytes((base / saved.name).read_bytes())
    source.load_tokenizer(folder if (folder / "tokenizer_config.json").exists() else base, trusted).save_pretrained(out)


def read_lora(name: str, empty: Any) -> Lora:
    """From an adapter's or a run's folder, for a model of the shape of `empty`."""
    folder = Path(name).expanduser()
    folder = folder / "adapter" if (folder / "adapter" / _CONFIG).is_file() else folder
    settings = _settings(folder)
    if settings.get("peft_type") != "LORA" or any(settings.get(key) for key in _BEYOND_LORA):
        raise UserError(f"{folder} is not a plain LoRA adapter. {_MERGE_IT}")
    if (folder / _WEIGHTS).stat().st_size > MAX_BYTES:
        raise UserError(f"{folder / _WEIGHTS} has more than {MAX_BYTES >> 20:,} MiB. {_MERGE_IT}")
    inside = {module for block in blocks(empty) for module in block.modules() if is_linear(module)}
    layers = {path: module for path, module in empty.named_modules() if module in inside}
    try:
        tensors = {}
        for key, tensor in load_file(folder / _WEIGHTS).items():
            if not (match := _KEY.fullmatch(key)) or match[1] not in layers:
                raise UserError(f"{folder} changes {key}, which is no linear layer of this model's blocks. {_MERGE_IT}")
            tensors[f"{match[1]}.{match[2]}"] = tensor
        scales = {path: _scale(path, layers[path], tensors, settings) for path in {key[:-2] for key in tensors}}
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, re.error) as error:
        raise UserError(f"Cannot read {folder} as an adapter of this model: {error}") from None
    if not scales:
        raise UserError(f"{folder / _WEIGHTS} is empty.")
    return Lora(scales, save(tensors))


def _settings(folder: Path) -> dict[str, Any]:
    try:
        if (folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file():
            return dict(json.loads((folder / _CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {folder / _CONFIG}: {error}") from None
    raise UserError(f"{folder} is not an adapter: it needs {_CONFIG} and {_WEIGHTS}.")


def _scale(path: str, layer: Any, tensors: dict[str, torch.Tensor], settings: dict[str, Any]) -> float:
    down, up = tensors[f"{path}.A"], tensors[f"{path}.B"]
    outputs, inputs = layer.weight.T.shape if is_transposed(layer) else layer.weight.shape
    if not (rank := len(down)) or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
        raise ValueError(f"its {path} has another shape")
    patterns = dict(settings.get("alpha_pattern") or {}).items()
    alpha = next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", path)), settings.get("lora_alpha", 8))
    return float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
