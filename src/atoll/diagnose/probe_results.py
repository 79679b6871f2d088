"""The results of `atoll probe`. They are its `--json` output, and they go over the wire, hence the bounds."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from atoll.net.messages import Address, Count, Id, Name

FORMAT = 1
MAX_TEXT = 400
MAX_SECONDS = 1e9

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Rate = Annotated[float, Meta(ge=1e-3, le=1e21)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Precision = Literal["float32", "bfloat16", "float16"]
Kind = Literal[
    "crash", "hang", "bad_numbers", "bad_disk", "bad_machine", "bad_link", "inconclusive",
    "slow_compute", "slow_link", "unreachable", "blocked",
]  # fmt: skip
DISABLING: tuple[Kind, ...] = ("crash", "hang", "bad_numbers", "bad_disk", "bad_machine")
HARMLESS: tuple[Kind, ...] = ("slow_compute", "slow_link", "unreachable", "blocked")


class KernelRates(Struct, frozen=True):
    """The speeds that the kernels of a training step reach. The planner reads them."""

    product_flops: dict[Precision, Rate]
    attention_flops: dict[Precision, Rate]
    memory_bytes_per_s: Rate
    call_s: Seconds
    """The time of an operation that computes next to nothing, under autograd."""
    model: Text
    """The accelerator's model name. It is empty for a CPU."""


class ComputeSpeed(Struct, frozen=True):
    device: Text
    accelerators: Count
    cores: Count
    threads: Count
    float32_flops: Rate
    bfloat16_flops: Rate | None
    """None unless the device has native bfloat16."""
    half_threads_flops: Rate | None
    """The float32 rate with half of the threads. It is measured on a CPU only."""
    error: Text | None
    """Which matmul gave a wrong result, if any did."""
    rates: KernelRates | None = None
    float16_flops: Rate | None = None
    """None unless `--dtype auto` is float16 on the device."""

    @property
    def half_precision_flops(self) -> float | None:
        """In the 16-bit type that `--dtype auto` picks, if it picks one."""
        return self.bfloat16_flops or self.float16_flops

    @property
    def best_flops(self) -> float:
        return max(self.float32_flops, self.half_precision_flops or 0)

    def flops(self, dtype: str) -> float:
        return self.float32_flops if dtype == "float32" else self.half_precision_flops or self.float32_flops


class DiskSpeed(Struct, frozen=True):
    path: Text
    free_bytes: Count
    write_bytes_per_s: Rate | None
    error: Text | None


class Hardware(Struct, frozen=True):
    compute: ComputeSpeed
    free_memory_bytes: Count
    """This island's share of the device's free memory."""
    disk: DiskSpeed


class ProbedIsland(Struct, frozen=True):
    name: Name
    machine: Id
    """Equal for the islands that one command started."""
    hardware: Hardware | None
    address: Address | None = None
    seen_from: Address | None = None
    """The host that its connection to the first island came from."""
    longest_silence_s: Seconds = 0.0


class ProbedLink(Struct, frozen=True):
    source: Name
    target: Name
    reachable: bool | None
    """Whether `source` can call `target`'s port. Unknown if one was lost first."""
    error: Text | None = None
    bytes_per_s: Rate | None = None
    """From `source` to `target`, whichever of them called."""
    round_trip_s: Seconds | None = None
    relayed: bool = False
    """Whether `source` can call `target` only through the relay."""


class PairTest(Struct, frozen=True):
    """One pair's test, as the search sees it."""

    pair: tuple[Name, Name]
    seconds: Seconds | None
    """None if it failed."""
    error: str | None = None


class ProbeFinding(Struct, frozen=True):
    kind: Kind
    island: Name | None
    evidence: str
    peer: Name | None = None
    """The other end, if a link is meant."""


class Recommendation(Struct, frozen=True):
    topic: str
    islands: list[Name]
    """Empty if it is for the whole run."""
    flags: str | None
    reason: str


class MemoryNeed(Struct, frozen=True):
    island: Name
    memory_bytes: Count
    disk_bytes: Count
    recompute: bool


class ModelFit(Struct, frozen=True):
    """What training `--model` would take."""

    parameters: Count
    trainable_parameters: Count
    needs: list[MemoryNeed]
    step_s: Seconds | None = None
    sync: Literal["exact", "compressed"] | None = None


class ProbeResult(Struct, frozen=True):
    ok: bool
    islands: list[ProbedIsland]
    """The first is the one that listened."""
    links: list[ProbedLink] = []
    tests: list[PairTest] = []
    findings: list[ProbeFinding] = []
    recommendations: list[Recommendation] = []
    model: ModelFit | None = None
    format: int = FORMAT

    @property
    def usable(self) -> dict[str, Hardware]:
        """The hardware of each island that has no disabling finding."""
        unfit = {finding.island for finding in self.findings if finding.kind in DISABLING}
        return {island.name: island.hardware for island in self.islands if island.hardware and island.name not in unfit}

    @property
    def usable_links(self) -> list[ProbedLink]:
        usable = self.usable
        return [link for link in self.links if link.source in usable and link.target in usable]
