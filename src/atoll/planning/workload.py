"""Turns the options into the work of a step and the length of the run."""

import math
from dataclasses import dataclass, replace

from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.config.sweep import variants
from atoll.config.train import TrainConfig
from atoll.core.memory_model import TeacherMemory
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.hardware.machines import Cluster
from atoll.planning.read_model import planned_model
from atoll.planning.shape import ModelShape

_DEFAULT_SEQ_LEN = 2048
_MIN_DEFAULT_BATCH = 8
_TOKENS_PER_PARAMETER = 20
_COMPILED_FROM_S = 1800
_EXTRA_TIME = {"dpo": "a third", "kto": "as much again"}
_DATA_OPTIONS = (
    "model",
    "base",
    "add_tokens",
    "data",
    "data_weights",
    "columns",
    "objective",
    "seq_len",
    "overlong",
    "chat_template",
    "allow_dropped_text",
    "template_date",
    "holdout",
    "holdout_split",
    "seed",
    "steps",
    "epochs",
    "trust_remote_code",
)


@dataclass(frozen=True)
class RunWorkload:
    work: StepWorkload
    batch: int
    seq_len: int
    steps: int
    notes: list[str]


def find_workload(config: PlanConfig, shape: ModelShape, cluster: Cluster) -> RunWorkload:
    batch = config.batch or max(_MIN_DEFAULT_BATCH, cluster.devices)
    objective = config.objective
    if config.data:
        import numpy as np

        from atoll.training.job.prepare import prepare_job, with_lora_if_quantized

        options = {name: getattr(config, name) for name in _DATA_OPTIONS} | {"batch": batch}
        if config.teacher:  # Distillation reads the same samples, and finding them takes no teacher.
            options["objective"] = "sft"
        job = prepare_job(with_lora_if_quantized(make(TrainConfig, options)), weights=False)
        lengths = job.corpus.lengths.astype(float)
        batch = job.order.batch
        seq_len = job.inputs.reading.seq_len
        frequencies = np.ones_like(lengths)
        if job.shares:
            source_rows = job.corpus.source_rows
            frequencies = np.repeat(np.array(job.shares, float) / source_rows, source_rows)
        mean_length = float(np.average(lengths, weights=frequencies))
        token_weighted_length = float(np.average(lengths, weights=frequencies * lengths))
        max_length = int(lengths.max())
        steps = job.steps
        objective = job.config.objective
    else:
        seq_len = config.seq_len or min(_DEFAULT_SEQ_LEN, shape.max_positions)
        mean_length = token_weighted_length = max_length = seq_len
        steps = config.steps or math.ceil(_TOKENS_PER_PARAMETER * shape.num_parameters / (batch * seq_len))
    if config.tokens:
        steps = math.ceil(config.tokens / (batch * mean_length))

    flops = sum(group.devices * group.machine.matmul_flops for group in cluster.groups)
    is_long = 6 * shape.num_parameters * steps * batch * mean_length / flops > _COMPILED_FROM_S
    is_zeroth_order = config.optimizer == "zo"
    work = StepWorkload(
        shape,
        mean_length,
        token_weighted_length,
        max_length,
        lora_rank=config.lora or 0,
        trains_embeddings=config.train_embeddings or not config.lora,
        is_zeroth_order=is_zeroth_order,
        num_runs=len(variants(config.as_training())) if config.sweep else 1,
        has_reference=_has_reference(config),
        teacher=_teacher_memory(config, cluster),
        has_dropout=shape.has_dropout and config.dropout and not is_zeroth_order,
        is_compiled=config.compile == "always" or (config.compile == "auto" and is_long and not config.memory),
        has_balance_loss=shape.has_balance_loss and config.balance != "none" and not is_zeroth_order,
    )
    return RunWorkload(
        _with_optimizer(work, config), batch, seq_len, steps, _notes(config, objective, shape, batch, seq_len)
    )


def _with_optimizer(work: StepWorkload, config: PlanConfig) -> StepWorkload:
    # Loading an optimizer or an objective imports torch, which a plan with the defaults does without.
    if config.optimizer == TrainConfig.optimizer:
        return work
    from atoll.training.optim.base import MatrixOptimizer, make_optimizer

    optimizer = make_optimizer(config)
    if not isinstance(optimizer, MatrixOptimizer):
        return replace(work, num_optimizer_states=optimizer.state_size(hidden_share=0))
    matrices = _trained_matrices(work)
    num_hidden = sum(count * rows * columns for count, rows, columns in matrices)
    return replace(
        work,
        num_optimizer_states=optimizer.state_size(min(num_hidden / work.num_trainable, 1)),
        update_flops=sum(count * optimizer.transform_flops(rows, columns) for count, rows, columns in matrices),
        largest_updated_matrix=max((rows * columns for _, rows, columns in matrices), default=0),
    )


def _trained_matrices(work: StepWorkload) -> list[tuple[float, int, int]]:
    """The count, rows and columns of each kind in the model's blocks."""
    matrices = [(work.shape.num_blocks * each.count, each.outer, each.inner) for each in work.shape.matrices]
    if not work.lora_rank:
        return matrices
    return [(count, side, work.lora_rank) for count, *sides in matrices for side in sides]


def _has_reference(config: PlanConfig) -> bool:
    if config.objective == TrainConfig.objective:
        return False
    from atoll.training.objectives.base import make_objective

    return make_objective(config).needs_reference


def _teacher_memory(config: PlanConfig, cluster: Cluster) -> TeacherMemory | None:
    if not config.teacher:
        return None
    _, shape = planned_model(replace(config, model=config.teacher, base=None))
    return TeacherMemory.of(shape.hidden_size, cluster.groups[0].machine.itemsize, config.teacher_top_k)


def _notes(config: PlanConfig, objective: str, shape: ModelShape, batch: int, seq_len: int) -> list[str]:
    notes = []
    if not (config.tokens or config.data or config.steps):
        notes.append(
            f"The run has {_TOKENS_PER_PARAMETER} tokens for each parameter. --tokens or --steps changes that."
        )
    if not config.batch and batch > _MIN_DEFAULT_BATCH:
        notes.append("A step has one sample for each device. --batch changes that.")
    if config.teacher:
        notes.append("The times leave out the teacher: its pass before training, and its output layer in each step.")
    if objective in _EXTRA_TIME:
        notes.append(
            f"The times leave out the forward passes without gradients of --objective {objective}, which add about "
            f"{_EXTRA_TIME[objective]} in the first epoch."
        )
    if seq_len > shape.max_positions:
        notes.append(
            f"The model has only {shape.max_positions:,} positions, so train would refuse sequences this long."
        )
    return notes
