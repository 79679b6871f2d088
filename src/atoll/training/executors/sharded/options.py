"""From `--layout` and its options to a `ParallelPlan`, or to why it cannot work and the nearest layout that can."""

from collections.abc import Callable, Sequence
from typing import Any

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.models import experts, source
from atoll.models.adapter_folder import shape_folder
from atoll.models.dummy_model import open_stand_in, stand_in
from atoll.models.ladder import ladder_layers
from atoll.models.linear_attention import linear_layers
from atoll.models.staged import ModelTraits
from atoll.models.transforms import blocks
from atoll.parallel.pipeline.presets import owners
from atoll.parallel.pipeline.stages import cut_stages
from atoll.parallel.plan import Overlap, ParallelPlan
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.trial import CheckedPlan, check_plan
from atoll.training.balance_loss import balances
from atoll.training.executors.sharded.flags import check_options, meaningless, numbers, shards, zeropp
from atoll.training.job import DEFAULT_MODEL
from atoll.training.memory.sizing import ShardFractions

_SAME_SPEED = 0.8
"""Timings vary so much that equal machines would otherwise get unequal stages."""


def check_shapes(config: TrainConfig) -> None:
    """All that can be told from the model's config, which is fetched without the weights."""
    if (degrees := check_options(config)).size == 1:
        return
    source.quiet_libraries()
    trusted = config.trust_remote_code
    model_config = source.load_config(shape_folder(config.model or DEFAULT_MODEL, config.base, trusted), trusted)
    model = source.empty_model(model_config, trusted)
    plan = find_plan(model)
    _require(config, degrees, lambda other: _refusal(config, other, model, plan))
    if degrees.cp > 1:
        traits = _traits(config, stand_in(model_config, trusted))
        _require(config, degrees, lambda other: _unfit(other, traits) or _refusal(config, other, model, plan))
    if config.cp_states != "scan" and not linear_layers(model):
        raise UserError("--cp-states has no meaning for this model, which has no linear attention. Leave it out.")
    _stages(config, model, [1.0] * degrees.pp)
    if config.overlap == "ladder" and not (config.ladder or ladder_layers(model_config)):
        raise UserError("--overlap ladder needs Ladder residuals. Add --ladder BLOCKS, or leave it out.")


def shares_of(config: TrainConfig) -> ShardFractions:
    degrees = Degrees.parse(config.layout)
    split, (weights, gradients) = degrees.tp * degrees.pp, shards(config, degrees)
    holders = split * degrees.ep if degrees.ep > 1 else 1
    return ShardFractions(split * weights, split * gradients, split * degrees.sharers, degrees.tp, degrees.cp, holders)


def most_hot(config: TrainConfig, model: Any) -> int:
    """How many of a layer's experts may be copied."""
    if (size := Degrees.parse(config.layout).ep) == 1 or config.optimizer == "zo":
        return 0
    count = max(map(experts.num_experts, experts.find_experts(model).values()), default=0)
    return min(max(count // size // 2, 1) if config.hot_experts is None else config.hot_experts, count)


def arrange(config: TrainConfig, empty: Any, tried: Any, speeds: Sequence[float]) -> ParallelPlan:
    """It uses up the stand-in, `tried`. `speeds` are the processes'. Recomputation is left off."""
    degrees = check_options(config)
    found = find_plan(tried)
    _require(config, degrees, lambda other: _refusal(config, other, empty, found))
    checked = check_plan(tried, found, degrees.tp) if degrees.tp > 1 else CheckedPlan(TensorPlan(()), sequence=False)
    traits = _traits(config, tried)
    _require(config, degrees, lambda other: _unfit(other, traits) or _refusal(config, other, empty, checked.plan))

    is_ladder = bool(ladder_layers(empty.config)) and len(checked.plan.sublayers) == 2 * len(blocks(empty))
    sequence = config.sequence_parallel and checked.sequence and not traits.random
    overlap = _overlap(config, traits, is_ladder, sequence) if degrees.tp > 1 else "none"
    per_stage = len(speeds) // degrees.pp
    return ParallelPlan(
        degrees,
        traits,
        False,
        *shards(config, degrees),
        zeropp(config),
        tuple(index for index, sublayer in enumerate(found.sublayers) if sublayer in checked.plan.sublayers),
        sequence and overlap != "ladder",
        overlap,
        *_pipeline(config, degrees),
        _stages(config, empty, [min(speeds[at : at + per_stage]) for at in range(0, len(speeds), per_stage)]),
        config.spread_vocabulary,
        config.cp_method,
        config.cp_states,
        config.expert_chunks,
        balances(config),
    )


def settle_overlap(config: TrainConfig, parallel_plan: ParallelPlan, is_fused: bool, rows_per_pass: float) -> Overlap:
    """The part of the choice that needs the fused model and the size of a pass."""
    if parallel_plan.overlap == "tiles" and not is_fused:
        raise UserError("--overlap tiles needs the tuned step, which knows none of this model's modules. Leave it out.")
    if config.overlap != "auto" or parallel_plan.degrees.tp == 1 or parallel_plan.overlap == "ladder":
        return parallel_plan.overlap
    traits = parallel_plan.traits
    degrees = parallel_plan.degrees
    if traits.packed and not traits.random and rows_per_pass >= 2 and degrees.cp * degrees.ep == 1:
        return "halves"
    return "tiles" if parallel_plan.sequence and is_fused else "none"


def _traits(config: TrainConfig, tried: Any) -> ModelTraits:
    try:
        return open_stand_in(tried, config.dropout and config.optimizer != "zo").traits
    except NotImplementedError as error:
        size = Degrees.parse(config.layout).size
        raise UserError(
            f"This model cannot be divided: {error}. The nearest that works is --islands {size} alone."
        ) from None


def _require(config: TrainConfig, degrees: Degrees, refusal: Callable[[Degrees], str | None]) -> None:
    if reason := refusal(degrees):
        nearest = next(other for other in degrees.others(degrees.size) if not refusal(other))
        without = f", without {' and '.join(flags)}" if (flags := meaningless(config, nearest)) else ""
        raise UserError(
            f"This model cannot take --layout {degrees}: {reason}. "
            f"The nearest that works is --layout {nearest}{without}."
        )


def _refusal(config: TrainConfig, degrees: Degrees, model: Any, plan: TensorPlan) -> str | None:
    kind, chunks = _pipeline(config, degrees)
    num_stages = len(owners(kind, degrees.pp, chunks))
    num_blocks = len(blocks(model))
    if num_stages > max(num_blocks, 1):
        named = f" of --pipeline {kind}" * (num_stages > degrees.pp)
        return f"it has only {num_blocks} blocks for the {num_stages} stages{named}"
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0) // degrees.tp
    if config.cp_method == "ulysses" and degrees.cp > max(heads, 1):
        return f"--cp-method ulysses needs a head for each process of cp, and it has {heads} to share"
    return plan.refusal(degrees.tp) or experts.refusal(model, degrees.ep)


def _unfit(degrees: Degrees, traits: ModelTraits) -> str | None:
    """As `_refusal`, by what only running the model shows."""
    if degrees.tp > 1 and traits.random and not traits.packed:
        return "its attention draws dropout that cannot be split by heads, which --no-dropout avoids"
    if degrees.cp > 1 and not traits.packed:
        return "it mixes tokens in a way of its own, such as a convolution, a recurrence or a position bias"
    if degrees.cp > 1 and traits.random:
        return "its dropout is drawn for whole rows, which --no-dropout avoids"
    return None


def _pipeline(config: TrainConfig, degrees: Degrees) -> tuple[str, int]:
    return config.pipeline if degrees.pp > 1 else "1f1b", config.pipeline_chunks or 2


def _overlap(config: TrainConfig, traits: ModelTraits, is_ladder: bool, sequence: bool) -> Overlap:
    if config.overlap == "auto":
        return "ladder" if is_ladder and not traits.random else "none"
    if config.overlap != "none" and traits.random:
        raise UserError(f"--overlap {config.overlap} cannot keep this model's dropout. Add --no-dropout.")
    if config.overlap == "ladder" and not is_ladder:
        raise UserError(
            "--overlap ladder needs a model with Ladder residuals. Add --ladder BLOCKS, or use --overlap tiles."
        )
    if config.overlap == "tiles" and not sequence:
        raise UserError("--overlap tiles needs sequence parallelism, which is off here. Use --overlap halves.")
    if config.overlap == "halves" and not traits.packed:
        raise UserError("--overlap halves needs packed rows, and this model takes one at a time. Leave it out.")
    return config.overlap


def _stages(config: TrainConfig, model: Any, speeds: Sequence[float]) -> tuple[int, ...]:
    """How many blocks each gets. `speeds` are those of the pipeline's ranks."""
    kind, chunks = _pipeline(config, Degrees(pp=len(speeds)))
    placed = owners(kind, len(speeds), chunks)
    costs = [_num_values(block) for block in blocks(model)]
    if len(placed) == 1:
        return (len(costs),)
    if not config.stages:
        speeds = [max(speeds) if speed > _SAME_SPEED * max(speeds) else speed for speed in speeds]
        head = 0 if config.spread_vocabulary else _num_values(model.get_output_embeddings())
        return tuple(cut_stages(costs, placed, speeds, last_extra=head))
    if len(counts := numbers(config.stages)) != len(placed) or sum(counts) != len(costs):
        even = ",".join(map(str, cut_stages(costs, placed, speeds)))
        raise UserError(
            f"--stages cannot be {config.stages}. Share {len(costs)} blocks among {len(placed)} stages, as in {even}."
        )
    return counts


def _num_values(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module else 0
