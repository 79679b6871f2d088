"""One process's part of a model: from a skeleton to split, fused modules whose parameters lie in sharded units."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from atoll.codecs.dense import Int4, Int8
from atoll.models.flat_params import in_order
from atoll.models.kernels import Kernels
from atoll.models.routing import Routing
from atoll.models.staged import StagedModel
from atoll.models.transforms import Transform, blocks, ends_of
from atoll.models.weights import fill_placeholders
from atoll.parallel.context.packing import ContextPacker
from atoll.parallel.decoder_stack import DecoderStack
from atoll.parallel.expert.divide import divide_experts, weigh_in_team
from atoll.parallel.fsdp.levels import HierarchicalCollectives
from atoll.parallel.fsdp.shards import ShardedUnits
from atoll.parallel.fsdp.unit import FsdpUnit, HeldParameter, Sharding
from atoll.parallel.group import RankGroup
from atoll.parallel.mesh import KEYS, IslandMesh
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.shard_index import ShardPiece, pieces_of
from atoll.parallel.tensor.divide import divide
from atoll.parallel.tensor.ladder import LadderStack
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.vocabulary import ParallelVocabulary, split_vocabulary

Group = dict[str, HeldParameter]


class ModelShard:
    """Each block's matrices form a unit, and so do its divided experts, the embedding and the head. Vectors and
    adapters stay whole, and every stage has what lies outside all these, such as the last norm.
    """

    def __init__(
        self, model: Any, adapt: Transform | None, parallel_plan: ParallelPlan, mesh: IslandMesh, kernels: Kernels
    ) -> None:
        self.parallel_plan = parallel_plan
        self.mesh = mesh
        self.kernels = kernels
        self.stage_rank = mesh.index("pp")
        self.tensor_teams = [mesh.team("tp") for _ in range(2 if parallel_plan.overlap == "halves" else 1)]
        found = find_plan(model).sublayers if parallel_plan.sublayers else ()
        model = adapt(model) if adapt else model
        wholes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        plan = TensorPlan(tuple(found[index] for index in parallel_plan.sublayers))
        team = mesh.team("pp", "tp") if parallel_plan.spread else mesh.team("tp")
        vocabulary_size = len(ends_of(model)[1].weight)
        slices = split_vocabulary(model, team)
        cuts, shares = divide(model, plan, parallel_plan, self.tensor_teams[0], kernels)
        self.routing = Routing.of(model, parallel_plan.balances, kernels.device)
        if self.routing:
            everyone = mesh.team(*KEYS)
            self.routing.add_up = lambda totals: everyone.all_reduce(totals).wait()
            self.routing.weigh = weigh_in_team(mesh.degrees.tp, {p: shares[n] for n, p in model.named_parameters()})
        self.mixtures, experts = divide_experts(model, mesh, kernels, parallel_plan.expert_chunks)
        rotary = str(getattr(model.config.get_text_config(), "rope_parameters", None))
        methods = (parallel_plan.cp_method, parallel_plan.cp_states)
        follows_length = "dynamic" in rotary or "longrope" in rotary
        self.context = ContextPacker(mesh.team("cp"), mesh.per_machine, *methods, follows_length)
        held = {
            name: HeldParameter(p, wholes[name], slices[p])
            if p in slices
            else HeldParameter(p, wholes[name], cuts.get(name), shares[name], experts.get(p))
            for name, p in in_order(model).items()
            if ".original_module." not in name  # peft's frozen copy of an end that it trains.
        }
        self.shards = self._make_units(model, held)
        self.pieces: list[tuple[ShardPiece, FsdpUnit, slice]] = [
            (piece, unit, span) for unit in self.shards.units for piece, span in pieces_of(unit, self._counted(unit))
        ]
        fill_placeholders(model, kernels.device)
        self.opened = StagedModel(model, kernels, parallel_plan.traits)
        self.vocabulary = ParallelVocabulary(self.opened, team, slices, vocabulary_size, mesh.degrees.tp)
        self.body = (LadderStack if parallel_plan.overlap == "ladder" else DecoderStack)(
            self.opened, parallel_plan.recompute
        )

    def _make_units(self, model: Any, held: Group) -> ShardedUnits:
        parallel_plan = self.parallel_plan
        mesh = self.mesh
        owners = self.parallel_plan.owners
        levels = HierarchicalCollectives([*map(mesh.team, mesh.levels)], [*map(mesh.team, mesh.levels)], mesh.num_near)
        sharding = Sharding(
            mesh.depth(parallel_plan.weight_shards),
            mesh.depth(parallel_plan.gradient_shards),
            Int8 if "weights" in parallel_plan.zeropp else None,
            Int4 if "gradients" in parallel_plan.zeropp else None,
            "secondary" in parallel_plan.zeropp,
        )

        def bulk(group: Group, twins: RankGroup | None = None) -> FsdpUnit:
            return FsdpUnit(group, self.kernels.dtype, levels, sharding, twins)

        def divided(group: Group, index: int) -> FsdpUnit:
            nearest = mesh.depth(mesh.degrees.ep)
            weights, gradients = (max(depth - nearest, 0) for depth in (sharding.weights, sharding.gradients))
            further = replace(sharding, weights=weights, gradients=gradients)
            lent = self.mixtures[index].copies.send_home
            return FsdpUnit(group, self.kernels.dtype, levels.beyond(nearest), further, lent=lent)

        def resident(group: Group, twins: RankGroup | None = None) -> list[FsdpUnit]:
            kinds = [{n: h for n, h in group.items() if h.parameter.requires_grad == kind} for kind in (True, False)]
            return [FsdpUnit(kind, torch.float32, levels, Sharding(), twins) for kind in kinds if kind]

        def take(parameters: set[Any]) -> Group:
            return {name: held.pop(name) for name in list(held) if held[name].parameter in parameters}

        embedding, head = (set(end.parameters()) for end in ends_of(model))
        has_first, has_last = (parallel_plan.spread or owners[end] == self.stage_rank for end in (0, -1))
        self.embedding_unit = self.head_unit = None
        if embedding & head:
            twins = None if parallel_plan.spread else mesh.team("pp", among=(owners[0], owners[-1]))
            tied = take(embedding | head)
            self.embedding_unit = self.head_unit = bulk(tied, twins) if has_first or has_last else None
        else:
            first = take(embedding)
            last = take(head)
            self.embedding_unit, self.head_unit = bulk(first) if has_first else None, bulk(last) if has_last else None

        uses = Counter(parameter for block in blocks(model) for parameter in block.parameters())
        own = {
            i for owner, run in zip(owners, parallel_plan.blocks, strict=True) if owner == self.stage_rank for i in run
        }
        self.block_units: dict[int, list[FsdpUnit]] = {}
        small: Group = {}
        for index, block in enumerate(blocks(model)):
            group = take({parameter for parameter in block.parameters() if uses[parameter] == 1})
            if index in own:
                experts = {name: group.pop(name) for name, each in list(group.items()) if each.experts}
                large = {name: h for name, h in group.items() if h.parameter.ndim > 1 and ".lora_" not in name}
                large = {name: h for name, h in large.items() if h.parameter.requires_grad} or large
                # A unit is gathered during the one before it, so the larger goes first.
                self.block_units[index] = [divided(experts, index), bulk(large)] if experts else [bulk(large)]
                small |= {name: each for name, each in group.items() if name not in large}
        inner = [unit for units in self.block_units.values() for unit in units]
        units = dict.fromkeys(filter(None, (self.embedding_unit, *inner, self.head_unit)))
        residents = [*resident(held, mesh.team("pp")), *resident(small)]
        return ShardedUnits(list(units), residents, self.kernels.device, mesh.team("tp"), mesh.team("dp"))

    def _counted(self, unit: FsdpUnit) -> set[str]:
        """The names for whose values this process speaks. Every process of a tensor team must ask in the same order."""
        team = self.tensor_teams[0]
        shared = [name for name, held in unit.held.items() if held.share]
        starts = torch.zeros(team.size, len(shared), dtype=torch.int64, device=self.kernels.device)
        for column, name in enumerate(shared):
            starts[team.rank, column] = cut.ranges[0][0] if (cut := unit.held[name].cut) else 0
        team.all_gather(starts.unbind()).wait()
        if self.mesh.index("dp") or (unit.twins and unit.twins.rank):
            return set()
        earlier = (starts[: team.rank] == starts[team.rank]).any(0).tolist()
        return set(unit.held) - {name for name, is_held in zip(shared, earlier, strict=True) if is_held}

    def views(self, flat: Tensor) -> list[tuple[ShardPiece, Tensor]]:
        """The trained pieces of a tensor that is laid out as the master weights are."""
        offsets = self.shards.offsets
        return [(piece, flat[offsets[unit] :][span]) for piece, unit, span in self.pieces if piece.trained]
