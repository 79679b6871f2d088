"""`eval`: a model's loss under an objective, and that objective's metrics."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from atoll.calibration.folder import quantized_folder
from atoll.config import combinations
from atoll.config.train import EvalConfig
from atoll.core.device import pick_device, pick_dtype, release_memory, use_threads
from atoll.core.errors import Float16Overflow
from atoll.core.memory_model import TeacherMemory
from atoll.core.progress import ProgressDisplay
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN_EVAL
from atoll.kernels.base import Backend
from atoll.kernels.select import select_training_backend
from atoll.models.loading import source
from atoll.training.batch import Batch
from atoll.training.frozen_model import FrozenModel, load_frozen
from atoll.training.job import JobInputs, open_inputs, require_data
from atoll.training.job.inputs import with_objective_from_columns
from atoll.training.objective_runner import ObjectiveRunner, cache_reference_sums
from atoll.training.objectives.base import Objective, make_objective
from atoll.training.objectives.distill import Distill
from atoll.training.reference import ReferenceCache
from atoll.training.reference_model import find_reference
from atoll.training.source import evaluation_batches, evaluation_steps
from atoll.training.teacher.for_run import teacher_targets


def read_data(config: EvalConfig) -> tuple[JobInputs, Corpus]:
    require_data(config, BUILTIN_EVAL)
    inputs = open_inputs(with_objective_from_columns(config, "eval")).for_evaluation()
    source.require_weights(inputs.folder)
    if config.data and not config.seq_len:
        inputs = inputs.with_whole_chats(config.data)
    return inputs, inputs.read(config.data or BUILTIN_EVAL)


def evaluate(config: EvalConfig) -> dict[str, Any]:
    config = with_objective_from_columns(config, "eval")
    combinations.check((*combinations.QUANTIZATION, *combinations.OBJECTIVE, *combinations.DISTILLATION), config)
    use_threads(config.threads)
    device = pick_device(config.device)
    objective = make_objective(config)
    inputs, corpus = read_data(config)
    teacher_memory = None
    if config.teacher:
        targets = teacher_targets(config, inputs, corpus)
        objective = Distill.of(config, targets)
        teacher_memory = targets.spec.sizes
    notes = list(corpus.stats.notes)
    if corpus.kind != "samples":  # The columns may have chosen the objective.
        notes.append(f"The objective is {config.objective}. --objective sft gives the loss of the good responses.")
    if not source.weight_files(inputs.folder):
        notes.append("The model has no weights, so these are random ones.")
    reference = inputs
    if objective.needs_reference or objective.needs_reference_sums:
        found = find_reference(config, inputs)
        name, reference = found or ("the model itself, so all rewards are 0", inputs)
        notes.append(f"The reference model is {name}. --reference names another.")
    backend = select_training_backend(device, pick_dtype(config.dtype, device), config.kernels)
    load = partial(_load, config, corpus, backend, teacher_memory)

    cache = ReferenceCache()
    if objective.needs_reference_sums:
        _fill_cache(cache, objective, corpus, load(reference))
        release_memory()
    total_loss = 0.0
    token_sums: defaultdict[str, float] = defaultdict(float)
    metric_sums = np.zeros(2 * len(objective.metric_names))
    with ExitStack() as stack:
        reference_forward = stack.enter_context(load(reference)).forward if objective.needs_reference else None
        model = stack.enter_context(load(inputs))
        # Without a backward pass, a loss on the host costs no second forward pass, and suits every model.
        runner = ObjectiveRunner(objective, model.forward, False, cache, reference_forward)
        for batch in _batches(objective, corpus):
            stats = runner.evaluate(batch)
            total_loss += stats.loss
            metric_sums += objective.metric_sums(stats.tokens)
            for name, total in stats.tokens.metrics.items():
                token_sums[name] += total.item()
    if backend.dtype == torch.float16 and not math.isfinite(total_loss):
        raise Float16Overflow
    loss = total_loss / objective.weight(corpus.sample_loss_token_counts.ravel())
    result = {"loss": loss, "tokens": corpus.stats.scored_tokens, "rows": corpus.stats.rows, "notes": notes}
    if config.objective not in ("auto", "sft"):
        result["objective"] = config.objective
    if config.teacher:
        result["objective"] = "distill"
        result |= {name: total / corpus.stats.scored_tokens for name, total in token_sums.items()}
    return result | objective.metric_means(metric_sums.tolist())


def _load(
    config: EvalConfig, corpus: Corpus, backend: Backend, teacher: TeacherMemory | None, inputs: JobInputs
) -> AbstractContextManager[FrozenModel]:
    with closing(ProgressDisplay()) as display:
        # Not calibrated on --data, which would flatter its loss.
        folder = quantized_folder(inputs.folder, config, display.say, None, backend.device, config.memory_bytes)
    return load_frozen(
        config, replace(inputs, folder=folder), backend, int(corpus.lengths.max()), corpus.stats.tokens, teacher
    )


def _fill_cache(
    cache: ReferenceCache, objective: Objective, corpus: Corpus, loading: AbstractContextManager[FrozenModel]
) -> None:
    """The reference model has left the memory when this returns."""
    with loading as model:
        for batch in _batches(objective, corpus):
            missing = cache.missing(objective.reference_batches(batch))
            cache_reference_sums(cache, missing, model.forward, objective.temperature)


def _batches(objective: Objective, corpus: Corpus) -> Iterator[Batch]:
    rows = range(len(corpus))
    for group in evaluation_steps(rows) if objective.num_step_totals else [rows]:
        yield from evaluation_batches(corpus, group)
