"""The time of a device that keeps on disk what does not fit its memory."""

from dataclasses import replace
from typing import NamedTuple

from atoll.config.layout import Degrees
from atoll.core.memory_model import FP32_BYTES
from atoll.planning.cost.memory import PipelineMemory
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Cluster, Machine, MachineGroup

TRAINING_SLOWDOWN = 1.7
"""Measured with AdamW on a CPU without the page cache, in the benchmark of a memory ceiling."""
_IO_BYTES_PER_WEIGHT = 36
"""In a step, with the weights, their gradient and the optimizer state on disk."""


class TrainingFloor(NamedTuple):
    """The memory that a device needs even when it offloads."""

    working_bytes: float
    """The runtime, and the activations of the one block that computes."""
    window_bytes: float
    """That block's weights and gradient."""


def one_device(machine: Machine, batch: int, in_fleet: bool = False) -> IslandHardware:
    return IslandHardware(Cluster((MachineGroup(machine, 1),)), batch, in_fleet)


def training_floor(work: StepWorkload, machine: Machine) -> TrainingFloor:
    fixed = PipelineMemory(work, one_device(machine, 1), Setup(Degrees(), recompute=1.0), machine).of_rank(0).fixed
    shape = work.shape
    bytes_per_weight = (shape.quantized_itemsize or machine.itemsize) if work.lora_rank else 2 * FP32_BYTES
    return TrainingFloor(fixed.runtime + fixed.activations, bytes_per_weight * shape.block_weights)


def offloaded_training_s(work: StepWorkload, machine: Machine, num_weights: float, in_memory_s: float) -> float:
    """A step's work on so many weights. I/O overlaps with compute, so the slower of the two counts."""
    if work.lora_rank:
        stored_bytes = num_weights * (work.shape.quantized_itemsize or machine.itemsize)
        io_bytes = 2 * stored_bytes  # Forward and backward each read them.
    else:
        state_bytes = FP32_BYTES * num_weights * work.num_optimizer_states
        weight_bytes = 2 * FP32_BYTES * num_weights
        if weight_bytes + sum(training_floor(work, machine)) <= machine.memory_bytes:
            stored_bytes = state_bytes
            io_bytes = 2 * state_bytes
        else:
            stored_bytes = weight_bytes + state_bytes
            io_bytes = _IO_BYTES_PER_WEIGHT * num_weights
    return max(TRAINING_SLOWDOWN * in_memory_s, io_bytes / _bytes_per_s(machine, stored_bytes))


def offloaded_forward_s(machine: Machine, offloaded_bytes: float, in_memory_s: float) -> float:
    """A forward pass of serving, which reads all that is offloaded while it computes."""
    return max(in_memory_s, offloaded_bytes / _bytes_per_s(machine, offloaded_bytes))


def with_ample_memory(machine: Machine) -> Machine:
    return replace(machine, memory_bytes=1e30)


def _bytes_per_s(machine: Machine, stored_bytes: float) -> float:
    """An accelerator offloads to its host while there is room. No page cache is assumed for a disk."""
    if not machine.is_cpu and stored_bytes <= machine.host_bytes / machine.devices:
        return machine.host_bytes_per_s
    return machine.disk_bytes_per_s
