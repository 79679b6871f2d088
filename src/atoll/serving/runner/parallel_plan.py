"""How a model is divided among the ranks of a replica, or why it cannot be."""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from atoll.config import combinations
from atoll.config.layout import Degrees
from atoll.config.serve import EngineConfig
from atoll.core.errors import UserError
from atoll.models import experts
from atoll.models.adapters.virtual_tokens import require_no_virtual_tokens
from atoll.models.dummy_model import make_dummy_model, stage_dummy_model
from atoll.models.families import has_llama_blocks
from atoll.models.ladder import ladder_layers
from atoll.models.linear_attention import linear_layers
from atoll.models.loading.weights import make_meta_model
from atoll.models.staged import ModelTraits
from atoll.models.transforms import blocks
from atoll.parallel.pipeline.stages import cut_stages
from atoll.parallel.plan import Overlap
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.trial import check_plan
from atoll.serving.runner.placement import contiguous_placement


@dataclass(frozen=True)
class ServingPlan:
    traits: ModelTraits
    stages: list[int]
    """The number of blocks in each pipeline stage."""
    tp: int
    sublayers: list[int]
    """The indices, in the model's `TensorPlan`, of the sublayers that tensor parallelism splits."""
    overlap: Overlap
    cp: int
    placement: dict[int, list[int]]
    """With `ep`: by block, each expert's rank."""

    @property
    def is_whole(self) -> bool:
        """Whether the first rank holds all of the model."""
        return self.tp == len(self.stages) == 1 and not self.placement

    def blocks_of(self, rank: int) -> range:
        edges = [0, *accumulate(self.stages)]
        stage = rank // (self.tp * self.cp)
        return range(edges[stage], edges[stage + 1])


def degrees_of(config: EngineConfig) -> Degrees:
    """`--layout`, checked against the other options."""
    degrees = Degrees.parse(config.layout)
    combinations.check(combinations.SERVING_LAYOUT, config, degrees)
    return degrees


def make_serving_plan(config: EngineConfig, model_config: Any, is_remote: bool = False) -> ServingPlan:
    """Raises `NotImplementedError`, with a clause that says why, for a model that cannot use the paged KV cache."""
    require_no_virtual_tokens(model_config)
    degrees = degrees_of(config)
    model = make_meta_model(model_config, config.trust_remote_code)
    tensor_plan = find_plan(model)
    _require_tp(tensor_plan, degrees.tp)
    placement = _place_experts(model, degrees.ep)
    traits, checked_plan = _try_model(config, model_config, model, tensor_plan, degrees.tp)
    splittable = set(checked_plan.sublayers)
    sublayers = [index for index, each in enumerate(tensor_plan.sublayers) if each in splittable and degrees.tp > 1]
    splits_all = len(checked_plan.sublayers) == 2 * len(blocks(model))
    overlap = _choose_overlap(config, degrees.tp, bool(ladder_layers(model_config)), splits_all, is_remote)
    stages = _stage_sizes(config, degrees, model)
    return ServingPlan(traits, stages, degrees.tp, sublayers, overlap, degrees.cp, placement)


def _require_tp(tensor_plan: TensorPlan, tp: int) -> None:
    if reason := tensor_plan.refusal(tp):
        raise UserError(f"This model cannot take tp={tp}: {reason}. Try pp={tp}.")


def _place_experts(model: Any, ep: int) -> dict[int, list[int]]:
    if ep == 1:
        return {}
    if reason := experts.expert_parallel_refusal(model, ep):
        raise UserError(f"This model cannot take ep={ep}: {reason}. Try pp={ep}.")
    return {
        block: contiguous_placement(experts.num_experts(module), ep)
        for block, module in experts.find_experts(model).items()
    }


def _try_model(
    config: EngineConfig, model_config: Any, model: Any, tensor_plan: TensorPlan, tp: int
) -> tuple[ModelTraits, TensorPlan]:
    """The model's traits, and the part of the tensor plan that holds. Unknown families are tried on a dummy model."""
    if has_llama_blocks(model) and not ladder_layers(model_config):
        widths = (model_config.hidden_size,) * len(blocks(model))
        return ModelTraits(packed=True, random=False, returns=0, widths=widths), tensor_plan
    dummy = make_dummy_model(model_config, config.trust_remote_code)
    if tp > 1:
        tensor_plan = check_plan(dummy, tensor_plan, tp).plan
    traits = stage_dummy_model(dummy, dropout=False).traits
    if not traits.packed or linear_layers(model):
        raise NotImplementedError("it has more state than keys and values, or attention of its own")
    _require_tp(tensor_plan, tp)
    return traits, tensor_plan


def _choose_overlap(config: EngineConfig, tp: int, has_ladder: bool, splits_all: bool, is_remote: bool) -> Overlap:
    can_use_ladder = has_ladder and splits_all and tp > 1
    if config.overlap == "ladder" and not can_use_ladder:
        raise UserError("--overlap ladder needs a model that was trained with --ladder. Try --overlap halves.")
    if config.overlap == "halves" and not splits_all:
        raise UserError("--overlap halves needs a model whose attention and MLPs can all be split.")
    if config.overlap != "auto":
        return config.overlap
    if can_use_ladder:
        return "ladder"
    return "halves" if is_remote and splits_all and tp > 1 else "none"


def _stage_sizes(config: EngineConfig, degrees: Degrees, model: Any) -> list[int]:
    costs = [float(sum(p.numel() for p in block.parameters())) for block in blocks(model)]
    if degrees.pp > len(costs):
        raise UserError(f"This model cannot take pp={degrees.pp}: it has only {len(costs)} blocks.")
    if not config.stages:
        head_cost = model.get_output_embeddings().weight.numel() * degrees.tp
        return cut_stages(costs, range(degrees.pp), [1.0] * degrees.pp, first_extra=head_cost)
    words = re.split(r"[,;\s]+", config.stages.strip())
    sizes = [int(word) if re.fullmatch("[0-9]{1,6}", word) else 0 for word in words]
    if len(sizes) != degrees.pp or not all(sizes) or sum(sizes) != len(costs):
        raise UserError(f"--stages must give {degrees.pp} numbers from 1 that add up to the {len(costs)} blocks.")
    return sizes
