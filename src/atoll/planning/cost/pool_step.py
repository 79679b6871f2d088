"""The time of a training step in a pool, which runs a 1F1B pipeline round its ring."""

import math
from dataclasses import dataclass, replace

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.core.memory_model import FP32_BYTES
from atoll.parallel.pool.placement import ModelCosts, PoolMachine
from atoll.planning.cost.block import block_cost, head_times
from atoll.planning.cost.memory import PipelineMemory
from atoll.planning.cost.offload import TRAINING_SLOWDOWN, offloaded_training_s, one_device, training_floor
from atoll.planning.cost.pool import PoolHardware, PoolRing, pipeline_s
from atoll.planning.cost.setup import Setup, StepWorkload
from atoll.planning.cost.step import update_bytes_per_weight
from atoll.planning.hardware.machines import Machine
from atoll.planning.search import LayoutSearch
from atoll.training.micro_batches import wanted_micro_batches


@dataclass(frozen=True)
class PoolStep:
    ring: PoolRing
    codec: str
    num_micro_batches: int
    parts: dict[str, float]
    """The step's seconds, by what the slowest stage spends them on."""

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def pool_step(config: PlanConfig, work: StepWorkload, hardware: PoolHardware, batch: int) -> PoolStep | None:
    """With the first setup that fits in memory, or else with offloading. None if even that cannot hold the model."""
    setups = _setups(config, work, hardware, batch)
    for setup, may_offload in [*((setup, False) for setup in setups), (setups[-1], True)]:
        trial = _PoolTrial(work, hardware, setup, batch)
        if ring := trial.place(may_offload, config.pool_stages or batch):
            return trial.step(ring, config)
    return None


def _setups(config: PlanConfig, work: StepWorkload, hardware: PoolHardware, batch: int) -> list[Setup]:
    """The usual micro-batches, then those of one sample, and then activation checkpointing."""
    usual = LayoutSearch(work, one_device(hardware.devices[0], batch), config).default_setup(Degrees())
    wanted = wanted_micro_batches(Degrees(pp=len(hardware.devices)), config.micro_batches)
    setups = [replace(usual, num_micro_batches=max(usual.num_micro_batches, min(wanted, batch)))]
    if not config.micro_tokens:
        setups.append(replace(usual, num_micro_batches=batch))
    if config.recompute == "auto":
        setups.append(replace(setups[-1], recompute=1.0))
    return list(dict.fromkeys(setups))


@dataclass(frozen=True)
class _PoolTrial:
    work: StepWorkload
    hardware: PoolHardware
    setup: Setup
    batch: int

    def place(self, may_offload: bool, max_stages: int) -> PoolRing | None:
        devices = self.hardware.devices
        # A placement takes one size for each block, so the device on which it is largest sets it.
        widest = max(devices, key=lambda machine: machine.itemsize)
        fixed, per_block = PipelineMemory(self.work, one_device(widest, self.batch), self.setup, widest).of_rank(0)
        in_flight = min(self.setup.num_micro_batches, len(devices) + 1)
        num_blocks = self.work.shape.num_blocks
        model = ModelCosts(
            block_bytes=[math.ceil(per_block.state + in_flight * per_block.activations)] * num_blocks,
            block_costs=[1.0] * num_blocks,
            ends_bytes=math.ceil(fixed.state + fixed.buffers),
            ends_cost=self._head_s(widest) / self._block_s(widest),
            offload_slowdown=TRAINING_SLOWDOWN,
            offload_min_bytes=math.ceil(training_floor(self.work, widest).window_bytes),
        )
        machines = [
            PoolMachine(
                device.memory_bytes - device.runtime_bytes - fixed.activations, 1 / self._block_s(device), may_offload
            )
            for device in devices
        ]
        return self.hardware.place(machines, model, max_stages)

    def step(self, ring: PoolRing, config: PlanConfig) -> PoolStep:
        num_micro_batches = self.setup.num_micro_batches
        hidden_size = self.work.shape.hidden_size
        holder_s = [self._holder_s(ring, position) for position in range(len(ring.stages))]
        slowest_s = max(1 / sum(1 / seconds for seconds in stage) for stage in holder_s)
        passes_s = sum(len(stage) / sum(1 / seconds for seconds in stage) for stage in holder_s)

        # For each micro-batch a stage sends twice over its link: activations forward, and their gradient backward.
        codec = ring.codec(config.pool_codec, 2 * self._tokens * hidden_size / slowest_s)
        send_s = ring.send_s(codec, self._tokens, hidden_size)
        period_s = max(slowest_s, 2 * max(send_s, default=0.0))
        round_trip_s = passes_s + 2 * (sum(send_s) + ring.latency_s)
        # The head is one more stage of the schedule.
        max_in_flight = sum(len(stage.holders) for stage in ring.stages) + 1
        open_link_s = pipeline_s(num_micro_batches, slowest_s, passes_s, max_in_flight)
        compute_s = num_micro_batches * slowest_s
        parts = {
            "compute": compute_s,
            "pipeline": max(open_link_s - compute_s, 0.0),
            "activations": pipeline_s(num_micro_batches, period_s, round_trip_s, max_in_flight) - open_link_s,
            "sync": max(self._all_reduce_s(ring, position) for position in range(len(ring.stages))),
            "update": max(self._update_s(ring, position) for position in range(len(ring.stages))),
        }
        return PoolStep(ring, codec, num_micro_batches, parts)

    @property
    def _tokens(self) -> float:
        return self.batch * self.work.mean_length / self.setup.num_micro_batches

    def _block_s(self, machine: Machine) -> float:
        return sum(block_cost(self.work, one_device(machine, self.batch), self.setup, machine, self._tokens).passes)

    def _head_s(self, machine: Machine) -> float:
        return sum(head_times(self.work, machine, self._tokens, 1))

    def _holder_s(self, ring: PoolRing, position: int) -> list[float]:
        """Each holder's time for a micro-batch, forward and backward."""
        stage = ring.stages[position]
        shape = self.work.shape
        times = []
        for holder in stage.holders:
            machine = self.hardware.devices[holder]
            seconds = len(stage.blocks) * self._block_s(machine)
            num_weights = len(stage.blocks) * shape.block_weights
            if position == 0:
                seconds += self._head_s(machine)
                num_weights += shape.embedding_and_head_weights
            if holder in ring.offloaders(position):
                share = self.setup.num_micro_batches / len(stage.holders)
                seconds = offloaded_training_s(self.work, machine, num_weights, share * seconds) / share
            times.append(seconds)
        return times

    def _num_trainable(self, ring: PoolRing, position: int) -> float:
        work = self.work
        per_block = work.adapter_weights(1) if work.lora_rank else work.shape.block_weights
        in_ends = work.shape.embedding_and_head_weights if position == 0 and work.trains_embeddings else 0
        return len(ring.stages[position].blocks) * per_block + in_ends

    def _all_reduce_s(self, ring: PoolRing, position: int) -> float:
        """The holders of one stage sum their exact gradients."""
        stage = ring.stages[position]
        count = len(stage.holders)
        if count == 1:
            return 0.0
        link = ring.slowest_link(stage, stage)
        chunk_bytes = FP32_BYTES * self._num_trainable(ring, position) / count
        return 2 * (count - 1) * (link.latency_s + chunk_bytes / link.bytes_per_s)

    def _update_s(self, ring: PoolRing, position: int) -> float:
        num_weights = self._num_trainable(ring, position)
        num_bytes = num_weights * update_bytes_per_weight(self.work)
        flops = self.work.update_flops * num_weights / self.work.num_trainable
        machines = [self.hardware.devices[holder] for holder in ring.stages[position].holders]
        return max(num_bytes / machine.memory_bytes_per_s + flops / machine.matmul_flops for machine in machines)
