"""At the start of a generation, the islands of a pool agree on its stages and its state, and take them up."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from msgspec import Struct

from atoll.codecs.activations import ActivationFormat
from atoll.core import mapped
from atoll.core.device import matmul_flops_per_s
from atoll.core.errors import ProtocolError, UserError
from atoll.core.memory_limit import memory_too_low_error
from atoll.core.seeds import derive
from atoll.core.units import duration
from atoll.net.collectives.link import Link
from atoll.net.collectives.objects import all_gather_objects
from atoll.net.collectives.topics import Topics
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Proposal
from atoll.parallel.pool.placement import PoolMachine, Stage
from atoll.sync.chooser import average_over
from atoll.sync.exchange import GenerationStart
from atoll.sync.fingerprint import fingerprints_match
from atoll.training.artifacts.checkpoint_metadata import Log2LossScale, read_metadata
from atoll.training.elastic.partial_weights import BaseWeights
from atoll.training.elastic.reconcile import Reconciled, store_part
from atoll.training.executors.pooled.base import StageTiers
from atoll.training.executors.pooled.ring import RingMessage, StageRing
from atoll.training.executors.pooled.units import units_of_stage
from atoll.training.memory.planner import training_budget
from atoll.training.pool import describe
from atoll.training.pool.base_units import BaseUnits
from atoll.training.pool.checkpoints import NUM_MIRRORS, PoolCheckpoints
from atoll.training.pool.exchange import PoolExchange, activation_format
from atoll.training.pool.generation import FAST_BYTES_PER_S, PoolGeneration, measure_incoming_rates
from atoll.training.pool.memory import StageMemory
from atoll.training.pool.mirror import MirrorMessage, StageMirror
from atoll.training.pool.moves import StateMover, tensors_of
from atoll.training.pool.offers import Offer, is_island_missing, link_rates, place_stages
from atoll.training.pool.recovery import START, Version, newest_whole, plan_moves, units_at
from atoll.training.pool.state import PoolState, stage_snapshot
from atoll.training.pool.waiting import PoolWait
from atoll.training.roles import Roles
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry
from atoll.training.telemetry.throughput import Totals

_MAX_BODY_BYTES = 4 << 30
_SILENT_MOVE_S = 2.0
_EQUALIZED_AT_ONCE = 1 << 22


class _Resumption(Struct):
    """What goes with the tensors of a version."""

    totals: Totals
    log2_loss_scale: Log2LossScale | None
    log: bytes | None


class Regrouping:
    """It outlasts the generations. All members call `begin` together, and it may raise `PeerLost`."""

    def __init__(
        self, state: PoolState, fleet: Fleet, checkpoints: PoolCheckpoints, telemetry: Telemetry, stop: StopSignal
    ) -> None:
        self._state = state
        self._fleet = fleet
        self._checkpoints = checkpoints
        self._telemetry = telemetry
        self._stop = stop
        executor = state.executor
        backend = executor.meta_model.backend
        self._units = executor.units
        self._base = BaseUnits(BaseWeights(state.job, fleet.dial_files, state.logger.event), self._units)
        # Both are measured before this island holds a stage, and before any other waits for it.
        self._budget = training_budget(state.job, backend.device)
        self._flops_per_s = matmul_flops_per_s(backend.device, backend.dtype) * executor.stage.num_ranks
        self._incoming_rates: dict[str, float] = {}
        self._last_members: list[str] = []
        self._wait = PoolWait(lambda: fleet.wants_pause or stop.signal is not None, self._check, state.logger.event)
        self._check_smallest_stage()

    def begin(self, link: Link, proposal: Proposal, stack: ExitStack) -> Reconciled | None:
        """None means that these members cannot train, so another generation is due. `stack` ends with this one."""
        state = self._state
        ids = [member.id for member in proposal.members]
        names = [member.name for member in proposal.members]
        self._checkpoints.wait()
        generation = self._open(link, stack)
        self._commit_if_voted(link)
        memory = self._memory_for(link.size)
        offers = self._exchange_offers(link, ids, memory)
        state.history = proposal.generation
        self._fleet.announce_progress(state.claim, state.history)

        rates = link_rates(offers, ids, FAST_BYTES_PER_S)
        generation.mirror.bytes_per_s = min(map(min, rates))
        stages = place_stages(offers, rates, memory.num_stages)
        version = newest_whole([offer.copies for offer in offers], len(self._units))
        if not self._is_ready(link, offers, names, stages, version):
            return None
        assert stages
        self._last_members = names
        wanted = [range(0)] * link.size
        for position, stage in enumerate(stages):
            for rank in stage.holders:
                wanted[rank] = units_of_stage(stage, is_first=position == 0)
        tiers = self._take_up_stage(generation, offers, ids, wanted, version, memory)

        holders = next((stage.holders for stage in stages if link.rank in stage.holders), (link.rank,))
        stage_link = self._fleet.connect_subgroup(holders, state.learner.replica.gradients.device)
        is_tight = self._equalize(stage_link)
        ring = self._open_ring(generation, offers, stages, wanted, rates, memory)
        stack.callback(setattr, state.executor, "ring", None)
        sole_sources = []
        if self._needs_base(version):
            on_disk = [offer.base_units.union(units) for offer, units in zip(offers, wanted, strict=True)]
            sole_sources = self._base.back_up(generation, ids, on_disk, stack)
        self._announce(generation, names, stages, wanted, tiers, sole_sources)
        stack.callback(self._checkpoints.end_generation)
        self._checkpoints.begin_generation(generation, holders)
        return Reconciled(
            done={},
            start=GenerationStart(same=False, is_tight=is_tight),
            part=store_part([offer.store for offer in offers], link.rank),
            roles=Roles(link, stage_link, stages[0].holders, self._generating_ranks(offers, stages)),
            make_exchange=partial(PoolExchange, state, generation, ring, self._telemetry, names),
        )

    def _check(self) -> None:
        self._stop.check_overdue()
        self._fleet.check()

    def _memory_for(self, num_islands: int) -> StageMemory:
        job = self._state.job
        num_stages = min(num_islands, len(self._units), job.config.pool_stages or job.order.batch)
        return StageMemory(job, self._state.executor, num_stages)

    def _check_smallest_stage(self) -> None:
        """An island that cannot hold even one block, from its disk, is of no use to the pool."""
        memory = self._memory_for(2)
        tiers = memory.tiers(range(1, 2), self._budget)
        needed_bytes = memory.need(range(1, 2), tiers)
        if needed_bytes <= self._budget.device:
            return
        if not memory.is_cpu:
            raise UserError(
                f"Even one block of this model needs {needed_bytes / 1e6:,.0f} MB of the GPU. Lower --seq-len."
            )
        config = self._state.job.config
        raise memory_too_low_error(
            config.memory, self._budget.runtime + needed_bytes, "for even one block of this model"
        )

    def _open(self, link: Link, stack: ExitStack) -> PoolGeneration:
        topics = Topics(link)
        ring_topic = topics.add(RingMessage)
        mover = StateMover(link, topics.add(None), self._units, self._state.folder.path, self._check)
        max_bytes = 2 * sum(unit.state_bytes for unit in self._units) + (256 << 20)
        mirror = StageMirror(
            topics.add(MirrorMessage), self._checkpoints.stages, max_bytes, self._checkpoints.on_stage_arrived
        )
        stack.callback(mirror.close)
        topics.listen(_MAX_BODY_BYTES)
        return PoolGeneration(link, ring_topic, mover, mirror, self._check)

    def _commit_if_voted(self, link: Link) -> None:
        """A fault may have kept the last votes from some islands. If one has committed, all hold their gradient."""
        state = self._state
        commits = all_gather_objects(link, (state.version, state.executor.params.pool_norm), tuple[Version, float])
        prepared = state.prepared
        state.prepared = None
        for version, pool_norm in commits:
            if prepared and version == prepared.version:
                state.executor.params.pool_norm = pool_norm
                state.fence()
                state.commit(version.step, prepared.scale)
                state.version = version
                return

    def _exchange_offers(self, link: Link, ids: Sequence[str], memory: StageMemory) -> list[Offer]:
        is_known = all(each in self._incoming_rates or rank == link.rank for rank, each in enumerate(ids))
        if not all(all_gather_objects(link, is_known, bool)):
            measured = measure_incoming_rates(link)
            self._incoming_rates = {each: measured.get(rank, FAST_BYTES_PER_S) for rank, each in enumerate(ids)}
        offers = all_gather_objects(link, self._offer(memory), Offer)
        if offers[link.rank].layout != max(offers, key=lambda offer: len(offer.base_units)).layout:
            raise UserError(
                "This island's tensors are not the run's. Install the same transformers and peft everywhere."
            )
        if offers[link.rank].uses_loss_scaling and not all(offer.uses_loss_scaling for offer in offers):
            raise UserError("A pool computes in float16 on all of its islands or on none. Add --dtype float32 here.")
        return offers

    def _offer(self, memory: StageMemory) -> Offer:
        state = self._state
        everything = range(len(self._units))
        needed_disk = memory.disk_bytes(everything, StageTiers("disk", "disk")) + state.sizing.checkpoint_bytes
        can_offload = state.executor.stage.can_page and shutil.disk_usage(state.folder.path).free > needed_disk
        held = state.held or self._checkpoints.last_own_stage()
        return Offer(
            layout=derive(str([unit.state for unit in self._units])),
            machine=PoolMachine(self._budget.device - memory.shared_bytes, self._flops_per_s, can_offload),
            costs=memory.model_costs(recompute=state.job.config.recompute == "all"),
            smallest_costs=memory.model_costs(recompute=state.job.config.recompute != "none"),
            micro_tokens=memory.micro_tokens,
            window_tokens=memory.window_tokens,
            held=(held.start, held.stop),
            last_members=self._last_members,
            copies=[self._checkpoints.copy_of(snapshot) for snapshot in self._checkpoints.snapshots()],
            base_units=self._base.on_disk,
            has_whole_base=self._base.is_complete,
            incoming_rates=self._incoming_rates,
            uses_loss_scaling=state.executor.meta_model.backend.dtype == torch.float16,
            store=self._checkpoints.store_id,
        )

    def _generating_ranks(self, offers: Sequence[Offer], stages: Sequence[Stage]) -> Sequence[int]:
        """Rollouts are generated where they are trained on. A metric's engine needs the base model's files whole."""
        if self._state.job.is_online:
            return stages[0].holders
        able = [rank for rank, offer in enumerate(offers) if offer.has_whole_base]
        return sorted(able, key=lambda rank: -offers[rank].machine.memory_bytes)[:1]

    def _needs_base(self, version: Version) -> bool:
        return version == START or self._state.executor.needs_starting or any(unit.frozen for unit in self._units)

    def _is_ready(
        self, link: Link, offers: Sequence[Offer], names: Sequence[str], stages: list[Stage] | None, version: Version
    ) -> bool:
        wait = self._wait
        has_base = len(frozenset[int]().union(*(offer.base_units for offer in offers))) == len(self._units)
        if stages is None:
            wait.until_regroup(link, "Waiting for more islands, since these cannot hold the model, even from disk.")
        elif self._needs_base(version) and not has_base:
            wait.until_regroup(link, "Waiting for an island with the base model, since these have only a part of it.")
        elif not wait.before_going_back(
            link, [offer.copies for offer in offers], version, is_island_missing(offers, names)
        ):
            if wait.has_waited:
                self._telemetry.clock = None
            wait.end()
            return True
        return False

    def _take_up_stage(
        self,
        generation: PoolGeneration,
        offers: Sequence[Offer],
        ids: Sequence[str],
        wanted: Sequence[range],
        version: Version,
        memory: StageMemory,
    ) -> StageTiers:
        """An island keeps the units that it gives up until the next step, so a fault meanwhile loses nothing."""
        state = self._state
        link = generation.link
        held = wanted[link.rank]
        resumption = self._share_resumption(link, offers, version)
        if self._needs_base(version):
            sources = sorted(range(link.size), key=lambda rank: -len(offers[rank].base_units.intersection(held)))
            self._base.fetch(held, [ids[rank] for rank in sources if rank != link.rank], self._check)
        generation.mover.barrier()
        if version != START:
            moves = plan_moves([offer.copies for offer in offers], version, wanted)
            seconds = generation.mover.num_bytes(moves) / generation.mirror.bytes_per_s
            if seconds > _SILENT_MOVE_S:
                state.logger.event("moving", f"Moving layers between islands, which takes about {duration(seconds)}.")
            like = stage_snapshot(version, resumption.totals, resumption.log2_loss_scale, {})
            self._checkpoints.receive(generation.mover, moves, like)

        tiers = memory.tiers(held, self._budget)
        if not state.holds(held, tiers, version):
            self._fleet.pulse(True)  # Loading may take far longer than a step.
            self._checkpoints.keep_live_stage(version)
            state.drop_stage()
            units = [self._units[index] for index in held]
            state.hold(
                held,
                tiers,
                version,
                None if version == START else tensors_of(units, self._checkpoints.snapshots(version)),
            )
        state.resume_at(resumption.totals, resumption.log2_loss_scale, resumption.log)
        state.sizing = replace(
            state.sizing,
            recompute=tiers.recompute,
            memory_bytes=self._budget.runtime + memory.need(held, tiers),
            scratch_bytes=memory.disk_bytes(held, tiers),
        )
        generation.mover.barrier()
        return tiers

    def _share_resumption(self, link: Link, offers: Sequence[Offer], version: Version) -> _Resumption:
        """The version's metadata, and the log up to it if this island's differs. Both are from the longest log."""
        state = self._state
        has_version = [version == START or bool(units_at(offer.copies, version)) for offer in offers]
        marks = all_gather_objects(link, min(state.logger.mark, 2 * version.step + 1), int)
        source = max(range(link.size), key=lambda rank: (has_version[rank], marks[rank]))
        lacks_log = [not has_version[rank] or marks[rank] != marks[source] for rank in range(link.size)]
        own = None
        if link.rank == source:
            own = _Resumption(Totals(), None, state.folder.metrics.read_bytes() if any(lacks_log) else None)
            if version != START:
                metadata = read_metadata(self._checkpoints.snapshots(version)[0])
                own = _Resumption(metadata.totals, metadata.log2_loss_scale, own.log)
        shared = all_gather_objects(link, own, _Resumption | None)[source]
        if shared is None:
            raise ProtocolError("An island has not sent the log of the step that it has.")
        return _Resumption(shared.totals, shared.log2_loss_scale, shared.log if lacks_log[link.rank] else None)

    def _equalize(self, stage_link: Link) -> bool:
        """Give the holders of this stage one state. True if one has no memory for any but an exact exchange.

        They differ if a fault has come between two synchronizations of a lossy preset.
        """
        state = self._state
        if stage_link.size == 1:
            return False
        own = state.in_flight.fingerprint(), state.is_tight
        found = all_gather_objects(stage_link, own, tuple[list[float], bool])
        if not all(fingerprints_match(found[0][0], fingerprint) for fingerprint, _ in found):
            replica = state.learner.replica
            for flat in (replica.weights, *replica.optimizer.values()):
                for chunk in flat.view(-1).split(_EQUALIZED_AT_ONCE):
                    average_over(stage_link, chunk)
                    mapped.release(chunk)
        return any(is_tight for _, is_tight in found)

    def _open_ring(
        self,
        generation: PoolGeneration,
        offers: Sequence[Offer],
        stages: Sequence[Stage],
        wanted: Sequence[range],
        rates: Sequence[Sequence[float]],
        memory: StageMemory,
    ) -> StageRing:
        """Until the first step has been timed, speeds are estimates."""
        executor = self._state.executor
        # A later stage holds the micro-batches of all the first stage's holders.
        share = min(len(stage.holders) for stage in stages) / len(stages[0].holders)
        window_tokens = int(share * min(offer.window_tokens for offer in offers))
        ring = StageRing(
            executor.stage.runner,
            executor.meta_model.traits.widths,
            generation.link,
            generation.ring_topic,
            stages,
            window_tokens,
        )
        for rank, (offer, units) in enumerate(zip(offers, wanted, strict=True)):
            ring.speeds[rank] = offer.machine.speed / max(memory.token_flops(units), 1.0)
        ring.seconds_per_token = [[memory.width / rate for rate in row] for row in rates]
        tokens_per_s = min(sum(ring.speeds[rank] for rank in stage.holders) for stage in stages)
        format = activation_format(self._state, ring, generation.mirror.bytes_per_s, tokens_per_s)
        ring.format = all_gather_objects(generation.link, format, ActivationFormat)[0]
        executor.micro_tokens = min(offer.micro_tokens for offer in offers)
        ring.heartbeat = lambda: self._fleet.pulse(self._state.learner.warming_up)
        ring.barrier = generation.mover.barrier
        executor.ring = ring
        self._telemetry.traffic = ()
        return ring

    def _announce(
        self,
        generation: PoolGeneration,
        names: Sequence[str],
        stages: Sequence[Stage],
        wanted: Sequence[range],
        tiers: StageTiers,
        sole_sources: Sequence[int],
    ) -> None:
        state = self._state
        is_offloading = all_gather_objects(generation.link, tiers.weights == "disk", bool)
        offloading = [rank for rank, is_on_disk in enumerate(is_offloading) if is_on_disk]
        state_bytes = [sum(self._units[index].state_bytes for index in units) for units in wanted]
        rows = [
            {
                "blocks": [stage.blocks.start, stage.blocks.stop],
                "holders": [names[rank] for rank in stage.holders],
                "offloaded": [names[rank] for rank in stage.holders if rank in offloading],
                "bytes": state_bytes[stage.holders[0]],
            }
            for stage in stages
        ]
        sentences = [describe.describe_stages(stages, names, offloading)]
        if state.held:
            sentences.append(describe.describe_own_stage(tiers, state.sizing.memory_bytes, state.sizing.scratch_bytes))
        state.logger.event("stages", " ".join(sentences), step=state.step, stages=rows)
        if len(names) > 1:
            is_lora = bool(state.job.config.lora)
            num_copies = min(len(names) - 1, NUM_MIRRORS) if is_lora else len(names) - 1
            copying_s = 2 * num_copies * max(state_bytes) / generation.mirror.bytes_per_s
            sole_holders = [names[stage.holders[0]] for stage in stages if len(stage.holders) == 1]
            risk = describe.describe_risk(sole_holders, [names[rank] for rank in sole_sources], copying_s, is_lora)
            state.logger.event("risk", risk, step=state.step, copying_s=copying_s)
