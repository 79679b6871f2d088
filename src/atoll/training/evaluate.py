"""`eval`: a model's mean loss per loss token."""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from atoll.calibration.folder import quantized_folder
from atoll.config import combinations
from atoll.config.train import EvalConfig
from atoll.core.device import pick_device, pick_dtype, use_threads
from atoll.core.errors import Float16Overflow
from atoll.core.progress import ProgressDisplay
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN_EVAL
from atoll.kernels.select import select_training_backend
from atoll.models.loading import source
from atoll.training.frozen_model import load_frozen
from atoll.training.job import JobInputs, open_inputs, require_data
from atoll.training.objectives.sft import CrossEntropy
from atoll.training.source import evaluation_batches


def read_data(config: EvalConfig) -> tuple[JobInputs, Corpus]:
    require_data(config, BUILTIN_EVAL)
    inputs = open_inputs(config).for_evaluation()
    source.require_weights(inputs.folder)
    if config.data and not config.seq_len:
        inputs = inputs.with_whole_chats(config.data)
    return inputs, inputs.read(config.data or BUILTIN_EVAL)


def evaluate(config: EvalConfig) -> dict[str, Any]:
    combinations.check(combinations.QUANTIZATION, config)
    use_threads(config.threads)
    device = pick_device(config.device)
    inputs, corpus = read_data(config)
    with closing(ProgressDisplay()) as display:
        # Not calibrated on --data, which would flatter its loss.
        folder = quantized_folder(inputs.folder, config, display.say, None, device, config.memory_bytes)
    has_weights = bool(source.weight_files(inputs.folder))
    inputs = replace(inputs, folder=folder)
    backend = select_training_backend(device, pick_dtype(config.dtype, device), config.kernels)
    with load_frozen(config, inputs, backend, int(corpus.lengths.max()), corpus.stats.tokens) as model:
        batches = evaluation_batches(corpus, range(len(corpus)))
        total_loss = sum(model.forward(batch, CrossEntropy()).loss for batch in batches)
    if backend.dtype == torch.float16 and not math.isfinite(total_loss):
        raise Float16Overflow
    stats = corpus.stats
    notes = list(stats.notes)
    if not has_weights:
        notes.append("The model has no weights, so these are random ones.")
    return {"loss": total_loss / stats.scored_tokens, "tokens": stats.scored_tokens, "rows": stats.rows, "notes": notes}
