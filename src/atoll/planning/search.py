"""Searches for the fastest setups of an island that fit its memory.

An option that the user has given is kept. The others stay at `train`'s defaults unless changing them gains 5%, or is
needed to fit. A family of layouts is those that differ only in how `dp` and `fsdp` divide their product.
"""

import heapq
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core import memory_model
from atoll.core.errors import UserError
from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.presets import owners
from atoll.planning.cost.block import block_cost, head_times
from atoll.planning.cost.memory import PipelineMemory
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.cost.step import StepCost, step_cost
from atoll.planning.simulate.pipeline import with_simulated_pipeline
from atoll.training.executors.sharded import flags
from atoll.training.micro_batches import micro_batch_tokens, wanted_micro_batches

CHUNKED_SCHEDULES = ("interleaved", "breadth-first")
"""Those that take `--pipeline-chunks`."""
_SCHEDULES = (("zero-bubble", 1), ("1f1b", 1), ("v-half", 2), *product(CHUNKED_SCHEDULES, (2, 4)))
_MIN_GAIN_OVER_DEFAULTS = 1.05
_MIN_GAIN = 1.002
_MIN_CP_TOKENS = 1024
"""The shortest part of a sequence for which context parallelism is tried."""
_MAX_FAMILIES = 64
"""How many more families are tried once enough fit. They are tried in the order of a lower bound on their time."""


@dataclass(frozen=True)
class LayoutSearch:
    """The search for one island, within the options that the user has given."""

    work: StepWorkload
    island: IslandHardware
    config: TrainConfig

    def rank_layouts(self, top: int) -> list[StepCost]:
        """The fastest first. If none fits, only the one that needs the least memory."""
        # A family is represented by its most sharded member. Its iterator is left at the next one.
        members = {family: self._members(family) for family in self._families()}
        representatives = [first for family in members.values() if (first := next(family, None))]
        if not representatives:
            raise self._no_layout_error(list(members))
        representatives.sort(key=self._family_bound_s)
        fitting, too_large = self._tune_families(representatives, top)
        if not (fitting or too_large):  # Only layouts with cp can work, and none needs to split a sequence.
            return [self.cost_of_layout(representatives[0])]
        if not fitting:
            return [min(too_large, key=lambda cost: cost.memory_share)]

        winners = []
        runners_up = []
        for cost in fitting[:top]:
            limit_s = cost.seconds if len(fitting) >= top else math.inf
            others = self._tune_members(members[_family_of(cost.setup.degrees)], limit_s)
            winner, *rest = sorted([cost, *others], key=_time_then_memory)
            winners.append(winner)
            runners_up += rest
        chosen = (winners + sorted(runners_up, key=_time_then_memory))[:top]
        return sorted(map(with_simulated_pipeline, chosen), key=lambda cost: cost.seconds)

    def cost_of_layout(self, degrees: Degrees) -> StepCost:
        """Its fastest setup, or its smallest if none fits."""
        if reason := self.refusal(degrees):
            raise UserError(
                f"--layout {degrees} cannot work: {reason}. Leave it out, and the layouts that can are ranked."
            )
        return with_simulated_pipeline(self.tune(degrees) or self._smallest(degrees))

    def tune(self, degrees: Degrees, limit_s: float = math.inf) -> StepCost | None:
        """The layout's fastest setup. None if no setup fits, or none is below `limit_s`."""
        best = next(filter(None, map(self._cost_if_fits, self._fallbacks(degrees))), None)
        to_beat_s = min(best.seconds / _MIN_GAIN_OVER_DEFAULTS if best else math.inf, limit_s)
        heap = [(self._bound_s(setup), index, setup) for index, setup in enumerate(self._variants(degrees))]
        heapq.heapify(heap)
        while heap and heap[0][0] < to_beat_s:
            _, _, setup = heapq.heappop(heap)
            for weight_shards, gradient_shards in self._shardings(degrees):
                cost = self._cost_if_fits(replace(setup, weight_shards=weight_shards, gradient_shards=gradient_shards))
                if cost and cost.seconds < to_beat_s:
                    best = cost
                    to_beat_s = cost.seconds / _MIN_GAIN
        return best if best and best.seconds < limit_s else None

    def default_setup(self, degrees: Degrees) -> Setup:
        """What `train` would do with memory to spare."""
        config = self.config
        shape = self.work.shape
        weight_shards, gradient_shards = flags.shards(config, degrees)
        schedule, chunks = self._given_schedule(degrees)
        must_split = config.split_rows == "all" or self.island.batch_size < degrees.groups
        setup = Setup(
            degrees,
            recompute=1.0 if config.recompute == "all" else 0.0,
            weight_shards=weight_shards,
            gradient_shards=gradient_shards,
            pipeline=schedule,
            chunks=chunks,
            sequence_parallel=config.sequence_parallel and not self.work.has_dropout,
            splits_sequences=degrees.cp > 1 and must_split,
            zeropp=flags.zeropp(config),
            spread_vocabulary=config.spread_vocabulary,
            stages=flags.numbers(config.stages or ""),
            cp_method=config.cp_method,
        )
        machine = self.island.first_machine
        saved_bytes = machine.itemsize * shape.num_blocks * sum(m.uses * (m.outer + m.inner) for m in shape.matrices)
        per_token = memory_model.activation_bytes_per_token(saved_bytes, shape.num_blocks, shape.hidden_size, False)
        tokens = config.micro_tokens or micro_batch_tokens(machine.is_cpu, degrees.size > degrees.dp, per_token)
        return self._with_micro_batches(setup, tokens, config.micro_batches)

    def refusal(self, degrees: Degrees) -> str | None:
        """Why `train` would not take the layout on this island, as a clause."""
        config = self.config
        shape = self.work.shape
        can_pack = self.work.can_pack
        schedule, _ = self._given_schedule(degrees)
        num_stages = len(owners(schedule, degrees.pp, config.pipeline_chunks or 2))
        if degrees.tp > shape.max_tp:
            return f"the model cannot be split by tp into more than {shape.max_tp} parts"
        if num_stages > shape.num_blocks:
            return f"the model has only {shape.num_blocks} blocks for {num_stages} stages"
        if degrees.ep > max(shape.num_experts, 1):
            how_many = f"only {shape.num_experts}" if shape.num_experts else "no"
            return f"the model has {how_many} experts that ep can divide"
        if degrees.cp > 1 and not can_pack:
            return "cp needs samples that can be packed, and no dropout, which --no-dropout turns off"
        if len(self.island.pipeline_machines(degrees.pp)) < degrees.pp:
            return "machines of different kinds or sites must be different stages of pp, or different islands"
        if degrees.tp > 1 and config.overlap == "ladder" and not (config.ladder or config.trust_remote_code):
            return "--overlap ladder needs --ladder"
        if degrees.tp > 1 and config.overlap == "halves" and not self.island.first_machine.is_cpu:
            return "--overlap halves runs only on CPUs"
        if not {"halves": can_pack, "tiles": can_pack and shape.is_fused}.get(config.overlap, True):
            return f"--overlap {config.overlap} does not work with this model, or with its dropout"
        if config.cp_method == "ulysses" and degrees.cp > max(shape.num_heads // degrees.tp, 1):
            return "--cp-method ulysses needs a head for each rank of cp"
        if config.cp_states == "gather" and math.isclose(shape.softmax_share, 1):
            return "the model has no linear attention for --cp-states"
        if config.stages:
            stages = flags.numbers(config.stages)
            if not stages:
                return "--stages must be whole numbers from 1"
            if len(stages) != num_stages or sum(stages) != shape.num_blocks:
                return f"--stages must share {shape.num_blocks} blocks among {num_stages} stages"
        return None

    def _no_layout_error(self, families: list[Degrees]) -> UserError:
        # The layout that suits most of the options gives the likeliest reason.
        degrees = min(families, key=lambda each: (len(flags.meaningless(self.config, each)), -each.fsdp))
        reason = self.refusal(flags.check_degrees(self.config, degrees))
        return UserError(f"No layout of {self.island.size:,} devices can work. Under {degrees}, {reason}.")

    def _tune_families(self, representatives: list[Degrees], top: int) -> tuple[list[StepCost], list[StepCost]]:
        """The best setups of those that fit, the fastest first, and the smallest setups of those that do not."""
        fitting: list[StepCost] = []
        too_large = []
        num_tried = 0
        for degrees in representatives:
            limit_s = fitting[top - 1].seconds if len(fitting) >= top else math.inf
            if self._family_bound_s(degrees) >= limit_s or num_tried > _MAX_FAMILIES:
                break
            smallest = self._smallest(degrees)
            if not smallest.fits:
                too_large.append(smallest)
                continue
            cost = self.tune(degrees, limit_s)
            if cost and _uses_cp_fully(cost.setup):
                fitting = sorted([*fitting, cost], key=_time_then_memory)
            if len(fitting) >= top:
                num_tried += 1
        return fitting, too_large

    def _tune_members(self, members: Iterator[Degrees], limit_s: float) -> Iterator[StepCost]:
        """Each member is less sharded than the one before, so the first that cannot fit ends the search."""
        for degrees in members:
            cost = self.tune(degrees, limit_s)
            if cost and _uses_cp_fully(cost.setup):
                yield cost
            elif not self._smallest(degrees).fits:
                return

    def _families(self) -> Iterator[Degrees]:
        shape = self.work.shape
        size = self.island.size
        max_cp = self.work.max_length // _MIN_CP_TOKENS if self.work.can_pack else 1
        for tp in _divisors(size, shape.max_tp):
            for pp in _divisors(size // tp, shape.num_blocks):
                for ep in _divisors(size // (tp * pp), shape.num_experts):
                    for cp in _divisors(size // (tp * pp * ep), max_cp):
                        yield Degrees(fsdp=size // (tp * pp * ep * cp), tp=tp, pp=pp, cp=cp, ep=ep)

    def _members(self, family: Degrees) -> Iterator[Degrees]:
        """Those that `train` would take with these options, the most sharded first."""
        for dp in _divisors(family.fsdp, family.fsdp):
            degrees = replace(family, dp=dp, fsdp=family.fsdp // dp)
            with suppress(UserError):
                if not self.refusal(flags.check_degrees(self.config, degrees)):
                    yield degrees

    def _fallbacks(self, degrees: Degrees) -> Iterator[Setup]:
        """In `train`'s order: micro-batches shrink first, then sequences are split, and only then is it recomputed."""
        default = self.default_setup(degrees)
        for recompute, splits in product(self._recompute_choices(), _split_choices(default)):
            setup = replace(default, recompute=recompute, splits_sequences=splits)
            num_samples = -(-default.samples_per_rank(self.island) // default.num_micro_batches)
            while num_samples:
                yield self._with_samples(setup, num_samples, self.config.micro_batches)
                num_samples = 0 if self.config.micro_tokens else num_samples // 2

    def _variants(self, degrees: Degrees) -> list[Setup]:
        """Every setup that is worth trying, with the default sharding."""
        config = self.config
        default = self.default_setup(degrees)
        schedules = [(default.pipeline, default.chunks)]
        is_schedule_given = config.pipeline != TrainConfig.pipeline or config.pipeline_chunks or config.stages
        if degrees.pp > 1 and not is_schedule_given:
            max_chunks = self.work.shape.num_blocks // degrees.pp
            schedules = [(schedule, chunks) for schedule, chunks in _SCHEDULES if chunks <= max_chunks]
        tries_no_overlap = config.overlap == "auto" and self.island.first_machine.is_cpu

        variants = []
        for splits in _split_choices(default):
            sized = self._micro_batch_choices(replace(default, splits_sequences=splits))
            for setup, (schedule, chunks), recompute in product(sized, schedules, self._recompute_choices()):
                variant = replace(setup, pipeline=schedule, chunks=chunks, recompute=recompute)
                variants.append(variant)
                if tries_no_overlap and variant.overlap in ("halves", "tiles"):
                    variants.append(replace(variant, overlap="none"))
        return list(dict.fromkeys(variants))

    def _micro_batch_choices(self, setup: Setup) -> list[Setup]:
        """The setup itself, and with micro-batches of 1, 2, 4 and up to 128 samples."""
        if self.config.micro_tokens or self.config.micro_batches:
            return [setup]
        num_powers = min((2 * setup.samples_per_rank(self.island) - 1).bit_length(), 8)
        resized = [self._with_samples(setup, 2**power, 1) for power in range(num_powers)]
        return list(dict.fromkeys([setup, *resized]))

    def _shardings(self, degrees: Degrees) -> list[tuple[int, int]]:
        """The shard counts of weights and of gradients: the default, ZeRO-3, ZeRO-3 within a machine, 2 and 1."""
        default = flags.shards(self.config, degrees)
        if self.config.zero or self.config.shard_degrees:
            return [default]
        size = degrees.sharers
        local = math.gcd(max(self.island.ranks_per_machine // degrees.tp, 1), size)
        if local % degrees.ep and degrees.ep % local:
            local = 1
        return list(dict.fromkeys([default, (size, size), (local, local), (1, size), (1, 1)]))

    def _recompute_choices(self) -> tuple[float, ...]:
        if self.work.is_zeroth_order:
            return (0.0,)
        return {"auto": (0.0, 1.0), "all": (1.0,), "none": (0.0,)}[self.config.recompute]

    def _given_schedule(self, degrees: Degrees) -> tuple[str, int]:
        """The pipeline schedule, and its number of stages on each rank."""
        schedule = self.config.pipeline if degrees.pp > 1 else "1f1b"
        if schedule in CHUNKED_SCHEDULES:
            return schedule, self.config.pipeline_chunks or 2
        return schedule, 2 if schedule.startswith("v-") else 1

    def _with_samples(self, setup: Setup, num_samples: int, min_micro_batches: int | None) -> Setup:
        tokens = num_samples * self.work.mean_length / setup.sequence_parts
        return self._with_micro_batches(setup, tokens, min_micro_batches)

    def _with_micro_batches(self, setup: Setup, tokens: float, min_micro_batches: int | None) -> Setup:
        """With micro-batches of up to so many tokens, and the overlap that `train` takes for those."""
        num_samples = setup.samples_per_rank(self.island)
        per_micro_batch = 1
        if self.work.can_pack:
            per_micro_batch = max(int(tokens * setup.sequence_parts / self.work.mean_length), 1)
        fewest = min(wanted_micro_batches(setup.degrees, min_micro_batches), num_samples)
        count = max(-(-num_samples // per_micro_batch), fewest)
        overlap = self._overlap(setup, has_two_samples=num_samples >= 2 * count)
        sequence_parallel = setup.sequence_parallel and overlap != "ladder"
        return replace(setup, num_micro_batches=count, overlap=overlap, sequence_parallel=sequence_parallel)

    def _overlap(self, setup: Setup, has_two_samples: bool) -> str:
        degrees = setup.degrees
        if degrees.tp == 1 or self.work.has_dropout:
            return "none"
        if self.config.overlap != "auto":
            return self.config.overlap
        if self.config.ladder:
            return "ladder"
        can_halve = self.work.can_pack and has_two_samples and degrees.cp * degrees.ep == 1
        if can_halve and self.island.first_machine.is_cpu:
            return "halves"
        return "tiles" if setup.sequence_parallel and self.work.shape.is_fused else "none"

    def _cost_if_fits(self, setup: Setup) -> StepCost | None:
        if not setup.stages and self._is_clearly_too_large(setup):
            return None
        cost = step_cost(self.work, self.island, setup)
        return cost if cost.fits else None

    def _is_clearly_too_large(self, setup: Setup) -> bool:
        """A quick check of the pipeline ranks that hold least, on the largest machine."""
        machine = max((group.machine for group in self.island.cluster.groups), key=lambda each: each.memory_bytes)
        memory = PipelineMemory(self.work, self.island, setup, machine)
        pp = setup.degrees.pp
        num_blocks = self.work.shape.num_blocks // pp
        ranks = {pp // 2, max(pp - 2, 0), pp - 1}
        return all(sum(memory.of_rank(rank).with_blocks(num_blocks)) > machine.memory_bytes for rank in ranks)

    def _smallest(self, degrees: Degrees) -> StepCost:
        """The layout's setup that needs the least memory."""
        *_, setup = self._fallbacks(degrees)
        weight_shards, gradient_shards = max(self._shardings(degrees))
        setup = replace(setup, weight_shards=weight_shards, gradient_shards=gradient_shards)
        if degrees.pp > 1 and self.config.pipeline == TrainConfig.pipeline:
            setup = replace(setup, pipeline="1f1b")
        return step_cost(self.work, self.island, setup)

    def _bound_s(self, setup: Setup) -> float:
        """A lower bound on the step's time under any sharding."""
        work = self.work
        degrees = setup.degrees
        tokens = setup.mean_tokens(work, self.island)
        micro_batches_per_s = 0.0
        for group in self.island.cluster.groups:
            block_s = sum(block_cost(work, self.island, setup, group.machine, tokens).passes)
            model_s = work.shape.num_blocks * block_s + sum(head_times(work, group.machine, tokens, degrees.tp))
            micro_batches_per_s += group.devices * degrees.pp / self.island.size / model_s
        length = formulas.step_time(setup.pipeline, degrees.pp, setup.num_micro_batches, setup.chunks)
        return length / (3 * setup.stages_per_rank) / micro_batches_per_s

    def _family_bound_s(self, degrees: Degrees) -> float:
        """A lower bound for the whole family: the efficiency of one large micro-batch, and the bubble of small ones."""
        setup = replace(self.default_setup(degrees), splits_sequences=degrees.cp > 1, overlap="ladder")
        num_samples = setup.samples_per_rank(self.island)
        busy_s = self._bound_s(replace(setup, num_micro_batches=1, pipeline="1f1b", chunks=1)) / degrees.pp
        return busy_s * min(
            formulas.step_time(schedule, degrees.pp, num_samples, chunks) / (3 * chunks * num_samples)
            for schedule, chunks in _SCHEDULES
            if chunks <= self.work.shape.num_blocks // degrees.pp
        )


def _family_of(degrees: Degrees) -> Degrees:
    return replace(degrees, dp=1, fsdp=degrees.dp * degrees.fsdp)


def _split_choices(default: Setup) -> list[bool]:
    return list(dict.fromkeys((default.splits_sequences, default.degrees.cp > 1)))


def _uses_cp_fully(setup: Setup) -> bool:
    """Context parallelism that splits no sequence is only another spelling of `fsdp`."""
    return setup.sequence_parts == setup.degrees.cp


def _time_then_memory(cost: StepCost) -> tuple[float, float]:
    return round(cost.seconds, 9), cost.memory_bytes


def _divisors(number: int, at_most: int) -> list[int]:
    """1 is always among them."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    divisors = {*small, *(number // divisor for divisor in small)}
    return sorted(divisor for divisor in divisors if divisor <= max(at_most, 1))
