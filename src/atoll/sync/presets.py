"""Ways to exchange, as data that can be named, compared and saved, and the policies that they stand for."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.codecs.dense import DENSE
from atoll.codecs.lowrank import LowRank
from atoll.core.layout import Layout
from atoll.sync.base import Replica, SyncPolicy
from atoll.sync.delta import Delta
from atoll.sync.exact import Exact
from atoll.sync.streaming import Streaming


@dataclass(frozen=True)
class Choice:
    kind: Literal["exact", "delta", "streaming"]
    codec: str = "fp32"
    every: int = 1
    delay: int = 0
    rank: int = 0
    bits: int = 0
    fragments: int | None = None
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    keep_local: float = 0.0

    def make_codec(self, layout: Layout, device: torch.device) -> Codec:
        if self.codec == "lowrank":
            return LowRank(layout, self.rank, self.bits, device)
        return DENSE[self.codec](layout.size)

    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        """`shared` carries over from the policy before. Without it, the islands' weights must be equal."""
        if self.kind == "exact":
            return Exact()
        shared = replica.weights.clone() if shared is None else shared
        if self.kind == "delta":
            return Delta(replica, shared, self.make_codec(replica.layout, shared.device), self.every, self.delay)
        return Streaming(
            replica,
            shared,
            DENSE[self.codec],
            fragments=self.fragments,
            every=self.every,
            delay=self.delay,
            outer_lr=self.outer_lr,
            momentum=self.outer_momentum,
            keep_local=self.keep_local,
        )

    def __str__(self) -> str:
        if self.kind == "exact":
            return "exact gradients"
        what = "weight changes" if self.kind == "delta" else "DiLoCo" if self.fragments == 1 else "Streaming DiLoCo"
        codec = f"at rank {self.rank} in {self.bits} bits" if self.codec == "lowrank" else f"in {self.codec}"
        return f"{what} {codec}, every {f'{self.every} steps' if self.every > 1 else 'step'}, {self.delay} late"


EXACT = Choice("exact")
PRESETS = {
    "exact": EXACT,
    "delta": Choice("delta", "int8", delay=1),
    "lowrank": Choice("delta", "lowrank", delay=1, rank=8, bits=4),
    "streaming": Choice("streaming", "e3m0", every=30, delay=5, outer_lr=0.4, outer_momentum=0.9, keep_local=0.5),
    "diloco": Choice("streaming", every=50, fragments=1, outer_lr=0.7, outer_momentum=0.9),
}
