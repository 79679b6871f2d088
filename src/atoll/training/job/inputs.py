"""Opening a model's config and tokenizer, and reading data with them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from atoll.calibration.folder import stays_quantized
from atoll.chat.tokenizer import ensure_template
from atoll.config.options import listed
from atoll.config.sections import ObjectiveOptions
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.errors import UserError
from atoll.data.corpus import Corpus, CorpusKind
from atoll.data.kinds import find_kind
from atoll.data.prepare import BUILTIN, ReadOptions, prepare, seq_len_for_whole_chats
from atoll.data.rules_v1 import fingerprint_v1
from atoll.data.splits import Purpose
from atoll.models.adapters.folder import find_adapter, resolve_base
from atoll.models.adapters.peft_model import merged_folder
from atoll.models.adapters.peft_settings import is_prompt_learning
from atoll.models.adapters.qlora_run import adapter_of_qlora_run
from atoll.models.adapters.starting_folder import starting_folder
from atoll.models.ladder_conversion import convert
from atoll.models.loading import source
from atoll.models.loading.chat_template import read_chat_template
from atoll.models.loading.context_length import context_length
from atoll.models.loading.presets import PRESETS
from atoll.training.objectives.base import make_objective

DEFAULT_MODEL = "small"
USUAL_SEQ_LEN = 2048
_BUILTIN_SEQ_LEN = 256
_OBJECTIVE_FOR: dict[CorpusKind, str] = {"pairs": "dpo", "labeled": "kto"}

Config = TypeVar("Config", bound=EvalConfig)


@dataclass(frozen=True)
class JobInputs:
    """A model's folder, config and tokenizer, and the data as that tokenizer reads it."""

    folder: Path
    model_config: Any
    tokenizer: Any
    reading: ReadOptions
    notes: list[str] = field(default_factory=list)
    purpose: Purpose = field(default="train", kw_only=True)
    """Which of a folder's files `read` takes."""

    @property
    def num_positions(self) -> int:
        return _num_positions(self.model_config)

    def for_evaluation(self) -> "JobInputs":
        return dataclasses.replace(self, purpose="eval")

    def with_whole_chats(self, data: str | Sequence[str]) -> "JobInputs":
        """With a `seq_len` that cuts no conversation of `data`, as far as the model's context allows."""
        seq_len = seq_len_for_whole_chats(data, self.tokenizer, self.reading, self.purpose, self.num_positions)
        return dataclasses.replace(self, reading=dataclasses.replace(self.reading, seq_len=seq_len))

    def read(self, data: str | Sequence[str]) -> Corpus:
        corpus = prepare(data, self.tokenizer, self.reading, self.purpose)
        size = getattr(self.model_config.get_text_config(), "vocab_size", math.inf)
        if corpus.stats.max_token_id >= size:
            raise UserError(
                f"The tokenizer gives token {corpus.stats.max_token_id}, but the model has {size} embeddings. "
                "Use the model's own tokenizer, or resize the embeddings."
            )
        return corpus

    def fingerprint_v1(self, data: str | Sequence[str]) -> str:
        """What version 1 of the tokenization rules made of `data`."""
        uses_default_template = source.has_only_processor_template(self.folder)
        return fingerprint_v1(listed(data), self.tokenizer, self.reading, uses_default_template)


def _num_positions(model_config: Any) -> int:
    return context_length(model_config) or 2**24


def find_model(config: EvalConfig, weights: bool) -> Path:
    """Training keeps an adapter apart from its base model, and evaluation merges the two unless it is quantized."""
    name = config.model or DEFAULT_MODEL
    if isinstance(config, TrainConfig):
        return starting_folder(name, config.base, config.add_tokens, weights, config.trust_remote_code)
    adapter = _adapter_on_quantized_base(name, config)
    if adapter:
        return starting_folder(str(adapter), config.base, (), trust_remote_code=config.trust_remote_code)
    return merged_folder(name, config.base, config.trust_remote_code)


def _adapter_on_quantized_base(name: str, config: EvalConfig) -> Path | None:
    trusted = config.trust_remote_code
    adapter = find_adapter(name, trusted)
    if not adapter:
        found = None if config.base else adapter_of_qlora_run(Path(name).expanduser(), trusted)
        return found[0].path if found and stays_quantized(found[1], config) else None
    if is_prompt_learning(adapter.settings):
        return None
    return adapter.path if stays_quantized(resolve_base(adapter, config.base, True, trusted)[1], config) else None


def with_objective_from_columns(config: Config, purpose: Purpose) -> Config:
    """`--objective auto` becomes dpo for preference pairs, and kto for labeled responses. Otherwise it stays."""
    if getattr(config, "objective", None) != "auto" or not config.data or getattr(config, "teacher", None):
        return config
    kind = find_kind(config.data, config.column_names(), purpose)
    if kind == "samples":
        return config
    changes: dict[str, Any] = {"objective": _OBJECTIVE_FOR[kind]}
    return dataclasses.replace(config, **changes)


def open_inputs(config: EvalConfig, folder: Path | None = None, weights: bool = True) -> JobInputs:
    """With --ladder, the folder and the config are the converted model's."""
    source.quiet_libraries()
    folder = folder or find_model(config, weights)
    model_config = source.load_config(folder, config.trust_remote_code)
    tokenizer = source.load_tokenizer(folder, config.trust_remote_code)
    if isinstance(config, TrainConfig) and config.ladder:
        # After the tokenizer, whose class can depend on the model's type.
        folder = convert(folder, model_config, config.ladder)
        model_config = source.load_config(folder, config.trust_remote_code)
    if config.chat_template:
        tokenizer.chat_template = read_chat_template(config.chat_template, config.trust_remote_code)
    note = ensure_template(tokenizer)
    limit = _num_positions(model_config)
    if (config.seq_len or 0) > limit:
        raise UserError(f"--seq-len is {config.seq_len}, but the model has only {limit} positions.")
    seq_len = config.seq_len or min(USUAL_SEQ_LEN if config.data else _BUILTIN_SEQ_LEN, limit)
    today = date.fromisoformat(config.template_date) if config.template_date else date.today()
    kind = make_objective(config).corpus_kind if isinstance(config, ObjectiveOptions) else "samples"
    reading = ReadOptions(seq_len, config.column_names(), config.overlong, today, config.allow_dropped_text, kind)
    notes = [note] if note else []
    return JobInputs(folder, model_config, tokenizer, reading, notes)


def open_training_inputs(config: TrainConfig, folder: Path) -> JobInputs:
    """With the default `--seq-len` that keeps the conversations of both the training and the validation data whole."""
    inputs = open_inputs(config, folder)
    if config.seq_len or not config.data:
        return inputs
    if config.eval_data:
        reading = inputs.for_evaluation().with_whole_chats(config.eval_data).reading
        inputs = dataclasses.replace(inputs, reading=reading)
    return inputs.with_whole_chats(config.data)


def require_data(config: EvalConfig, builtin: str = BUILTIN) -> None:
    if not config.data and (config.model or DEFAULT_MODEL) not in PRESETS:
        raise UserError(
            "Give --data: a file, folder, glob or hub data set. "
            f"Only the presets default to the built-in text; to use it with {config.model}, give --data {builtin}."
        )
