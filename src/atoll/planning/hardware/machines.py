"""Machines and the networks between them, and the presets."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

GB = 1e9
TERA = 1e12
GBIT = 1e9 / 8
DAY_S = 86400.0
CPU_COPIES = 5.0
"""On a CPU, a byte that is sent and one that is received go through memory this often, on the cores that compute."""


@dataclass(frozen=True)
class NetworkLink:
    """One direction of a link."""

    bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class Machine:
    """Rates are those that one device reaches while all are busy. On a CPU, a device is a process."""

    name: str
    devices: int
    memory_bytes: float
    product_flops: float
    attention_flops: float
    memory_bytes_per_s: float
    inside: NetworkLink
    """From each device to the others."""
    outside: NetworkLink
    """Of the whole machine."""
    price: float = 0.0
    """Of a device for an hour."""
    itemsize: int = 2
    is_cpu: bool = False
    block_s: float = 4e-4
    """The Python of one block's forward."""
    host_bytes: float = 2000 * GB
    disk_bytes_per_s: float = 3 * GB
    between_faults_s: float = 238 * DAY_S
    restart_s: float = 120.0
    """Until a lost island runs again, without loading its state."""
    site: str = ""
    eager_passes: float = 3.3
    compiled_passes: float = 1.35
    """How often pointwise kernels move the inputs and outputs of a block's matrices."""
    link_share: float = 0.75
    """Of a link's rate, what a collective reaches."""
    hidden_share: float = 0.37
    """Of the transfers within a block, what splitting them into parts hides."""
    interference: float = 0.1
    """What compute loses for each second of a transfer behind it."""
    ring_slowdown: float = 1.1
    """Of attention, when a row is split."""
    threads: int | None = None
    transfer_s: float = 0.0
    """On a CPU: the Python and the system calls of one transfer."""
    socket_bytes_per_s: float = 2 * GB
    host_bytes_per_s: float = 20 * GB
    """Between an accelerator and its host."""

    @property
    def socket(self) -> NetworkLink:
        """Between two of its processes through TCP, as islands and the ranks of a server talk."""
        return NetworkLink(self.inside.bytes_per_s if self.is_cpu else self.socket_bytes_per_s, 1e-4)

    def shared_by(self, processes: int) -> "Machine":
        """A CPU with more processes than cores."""
        share = self.devices / processes
        rates = ("memory_bytes", "product_flops", "attention_flops", "memory_bytes_per_s")
        slower: dict[str, Any] = {name: share * getattr(self, name) for name in rates}
        slower |= {"block_s": self.block_s / share, "transfer_s": self.transfer_s / share}
        return replace(self, devices=processes, **slower)


@dataclass(frozen=True)
class MachineGroup:
    machine: Machine
    devices: int

    @property
    def machines(self) -> int:
        return math.ceil(self.devices / self.machine.devices)


@dataclass(frozen=True)
class Cluster:
    groups: tuple[MachineGroup, ...]
    is_rail_only: bool = False
    between_sites: NetworkLink = NetworkLink(GBIT, 0.02)

    @property
    def devices(self) -> int:
        return sum(group.devices for group in self.groups)

    def __str__(self) -> str:
        return " and ".join(
            f"{group.devices:,} x {group.machine.name}{f' at {group.machine.site}' * bool(group.machine.site)}"
            for group in self.groups
        )


@dataclass(frozen=True)
class DeviceSpec:
    """A data sheet: dense products that add up in fp32, and links in one direction."""

    memory_gb: float
    tflops: float
    float32_tflops: float
    memory_gb_per_s: float
    price: float
    efficiency: float = 0.85
    attention_efficiency: float = 0.7
    """These two are shares of `tflops`."""
    devices: int = 4
    link_gb_per_s: float = 16
    network_gbit: float = 10

    def machine(self, name: str, dtype: str) -> Machine:
        peak = TERA * (self.float32_tflops if dtype == "float32" else self.tflops)
        is_server = self.network_gbit > 100
        return Machine(
            name,
            self.devices,
            self.memory_gb * GB,
            peak * (0.85 if dtype == "float32" else self.efficiency),
            peak * self.attention_efficiency,
            _MEMORY_SHARE * self.memory_gb_per_s * GB,
            NetworkLink(self.link_gb_per_s * GB, 3e-6 if is_server else 2e-5),
            NetworkLink(self.network_gbit * GBIT, 5e-6 if is_server else 1e-4),
            self.price,
            itemsize=4 if dtype == "float32" else 2,
            host_bytes=(2000 if is_server else 128) * GB,
        )


_MEMORY_SHARE = 0.85
_A100 = DeviceSpec(80, 312, 19.5, 2039, 1.5, 0.92, 0.55, 8, 300, 1600)
_H100 = DeviceSpec(80, 989, 67, 3350, 2.5, 0.73, 0.24, 8, 450, 3200)
CARDS = {
    "a100": _A100,
    "a100-40gb": replace(_A100, memory_gb=40, memory_gb_per_s=1555, price=1.2),
    "h100": _H100,
    "h200": replace(_H100, memory_gb=141, memory_gb_per_s=4800, price=3.5),
    "rtx3060": DeviceSpec(12, 25.5, 12.7, 360, 0.1),
    "rtx3090": DeviceSpec(24, 71, 35.6, 936, 0.25),
    "rtx4090": DeviceSpec(24, 165, 82.6, 1008, 0.4),
    "rtx5090": DeviceSpec(32, 209.5, 104.8, 1792, 0.7, link_gb_per_s=32),
}


def card_name(text: str) -> str | None:
    """As in `CARDS`, from any spelling such as RTX 4090."""
    return {_plain(name): name for name in CARDS}.get(_plain(text))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
