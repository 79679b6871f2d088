"""Turns `--layout` and its options into a `ParallelPlan`, or refuses them and names the nearest layout that works."""

from collections.abc import Callable, Sequence
from typing import Any

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.models import experts
from atoll.models.adapters.folder import shape_folder
from atoll.models.dummy_model import make_dummy_model, stage_dummy_model
from atoll.models.ladder import ladder_layers
from atoll.models.linear_attention import linear_layers
from atoll.models.loading import source
from atoll.models.staged import ModelTraits
from atoll.models.transforms import blocks
from atoll.parallel.pipeline.presets import owners
from atoll.parallel.pipeline.stages import cut_stages
from atoll.parallel.plan import Overlap, ParallelPlan
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.trial import CheckedPlan, check_plan
from atoll.training.balance_loss import uses_balance_loss
from atoll.training.executors.sharded.flags import check_options, meaningless, numbers, shards, zeropp
from atoll.training.job import DEFAULT_MODEL
from atoll.training.memory.sizing import ShardCounts

_SAME_SPEED = 0.8
"""Timings vary so much that equal machines would otherwise get unequal stages."""


def check_shapes(config: TrainConfig) -> None:
    """Check all that can be told from the model's config, which is fetched without the weights."""
    degrees = check_options(config)
    if degrees.size == 1:
        return
    source.quiet_libraries()
    trusted = config.trust_remote_code
    model_config = source.load_config(shape_folder(config.model or DEFAULT_MODEL, config.base, trusted), trusted)
    model = source.empty_model(model_config, trusted)
    plan = find_plan(model)
    _require(config, degrees, lambda other: _refusal_by_shapes(config, other, model, plan))
    if degrees.cp > 1:
        traits = _traits(config, make_dummy_model(model_config, trusted))
        _require(config, degrees, lambda other: _refusal(config, other, model, plan, traits))
    if config.cp_states != "scan" and not linear_layers(model):
        raise UserError("--cp-states has no meaning for this model, which has no linear attention. Leave it out.")
    _blocks_per_stage(config, model, [1.0] * degrees.pp)
    if config.overlap == "ladder" and not (config.ladder or ladder_layers(model_config)):
        raise UserError("--overlap ladder needs Ladder residuals. Add --ladder BLOCKS, or leave it out.")


def shard_fractions(config: TrainConfig) -> ShardCounts:
    degrees = Degrees.parse(config.layout)
    weight_shards, gradient_shards = shards(config, degrees)
    model_parallel = degrees.tp * degrees.pp
    expert_shards = model_parallel * degrees.ep if degrees.ep > 1 else 1
    return ShardCounts(
        model_parallel * weight_shards,
        model_parallel * gradient_shards,
        model_parallel * degrees.sharers,
        degrees.tp,
        degrees.cp,
        expert_shards,
        degrees.sharers > 1,
    )


def max_replicated_experts(config: TrainConfig, model: Any) -> int:
    """How many of a layer's experts may be replicated."""
    ep_size = Degrees.parse(config.layout).ep
    if ep_size == 1 or config.optimizer == "zo":
        return 0
    count = max(map(experts.num_experts, experts.find_experts(model).values()), default=0)
    default = max(count // ep_size // 2, 1)
    return min(default if config.hot_experts is None else config.hot_experts, count)


def make_parallel_plan(config: TrainConfig, meta_model: Any, dummy: Any, speeds: Sequence[float]) -> ParallelPlan:
    """It tries the plan on the `dummy` model, and uses that up. `speeds` has each rank's. Recomputation is left off."""
    degrees = check_options(config)
    proposed = find_plan(dummy)
    _require(config, degrees, lambda other: _refusal_by_shapes(config, other, meta_model, proposed))
    if degrees.tp > 1:
        checked = check_plan(dummy, proposed, degrees.tp)
    else:
        checked = CheckedPlan(TensorPlan(()), allows_sequence_parallel=False)
    traits = _traits(config, dummy)
    _require(config, degrees, lambda other: _refusal(config, other, meta_model, checked.plan, traits))

    splits_all = len(checked.plan.sublayers) == 2 * len(blocks(meta_model))
    is_ladder = bool(ladder_layers(meta_model.config)) and splits_all
    sequence_parallel = config.sequence_parallel and checked.allows_sequence_parallel and not traits.random
    overlap = _requested_overlap(config, traits, is_ladder, sequence_parallel) if degrees.tp > 1 else "none"
    per_pp_rank = len(speeds) // degrees.pp
    pp_speeds = [min(speeds[first : first + per_pp_rank]) for first in range(0, len(speeds), per_pp_rank)]
    weight_shards, gradient_shards = shards(config, degrees)
    pipeline, pipeline_chunks = _schedule_and_chunks(config, degrees)
    return ParallelPlan(
        degrees=degrees,
        traits=traits,
        recompute=False,
        weight_shards=weight_shards,
        gradient_shards=gradient_shards,
        zeropp=zeropp(config),
        sublayers=tuple(index for index, each in enumerate(proposed.sublayers) if each in checked.plan.sublayers),
        sequence_parallel=sequence_parallel and overlap != "ladder",
        overlap=overlap,
        pipeline=pipeline,
        pipeline_chunks=pipeline_chunks,
        blocks_per_stage=_blocks_per_stage(config, meta_model, pp_speeds),
        spread_vocabulary=config.spread_vocabulary,
        cp_method=config.cp_method,
        cp_states=config.cp_states,
        expert_chunks=config.expert_chunks,
        has_balance_loss=uses_balance_loss(config),
    )


def final_overlap(
    config: TrainConfig, plan: ParallelPlan, is_fused: bool, samples_per_micro_batch: float, is_cpu: bool
) -> Overlap:
    """The part of the choice of overlap that needs the fused model, the size of a micro-batch and the device."""
    if plan.overlap == "tiles" and not is_fused:
        raise UserError("--overlap tiles needs the tuned step, which knows none of this model's modules. Leave it out.")
    if config.overlap != "auto" or plan.degrees.tp == 1 or plan.overlap == "ladder":
        return plan.overlap
    traits = plan.traits
    degrees = plan.degrees
    can_halve = traits.packed and not traits.random and samples_per_micro_batch >= 2 and degrees.cp * degrees.ep == 1
    # The halves' threads start their transfers in no fixed order, which can deadlock NCCL.
    if can_halve and is_cpu:
        return "halves"
    return "tiles" if plan.sequence_parallel and is_fused else "none"


def _traits(config: TrainConfig, dummy: Any) -> ModelTraits:
    try:
        return stage_dummy_model(dummy, config.dropout and config.optimizer != "zo").traits
    except NotImplementedError as error:
        size = Degrees.parse(config.layout).size
        raise UserError(
            f"This model cannot be divided: {error}. The nearest that works is --islands {size} alone."
        ) from None


def _require(config: TrainConfig, degrees: Degrees, refusal: Callable[[Degrees], str | None]) -> None:
    """Raise a `UserError` if `refusal` gives a reason against these degrees."""
    reason = refusal(degrees)
    if not reason:
        return
    nearest = next(other for other in degrees.others(degrees.size) if not refusal(other))
    flags = meaningless(config, nearest)
    without = f", without {' and '.join(flags)}" if flags else ""
    raise UserError(
        f"This model cannot take --layout {degrees}: {reason}. The nearest that works is --layout {nearest}{without}."
    )


def _refusal(config: TrainConfig, degrees: Degrees, model: Any, plan: TensorPlan, traits: ModelTraits) -> str | None:
    return _refusal_by_traits(degrees, traits) or _refusal_by_shapes(config, degrees, model, plan)


def _refusal_by_shapes(config: TrainConfig, degrees: Degrees, model: Any, plan: TensorPlan) -> str | None:
    kind, chunks = _schedule_and_chunks(config, degrees)
    num_stages = len(owners(kind, degrees.pp, chunks))
    num_blocks = len(blocks(model))
    if num_stages > max(num_blocks, 1):
        named = f" of --pipeline {kind}" if num_stages > degrees.pp else ""
        return f"it has only {num_blocks} blocks for the {num_stages} stages{named}"
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0) // degrees.tp
    if config.cp_method == "ulysses" and degrees.cp > max(heads, 1):
        return f"--cp-method ulysses needs a head for each rank of cp, and it has {heads} to share"
    return plan.refusal(degrees.tp) or experts.expert_parallel_refusal(model, degrees.ep)


def _refusal_by_traits(degrees: Degrees, traits: ModelTraits) -> str | None:
    """The reasons that only running the model shows."""
    if degrees.tp > 1 and traits.random and not traits.packed:
        return "its attention draws dropout that cannot be split by heads, which --no-dropout avoids"
    if degrees.cp > 1 and not traits.packed:
        return "it mixes tokens in a way of its own, such as a convolution, a recurrence or a position bias"
    if degrees.cp > 1 and traits.random:
        return "its dropout is drawn for whole samples, which --no-dropout avoids"
    return None


def _schedule_and_chunks(config: TrainConfig, degrees: Degrees) -> tuple[str, int]:
    schedule = config.pipeline if degrees.pp > 1 else "1f1b"
    return schedule, config.pipeline_chunks or 2


def _requested_overlap(config: TrainConfig, traits: ModelTraits, is_ladder: bool, sequence_parallel: bool) -> Overlap:
    if config.overlap == "auto":
        return "ladder" if is_ladder and not traits.random else "none"
    if config.overlap != "none" and traits.random:
        raise UserError(f"--overlap {config.overlap} cannot keep this model's dropout. Add --no-dropout.")
    if config.overlap == "ladder" and not is_ladder:
        raise UserError(
            "--overlap ladder needs a model with Ladder residuals. Add --ladder BLOCKS, or use --overlap tiles."
        )
    if config.overlap == "tiles" and not sequence_parallel:
        raise UserError("--overlap tiles needs sequence parallelism, which is off here. Use --overlap halves.")
    if config.overlap == "halves" and not traits.packed:
        raise UserError("--overlap halves needs packed samples, which this model cannot take. Leave it out.")
    return config.overlap


def _blocks_per_stage(config: TrainConfig, model: Any, speeds: Sequence[float]) -> tuple[int, ...]:
    """`speeds` are those of the pipeline's ranks."""
    kind, chunks = _schedule_and_chunks(config, Degrees(pp=len(speeds)))
    stage_owners = owners(kind, len(speeds), chunks)
    costs = [_num_values(block) for block in blocks(model)]
    if len(stage_owners) == 1:
        return (len(costs),)
    if not config.stages:
        speeds = [max(speeds) if speed > _SAME_SPEED * max(speeds) else speed for speed in speeds]
        head = 0 if config.spread_vocabulary else _num_values(model.get_output_embeddings())
        return tuple(cut_stages(costs, stage_owners, speeds, last_extra=head))
    counts = numbers(config.stages)
    if len(counts) != len(stage_owners) or sum(counts) != len(costs):
        even = ",".join(map(str, cut_stages(costs, stage_owners, speeds)))
        raise UserError(
            f"--stages cannot be {config.stages}. "
            f"Share {len(costs)} blocks among {len(stage_owners)} stages, as in {even}."
        )
    return counts


def _num_values(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module else 0
