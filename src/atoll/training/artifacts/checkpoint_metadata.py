"""The metadata of a checkpoint, which is checked before any of it reaches the training state.

The structs' field names are stored, so they keep their spelling.
"""

from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.codecs.dense import DENSE
from atoll.sync.presets import SyncSettings
from atoll.training.executors.loss_scaling import MAX_LOG2_SCALE, MIN_LOG2_SCALE
from atoll.training.telemetry.throughput import Totals

_Step = Annotated[int, Meta(ge=0, le=2**62)]
Log2LossScale = Annotated[float, Meta(ge=MIN_LOG2_SCALE, le=MAX_LOG2_SCALE)]
_Rank = Annotated[int, Meta(ge=-1, le=2**20)]
_CODEC_BITS = {"lowrank": (1, 2, 4, 8, 16), "topk": (1, 2, 4, 8, 16)}
_CODECS = (*DENSE, *_CODEC_BITS, "byte", "mask")
_MAX_SETTING = 4096
"""The largest value of --sync-rank and --sync-fragments."""


class LocalProgress(msgspec.Struct):
    """The samples of a step that this island has trained on, and their part of its loss and its metrics."""

    rows: list[int] = []
    loss: float = 0.0
    metric_sums: list[float] = []


class _SyncMetadata(msgspec.Struct):
    choice: SyncSettings
    messages: list[tuple[_Step, _Rank]]
    merged: _Step = 0
    seat: tuple[_Rank, _Rank] | None = None
    sent: list[tuple[_Step, _Rank]] = []


class CheckpointMetadata(msgspec.Struct):
    totals: Totals
    finished_at: _Step | None
    cohort: str
    sync: _SyncMetadata
    shares: dict[_Step, LocalProgress] = {}
    log2_loss_scale: Log2LossScale | None = None

    @property
    def sync_metadata(self) -> dict[str, Any]:
        return msgspec.to_builtins(self.sync)


def read_metadata(snapshot: Snapshot) -> CheckpointMetadata:
    """Raises `DamagedCheckpoint`. A checksum shows that the files are as written, but not that atoll wrote them."""
    try:
        # JSON has no NaN, so the loss of a skipped step is stored as null.
        metadata = msgspec.convert(_with_nan_losses(snapshot.metadata), CheckpointMetadata, str_keys=True)
        _check_sync_settings(metadata.sync.choice)
        _check_tensors(snapshot, metadata)
    except ValueError as error:
        raise DamagedCheckpoint(f"The checkpoint of step {snapshot.step} is damaged: {error}.") from None
    return metadata


def _with_nan_losses(metadata: dict[str, Any]) -> dict[str, Any]:
    shares = metadata.get("shares")
    if not isinstance(shares, dict):
        return metadata
    fixed = dict(shares)
    for step, share in shares.items():
        if isinstance(share, dict) and share.get("loss") is None:
            fixed[step] = share | {"loss": float("nan")}
    return metadata | {"shares": fixed}


def _check_sync_settings(settings: SyncSettings) -> None:
    needs_rank = settings.kind == "powersgd" or settings.codec == "lowrank"
    valid = {
        "codec": settings.codec in _CODECS,
        "every": 1 <= settings.every <= 10**12,
        "delay": 0 <= settings.delay <= 10**12,
        "rank": (1 if needs_rank else 0) <= settings.rank <= _MAX_SETTING,
        "bits": settings.codec not in _CODEC_BITS or settings.bits in _CODEC_BITS[settings.codec],
        "fragments": settings.fragments is None or 1 <= settings.fragments <= _MAX_SETTING,
        "density": 0 < settings.density <= 1,
    }
    for name, is_valid in valid.items():
        if not is_valid:
            raise ValueError(f"the sync setting {name!r} is out of range")


def _check_tensors(snapshot: Snapshot, metadata: CheckpointMetadata) -> None:
    if "sync" not in snapshot.tensors:
        raise ValueError("it has no sync state")
    for step, own_rank in metadata.sync.messages:
        payloads = snapshot.tensors["sync"].get(f"message/{step}")
        if payloads is None or payloads.ndim != 2 or not payloads.numel() or own_rank >= len(payloads):
            raise ValueError(f"it lacks the sync message of step {step}")
    if any(log.dtype != torch.uint8 for log in snapshot.tensors.get("log", {}).values()):
        raise ValueError("its logs are not bytes")
