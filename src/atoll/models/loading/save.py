"""`save_pretrained` for a model whose weights lie in files, without bringing them into memory."""

import json
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from atoll.core import mapped
from atoll.core.tensor_file import write_tensors
from atoll.kernels.quantized.tensor import quantized_parameters
from atoll.models.loading import source
from atoll.models.loading.mapped_mode import ReleaseMappedMode, parameters_on
from atoll.quantization import weights_file


def save_model(model: Any, out: Path, allocator: mapped.MmapAllocator, max_shard_size: int | str = "50GB") -> None:
    """Tensors that the files hold in another form, such as single experts, are converted on disk.

    A model with quantized weights gets atoll's own file, which transformers cannot load.
    """
    if quantized_parameters(model):
        model.config.save_pretrained(out)
        first_names = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
        weights_file.write_quantized(out / weights_file.NAME, {name: tensor for tensor, name in first_names.items()})
        return
    model.save_pretrained(out, state_dict={})
    with ReleaseMappedMode(allocator):
        tensors = revert_weight_conversion(model, _distinct_tensors(model))
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=attrgetter("nbytes"),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(out / file, {name: tensors[name] for name in names}, {"format": "pt"})
    if split.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **split.metadata}
        index = json.dumps({"metadata": metadata, "weight_map": split.tensor_to_filename}, indent=2, sort_keys=True)
        (out / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")


def save_random_model(folder: Path, out: Path, seed: int, trust_remote_code: bool = False) -> None:
    """`source.random_model`, saved. Islands with the same seed write equal files, and need not send them."""
    allocator = mapped.MmapAllocator(out)
    with parameters_on(allocator):
        model = source.random_model(folder, seed, trust_remote_code, keep_towers=True)
    save_model(model, out, allocator)


def _distinct_tensors(model: Any) -> Mapping[str, Tensor]:
    """Each tensor once, under the name that the others are tied to."""
    state = model.state_dict()
    names: dict[object, str] = {}
    for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
        if name not in (model._keys_to_ignore_on_save or ()):
            names.setdefault((state[name].data_ptr() or name, state[name].shape), name)
    return {name: state[name] for name in names.values()}
