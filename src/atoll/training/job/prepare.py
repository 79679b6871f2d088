"""Making a `Job` from the options as the user gave them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from atoll.chat.template import prints_date
from atoll.config import combinations
from atoll.config.options import listed
from atoll.config.sweep import checked_variants
from atoll.config.train import TrainConfig
from atoll.core import user_functions
from atoll.core.errors import UserError
from atoll.data.prepare import BUILTIN, BUILTIN_EVAL
from atoll.data.sources import local_path, split_columns
from atoll.models.adapters.folder import weights_id
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.ladder import ladder_layers
from atoll.models.loading import hub, source
from atoll.models.loading.presets import PRESETS
from atoll.training import sync_options
from atoll.training.adapter_options import with_adapter_options, with_tokens_to_train
from atoll.training.job.base import Job
from atoll.training.job.inputs import (
    DEFAULT_MODEL,
    JobInputs,
    find_model,
    open_training_inputs,
    with_objective_from_columns,
)
from atoll.training.job.metric_prompts import with_metric_prompts
from atoll.training.job.teacher import TeacherModel, open_teacher
from atoll.training.objectives.base import PREFERENCE_SETTINGS, make_objective

_LORA_LR_FACTOR = 10
_ZO_LR_TIMES_PARAMETERS = 4000
"""A direction's noise grows with the model. This gives 3e-5 at 135M, and at 13B the range of MeZO's paper."""
_EVALUATIONS_UNDER_PATIENCE = 10
_MAX_STEPS_BETWEEN_EVALUATIONS = 500


def prepare_job(
    config: TrainConfig, weights: bool = True, opener: Callable[[TrainConfig, Path], JobInputs] | None = None
) -> Job:
    """Without `weights`, as in a dry run, they are neither downloaded nor hashed.

    An `opener` reads the data in a way of its own, so the columns do not choose the objective.
    """
    if opener is None:
        config = with_objective_from_columns(config, "train")
        opener = open_training_inputs
    combinations.check(combinations.OBJECTIVE, config)
    config = _with_objective_settings(config)
    runs = checked_variants(config)
    sync_options.check_fleet(config, len(runs))
    folder = find_model(config, weights)
    config = with_adapter_options(config, folder)
    _check_quantized_base(config, folder)
    inputs = opener(config, folder)
    teacher = open_teacher(config, inputs, weights) if config.teacher else None
    eval_data = _eval_data(config)
    resolved = _with_defaults(config, folder, inputs, eval_data)
    weights_hash = model_id(config.model or DEFAULT_MODEL, folder) if weights else ""
    job = read_job(resolved, inputs, weights_hash, config.data, eval_data)
    is_chat = job.corpus.stats.format != "text"
    resolved = with_tokens_to_train(job.config, inputs.folder, inputs.model_config, inputs.tokenizer, is_chat)
    job = with_metric_prompts(dataclasses.replace(job, config=resolved), config.data, eval_data)
    if teacher:
        job = _with_pinned_teacher(job, teacher)
    if job.is_federated and not config.steps:
        job = _counted_in_rounds(job)
    return _evaluating_often(job) if config.patience and not config.eval_every else job


def _with_pinned_teacher(job: Job, teacher: TeacherModel) -> Job:
    name = job.config.teacher or ""
    if name not in PRESETS:
        name = _absolute(hub.at_commit(name, hub.commit_of(name, teacher.inputs.folder)))
    return dataclasses.replace(job, config=dataclasses.replace(job.config, teacher=name)).with_teacher(teacher)


def with_lora_if_quantized(config: TrainConfig) -> TrainConfig:
    """For commands that train nothing, and so need not insist on `--lora` for a quantized model."""
    if config.lora:
        return config
    folder = find_model(config, False)
    if not source.is_quantized(folder) or with_adapter_options(config, folder).lora:
        return config
    return dataclasses.replace(config, lora=16)


def _with_objective_settings(config: TrainConfig) -> TrainConfig:
    """With the defaults filled in. Dropout would add its noise to every reward, so it is off unless it is asked for."""
    objective = make_objective(config)
    if objective.corpus_kind == "samples":
        return config
    is_built_in = type(objective).__module__.startswith("atoll.")
    settings = {
        name: getattr(objective, name) for name in PREFERENCE_SETTINGS if is_built_in and hasattr(objective, name)
    }
    return dataclasses.replace(config, dropout=config.dropout and bool(config.lora_dropout), **settings)


def _check_quantized_base(config: TrainConfig, folder: Path) -> None:
    is_quantized = source.is_quantized(folder)
    if not (is_quantized or config.quantize):
        return
    if not config.lora:
        cause = f"The weights of {config.model} are quantized" if is_quantized else "--quantize freezes the weights"
        other = "give --model the unquantized model" if is_quantized else "leave out --quantize"
        raise UserError(
            f"{cause}, so only adapters can be trained. Add --lora, as in --lora 16, or {other} to train all weights."
        )
    if config.ladder and config.ladder != ladder_layers(source.load_config(folder, config.trust_remote_code)):
        raise UserError("--ladder cannot convert a quantized model. Convert and train the unquantized model first.")


def _eval_data(config: TrainConfig) -> str | tuple[str, ...] | None:
    eval_data = config.eval_data or (None if config.data or config.holdout else BUILTIN_EVAL)
    may_evaluate = eval_data or config.holdout or config.is_federated
    if not may_evaluate and (config.eval_every or config.eval_rows or config.metric or config.patience):
        raise UserError("There is nothing to evaluate on. Add --eval-data or --holdout.")
    return eval_data


def _with_defaults(
    config: TrainConfig, folder: Path, inputs: JobInputs, eval_data: str | tuple[str, ...] | None
) -> TrainConfig:
    """The config that the run's folder keeps: it means the same on any day, and from any working folder."""
    name = config.model or DEFAULT_MODEL
    start = read_starting_point(folder)
    pinned = hub.at_commit(name, start.commit or hub.commit_of(name, folder))
    is_zo = config.optimizer == "zo"
    zo_epsilon = 1e-2 if config.lora else 1e-3
    return dataclasses.replace(
        config,
        model=name if name in PRESETS else _absolute(pinned),
        # The text itself, so that joiners need no file, and the run does not depend on one.
        chat_template=config.chat_template and inputs.tokenizer.chat_template,
        base=start.base if start.adapter else None,
        template_date=inputs.reading.today.isoformat() if prints_date(inputs.tokenizer) else None,
        data=_absolute_sources(config.data or BUILTIN),
        eval_data=eval_data and _absolute_sources(eval_data),
        calibrate=config.calibrate and _absolute_sources(config.calibrate),
        metric=config.metric and tuple(map(user_functions.absolute, config.metric)),
        holdout_split=(config.holdout_split or "sample") if config.holdout or config.is_federated else None,
        seq_len=inputs.reading.seq_len,
        epochs=config.epochs or (None if config.steps else 1.0),
        lr=_default_lr(config, inputs) if config.lr is None else config.lr,
        sync="exact" if (config.sweep or is_zo) and config.sync == "auto" else config.sync,
        zo_epsilon=config.zo_epsilon or (zo_epsilon if is_zo else None),
        delay_profile=config.delay_profile and _absolute(config.delay_profile),
        lora_alpha=config.lora and (config.lora_alpha or 2.0 * config.lora),
        ladder=ladder_layers(inputs.model_config) or None,
    )


def _default_lr(config: TrainConfig, inputs: JobInputs) -> float:
    is_zo = config.optimizer == "zo"
    if not source.weight_files(inputs.folder):
        return 1e-4 if is_zo else 1e-3
    objective_lr = make_objective(config).default_lr
    if objective_lr and not is_zo:
        return float(f"{objective_lr * _LORA_LR_FACTOR:g}") if config.lora else objective_lr
    if config.lora:
        return 5e-5 if is_zo else 2e-4
    if not is_zo:
        return 5e-5
    num_parameters = source.empty_model(inputs.model_config, config.trust_remote_code).num_parameters()
    return min(5e-5, float(f"{_ZO_LR_TIMES_PARAMETERS / num_parameters:.0e}"))


def _counted_in_rounds(job: Job) -> Job:
    """The sites' data differ in length, so they are told a number of rounds in place of epochs."""
    settings = sync_options.wanted_sync(job.config)
    assert settings
    rounds = math.ceil(job.steps / settings.every)
    return dataclasses.replace(job, config=dataclasses.replace(job.config, steps=rounds, epochs=None))


def _evaluating_often(job: Job) -> Job:
    """`--patience` counts evaluations."""
    every = min(max(job.steps // _EVALUATIONS_UNDER_PATIENCE, 1), _MAX_STEPS_BETWEEN_EVALUATIONS)
    return dataclasses.replace(job, config=dataclasses.replace(job.config, eval_every=every))


def read_job(
    config: TrainConfig,
    inputs: JobInputs,
    model: str,
    data: str | Sequence[str] | None,
    eval_data: str | Sequence[str] | None,
) -> Job:
    corpus = inputs.read(data or BUILTIN)
    eval_corpus = inputs.for_evaluation().read(eval_data) if eval_data else None
    job = Job(config, inputs, model, corpus, eval_corpus)
    if job.shares and 0 in corpus.source_rows:
        empty = listed(data)[corpus.source_rows.index(0)]
        raise UserError(
            f"{empty} gives no sample to train on, so it cannot have its share of --data-weights. "
            "Leave it out, or run atoll data on it alone to see why."
        )
    if job.num_rows < 1:
        raise UserError(f"--holdout {config.holdout:g} leaves none of the {len(job.corpus)} samples to train on.")
    return job


def model_id(name: str, folder: Path) -> str:
    """A hash of the weights, or of what the folder was derived from."""
    derived_from = read_starting_point(folder).model_id
    if derived_from:
        return derived_from
    if name in PRESETS and not Path(name, "config.json").exists():
        return f"preset {name}"
    return weights_id(folder)


def _absolute_sources(sources: str | Sequence[str]) -> tuple[str, ...]:
    names = []
    for given in listed(sources):
        name, _ = split_columns(given)
        path, split = local_path(name)
        absolute = f"{_absolute(str(path))}::{split}" if split else _absolute(name)
        names.append(absolute + given.removeprefix(name))
    return tuple(names)


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() or "*" in name else name
