"""A model's weights under their stock names, for a process that must not hold them all."""

import copy
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from atoll.core import mapped
from atoll.core.files import cache_dir
from atoll.core.tensor_file import open_tensors
from atoll.kernels.quantized.tensor import QuantizedTensor, set_data
from atoll.models.gguf.folder import linked_files
from atoll.models.gguf.weights import open_gguf
from atoll.models.loading import hub, multimodal, prequantized, source
from atoll.models.loading.mapped_mode import ReleaseMappedMode, parameters_on
from atoll.models.loading.partial import missing_tensors, stored_sources
from atoll.net.files.partial import is_partial, whole_path
from atoll.quantization import weights_file

_REOPEN_BYTES = 16 << 20


@contextmanager
def open_weights(
    folder: Path, scratch_folder: Path, seed: int = 0, trust_remote_code: bool = False
) -> Iterator[Mapping[str, Tensor]]:
    """The `state_dict` of `source.load_model`, mapped, in the files' types and only to be read.

    Weights that are random, converted or unpickled take disk in `scratch_folder` until the last of them is dropped.
    Those that partial files lack are meta tensors.
    """
    allocator = mapped.MmapAllocator(scratch_folder)
    if source.has_partial_weights(folder):
        model = _partly_mapped_model(folder, allocator, trust_remote_code)
    else:
        model = mapped_model(folder, allocator, seed, trust_remote_code)
    weights = {name: tensor.requires_grad_(False) for name, tensor in model.state_dict(keep_vars=True).items()}
    del model
    try:
        yield weights
    finally:
        weights.clear()


def mapped_model(
    folder: Path,
    allocator: mapped.MmapAllocator,
    seed: int = 0,
    trust_remote_code: bool = False,
    keep_towers: bool = False,
) -> Any:
    """`source.load_model`, with its weights left in files and in the files' types."""
    source.refuse_partial_weights(folder)
    if not source.weight_files(folder):
        with parameters_on(allocator):
            return source.load_model(folder, seed=seed, trust_remote_code=trust_remote_code, keep_towers=keep_towers)
    empty = source.empty_model(source.load_config(folder, trust_remote_code), trust_remote_code)
    with source.reading_files(f"the weights in {folder}"), parameters_on(allocator):
        return _from_stored(empty, folder, stored_tensors(folder, allocator), keep_towers)


def _partly_mapped_model(folder: Path, allocator: mapped.MmapAllocator, trust_remote_code: bool) -> Any:
    empty = source.empty_model(source.load_config(folder, trust_remote_code), trust_remote_code)
    with source.reading_files(f"the weights in {folder}"):
        stored = stored_tensors(folder)
        # A weight that is joined from several tensors is missing as a whole.
        for names in stored_sources(empty, stored).values():
            if any(stored[name].is_meta for name in names):
                stored |= {name: _as_meta(stored[name]) for name in names}
        with parameters_on(allocator):
            return _from_stored(empty, folder, stored)


def _as_meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, QuantizedTensor):
        return tensor.with_blocks(tensor.blocks.to("meta"))
    return tensor.to("meta")


def resident_model(folder: Path, dtype: torch.dtype, seed: int = 0, trust_remote_code: bool = False) -> Any:
    """`source.load_model`, for any folder. Quantized weights stay packed, frozen and mapped from their files."""
    if not source.is_quantized(folder):
        return source.load_model(folder, dtype, seed, trust_remote_code)
    model = mapped_model(folder, mapped.MmapAllocator(cache_dir("scratch")), seed, trust_remote_code)
    for parameter in model.parameters():
        stored = parameter.data
        is_trainable = parameter.requires_grad and not isinstance(parameter, QuantizedTensor)
        # Through `.data`, all would share the file's count of versions, and a write to one would seem to change all.
        torch.utils.swap_tensors(parameter, nn.Parameter(stored.to(dtype, copy=True), is_trainable))
        mapped.release(stored)
    return model


def make_writable(
    model: Any, allocator: mapped.MmapAllocator, dtype: torch.dtype = torch.float32, done: Collection[Tensor] = ()
) -> None:
    """Copies the weights to disk in `dtype`, but for those that are `done`, since peft merges in place."""
    for tensor in set(model.state_dict(keep_vars=True).values()).difference(done):
        own_dtype = dtype if isinstance(tensor, nn.Parameter) else torch.float32
        set_data(tensor, allocator.put(tensor, own_dtype if tensor.is_floating_point() else None))


def is_tied(folder: Path, trust_remote_code: bool = False) -> bool:
    """Whether the loaded model's head is its embedding. The files may hold two matrices though the config ties them."""
    empty = source.empty_model(source.load_config(folder, trust_remote_code), trust_remote_code)
    if not (_has_tied_head(empty) and source.weight_files(folder)):
        return _has_tied_head(empty)
    shape = empty.get_input_embeddings().weight.shape
    with source.reading_files(f"the weights in {folder}"), ReleaseMappedMode():
        stored = {
            name: each if each.shape == shape else each.to("meta") for name, each in stored_tensors(folder).items()
        }
        return _has_tied_head(_from_stored(empty, folder, stored))


def make_meta_model(config: Any, trust_remote_code: bool = False, dtype: torch.dtype = torch.float32) -> Any:
    """The model with its parameters on the meta device, and its buffers on the CPU as loading would compute them.

    Buffers in the `state_dict` are only initialized: their values come with the weights.
    """
    config = copy.deepcopy(config)
    config.dtype = dtype
    model = source.empty_model(config, trust_remote_code, keep_towers=True)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    multimodal.detach_towers(model)
    return model


def fill_placeholders(model: nn.Module, device: torch.device) -> None:
    """For parameters that stay without values. They take no memory, but the model may ask for their device."""
    for parameter in model.parameters():
        if parameter.is_meta:
            placeholder = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(placeholder, False))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


@dataclass(frozen=True)
class _AsStored:
    """Stands for a slice of a file, which transformers reads and casts. A cast would bring it into memory."""

    tensor: Tensor

    def __getitem__(self, _: Any) -> "_AsStored":
        return self

    def to(self, *_: Any, **__: Any) -> Tensor:
        return self.tensor


def _from_stored(empty: Any, folder: Path, stored: Mapping[str, Tensor], keep_towers: bool = False) -> Any:
    """transformers renames, converts and ties the tensors, and takes the rest as they are."""
    slices = {name: _AsStored(tensor) for name, tensor in stored.items()}
    with hub.without_kernel_downloads():
        model, info = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=slices,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
        )
    source.finish_loading(model, info["missing_keys"], folder, keep_towers)
    if source.is_quantized(folder) or linked_files(folder):
        model._weight_conversions = None  # Saving then uses the names of the family's checkpoints, not these files'.
    model.name_or_path = str(folder)
    model.config.name_or_path = str(folder)
    if model.get_output_embeddings() is not None and not _has_tied_head(model):
        model.config.tie_word_embeddings = False
    return model


def _has_tied_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def stored_tensors(folder: Path, allocator: mapped.MmapAllocator | None = None) -> dict[str, Tensor]:
    """The tensors of a model's files, by their names there. A quantized weight is one tensor, however it is stored.

    Those that partial files lack are meta tensors, so that their holes cannot be read as zeros.
    """
    if gguf_files := linked_files(folder):
        return open_gguf(gguf_files)
    files = source.weight_files(folder)
    missing = missing_tensors(filter(is_partial, files))
    tensors = _open_files(folder, files, allocator)
    return {name: _as_meta(tensor) if name in missing else tensor for name, tensor in tensors.items()}


def _open_files(folder: Path, files: list[Path], allocator: mapped.MmapAllocator | None) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files:
        if whole_path(path).name == weights_file.NAME:
            return weights_file.open_quantized(path)
        if path.suffix == ".safetensors":
            tensors |= open_tensors(path)
        elif path.suffix == ".bin":
            tensors |= _unpickled(path, allocator) if allocator else load_state_dict(path)
    if files and prequantized.is_prequantized(folder):
        with source.reading_files(f"the weights in {folder}"):
            return prequantized.converted_tensors(folder, files, tensors)
    return tensors


def _unpickled(path: Path, allocator: mapped.MmapAllocator) -> dict[str, Tensor]:
    """torch maps a zip file, and lets go of its pages only with the last tensor. It reads an older file whole."""
    opened = load_state_dict(path)
    kept = {}
    touched_bytes = 0
    for name in list(opened):
        kept[name] = allocator.put(opened[name])
        touched_bytes += kept[name].nbytes
        if touched_bytes > _REOPEN_BYTES and zipfile.is_zipfile(path):
            opened = load_state_dict(path)
            touched_bytes = 0
    return kept
