"""The options of a pool: machines that hold one model together, each a pipeline stage."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from atoll.config.options import SmallCount
from atoll.config.scopes import FleetWide, FromServer

PoolCodec = Literal["auto", "fp32", "bf16", "int8", "int4"]


@dataclass(frozen=True, kw_only=True)
class PoolOptions:
    title: ClassVar[str] = "Several machines"

    pool: FleetWide[FromServer[bool]] = False
    """Split the model into pipeline stages over this machine and those that --join it, so that their memory adds up."""
    pool_codec: FleetWide[FromServer[PoolCodec]] = "auto"
    """Compression of the activations and their gradients between the stages of a --pool. auto is exact on fast links,
    and on slower ones uses bf16, int8 or int4."""


@dataclass(frozen=True, kw_only=True)
class TrainingPoolOptions(PoolOptions):
    pool_stages: FleetWide[SmallCount | None] = None
    """The most stages of a --pool, unless memory needs more. Further machines hold a stage together, and synchronize it
    by --sync. By default, one stage for each machine, and no more than --batch."""
