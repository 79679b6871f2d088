"""One rank's shard of a model: a meta model is split and fused, and its parameters are placed in FSDP units."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from atoll.codecs.dense import Int4, Int8
from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.flat_params import parameters_in_storage_order
from atoll.models.loading.weights import fill_placeholders
from atoll.models.routing import Routing
from atoll.models.staged import StagedModel
from atoll.models.transforms import Transform, blocks, ends_of
from atoll.parallel.context.packing import ContextPacker
from atoll.parallel.decoder_stack import DecoderStack, run_or_defer
from atoll.parallel.expert.parallelize import apply_expert_parallel, router_token_weights
from atoll.parallel.expert.replicas import ExpertReplicas
from atoll.parallel.fsdp.collectives import HierarchicalCollectives
from atoll.parallel.fsdp.state import FsdpState
from atoll.parallel.fsdp.unit import FsdpUnit, LocalParameter, Sharding
from atoll.parallel.group import RankGroup
from atoll.parallel.mesh import LAYOUT_DIMS, IslandMesh
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.shard_index import ShardSlice, slices_of
from atoll.parallel.tensor.ladder import LadderStack
from atoll.parallel.tensor.parallelize import apply_tensor_parallel
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.vocabulary import ParallelVocabulary, split_vocabulary

_Params = dict[str, LocalParameter]


class ModelShard:
    """Each block's matrices form an FSDP unit, and so do its expert-parallel experts, the embedding and the head.

    Vectors and adapters stay unsharded. Every stage has the parameters outside all these, such as the last norm.
    Quantized weights never share a unit with plain ones.
    """

    def __init__(
        self, model: Any, add_adapters: Transform | None, plan: ParallelPlan, mesh: IslandMesh, backend: Backend
    ) -> None:
        self.plan = plan
        self.mesh = mesh
        self.backend = backend
        self.pp_rank = mesh.local_rank("pp")
        self.tp_groups = [mesh.new_group("tp") for _ in range(2 if plan.overlap == "halves" else 1)]
        """One for each half of a micro-batch."""

        sublayers = find_plan(model).sublayers if plan.sublayers else ()
        tensor_plan = TensorPlan(tuple(sublayers[index] for index in plan.sublayers))
        if add_adapters:
            model = add_adapters(model)
        full_shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        vocabulary_size = len(ends_of(model)[1].weight)

        vocabulary_group = mesh.new_group("pp", "tp") if plan.spread_vocabulary else mesh.new_group("tp")
        vocabulary_cuts = split_vocabulary(model, vocabulary_group)
        cuts, gradient_scales = apply_tensor_parallel(model, tensor_plan, plan, self.tp_groups[0], backend)
        self.routing = self._make_routing(model, gradient_scales)
        self.dispatchers, local_experts = apply_expert_parallel(model, mesh, backend, plan.expert_chunks)
        self.context_packer = self._make_context_packer(model)

        params: _Params = {}
        for name, parameter in parameters_in_storage_order(model).items():
            if ".original_module." in name:
                continue  # peft's frozen copy of an embedding or a head that it trains.
            if parameter in vocabulary_cuts:
                params[name] = LocalParameter(parameter, full_shapes[name], vocabulary_cuts[parameter])
            else:
                params[name] = LocalParameter(
                    parameter, full_shapes[name], cuts.get(name), gradient_scales[name], local_experts.get(parameter)
                )
        self.fsdp = self._apply_fsdp(model, params)
        self.slices: list[tuple[ShardSlice, FsdpUnit, slice]] = [
            (shard_slice, unit, span)
            for unit in self.fsdp.units
            for shard_slice, span in slices_of(unit, self._primary_names(unit))
        ]
        """All values that this rank keeps, each with its unit and its span in the unit's `local_shard`."""

        fill_placeholders(model, backend.device)
        self.staged = StagedModel(model, backend, plan.traits)
        self.vocabulary = ParallelVocabulary(
            self.staged, vocabulary_group, vocabulary_cuts, vocabulary_size, mesh.degrees.tp
        )
        stack_type = LadderStack if plan.overlap == "ladder" else DecoderStack
        self.stack = stack_type(self.staged, plan.recompute)
        backend.schedule_weight_gradient = run_or_defer

    def views(self, flat: Tensor) -> list[tuple[ShardSlice, Tensor]]:
        """The trained slices of a tensor that is laid out as the master weights are."""
        return [(each, flat[span]) for each, span in self.trained_spans()]

    def trained_spans(self) -> list[tuple[ShardSlice, slice]]:
        """The trained slices, each with its span of the master weights."""
        offsets = self.fsdp.offsets
        return [
            (each, slice(offsets[unit] + span.start, offsets[unit] + span.stop))
            for each, unit, span in self.slices
            if each.trained
        ]

    def _make_routing(self, model: Any, gradient_scales: dict[str, float | None]) -> Routing | None:
        routing = Routing.of(model, self.plan.has_balance_loss, self.backend.device)
        if routing:
            all_ranks = self.mesh.new_group(*LAYOUT_DIMS, only_all_reduce=True)
            routing.all_reduce_totals = lambda totals: all_ranks.all_reduce(totals).wait()
            scales = {parameter: gradient_scales[name] for name, parameter in model.named_parameters()}
            routing.weigh = router_token_weights(self.mesh.degrees.tp, scales)
        return routing

    def _make_context_packer(self, model: Any) -> ContextPacker:
        rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
        return ContextPacker(
            self.backend,
            self.mesh.new_group("cp"),
            self.mesh.ranks_per_machine,
            self.plan.cp_method,
            self.plan.cp_states,
            needs_last_position="dynamic" in rope or "longrope" in rope,
        )

    def _apply_fsdp(self, model: Any, params: _Params) -> FsdpState:
        """Each step takes its parameters out of `params`. What is left at the end belongs to every stage."""
        mesh = self.mesh
        factory = _UnitFactory(self.plan, mesh, self.backend.dtype)
        head_bias = _take_bias_of_packed_head(model, params)
        self.embedding_unit, self.head_unit = self._embedding_and_head_units(model, params, factory)
        self.block_units, small_params = self._block_units(model, params, factory)
        if not self.plan.has_ends:
            params.clear()
        elif self.plan.spread_vocabulary or self.pp_rank == self.plan.owners[-1]:
            small_params |= head_bias
        in_blocks = [unit for units in self.block_units.values() for unit in units]
        # Tied weights make the embedding and the head one unit.
        sharded = dict.fromkeys(unit for unit in (self.embedding_unit, *in_blocks, self.head_unit) if unit)
        pp_group, tp_group, dp_group = (mesh.new_group(dim, only_all_reduce=True) for dim in ("pp", "tp", "dp"))
        resident = [*factory.resident(params, pp_group), *factory.resident(small_params)]
        return FsdpState(list(sharded), resident, self.backend.device, tp_group, dp_group)

    def _embedding_and_head_units(
        self, model: Any, params: _Params, factory: "_UnitFactory"
    ) -> tuple[FsdpUnit | None, FsdpUnit | None]:
        plan = self.plan
        embedding, head = (set(module.parameters()) for module in ends_of(model))
        first_rank = plan.owners[0]
        last_rank = plan.owners[-1]
        has_embedding = plan.has_ends and (plan.spread_vocabulary or self.pp_rank == first_rank)
        has_head = plan.has_ends and (plan.spread_vocabulary or self.pp_rank == last_rank)
        if embedding & head:
            pp_group = None
            if not plan.spread_vocabulary:
                pp_group = self.mesh.new_group("pp", among=(first_rank, last_rank), only_all_reduce=True)
            tied_params = _take(params, embedding | head)
            unit = factory.sharded(tied_params, pp_group) if has_embedding or has_head else None
            return unit, unit
        embedding_params = _take(params, embedding)
        head_params = _take(params, head)
        embedding_unit = factory.sharded(embedding_params) if has_embedding else None
        head_unit = factory.sharded(head_params) if has_head else None
        return embedding_unit, head_unit

    def _block_units(
        self, model: Any, params: _Params, factory: "_UnitFactory"
    ) -> tuple[dict[int, list[FsdpUnit]], _Params]:
        """The units of each of this rank's blocks, and those blocks' parameters that stay unsharded."""
        num_uses = Counter(parameter for block in blocks(model) for parameter in block.parameters())
        stages = zip(self.plan.owners, self.plan.stage_blocks, strict=True)
        local_blocks = {index for owner, indices in stages if owner == self.pp_rank for index in indices}
        units: dict[int, list[FsdpUnit]] = {}
        small: _Params = {}
        for index, block in enumerate(blocks(model)):
            own = _take(params, {parameter for parameter in block.parameters() if num_uses[parameter] == 1})
            if index not in local_blocks:
                continue
            experts = _take(own, {each.parameter for each in own.values() if each.experts})
            matrices = {name: each for name, each in own.items() if each.parameter.ndim > 1 and ".lora_" not in name}
            trained = {name: each for name, each in matrices.items() if each.parameter.requires_grad}
            large = trained or matrices
            # A unit is all-gathered while the one before it is in use, so the larger goes first.
            units[index] = [factory.experts(some, self.dispatchers[index].replicas) for some in _by_format(experts)]
            units[index] += [factory.sharded(some) for some in _by_format(large)]
            small |= {name: each for name, each in own.items() if name not in large}
        return units, small

    def _primary_names(self, unit: FsdpUnit) -> set[str]:
        """The unit's parameters of which this rank has the primary copy. It is a collective of the `tp` group."""
        group = self.tp_groups[0]
        replicated = [name for name, param in unit.params.items() if param.tp_gradient_scale]
        # Two ranks' cuts of a parameter are equal or disjoint, so their starts identify them.
        starts = torch.zeros(group.size, len(replicated), dtype=torch.int64, device=self.backend.device)
        for column, name in enumerate(replicated):
            if cut := unit.params[name].cut:
                starts[group.rank, column] = cut.ranges[0][0]
        group.all_gather(starts.unbind()).wait()
        if self.mesh.local_rank("dp") > 0 or (unit.pp_group and unit.pp_group.rank > 0):
            return set()
        is_on_lower_rank = (starts[: group.rank] == starts[group.rank]).any(0).tolist()
        copies = {name for name, is_copy in zip(replicated, is_on_lower_rank, strict=True) if is_copy}
        return set(unit.params) - copies


class _UnitFactory:
    def __init__(self, plan: ParallelPlan, mesh: IslandMesh, dtype: torch.dtype) -> None:
        gather_groups = [mesh.new_group(level) for level in mesh.fsdp_levels]
        reduce_groups = [mesh.new_group(level) for level in mesh.fsdp_levels]
        self._collectives = HierarchicalCollectives(gather_groups, reduce_groups, mesh.num_local_levels)
        self._dtype = dtype
        self._ep_depth = mesh.depth(mesh.degrees.ep)
        self._sharding = Sharding(
            weight_depth=mesh.depth(plan.weight_shards),
            gradient_depth=mesh.depth(plan.gradient_shards),
            weight_codec=Int8 if "weights" in plan.zeropp else None,
            gradient_codec=Int4 if "gradients" in plan.zeropp else None,
            keeps_secondary="secondary" in plan.zeropp,
        )

    def sharded(self, params: _Params, pp_group: RankGroup | None = None) -> FsdpUnit:
        return FsdpUnit(params, self._dtype, self._collectives, self._sharding, pp_group)

    def experts(self, params: _Params, replicas: ExpertReplicas) -> FsdpUnit:
        """Expert parallelism has used up the nearest levels, so FSDP shards over the rest."""
        sharding = replace(
            self._sharding,
            weight_depth=max(self._sharding.weight_depth - self._ep_depth, 0),
            gradient_depth=max(self._sharding.gradient_depth - self._ep_depth, 0),
        )
        collectives = self._collectives.beyond(self._ep_depth)
        return FsdpUnit(params, self._dtype, collectives, sharding, add_replica_gradients=replicas.reduce_gradients)

    def resident(self, params: _Params, pp_group: RankGroup | None = None) -> list[FsdpUnit]:
        """Unsharded fp32 units, with the trained parameters apart from the frozen ones."""
        trained = {name: each for name, each in params.items() if each.parameter.requires_grad}
        frozen = {name: each for name, each in params.items() if name not in trained}
        groups = [*_by_format(trained), *_by_format(frozen)]
        return [FsdpUnit(some, torch.float32, self._collectives, Sharding(), pp_group) for some in groups]


def _by_format(params: _Params) -> list[_Params]:
    """The quantized parameters and the plain ones, of which there are any."""
    packed = {name: each for name, each in params.items() if each.is_packed}
    plain = {name: each for name, each in params.items() if not each.is_packed}
    return [some for some in (packed, plain) if some]


def _take_bias_of_packed_head(model: Any, params: _Params) -> _Params:
    _, head = ends_of(model)
    return _take(params, {head.bias} if isinstance(head.weight, QuantizedTensor) else set())


def _take(params: _Params, wanted: set[nn.Parameter]) -> _Params:
    """Remove the `wanted` parameters from `params`, and return them in their order there."""
    return {name: params.pop(name) for name in list(params) if params[name].parameter in wanted}
