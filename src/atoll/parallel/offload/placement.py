"""Where each part of a job lies when the model runs block by block: the fastest way that fits. Pure arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from atoll.models.footprint import ActivationFootprint
from atoll.parallel.offload.units import TILE_ROWS, OffloadUnits
from atoll.parallel.offload.vocabulary_tiles import CHUNK_TOKENS
from atoll.parallel.offload.weights import Tier

_STAGING_BYTES = 16 << 20
_GOOD_PASS_TOKENS = 256
"""Products of fewer tokens wait for their weights."""
_MAX_ROUND_TOKENS = 2**16


@dataclass(frozen=True)
class OffloadPlacement:
    micro_tokens: int
    round_tokens: int
    """Passes of up to so many tokens in all share one visit of each unit."""
    slots: int = 1
    """With two, one is filled while the other is used."""
    weights: Tier = "disk"
    """The trained ones, and their gradient."""
    optimizer: Tier = "disk"
    frozen: Tier = "disk"
    activations: Literal["kept", "swapped", "recomputed"] = "swapped"


@dataclass(frozen=True)
class MemoryDemand:
    units: OffloadUnits
    footprint: ActivationFootprint
    work: Literal["backward", "probes", "losses"]
    longest_row: int
    step_tokens: int
    has_masks: bool
    """Whether the model makes a square mask for each row."""
    is_cpu: bool
    moments: int = 0
    copies: int = 0
    """Further fp32 copies of what is trained, in memory. Whatever makes them needs the weights there too."""

    @property
    def frozen_values(self) -> int:
        return sum(unit.size() - unit.size(trained_only=True) for unit in self.units.all)

    def state_bytes(self, tiers: OffloadPlacement) -> dict[Tier, int]:
        trained = 4 * self.units.layout.size
        found = dict.fromkeys(get_args(Tier), 0)
        found[tiers.weights] += trained * (1 + (self.work == "backward") + self.copies)
        found[tiers.optimizer] += trained * self.moments
        found[tiers.frozen] += 4 * self.frozen_values * (tiers.frozen != "disk")
        return found

    def activation_bytes(self, tiers: OffloadPlacement) -> int:
        """Of one round, when none is made again."""
        row = self.longest_row
        tokens = tiers.round_tokens
        passes = 2 * -(-tokens // tiers.micro_tokens) if self.footprint.per_pass else 0
        return len(self.units.blocks) * (passes * self.footprint.per_pass + tokens * self.footprint.per_token_in(row))

    def stash_bytes(self, tiers: OffloadPlacement) -> int:
        if self.work != "backward" or tiers.activations == "kept":
            return 0
        if tiers.activations == "recomputed":
            return 4 * tiers.round_tokens * self._width * len(self.units.blocks)
        return self.activation_bytes(tiers) + 4 * tiers.round_tokens * self.units.head[-1].rows.stop

    def need(self, tiers: OffloadPlacement) -> tuple[int, int]:
        """Bytes on the device, and on the host apart from it."""
        units = self.units
        backward = self.work == "backward"
        state = self.state_bytes(tiers)
        arena = units.arena_bytes(tiers.slots) + units.arena_bytes(tiers.slots, trained_only=True) * backward
        arena += units.arena_bytes(1) * (self.work == "probes")
        # A product may copy or narrow its weights. Backward also holds a pass that is on its way, and gradients.
        one_pass = self.footprint.of_pass(tiers.micro_tokens, self.longest_row) * (3 if backward else 1)
        one_pass += 8 * max(len(span) for unit in units.blocks for span in unit.spans)
        logits = 4 * min(TILE_ROWS, units.head[-1].rows.stop) * min(CHUNK_TOKENS, tiers.round_tokens) * 4
        per_token = 4 * self._width * (7 if backward else 6) + 8 * self.longest_row * self.has_masks
        device = state["device"] + arena + max(one_pass, logits) + tiers.round_tokens * per_token
        device += self.activation_bytes(tiers) * (backward and tiers.activations == "kept")
        host = state["host"] + _STAGING_BYTES
        return (device + host, 0) if self.is_cpu else (device, host)

    def smallest(self, micro_tokens: int | None, recompute: bool) -> OffloadPlacement:
        tokens = max(self.longest_row, min(micro_tokens or 0, self.step_tokens))
        tiers = OffloadPlacement(
            min(micro_tokens or tokens, tokens), tokens, activations="recomputed" if recompute else "swapped"
        )
        return replace(tiers, weights="device" if self.is_cpu else "host") if self.copies else tiers

    def fastest(
        self, least: OffloadPlacement, best_micro_tokens: int, device_room: float, host_room: float
    ) -> OffloadPlacement:
        """From one that fits, take each gain that still does, the largest for its bytes first."""
        tiers = least
        for change in self._gains(least, best_micro_tokens):
            better = replace(tiers, **change)
            better = replace(better, round_tokens=max(better.round_tokens, min(better.micro_tokens, self.step_tokens)))
            device, host = self.need(better)
            if device <= device_room and host <= max(host_room, 0) and _is_ordered(better):
                tiers = better
        return tiers

    def _gains(self, least: OffloadPlacement, best_micro_tokens: int) -> Iterator[dict[str, Any]]:
        def doubling(name: str, start: int, stop: int) -> Iterator[dict[str, Any]]:
            for power in range(1, 1 + math.ceil(math.log2(max(stop / start, 1)))):
                yield {name: min(start << power, stop)}

        good = max(least.micro_tokens, min(best_micro_tokens, _GOOD_PASS_TOKENS))
        yield from doubling("micro_tokens", least.micro_tokens, good)
        yield from doubling("round_tokens", least.round_tokens, min(self.step_tokens, 2048))
        yield {"slots": 2}
        yield from doubling("micro_tokens", good, best_micro_tokens)
        yield from doubling("round_tokens", max(least.round_tokens, 2048), min(self.step_tokens, _MAX_ROUND_TOKENS))
        for name in ("weights", "optimizer", "frozen"):
            yield from ({name: place} for place in ("host", "device")[self.is_cpu :])
        if least.activations == "swapped":
            yield {"activations": "kept"}

    @property
    def _width(self) -> int:
        return self.units.embedding[0].size() // len(self.units.embedding[0].rows)


def _is_ordered(tiers: OffloadPlacement) -> bool:
    """The update runs where the weights lie, so its state gains nothing by lying nearer."""
    nearness = ("disk", "host", "device").index
    return nearness(tiers.optimizer) <= nearness(tiers.weights)
