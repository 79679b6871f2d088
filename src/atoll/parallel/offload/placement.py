"""Chooses the fastest placement of an offloaded job's weights, optimizer state and activations that fits in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from atoll.core.device_copies import PINNED_BYTES
from atoll.core.memory_model import (
    FP32_BYTES,
    TeacherMemory,
    block_input_bytes,
    fp32_tensor_bytes,
    frozen_weight_bytes,
    trained_weight_bytes,
)
from atoll.core.staging import DEVICE_CHUNK_VALUES
from atoll.models.footprint import ActivationFootprint
from atoll.parallel.offload.units import TILE_ROWS, OffloadUnit, OffloadUnits, ParamSpan
from atoll.parallel.offload.vocabulary_tiles import CHUNK_TOKENS
from atoll.parallel.offload.weights import Tier

_STAGING_BYTES = 16 << 20
_NUM_COPIERS = 3
"""For the weights with their gradients, the activations and the optimizer state."""
_EFFICIENT_MICRO_TOKENS = 256
"""A matmul of fewer tokens is bound by reading its weights."""
_MAX_ROUND_TOKENS = 2**16
_SUMMARY_BYTES = 64
"""Of a token in each tile under distillation, with the gradient."""


@dataclass(frozen=True)
class OffloadPlacement:
    micro_tokens: int
    round_tokens: int
    """A round is micro-batches of up to so many tokens in all, for which each unit is loaded once."""
    slots: int = 1
    """With two, one is filled while the other is used."""
    weights: Tier = "disk"
    """The tier of the trained weights and their gradient."""
    optimizer: Tier = "disk"
    frozen: Tier = "disk"
    activations: Literal["kept", "swapped", "recomputed"] = "swapped"


@dataclass(frozen=True)
class MemoryDemand:
    """How much memory and disk a job needs under each placement."""

    units: OffloadUnits
    footprint: ActivationFootprint
    work: Literal["backward", "probes", "losses"]
    longest_sample: int
    step_tokens: int
    has_masks: bool
    """Whether the model makes a square attention mask for each sample."""
    is_cpu: bool
    num_state_tensors: float = 0
    copies: int = 0
    """Further fp32 copies of the trained weights, in memory. Whatever makes them needs the weights there too."""
    codec_bytes: int = 0
    """What compression takes on an accelerator that holds the trained weights."""
    teacher: TeacherMemory | None = None
    update_bytes: int = 0
    """The temporaries of an optimizer step. Beside an accelerator, they pass through the host too."""

    @property
    def frozen_values(self) -> int:
        """Packed weights count by their bytes, four to a value."""
        return sum(unit.size() - unit.size(trained_only=True) for unit in self.units.all)

    def state_bytes(self, placement: OffloadPlacement) -> dict[Tier, int]:
        num_trained = self.units.layout.size
        by_tier = dict.fromkeys(get_args(Tier), 0)
        by_tier[placement.weights] += trained_weight_bytes(num_trained, has_gradient=self.work == "backward")
        by_tier[placement.weights] += fp32_tensor_bytes(num_trained, self.copies)
        by_tier[placement.optimizer] += fp32_tensor_bytes(num_trained, self.num_state_tensors)
        if placement.frozen != "disk":  # On disk, they are read from the model's own files.
            by_tier[placement.frozen] += frozen_weight_bytes(self.frozen_values, FP32_BYTES)
        return by_tier

    def activation_bytes(self, placement: OffloadPlacement) -> int:
        """The activations of one round, without recomputation."""
        tokens = placement.round_tokens
        max_micro_batches = 2 * -(-tokens // placement.micro_tokens)
        per_block = max_micro_batches * self.footprint.per_micro_batch + tokens * self.footprint.per_token_in(
            self.longest_sample
        )
        return len(self.units.blocks) * per_block

    def activation_file_bytes(self, placement: OffloadPlacement) -> int:
        """The size of the file of offloaded activations."""
        if self.work != "backward" or placement.activations == "kept":
            return 0
        if placement.activations == "recomputed":
            return block_input_bytes(self._hidden_size) * placement.round_tokens * len(self.units.blocks)
        return self.activation_bytes(placement) + 4 * placement.round_tokens * self.units.head[-1].rows.stop

    def need(self, placement: OffloadPlacement) -> tuple[int, int]:
        """Bytes on the device, and on the host apart from it."""
        units = self.units
        has_backward = self.work == "backward"
        state = self.state_bytes(placement)

        slots = units.arena_bytes(placement.slots)
        if has_backward:
            slots += units.arena_bytes(placement.slots, trained_only=True)
        if self.work == "probes":
            slots += units.arena_bytes(1)

        # Backward also holds gradients, and a micro-batch on its way to or from disk.
        in_block = self.footprint.micro_batch_bytes(placement.micro_tokens, self.longest_sample) * (
            3 if has_backward else 1
        )
        in_block += max(self._matmul_bytes(unit, span) for unit in units.blocks for span in unit.spans)
        in_head = 4 * min(TILE_ROWS, units.head[-1].rows.stop) * min(CHUNK_TOKENS, placement.round_tokens) * 4
        (head_span,) = units.head[0].spans
        if head_span.is_packed:
            in_head += self._matmul_bytes(units.head[0], head_span)

        per_token = block_input_bytes(self._hidden_size) * (7 if has_backward else 6)
        if self.has_masks:
            per_token += 8 * self.longest_sample

        if self.teacher:
            in_head += self.teacher.head_bytes(TILE_ROWS, min(CHUNK_TOKENS, placement.round_tokens), self.is_cpu)
            # The stored outputs are copied twice on their way from the disk.
            per_token += 3 * self.teacher.token_bytes + len(units.head) * _SUMMARY_BYTES

        device = state["device"] + slots + max(in_block, in_head) + placement.round_tokens * per_token
        if has_backward and placement.activations == "kept":
            device += self.activation_bytes(placement)
        host = state["host"] + _STAGING_BYTES + self.update_bytes
        if self.is_cpu:
            return device + host, 0

        # A chunk of weights on its way in, and one of each kind of optimizer state.
        chunk_values = min(DEVICE_CHUNK_VALUES, units.slot_size(trained_only=False))
        device += fp32_tensor_bytes(chunk_values, 1 + self.num_state_tensors)
        device += self.update_bytes
        if placement.weights == "device":
            device += self.codec_bytes
        return device, host + _NUM_COPIERS * PINNED_BYTES

    def smallest(self, micro_tokens: int | None, recompute: bool) -> OffloadPlacement:
        """The placement that needs the least memory."""
        tokens = max(self.longest_sample, min(micro_tokens or 0, self.step_tokens))
        placement = OffloadPlacement(
            micro_tokens=min(micro_tokens or tokens, tokens),
            round_tokens=tokens,
            activations="recomputed" if recompute else "swapped",
        )
        if self.copies:
            return replace(placement, weights="device" if self.is_cpu else "host")
        return placement

    def fastest(
        self, smallest: OffloadPlacement, best_micro_tokens: int, device_budget: float, host_budget: float
    ) -> OffloadPlacement:
        """Starting from `smallest`, apply each upgrade that still fits, in the order of their gain per byte."""
        placement = smallest
        for change in self._upgrades(smallest, best_micro_tokens):
            better = replace(placement, **change)
            better = replace(better, round_tokens=max(better.round_tokens, min(better.micro_tokens, self.step_tokens)))
            device, host = self.need(better)
            if device <= device_budget and host <= max(host_budget, 0) and _is_ordered(better):
                placement = better
        return placement

    def _upgrades(self, smallest: OffloadPlacement, best_micro_tokens: int) -> Iterator[dict[str, Any]]:
        def doubling(name: str, start: int, stop: int) -> Iterator[dict[str, Any]]:
            for power in range(1, 1 + math.ceil(math.log2(max(stop / start, 1)))):
                yield {name: min(start << power, stop)}

        efficient = max(smallest.micro_tokens, min(best_micro_tokens, _EFFICIENT_MICRO_TOKENS))
        yield from doubling("micro_tokens", smallest.micro_tokens, efficient)
        yield from doubling("round_tokens", smallest.round_tokens, min(self.step_tokens, 2048))
        yield {"slots": 2}
        yield from doubling("micro_tokens", efficient, best_micro_tokens)
        yield from doubling("round_tokens", max(smallest.round_tokens, 2048), min(self.step_tokens, _MAX_ROUND_TOKENS))
        memory_tiers = ("device",) if self.is_cpu else ("host", "device")
        for name in ("weights", "optimizer", "frozen"):
            for tier in memory_tiers:
                yield {name: tier}
        if smallest.activations == "swapped":
            yield {"activations": "kept"}

    def _matmul_bytes(self, unit: OffloadUnit, span: ParamSpan) -> int:
        """A matmul may copy or cast its weights. Packed ones are expanded for one expert at a time, at the most."""
        shape = self.units.shape_of(unit, span)
        return 8 * math.prod(shape[-2:] if span.is_packed else shape)

    @property
    def _hidden_size(self) -> int:
        return self.units.num_weights(self.units.embedding[0]) // len(self.units.embedding[0].rows)


def _is_ordered(placement: OffloadPlacement) -> bool:
    """The optimizer step runs in the weights' tier, so its state gains nothing from a faster one."""
    speed = ("disk", "host", "device").index
    return speed(placement.optimizer) <= speed(placement.weights)
