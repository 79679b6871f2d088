"""Ways to exchange, as data that can be named, compared and saved, and the policies that they stand for."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.codecs.dense import DENSE, LogByte
from atoll.codecs.feedback import EControl, Ef21, ErrorFeedback, NoFeedback
from atoll.codecs.lowrank import LowRank
from atoll.codecs.sparse import UNQUANTISED, RandomMask, TopK
from atoll.config.sync_presets import SYNC_PRESETS
from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica, SyncPolicy
from atoll.sync.compressed import Compressed
from atoll.sync.delta import Delta
from atoll.sync.gossip import Gossip
from atoll.sync.overlapped import Co2, Eager
from atoll.sync.powersgd import PowerSgd
from atoll.sync.rounds.federated import FedAvg, FedCompass, FedFix
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler
from atoll.sync.rounds.sequential import Multiplexed, SelectiveRepeat
from atoll.sync.streaming import Streaming

_Together = Literal["exact", "compressed", "powersgd", "coded", "sr-sgc", "m-sgc", "fedavg", "fedfix", "fedcompass"]
Kind = Literal[_Together, "delta", "streaming", "eager", "co2", "gossip"]
STEP_ALONE = ("delta", "streaming", "eager", "co2", "gossip")
CODED = ("coded", "sr-sgc", "m-sgc")
FEDERATED = ("fedavg", "fedfix", "fedcompass")
_NAMES = {
    **{"compressed": "gradients", "delta": "weight changes", "eager": "eager updates", "co2": "CO2 updates"},
    **{"streaming": "Streaming DiLoCo", "gossip": "weights with a random partner"},
    **{"fedavg": "every site's changes", "fedfix": "sites' changes by the clock (FedFix)"},
    **{"fedcompass": "sites' changes in groups that arrive together (FedCompass)"},
}


@dataclass(frozen=True)
class SyncSettings:
    kind: Kind
    codec: str = "fp32"
    every: int = 1
    delay: int = 0
    rank: int = 0
    bits: int = 0
    fragments: int | None = None
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    keep_local: float = 0.0
    density: float = 1.0
    feedback: Literal["none", "plain", "ef21", "econtrol"] = "none"
    error_decay: float = 1.0
    stragglers: int = 0
    burst: int = 0
    window: int = 0
    grace: float = 0.0
    round_s: float | None = None
    outer_optimizer: Literal["sgd", "adamw"] = "sgd"

    @property
    def steps_alone(self) -> bool:
        """Whether islands take optimiser steps of their own, and so differ."""
        return self.kind in STEP_ALONE

    @property
    def lag(self) -> int:
        """How many steps late the islands hear of each other's. Between rare messages, no step needs to wait."""
        return max(self.delay, min(self.every - 1, 2)) if self.steps_alone else 0

    @property
    def runs_needed(self) -> int:
        """How many steps may be in flight."""
        return {"sr-sgc": self.burst + 1, "m-sgc": self.window - 1 + self.burst}.get(self.kind, 1)

    @property
    def spare_islands(self) -> int:
        """How many islands a round's code does without. M-SGC needs no code if it lets all be late."""
        if self.kind == "sr-sgc":
            return -(-self.burst * self.stragglers // (self.window - 1 + self.burst))
        return self.stragglers - (self.kind == "m-sgc")

    def copies(self, num_islands: int) -> int:
        """About how many fp32 copies of what is trained an island keeps for this."""
        if self.kind in (*CODED, *FEDERATED):
            return 2 + num_islands * self.runs_needed + (self.feedback != "none")
        own = {"exact": 0, "compressed": 0, "delta": 1, "powersgd": 1, "eager": 6, "co2": 3, "gossip": 3}
        feedback = {"none": 0, "plain": 2, "ef21": 2, "econtrol": 4}[self.feedback]
        return own.get(self.kind, 1) + feedback + (self.kind in ("compressed", "streaming") and self.outer_momentum > 0)

    def for_islands(self, count: int) -> "SyncSettings":
        """With as many stragglers as they can bear."""
        choice = self
        while choice.spare_islands >= count:
            choice = replace(choice, stragglers=choice.stragglers - 1)
        return choice

    def make_codec(self, layout: FlatIndex, device: torch.device) -> Codec:
        if self.codec == "lowrank":
            return LowRank(layout, self.rank, self.bits, device)
        if self.codec == "byte":
            return LogByte(layout.size)
        if self.codec == "topk":
            return TopK(layout, self.density, self.bits)
        return RandomMask(layout.size, self.density) if self.codec == "mask" else DENSE[self.codec](layout.size)

    def make_feedback(self, layout: FlatIndex, device: torch.device) -> NoFeedback:
        codec = self.make_codec(layout, device)
        like = torch.empty((), device=device).expand(layout.size)
        if self.feedback == "plain":
            return ErrorFeedback(codec, like, self.error_decay)
        if self.feedback == "econtrol":
            # A stronger pull than the share of the values that get through makes the error grow.
            share = self.density if self.codec in ("topk", "mask") else codec.num_bytes / (4 * layout.size)
            return EControl(codec, like, min(share, 1.0))
        return Ef21(codec, like) if self.feedback == "ef21" else NoFeedback(codec)

    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        """`shared` carries over from the policy before. Without it, the islands' weights must be equal."""
        layout = replica.layout
        device = replica.weights.device
        if self.kind == "compressed":
            return Compressed(replica, self.make_feedback(replica.gradient_layout, device), self.outer_momentum)
        if not self.steps_alone:
            return PowerSgd(replica, self.rank) if self.kind == "powersgd" else SyncPolicy()
        replica.refresh(False)
        shared = replica.weights.clone() if shared is None else shared
        outer = self.every, self.outer_lr, self.outer_momentum
        if self.kind == "delta":
            return Delta(replica, shared, self.make_codec(layout, device), self.every, self.delay)
        if self.kind == "gossip":
            return Gossip(replica, shared, self.make_codec(layout, device), *outer)
        if self.kind != "streaming":
            return (Eager if self.kind == "eager" else Co2)(replica, shared, self.make_feedback(layout, device), *outer)
        return Streaming(
            replica,
            shared,
            lambda fragment: self.make_feedback(fragment, device),
            fragments=self.fragments,
            every=self.every,
            delay=self.delay,
            outer_lr=self.outer_lr,
            momentum=self.outer_momentum,
            keep_local=self.keep_local,
        )

    def make_referee(self, team: RoundContext) -> RoundScheduler:
        """For the coded and federated kinds."""
        match self.kind:
            case "coded" | "sr-sgc":
                return SelectiveRepeat(team, self.spare_islands, self.burst, self.grace)
            case "m-sgc":
                return Multiplexed(team, self.stragglers, self.burst, self.window, self.grace)
            case "fedfix":
                return FedFix(team, self.every, self.round_s)
        return (FedAvg if self.kind == "fedavg" else FedCompass)(team, self.every)

    def __str__(self) -> str:
        if self.kind in ("exact", "powersgd"):
            return "exact gradients" if self.kind == "exact" else f"gradients at rank {self.rank} (PowerSGD)"
        if self.codec == "byte":
            return "slopes in one byte each"
        if self.kind == "coded":
            return f"coded gradients, which can do without {self.stragglers} of the islands"
        if self.kind in CODED:
            pattern = f"{self.stragglers} late in any {self.window} rounds, each for up to {self.burst}"
            return f"coded gradients ({self.kind.upper()}), for {pattern}, with a grace of {self.grace:g}"
        what = "DiLoCo" if self.fragments == 1 else _NAMES[self.kind]
        width = "bf16" if self.bits == UNQUANTISED else f"{self.bits} bits"
        codec = {
            "lowrank": f"at rank {self.rank} in {width}",
            "topk": f"as the largest {self.density:.1%} in {width}",
            "mask": f"as the largest {self.density:.1%} in bf16",
        }.get(self.codec, f"in {self.codec}")
        feedback = "" if self.feedback == "none" else f" with {self.feedback} error feedback"
        when = f"every {f'{self.every} steps' if self.every > 1 else 'step'}"
        if self.kind in FEDERATED:
            when = f"after {'up to ' * (self.kind == 'fedcompass')}{self.every} local steps"
        return f"{what} {codec}{feedback}, {when}{f', {self.delay} late' * self.steps_alone}"


EXACT = SyncSettings("exact")
PRESETS = {name: SyncSettings(**fields) for name, fields in SYNC_PRESETS.items()}
