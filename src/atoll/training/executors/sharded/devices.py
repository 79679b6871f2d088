"""What the ranks of an island need of their devices, and how their NCCL groups are ended."""

import os
from concurrent.futures import wait

import torch
import torch.distributed as dist

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.device import device_kind, num_accelerators, pick_device
from atoll.core.errors import UserError
from atoll.net.collectives.nccl import ABORT_S
from atoll.net.waiting import start

_LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


def prepare_devices(config: TrainConfig) -> None:
    """Refuse a device that cannot take the layout, and set NCCL up for it. The process can still fork afterwards."""
    accelerator = torch.accelerator.current_accelerator() if num_accelerators(config.device) else None
    kind = device_kind(accelerator) if accelerator else "cpu"
    if config.device not in ("auto", kind):
        pick_device(config.device)  # It raises, with the reason.
    if kind == "mps":
        raise UserError(
            "--layout cannot run on MPS: a Mac has one GPU, and torch.distributed cannot send its tensors. "
            "Leave out --layout, or add --device cpu."
        )
    if kind != "cuda":
        return
    if not dist.is_nccl_available():
        raise UserError(f"--layout on GPUs needs NCCL, and torch {torch.__version__} has none. Add --device cpu.")
    if config.overlap == "halves":
        raise UserError(
            "--overlap halves would call NCCL from two threads in no fixed order, which can deadlock GPUs. "
            "Use --overlap tiles."
        )
    _set_launch_order(has_pipeline=Degrees.parse(config.layout).pp > 1)


def _set_launch_order(has_pipeline: bool) -> None:
    """Have NCCL launch all groups' kernels in the order of the calls, if that is the same on every rank.

    In a pipeline it is not: a stage sends its next activations before it receives a gradient, and the following stage
    sends that gradient first. Those transfers must be free to overtake each other.
    """
    if not has_pipeline:
        os.environ.setdefault(_LAUNCH_ORDER, "1")
        return
    # Streams that share one of a GPU's hardware queues, of which there are 8 by default, can hold each other up.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if os.environ.get(_LAUNCH_ORDER, "0") != "0":
        raise UserError(
            f"{_LAUNCH_ORDER} can deadlock a pipeline, so unset it. If an earlier run of this process has set it, "
            "start a new process: NCCL reads it only once."
        )


def abort_nccl_groups() -> None:
    """From any thread: end the kernels that wait for another rank. Every later transfer raises `RuntimeError`."""
    backends = dict(dist.distributed_c10d._world.pg_map)
    # All at once, since an abort can wait for the kernels of another group.
    wait([start(group.abort) for group, (backend, _) in backends.items() if backend != "gloo"], ABORT_S)
