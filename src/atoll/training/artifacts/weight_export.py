"""Writes a checkpoint's weights as a stock model and a peft adapter, a few tensors at a time."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from atoll.checkpoint.base import Snapshot
from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.errors import AtollError, UserError
from atoll.core.owned_files import CARD
from atoll.kernels.quantized.tensor import quantized_parameters
from atoll.models.adapters.peft_model import merge, merge_quantized
from atoll.models.adapters.peft_settings import restore_settings
from atoll.models.adapters.starting_point import StartingPoint, read_starting_point
from atoll.models.adapters.token_rows import as_trainable_tokens
from atoll.models.loading import hub, multimodal, portable, source
from atoll.models.loading.mapped_mode import ReleaseMappedMode
from atoll.models.loading.save import save_model
from atoll.models.loading.weights import make_writable, mapped_model
from atoll.training.adapter_options import adapters
from atoll.training.artifacts.migrations import upgrade_snapshot
from atoll.training.artifacts.run_directory import RunDirectory


def write_model(
    folder: RunDirectory,
    snapshot: Snapshot,
    base: Path | None,
    out: Path | None,
    adapter_out: Path,
    trust_remote_code: bool,
    moved_base: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """A fresh stock model takes the weights, so nothing of the tuned step can leak into the export.

    With LoRA, `base` is the model that the adapter was trained on. Only merging it into `out` needs that.
    A multimodal model takes its towers from `base`, and is written without them if there is none.
    Scratch files go beside `adapter_out`. To merge an adapter, they hold the whole model until it is written.
    A quantized `base` is dequantized and merged layer by layer, to `dtype`. Any other model is written in fp32.
    """
    config = folder.read_config()
    allocator = mapped.MmapAllocator(adapter_out.parent)
    tokenizer = source.load_tokenizer(folder.base, trust_remote_code)
    snapshot = upgrade_snapshot(snapshot, source.load_config(folder.base, trust_remote_code), trust_remote_code)
    towers: multimodal.Towers = {}
    try:
        if base:
            model = mapped_model(base, allocator, trust_remote_code=trust_remote_code, keep_towers=True)
            towers = multimodal.detach_towers(model)
        else:
            # Its parameters are never touched, so they take no memory.
            names = [name.replace(".modules_to_save.default", "") for name in snapshot.tensors["weights"]]
            model = source.blank_model(folder.base, names, trust_remote_code)
        lora = adapters(config, folder.base)
        if not lora:
            _load_weights(model, snapshot)
        else:
            start = read_starting_point(folder.base)
            if start.saves_embeddings and not base:
                raise UserError("This adapter holds its base model's embeddings, which is gone. --base names another.")
            with ReleaseMappedMode():
                wrapped = lora.wrap(model)
            weights = as_trainable_tokens(snapshot.tensors["weights"], model)
            _load_weights(model, replace(snapshot, tensors={"weights": weights}))
            _save_adapter(wrapped, start, _base_name(folder, config, moved_base or start.base), adapter_out)
            tokenizer.save_pretrained(adapter_out)
            if out is not None:
                assert base
                model = _merged(wrapped, allocator, dtype)
        if out is not None:
            _save_full_model(model, towers, tokenizer, folder, base, out, allocator)
    except (SafetensorError, OSError) as error:
        place = adapter_out.parents[1]
        raise AtollError(f"Cannot write the model under {place}: {error}. The checkpoint is intact.") from None


def _merged(wrapped: Any, allocator: mapped.MmapAllocator, dtype: torch.dtype) -> Any:
    if quantized_parameters(wrapped):
        return merge_quantized(wrapped, allocator, dtype)
    make_writable(wrapped.get_base_model(), allocator)
    return merge(wrapped, allocator)


def _save_full_model(
    model: Any,
    towers: multimodal.Towers,
    tokenizer: Any,
    folder: RunDirectory,
    base: Path | None,
    out: Path,
    allocator: mapped.MmapAllocator,
) -> None:
    # In the type of the rest, since the config records that of the first parameter.
    make_writable(torch.nn.ParameterList(towers.values()), allocator, model.dtype)
    multimodal.attach_towers(model, towers)
    # Saving checks a generation config more strictly than loading does, so the base's own is copied as it is.
    model.generation_config = GenerationConfig()
    save_model(model, out, allocator)
    shutil.copyfile(folder.base / "generation_config.json", out / "generation_config.json")
    tokenizer.save_pretrained(out)
    if base:
        portable.copy_companion_files(base, out)
    portable.copy_companion_files(folder.base, out)
    portable.add_legacy_keys(out, model.config, tokenizer)


def _base_name(folder: RunDirectory, config: TrainConfig, known: str | None) -> hub.HubModel:
    """What an adapter names as its base: the hub model and its commit, or else a folder that has the weights."""
    if known and not config.ladder:
        return hub.parse(known) or hub.HubModel(str(Path(known).expanduser().absolute()))
    name = config.model or ""
    on_hub = hub.parse(name) or hub.origin_of_snapshot(Path(name))
    # peft can load the model that the run quantized, but not the run's own weights.
    is_elsewhere = on_hub or (source.is_quantized(folder.base) and Path(name).exists())
    if source.weight_files(folder.base) and (config.ladder or not is_elsewhere):
        return hub.HubModel(str(folder.base.resolve()))
    return on_hub or hub.HubModel(name)


def _save_adapter(wrapped: Any, start: StartingPoint, base: hub.HubModel, out: Path) -> None:
    settings = wrapped.active_peft_config
    restore_settings(settings, start.adapter or {})
    settings.base_model_name_or_path = base.name
    settings.revision = base.revision
    # peft would write a set in another order in each process, and the same adapter should give the same files.
    for key, value in vars(settings).items():
        if isinstance(value, set):
            setattr(settings, key, sorted(value))
    model = wrapped.get_base_model()
    if multimodal.is_multimodal(model.config) and not getattr(settings, "exclude_modules", None):
        # The towers have layers of the same names, which peft would give adapters that the file lacks.
        settings.exclude_modules = rf"(?!{re.escape(multimodal.decoder_path(model))}\.|lm_head$).*"
    wrapped.save_pretrained(out, save_embedding_layers=start.saves_embeddings)
    (out / CARD).unlink(missing_ok=True)  # peft's is an empty form.


def _load_weights(model: Any, snapshot: Snapshot) -> None:
    """The model gets the snapshot's own tensors, and must not change them."""
    live = model.state_dict(keep_vars=True)
    saved = snapshot.tensors["weights"]
    unknown = {name for name, tensor in saved.items() if name not in live or live[name].shape != tensor.shape}
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    differing = unknown | (trained - set(saved))
    if differing:
        raise UserError(f"The checkpoint of step {snapshot.step} does not fit the model, at {min(differing)}.")
    for name, tensor in saved.items():
        own = live[name]
        taken = tensor.detach()
        if isinstance(own, torch.nn.Parameter):
            taken = torch.nn.Parameter(taken, own.requires_grad)
        # Through `.data` it would keep its count of versions, and seem written to, so it would never be released.
        torch.utils.swap_tensors(own, taken)
