"""Machines and the networks between them, and the presets."""

import math
import re
from dataclasses import dataclass, replace

GB = 1e9
TERA = 1e12
GBIT = 1e9 / 8
DAY_S = 86400.0
CPU_COPIES = 5.0
"""On a CPU, a byte that is sent and one that is received go through memory this often, on the cores that compute."""
_CPU_RUNTIME_BYTES = 420e6
_ACCELERATOR_RUNTIME_BYTES = 1.5e9
_MEMORY_EFFICIENCY = 0.85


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
    matmul_flops: float
    attention_flops: float
    memory_bytes_per_s: float
    intra_node: NetworkLink
    """The link from each device to the machine's other devices."""
    inter_node: NetworkLink
    """The whole machine's network link."""
    price: float = 0.0
    """The price of one device for an hour."""
    itemsize: int = 2
    is_cpu: bool = False
    block_overhead_s: float = 4e-4
    """The time that Python takes for one block's forward pass."""
    host_bytes: float = 2000 * GB
    disk_bytes_per_s: float = 3 * GB
    mtbf_s: float = 238 * DAY_S
    restart_s: float = 120.0
    """The time until a lost island runs again, without loading its state."""
    site: str = ""
    eager_passes: float = 3.3
    compiled_passes: float = 1.35
    """How often pointwise kernels move the inputs and outputs of a block's matrices."""
    link_efficiency: float = 0.75
    """The share of a link's bandwidth that a collective reaches."""
    hidden_share: float = 0.37
    """The share of a block's collectives that splitting them into parts hides behind compute."""
    interference: float = 0.1
    """The seconds that compute loses for each second of an overlapping transfer."""
    ring_slowdown: float = 1.1
    """The factor on attention's time when a sequence is split."""
    threads: int | None = None
    transfer_overhead_s: float = 0.0
    """On a CPU, the time of Python and of system calls for one transfer."""
    socket_bytes_per_s: float = 2 * GB
    host_bytes_per_s: float = 20 * GB
    """The bandwidth between an accelerator and its host."""

    def __str__(self) -> str:
        return f"{self.name} at {self.site}" if self.site else self.name

    @property
    def runtime_bytes(self) -> float:
        """Python and its libraries on a CPU. On an accelerator, its context and the collectives' buffers."""
        return _CPU_RUNTIME_BYTES if self.is_cpu else _ACCELERATOR_RUNTIME_BYTES

    @property
    def socket(self) -> NetworkLink:
        """The TCP link between two of its processes, through which islands and the ranks of a server talk."""
        return NetworkLink(self.intra_node.bytes_per_s if self.is_cpu else self.socket_bytes_per_s, 1e-4)

    def shared_by(self, processes: int) -> "Machine":
        """A CPU with more processes than cores."""
        share = self.devices / processes
        return replace(
            self,
            devices=processes,
            memory_bytes=share * self.memory_bytes,
            matmul_flops=share * self.matmul_flops,
            attention_flops=share * self.attention_flops,
            memory_bytes_per_s=share * self.memory_bytes_per_s,
            block_overhead_s=self.block_overhead_s / share,
            transfer_overhead_s=self.transfer_overhead_s / share,
        )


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

    @property
    def num_machines(self) -> int:
        return sum(group.machines for group in self.groups)

    def __str__(self) -> str:
        return " and ".join(f"{group.devices:,} x {group.machine}" for group in self.groups)


@dataclass(frozen=True)
class DeviceSpec:
    """A data sheet: dense matmuls that accumulate in fp32, and links in one direction."""

    memory_gb: float
    tflops: float
    float32_tflops: float
    memory_gb_per_s: float
    price: float
    efficiency: float = 0.85
    attention_efficiency: float = 0.7
    """Like `efficiency`, which is for matmuls, a share of `tflops`."""
    devices: int = 4
    link_gb_per_s: float = 16
    network_gbit: float = 10

    def machine(self, name: str, dtype: str) -> Machine:
        peak = TERA * (self.float32_tflops if dtype == "float32" else self.tflops)
        is_server = self.network_gbit > 100
        return Machine(
            name=name,
            devices=self.devices,
            memory_bytes=self.memory_gb * GB,
            matmul_flops=peak * (0.85 if dtype == "float32" else self.efficiency),
            attention_flops=peak * self.attention_efficiency,
            memory_bytes_per_s=_MEMORY_EFFICIENCY * self.memory_gb_per_s * GB,
            intra_node=NetworkLink(self.link_gb_per_s * GB, 3e-6 if is_server else 2e-5),
            inter_node=NetworkLink(self.network_gbit * GBIT, 5e-6 if is_server else 1e-4),
            price=self.price,
            itemsize=4 if dtype == "float32" else 2,
            host_bytes=(2000 if is_server else 128) * GB,
        )


_A100 = DeviceSpec(
    memory_gb=80,
    tflops=312,
    float32_tflops=19.5,
    memory_gb_per_s=2039,
    price=1.5,
    efficiency=0.92,
    attention_efficiency=0.55,
    devices=8,
    link_gb_per_s=300,
    network_gbit=1600,
)
_H100 = DeviceSpec(
    memory_gb=80,
    tflops=989,
    float32_tflops=67,
    memory_gb_per_s=3350,
    price=2.5,
    efficiency=0.73,
    attention_efficiency=0.24,
    devices=8,
    link_gb_per_s=450,
    network_gbit=3200,
)
CARDS = {
    "a100": _A100,
    "a100-40gb": replace(_A100, memory_gb=40, memory_gb_per_s=1555, price=1.2),
    "h100": _H100,
    "h200": replace(_H100, memory_gb=141, memory_gb_per_s=4800, price=3.5),
    "rtx3060": DeviceSpec(memory_gb=12, tflops=25.5, float32_tflops=12.7, memory_gb_per_s=360, price=0.1),
    "rtx3090": DeviceSpec(memory_gb=24, tflops=71, float32_tflops=35.6, memory_gb_per_s=936, price=0.25),
    "rtx4090": DeviceSpec(memory_gb=24, tflops=165, float32_tflops=82.6, memory_gb_per_s=1008, price=0.4),
    "rtx5090": DeviceSpec(
        memory_gb=32, tflops=209.5, float32_tflops=104.8, memory_gb_per_s=1792, price=0.7, link_gb_per_s=32
    ),
}


def card_name(text: str) -> str | None:
    """As in `CARDS`, from any spelling such as RTX 4090."""
    return {_plain(name): name for name in CARDS}.get(_plain(text))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
