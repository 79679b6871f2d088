"""From the options to the work of a step, and the run's length."""

import math
from dataclasses import dataclass

from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.config.train import TrainConfig
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.hardware.machines import Cluster
from atoll.planning.shape import ModelShape

_USUAL_ROW = 2048
_FEWEST_ROWS = 8
_TOKENS_PER_PARAMETER = 20
_COMPILED_FROM_S = 1800
_READING = (
    "model",
    "base",
    "add_tokens",
    "data",
    "columns",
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
class Workload:
    work: StepWorkload
    batch: int
    seq_len: int
    steps: int
    notes: list[str]


def find_workload(config: PlanConfig, shape: ModelShape, cluster: Cluster) -> Workload:
    batch = config.batch or max(_FEWEST_ROWS, cluster.devices)
    notes = []
    if config.data:
        from atoll.training.job import prepare_job

        job = prepare_job(
            make(TrainConfig, {name: getattr(config, name) for name in _READING} | {"batch": batch}), weights=False
        )
        lengths = job.corpus.lengths.astype(float)
        batch = job.order.batch
        seq_len = job.inputs.reading.seq_len
        row = float(lengths.mean())
        reach = float(lengths @ lengths / lengths.sum())
        longest = int(lengths.max())
        steps = job.steps
    else:
        row = reach = longest = seq_len = config.seq_len or min(_USUAL_ROW, shape.positions)
        steps = config.steps or math.ceil(_TOKENS_PER_PARAMETER * shape.parameters / (batch * row))
    if config.tokens:
        steps = math.ceil(config.tokens / (batch * row))
    elif not (config.data or config.steps):
        notes.append(
            f"The run has {_TOKENS_PER_PARAMETER} tokens for each parameter. --tokens or --steps changes that."
        )
    if not config.batch and batch > _FEWEST_ROWS:
        notes.append("A step has one row for each device. --batch changes that.")
    if seq_len > shape.positions:
        notes.append(f"The model has only {shape.positions:,} positions, so train would refuse rows this long.")

    flops = sum(group.devices * group.machine.product_flops for group in cluster.groups)
    is_long = 6 * shape.parameters * steps * batch * row / flops > _COMPILED_FROM_S
    work = StepWorkload(
        shape,
        row,
        reach,
        longest,
        lora=config.lora or 0,
        trains_ends=config.train_embeddings or not config.lora,
        optimizer=config.optimizer,
        has_dropout=shape.has_dropout and config.dropout and config.optimizer != "zo",
        is_compiled=config.compile == "always" or (config.compile == "auto" and is_long and not config.memory),
        balances=shape.balances and config.balance != "none" and config.optimizer != "zo",
    )
    return Workload(work, batch, seq_len, steps, notes)
