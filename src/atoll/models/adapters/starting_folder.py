"""The model folder that training starts from: as it is given, or derived for an adapter and for added tokens."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import link_file
from atoll.core.tensor_file import write_tensors
from atoll.kernels.quantized.tensor import set_data
from atoll.models.adapters import peft_model
from atoll.models.adapters.folder import (
    AdapterFolder,
    find_adapter,
    lasting_name,
    refuse_base_without_adapter,
    resolve_base,
    weights_id,
)
from atoll.models.adapters.peft_settings import init_changes_base, is_lora, is_plain_lora
from atoll.models.adapters.starting_point import ADAPTER_WEIGHTS, FORMAT, RECORD, StartingPoint, load_starting_adapter
from atoll.models.adapters.token_rows import EMBEDDING_ROWS, HEAD_ROWS, end_paths, trainable_token_ids
from atoll.models.adapters.vocabulary_growth import add_tokens, expand_ends, resize_vocabulary
from atoll.models.loading import hub, multimodal, source
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.models.loading.mapped_mode import ReleaseMappedMode
from atoll.models.loading.weights import make_writable, mapped_model
from atoll.models.transforms import ADAPTER, AddLora

_TRAIN_MERGED = "To train the merged model instead, write it with `atoll export ADAPTER --out DIR`."


def starting_folder(
    model: str, base: str | None, new_tokens: Sequence[str], weights: bool = True, trust_remote_code: bool = False
) -> Path:
    """A derived folder is written once, in the cache. Without `weights` it may have none, as in `source.resolve`."""
    source.quiet_libraries()
    adapter = find_adapter(model, trust_remote_code)
    if adapter:
        base_name, base_folder = resolve_base(adapter, base, weights, trust_remote_code)
    else:
        refuse_base_without_adapter(model, base)
        base_folder = source.resolve(model, weights, trust_remote_code)
        if not new_tokens:
            return base_folder
        base_name = lasting_name(model, base_folder)
    weight_files = source.weight_files(base_folder) if weights else []
    weight_sources = list(weight_files) or [base_folder / "config.json"]
    other_files = peft_model.small_files(base_folder)
    settings = {}
    if adapter:
        weight_sources.append(adapter.weights)
        other_files += adapter.files
        # Not the file's hash: the base model may move, and the settings name it.
        settings = {key: value for key, value in adapter.settings.items() if "base_model" not in key}
    model_id = hash_of(weight_sources, msgspec.json.encode([settings, new_tokens], order="sorted").decode())
    start = StartingPoint(
        model_id=model_id[:16],
        base=base_name if source.weight_files(base_folder) else None,
        adapter=adapter.settings if adapter else None,
        commit=hub.commit_of(model, adapter.path if adapter else base_folder),
    )
    key = hash_of(other_files, model_id, str((FORMAT, base_folder.absolute(), start.commit, weights)))
    writer = _FolderWriter(adapter, base_folder, new_tokens, bool(weight_files), trust_remote_code)
    return cached_folder("starts", key, lambda out: writer.write(start, out))


@dataclass(frozen=True)
class _FolderWriter:
    adapter: AdapterFolder | None
    base: Path
    new_tokens: Sequence[str]
    has_weights: bool
    trusted: bool

    def write(self, start: StartingPoint, out: Path) -> None:
        adapter = self.adapter
        config = source.load_config(self.base, self.trusted)
        empty = source.empty_model(config, self.trusted, keep_towers=True)
        base_size = len(empty.get_input_embeddings().weight)
        has_head_bias = getattr(empty.get_output_embeddings(), "bias", None) is not None
        if adapter:
            tokenizer = adapter.tokenizer(self.base, self.trusted)
            with peft_model.loading(adapter):
                adapter_size = peft_model.vocabulary_size(adapter, tokenizer, self.base, empty, self.trusted)
                start = _with_adapter(start, adapter, empty, base_size, adapter_size)
        else:
            tokenizer = source.load_tokenizer(self.base, self.trusted)
            adapter_size = base_size

        size = adapter_size
        spellings = add_tokens(tokenizer, self.new_tokens)
        if self.new_tokens:
            if adapter and (start.adapts_ends or not is_lora(adapter.settings)):
                raise UserError(
                    f"--add-tokens needs a LoRA adapter that leaves the embedding and the head whole. {_TRAIN_MERGED}"
                )
            ids = tokenizer.convert_tokens_to_ids(list(self.new_tokens))
            size = max(size, max(ids) + 1)
            start = replace(start, added_ids=sorted({*start.added_ids, *ids, *range(adapter_size, size)}))
        if has_head_bias and (size != base_size or spellings):
            start = replace(start, saves_embeddings=True)  # peft's trainable tokens have no bias.

        if self.trusted:
            for path in self.base.glob("*.py"):
                shutil.copyfile(path, out / path.name)
        if self.has_weights:
            is_changed = self._write_weights(start, out, adapter_size, size, spellings)
            if not is_changed:
                start = replace(start, base_id=weights_id(self.base))
        else:
            config.get_text_config().vocab_size = size
            config.save_pretrained(out)
        origins = [self.base, adapter.tokenizer_folder] if adapter else [self.base]
        peft_model.save_small_files(tokenizer, origins, out)
        (out / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(start)))

    def _write_weights(
        self, start: StartingPoint, out: Path, adapter_size: int, size: int, spellings: dict[int, list[int]]
    ) -> bool:
        """Returns whether they differ from the base model's. If not, they are links to its files."""
        allocator = mapped.MmapAllocator(out)
        model = self._open_base(adapter_size, allocator)
        is_changed = bool(spellings) or size != source.load_config(self.base, self.trusted).get_text_config().vocab_size
        if self.adapter:
            with peft_model.loading(self.adapter):
                is_changed |= self._take_adapter(self.adapter, start, model, out, allocator)
        resize_vocabulary(model, size, spellings, allocator)
        if is_changed:
            peft_model.save_derived(model, out, allocator)
            return True
        shutil.copyfile(self.base / "config.json", out / "config.json")
        for path in source.weight_files(self.base):
            link_file(out / path.name, path)
        return False

    def _open_base(self, size: int, allocator: mapped.MmapAllocator) -> Any:
        model = mapped_model(self.base, allocator, trust_remote_code=self.trusted, keep_towers=True)
        resize_vocabulary(model, size, {}, allocator)
        return model

    def _take_adapter(
        self, adapter: AdapterFolder, start: StartingPoint, base: Any, out: Path, allocator: mapped.MmapAllocator
    ) -> bool:
        """Writes the adapter's tensors. Returns whether loading it changes the weights below, and changes `base` so."""
        size = len(base.get_input_embeddings().weight)
        model = self._open_base(size, allocator)
        multimodal.detach_towers(model)
        is_simple = _only_adds_factors(adapter)
        if not is_simple:
            make_writable(model, allocator)
        elif start.embedding_ids or start.head_ids:
            expand_ends(model, allocator)
        stock = model.state_dict(keep_vars=True)
        wrapped = peft_model.load_adapter(adapter, model, is_trainable=True)
        write_tensors(out / ADAPTER_WEIGHTS, _adapter_tensors(model, stock, start))
        if is_simple:
            return False

        with ReleaseMappedMode():
            own = base.state_dict(keep_vars=True)
            changed = [name for name, tensor in stock.items() if not _has_same_values(own[name], tensor)]
        for name in changed:
            set_data(own[name], allocator.put(stock[name]))
        # The export must be able to merge it, and training must begin with peft's result.
        expected = peft_model.trial_logits(wrapped)
        peft_model.checked_merge(wrapped, allocator)
        rebuilt = self._open_base(size, allocator)
        multimodal.detach_towers(rebuilt)
        for name, tensor in rebuilt.state_dict(keep_vars=True).items():
            set_data(tensor, own[name].data)
        make_writable(rebuilt, allocator)
        with ReleaseMappedMode():
            rebuilt = AddLora.continuing(start)(rebuilt)
        load_starting_adapter(rebuilt, out)
        if not peft_model.is_close(peft_model.trial_logits(rebuilt), expected):
            raise UserError(f"peft cannot restore {adapter.path} for training from its tensors alone. {_TRAIN_MERGED}")
        return bool(changed)


def _with_adapter(start: StartingPoint, adapter: AdapterFolder, empty: Any, base_size: int, size: int) -> StartingPoint:
    """What the adapter does to the embedding and the head, from the names of its tensors."""
    peft_model.require_mergeable_kind(adapter)
    if peft_model.adapts_towers(adapter, multimodal.detach_towers(empty)):
        raise UserError(f"{adapter.path} adapts a vision or audio tower, and atoll trains only text. {_TRAIN_MERGED}")
    embedding, head = end_paths(empty)
    embedding_ids, head_ids = trainable_token_ids(adapter.settings, empty)

    end_names = {embedding.rpartition(".")[2], head.rpartition(".")[2]}
    keys = [key.split(".") for key in adapter.tensors if not end_names.isdisjoint(key.split("."))]
    trained_whole = end_names & {name.rpartition(".")[2] for name in adapter.settings.get("modules_to_save") or []}
    stock_parts = {*end_names, "base_layer", "original_module"}
    is_stock = [key[-1] in ("weight", "bias") and key[-2] in stock_parts for key in keys]
    has_layers = any(not stock and "token_adapter" not in key for key, stock in zip(keys, is_stock, strict=True))
    has_frozen = any(stock and key[-2] not in trained_whole for key, stock in zip(keys, is_stock, strict=True))
    untrained = [] if any(is_stock) else sorted(set(range(base_size, size)) - (set(embedding_ids) & set(head_ids)))
    adapts_ends = bool(trained_whole) or has_layers
    can_train_rows = is_lora(adapter.settings) and not adapts_ends
    return replace(
        start,
        embedding_ids=embedding_ids,
        head_ids=head_ids,
        adapts_ends=adapts_ends,
        added_ids=untrained if can_train_rows else [],
        saves_embeddings=has_frozen or (size != base_size and not can_train_rows),
    )


def _only_adds_factors(adapter: AdapterFolder) -> bool:
    """Such an adapter leaves the base model's weights as they are, and needs no trial."""
    settings = adapter.settings
    is_factor = (".lora_" in key or key.endswith("trainable_tokens_delta") for key in adapter.tensors)
    return is_plain_lora(settings) and not init_changes_base(settings) and all(is_factor)


def _adapter_tensors(model: Any, stock: dict[str, Tensor], start: StartingPoint) -> dict[str, Tensor]:
    frozen = {id(tensor) for tensor in stock.values() if not tensor.requires_grad}
    live = model.state_dict(keep_vars=True)
    tensors = {
        name: tensor for name, tensor in live.items() if id(tensor) not in frozen and "token_adapter" not in name
    }
    ends = {
        EMBEDDING_ROWS: (model.get_input_embeddings(), start.embedding_ids),
        HEAD_ROWS: (model.get_output_embeddings(), start.head_ids),
    }
    for name, (end, ids) in ends.items():
        if ids:
            tensors[name] = end.token_adapter.trainable_tokens_delta[ADAPTER]
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _has_same_values(stored: Tensor, loaded: Tensor) -> bool:
    chunks = mapped.chunks(stored.detach(), loaded.detach())
    return stored.shape == loaded.shape and all(torch.equal(a.to(b.dtype), b) for a, b in chunks)
