"""What makes two commands the same run, and what lets two islands train together.

Both are stored or hashed, in this order, so neither may change for options that an earlier release had. A new option
enters only where it differs from its default.
"""

from pathlib import Path
from typing import Any

from atoll.config.metrics import without_code
from atoll.config.options import listed, size_bytes
from atoll.config.sections import OPTIMIZER_DEFAULTS
from atoll.config.sweep import variants
from atoll.config.train import RECIPE_OPTIONS, TrainConfig
from atoll.core.seeds import derive
from atoll.training import sync_options
from atoll.training.objectives.base import PREFERENCE_SETTINGS


def run_identity(config: TrainConfig, model_id: str, data: dict[str, Any]) -> dict[str, Any]:
    """`data` identifies the samples. The length, the islands and the synchronization may change on resuming."""
    identity: dict[str, Any] = {"model": model_id}
    for option in RECIPE_OPTIONS:
        identity[option] = getattr(config, option)
    if config.chat_template:
        identity["chat_template"] = f"{derive(config.chat_template):x}"
    identity |= data
    if config.holdout_split == "sample":
        identity["holdout_split"] = "sample"
    if config.sweep:
        identity["sweep"] = " ".join(variants(config))
    if config.ladder:
        identity["ladder"] = config.ladder
    if config.optimizer == "zo":
        identity["zo_epsilon"] = config.zo_epsilon
        identity["zo_directions"] = config.zo_directions
    for option in ("min_lr", *OPTIMIZER_DEFAULTS):
        if getattr(config, option) not in (None, OPTIMIZER_DEFAULTS.get(option)):
            identity[option] = getattr(config, option)
    if config.objective not in ("auto", "sft"):
        identity["objective"] = config.objective
    for option in PREFERENCE_SETTINGS:
        if getattr(config, option) is not None:
            identity[option] = getattr(config, option)
    for option in ("lora_targets", "rslora", "dora"):
        if getattr(config, option):
            identity[option] = getattr(config, option)
    if config.lora_dropout is not None:
        identity["lora_dropout"] = config.lora_dropout
    if config.train_token_ids:
        identity["train_tokens"] = config.train_tokens
    if config.quantize:
        identity["quantize"] = config.quantize
    if config.calibrate:
        # Only the names: the run keeps its quantized weights, so it never reads these files again.
        identity["calibrate"] = " ".join(Path(name).name for name in listed(config.calibrate))
    if config.calibrate_tokens:
        identity["calibrate_tokens"] = config.calibrate_tokens
    if config.quantize_size:
        identity["quantize_size"] = size_bytes(config.quantize_size)
    return identity


def fleet_key(config: TrainConfig, identity: dict[str, Any], steps: int, eval_tokens: str, train_tokens: str) -> str:
    """A hash of all that decides which branches an island takes at which steps. The tokens are fingerprints."""
    values = [sorted(identity.items()), steps, config.epochs, eval_tokens, train_tokens]
    values += [getattr(config, option) for option in sync_options.OPTIONS]
    values += [config.sync, config.share, config.eval_every, config.eval_rows]
    values += [config.checkpoint_every, config.snapshot_every]
    if config.balance != "global":
        values.append(config.balance)
    if config.optimizer == "zo":
        values.append(config.zo_parallel)
    if config.metric:
        values.append((without_code(config.metric), config.metric_tokens))
    if config.patience:
        values.append(("patience", config.patience))
    if config.pool:
        values.append(("pool", config.pool_codec, config.pool_stages))
    return f"{derive(str(values)):x}"
