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
from atoll.models.dummy_model import open_stand_in, stand_in
from atoll.models.ladder import ladder_layers
from atoll.models.linear_attention import linear_layers
from atoll.models.staged import ModelTraits
from atoll.models.transforms import blocks
from atoll.models.virtual_tokens import require_no_virtual_tokens
from atoll.models.weights import skeleton
from atoll.parallel.pipeline.stages import cut_stages
from atoll.parallel.plan import Overlap
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.trial import check_plan
from atoll.serving.runner.fused import is_recognised
from atoll.serving.runner.placement import in_order


@dataclass(frozen=True)
class ServingPlan:
    traits: ModelTraits
    stages: list[int]
    """How many blocks each has."""
    tp: int
    sublayers: list[int]
    """Those of the model's plan that are split, by their place in it."""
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
    degrees = Degrees.parse(config.layout)
    combinations.check(combinations.SERVING_LAYOUT, config, degrees)
    return degrees


def divide(config: EngineConfig, model_config: Any, is_remote: bool = False) -> ServingPlan:
    """It raises `NotImplementedError`, with a clause, for a model that must keep a cache of its own."""
    require_no_virtual_tokens(model_config)
    degrees = degrees_of(config)
    empty = skeleton(model_config, config.trust_remote_code)
    plan = find_plan(empty)
    count = len(blocks(empty))
    _require(plan, degrees.tp)
    if reason := experts.refusal(empty, degrees.ep):
        raise UserError(f"This model cannot take ep={degrees.ep}: {reason}. Try pp={degrees.ep}.")
    mixtures = experts.find_experts(empty) if degrees.ep > 1 else {}
    placement = {index: in_order(experts.num_experts(module), degrees.ep) for index, module in mixtures.items()}
    if is_recognised(empty) and not ladder_layers(model_config):
        traits = ModelTraits(True, False, 0, (model_config.hidden_size,) * count)
        split = plan
    else:
        tried = stand_in(model_config, config.trust_remote_code)
        split = check_plan(tried, plan, degrees.tp).plan if degrees.tp > 1 else plan
        if not (traits := open_stand_in(tried, dropout=False).traits).packed or linear_layers(empty):
            raise NotImplementedError("it has more state than keys and values, or attention of its own")
        _require(split, degrees.tp)
    kept = set(split.sublayers)
    is_whole = len(split.sublayers) == 2 * count
    sublayers = [index for index, each in enumerate(plan.sublayers) if each in kept and degrees.tp > 1]
    is_ladder = bool(ladder_layers(model_config)) and is_whole and degrees.tp > 1
    if config.overlap == "ladder" and not is_ladder:
        raise UserError("--overlap ladder needs a model that was trained with --ladder. Try --overlap halves.")
    if config.overlap == "halves" and not is_whole:
        raise UserError("--overlap halves needs a model whose attention and MLPs can all be split.")
    best: Overlap = "ladder" if is_ladder else "halves" if is_remote and is_whole and degrees.tp > 1 else "none"
    overlap = best if config.overlap == "auto" else config.overlap
    return ServingPlan(traits, _stages(config, degrees, empty), degrees.tp, sublayers, overlap, degrees.cp, placement)


def _require(plan: TensorPlan, tp: int) -> None:
    if reason := plan.refusal(tp):
        raise UserError(f"This model cannot take tp={tp}: {reason}. Try pp={tp}.")


def _stages(config: EngineConfig, degrees: Degrees, empty: Any) -> list[int]:
    costs = [float(sum(p.numel() for p in block.parameters())) for block in blocks(empty)]
    if degrees.pp > len(costs):
        raise UserError(f"This model cannot take pp={degrees.pp}: it has only {len(costs)} blocks.")
    if not config.stages:
        head = empty.get_output_embeddings().weight.numel() * degrees.tp
        return cut_stages(costs, range(degrees.pp), [1.0] * degrees.pp, first_extra=head)
    counts = [int(w) if re.fullmatch("[0-9]{1,6}", w) else 0 for w in re.split(r"[,;\s]+", config.stages.strip())]
    if len(counts) != degrees.pp or not all(counts) or sum(counts) != len(costs):
        raise UserError(f"--stages must give {degrees.pp} numbers from 1 that add up to the {len(costs)} blocks.")
    return counts
