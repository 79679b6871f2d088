"""`SyncSettings`, a way to synchronize as plain data, and the registry of the methods that carry settings out.

To add a method, write `methods/KIND.py` with `SYNC_METHODS = {"KIND": YourMethod}`, and give a preset of that kind in
`config/sync_presets.py`. The module is imported on first use.
"""

import importlib
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.codecs.dense import DENSE, LogByte
from atoll.codecs.feedback import EControl, Ef21, ErrorFeedback, NoFeedback
from atoll.codecs.lowrank import LowRank
from atoll.codecs.sparse import UNQUANTIZED, BitmaskTopK, TopK
from atoll.config.sync_presets import FEDERATED_KINDS, SYNC_PRESETS
from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica, SyncPolicy
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler

KINDS = frozenset(fields["kind"] for fields in SYNC_PRESETS.values())
CODED = ("coded", "sr-sgc", "m-sgc")
FEDERATED = FEDERATED_KINDS
_MODULES = {
    "delta": "atoll.sync.delta",
    "compressed": "atoll.methods.compressed_gradients",
    "streaming": "atoll.methods.diloco",
    **dict.fromkeys(("eager", "co2"), "atoll.methods.eager_co2"),
    **dict.fromkeys(CODED, "atoll.methods.gradient_coding"),
    **dict.fromkeys(FEDERATED, "atoll.methods.federated_rounds"),
}
"""The kinds whose module is not `atoll.methods.KIND`."""
_FEEDBACK_COPIES = {"none": 0, "plain": 2, "ef21": 2, "econtrol": 4}


@dataclass(frozen=True)
class SyncSettings:
    """Checkpoints and event logs store these fields, and islands send them to each other."""

    kind: str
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

    def __post_init__(self) -> None:
        # The kind names a module to import, and may come from a checkpoint or a peer.
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is not a kind of sync method")

    def __str__(self) -> str:
        return self.method.describe()

    @property
    def method(self) -> "SyncMethod":
        return _method_class(self.kind)(self)

    @property
    def steps_alone(self) -> bool:
        return _method_class(self.kind).steps_alone

    @property
    def report_lag(self) -> int:
        """How many steps late the islands read each other's reports. Between rare messages, no step needs to wait."""
        return max(self.delay, min(self.every - 1, 2)) if self.steps_alone else 0

    @property
    def steps_in_flight(self) -> int:
        return self.method.steps_in_flight

    @property
    def spare_islands(self) -> int:
        return self.method.spare_islands

    def copies(self, num_islands: int) -> int:
        return self.method.weight_copies(num_islands)

    def for_islands(self, num_islands: int) -> "SyncSettings":
        """These settings, with no more stragglers than so many islands can tolerate."""
        settings = self
        while settings.spare_islands >= num_islands:
            settings = replace(settings, stragglers=settings.stragglers - 1)
        return settings

    def make_codec(self, layout: FlatIndex, device: torch.device) -> Codec:
        match self.codec:
            case "lowrank":
                return LowRank(layout, self.rank, self.bits, device)
            case "byte":
                return LogByte(layout.size)
            case "topk":
                return TopK(layout, self.density, self.bits)
            case "mask":
                return BitmaskTopK(layout.size, self.density)
        return DENSE[self.codec](layout.size)

    def make_feedback(self, layout: FlatIndex, device: torch.device) -> NoFeedback:
        codec = self.make_codec(layout, device)
        like = torch.empty((), device=device).expand(layout.size)
        match self.feedback:
            case "plain":
                return ErrorFeedback(codec, like, self.error_decay)
            case "ef21":
                return Ef21(codec, like)
            case "econtrol":
                # Feedback that is stronger than the fraction of the values that get through makes the error grow.
                fraction = self.density if self.codec in ("topk", "mask") else codec.num_bytes / (4 * layout.size)
                return EControl(codec, like, min(fraction, 1.0))
        return NoFeedback(codec)

    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        """`shared` carries over from the previous policy. Without it, the islands' weights must be equal."""
        return self.method.make_policy(replica, shared)


class SyncMethod:
    """What atoll needs to know of one kind of `SyncSettings`. The defaults are those of an exact all-reduce."""

    label: ClassVar[str] = "gradients"
    """What the islands exchange, in messages to the user."""
    steps_alone: ClassVar[bool] = False
    """Whether islands take optimizer steps of their own, so that their weights differ."""
    state_copies: ClassVar[int] = 0
    """How many tensors of the weights' size the policy keeps, apart from those of error feedback."""

    def __init__(self, settings: SyncSettings) -> None:
        self.settings = settings

    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        return SyncPolicy()

    def has_scheduler(self, num_islands: int) -> bool:
        """Whether a `RoundScheduler` makes up every step from tasks, in place of a collective."""
        return False

    def make_scheduler(self, context: RoundContext) -> RoundScheduler:
        raise NotImplementedError

    @property
    def steps_in_flight(self) -> int:
        """How many steps may be unfinished at once. Each must belong to a different run of a sweep."""
        return 1

    @property
    def spare_islands(self) -> int:
        """How many islands a round can do without."""
        return 0

    def weight_copies(self, num_islands: int) -> int:
        """About how many fp32 copies of the trainable weights an island keeps for this method."""
        return self.state_copies + _FEEDBACK_COPIES[self.settings.feedback]

    def describe(self) -> str:
        return f"{self.label} {self._describe_compression()}, {self._describe_schedule()}"

    def _describe_compression(self) -> str:
        settings = self.settings
        precision = "bf16" if settings.bits == UNQUANTIZED else f"{settings.bits} bits"
        codec = {
            "lowrank": f"at rank {settings.rank} in {precision}",
            "topk": f"as the largest {settings.density:.1%} in {precision}",
            "mask": f"as the largest {settings.density:.1%} in bf16",
        }.get(settings.codec, f"in {settings.codec}")
        return codec if settings.feedback == "none" else f"{codec} with {settings.feedback} error feedback"

    def _describe_schedule(self) -> str:
        return f"every {self.settings.every} steps" if self.settings.every > 1 else "every step"


class LocalUpdateMethod(SyncMethod):
    """A method under which islands take optimizer steps of their own, and exchange changes of their weights."""

    steps_alone = True
    state_copies = 1

    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        replica.refresh(False)
        return self.make_local_policy(replica, replica.weights.clone() if shared is None else shared)

    def make_local_policy(self, replica: Replica, shared: Tensor) -> SyncPolicy:
        raise NotImplementedError

    def _describe_schedule(self) -> str:
        return f"{super()._describe_schedule()}, {self.settings.delay} late"


class _ExactMethod(SyncMethod):
    def describe(self) -> str:
        return "exact gradients"


@cache
def _method_class(kind: str) -> type[SyncMethod]:
    if kind == "exact":
        return _ExactMethod
    module = importlib.import_module(_MODULES.get(kind, f"atoll.methods.{kind}"))
    method_class: type[SyncMethod] = module.SYNC_METHODS[kind]
    return method_class


PRESETS = {name: SyncSettings(**fields) for name, fields in SYNC_PRESETS.items()}
EXACT = PRESETS["exact"]
