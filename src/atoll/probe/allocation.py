"""The part of a machine that one island would have."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from atoll.core.device import free_memory, pick_device, use_threads
from atoll.diagnose.probe_results import Hardware
from atoll.probe.compute import check_matmul, measure_compute
from atoll.probe.disk import measure_disk


@dataclass(frozen=True)
class DeviceAllocation:
    """The device and the threads are set anew in each call, since they belong to the thread that calls."""

    folder: Path
    device_name: str
    """The value of `--device`."""
    threads: int | None = None
    index: int = 0
    num_islands: int = 1

    def measure(self) -> Hardware:
        device = pick_device(self.device_name, self.index)
        num_devices = 1 if device.type == "cpu" else torch.accelerator.device_count()
        islands_per_device = math.ceil(self.num_islands / num_devices)
        free_bytes = max(0, free_memory(device)) // islands_per_device
        return Hardware(measure_compute(device, self.threads, self.num_islands), free_bytes, measure_disk(self.folder))

    def check(self) -> str | None:
        """What is wrong with a fresh matmul, if anything."""
        use_threads(self.threads, self.num_islands)
        return check_matmul(pick_device(self.device_name, self.index))
