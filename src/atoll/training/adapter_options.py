"""What a run's adapter consists of: the options that a continued adapter fixes, and the tokens whose rows it trains."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atoll.chat.tokenizer import end_of_turn_ids
from atoll.config.sections import NO_TOKENS, LoraOptions, TokenOptions
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.models.adapters.peft_settings import is_lora
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.adapters.untrained_tokens import has_not_learned_to_stop_at
from atoll.models.ladder import ladder_layers
from atoll.models.loading import source
from atoll.models.transforms import AddLora

_TOKENS_SHOWN = 8
_MAX_DEFAULT_RSLORA_ALPHA = 32.0
"""rsLoRA is stable at high ranks only if alpha does not grow with the rank."""


def adapters(config: TrainConfig, folder: Path | None = None) -> AddLora | None:
    """The transform that adds the run's LoRA adapters, for a resolved config and its model's folder."""
    if not config.lora:
        return None
    start = read_starting_point(folder) if folder else None
    if start and start.adapter is not None:
        lora = AddLora.continuing(start, config.dropout and config.optimizer != "zo", config.lora_dropout)
    else:
        lora = AddLora(
            config.lora,
            config.lora_alpha,
            config.train_embeddings,
            config.seed,
            targets=config.lora_targets,
            dropout=config.lora_dropout or 0.0,
            rslora=config.rslora,
            dora=config.dora,
        )
    return lora.with_tokens(config.train_token_ids)


def unmerged_adapter(folder: Path) -> AddLora | None:
    """For inference: the transform that adds the adapter which `starting_folder` keeps beside the base weights."""
    start = read_starting_point(folder)
    return AddLora.continuing(start) if start.adapter is not None else None


def with_adapter_options(config: TrainConfig, folder: Path) -> TrainConfig:
    """A continued adapter keeps its own rank and alpha, and options that say otherwise are refused."""
    start = read_starting_point(folder)
    if start.model_id and config.ladder:
        converted = ladder_layers(source.load_config(folder, config.trust_remote_code))
        if config.ladder != converted:
            raise UserError("--ladder cannot convert a model for an adapter or for --add-tokens. Convert it first.")
    if start.adapter is None:
        if config.train_token_ids and not config.lora:
            raise UserError("--train-tokens has no meaning without --lora, since all rows are trained then.")
        return _with_new_adapter(config, folder)
    own = AddLora.continuing(start)
    differences = {
        f"has rank {own.rank}": config.lora not in (None, own.rank),
        f"has alpha {own.alpha}": config.lora_alpha not in (None, own.alpha or 2 * own.rank),
        "does not train the embeddings": config.train_embeddings and not start.adapts_ends,
        "has its own target modules": bool(config.lora_targets),
        "is not rsLoRA": config.rslora and not start.adapter.get("use_rslora"),
        "is not DoRA": config.dora and not start.adapter.get("use_dora"),
        "is not LoRA, and has no --lora-dropout": config.lora_dropout is not None and not is_lora(start.adapter),
    }
    for difference, applies in differences.items():
        if applies:
            raise UserError(
                f"Training continues the adapter {config.model}, which {difference}. Leave out --lora and the "
                "options that describe a new adapter. For one on top, merge it with `atoll export ADAPTER --out DIR`."
            )
    return dataclasses.replace(
        config, lora=own.rank, lora_alpha=own.alpha, train_embeddings=False, rslora=False, dora=False
    )


def _with_new_adapter(config: TrainConfig, folder: Path) -> TrainConfig:
    """Refuses targets and variants that the model cannot take, before any data is read."""
    if config.lora_dropout is not None and not config.lora:
        raise UserError("--lora-dropout has no meaning without --lora. Add --lora, as in --lora 16.")
    lora = adapters(config)
    if lora and (lora.targets or lora.dropout or lora.dora):
        trusted = config.trust_remote_code
        lora(source.empty_model(source.load_config(folder, trusted), trusted))
    alpha = config.lora_alpha
    if config.lora and config.rslora and not alpha:
        alpha = min(2.0 * config.lora, _MAX_DEFAULT_RSLORA_ALPHA)
    return dataclasses.replace(config, lora_alpha=alpha, lora_dropout=config.lora_dropout or None)


def with_tokens_to_train(
    config: TrainConfig, folder: Path, model_config: Any, tokenizer: Any, is_chat: bool
) -> TrainConfig:
    """Fills in `train_tokens`: LoRA cannot learn a token whose frozen rows mean nothing."""
    if not config.lora:
        return config
    start = read_starting_point(folder)
    can_train_rows = not (config.train_embeddings or start.adapts_ends) and (
        start.adapter is None or is_lora(start.adapter)
    )
    given = config.train_token_ids
    if given and not can_train_rows:
        raise UserError("--train-tokens needs a LoRA adapter that trains no more of the embedding and the head.")
    size = model_config.get_text_config().vocab_size
    if max(given, default=0) >= size:
        raise UserError(f"--train-tokens names token {max(given)}, but the model has {size} embeddings.")
    if not can_train_rows:
        return config
    # Without these, an exported adapter would not determine the rows that the base model lacks.
    ids = {*given, *start.added_ids}
    if config.train_tokens is None and is_chat and source.weight_files(folder):
        unknown = [token for token in end_of_turn_ids(tokenizer) if token not in {*ids, *start.head_ids}]
        ids.update(token for token in unknown if has_not_learned_to_stop_at(token, folder, model_config, tokenizer))
    return dataclasses.replace(config, train_tokens=",".join(map(str, sorted(ids))) or config.train_tokens)


def recorded_tokens(config: LoraOptions, identity: Mapping[str, Any]) -> str | None:
    """`--train-tokens` for continuing the run with this identity: a run keeps the rows that it began with."""
    return str(identity.get("train_tokens", NO_TOKENS)) if config.lora else None


def adapter_notes(config: TokenOptions, folder: Path, tokenizer: Any) -> list[str]:
    notes = []
    start = read_starting_point(folder)
    if start.adapter is not None:
        notes.append(f"Training continues this {start.adapter.get('peft_type')} adapter of {start.base}.")
    ids = config.train_token_ids
    if ids:
        tokens = " ".join(map(str, tokenizer.convert_ids_to_tokens(list(ids[:_TOKENS_SHOWN]))))
        if len(ids) > _TOKENS_SHOWN:
            tokens += " ..."
        notes.append(f"The adapter also trains the embedding and head rows of {tokens} (--train-tokens).")
    return notes
