"""Upgrades checkpoints of multimodal models that an earlier atoll wrote, before it left their towers out."""

from dataclasses import replace
from typing import Any

from atoll.checkpoint.base import Snapshot
from atoll.models.loading import multimodal, source
from atoll.training.artifacts.checkpoint_metadata import read_metadata


def upgrade_snapshot(snapshot: Snapshot, model_config: Any, trust_remote_code: bool) -> Snapshot:
    """The snapshot with the tensors that the model has today, under today's names.

    Some families, such as Qwen3.5, were trained as the language model alone, under that class's names. Others, such as
    Gemma 3, were trained with their towers, which got no gradient.
    """
    if not multimodal.is_multimodal(model_config):
        return snapshot
    model = source.empty_model(model_config, trust_remote_code, keep_towers=True)
    towers = tuple(f"{path}." for path in multimodal.detach_towers(model))
    prefixes = multimodal.text_only_prefixes(model)
    weights = list(snapshot.tensors.get("weights", ()))
    decoder = f"{multimodal.decoder_path(model)}."
    if any(name.startswith(decoder) for name in weights):
        prefixes = {}

    def is_tower_key(key: str) -> bool:
        return any(f"{part}.".startswith(towers) for part in key.split("/"))

    def renamed(key: str) -> str:
        return "/".join(multimodal.with_prefix_replaced(part, prefixes) for part in key.split("/"))

    tensors = {
        group: {renamed(key): tensor for key, tensor in named.items() if not is_tower_key(key)}
        for group, named in snapshot.tensors.items()
    }
    if not (any(map(is_tower_key, weights)) and "sync" in tensors):
        return replace(snapshot, tensors=tensors)
    # The sync state is flat and spans the towers too, so it starts again from the weights.
    sync_metadata: dict[str, Any] = read_metadata(snapshot).sync_metadata | {"messages": [], "sent": []}
    return replace(snapshot, metadata=snapshot.metadata | {"sync": sync_metadata}, tensors=tensors | {"sync": {}})
