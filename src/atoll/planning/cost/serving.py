"""The time of a pass and the memory of a replica that serves."""

from dataclasses import dataclass
from functools import cached_property

from atoll.planning.cost.memory import runtime_bytes
from atoll.planning.hardware.machines import Machine, NetworkLink
from atoll.planning.shape import ModelShape
from atoll.serving.kv_cache.block_pool import PAGE

FREE_SHARE = 0.9


@dataclass(frozen=True)
class ReplicaCost:
    shape: ModelShape
    machine: Machine
    tp: int
    pp: int
    is_int8: bool

    @property
    def size(self) -> int:
        return self.tp * self.pp

    @cached_property
    def blocks(self) -> int:
        """Of the largest stage."""
        return -(-self.shape.blocks // self.pp)

    @cached_property
    def weight_bytes(self) -> float:
        """Of the first process, which also holds the embedding and the head."""
        shape = self.shape
        inside = self.blocks * (shape.values(self.tp, False) + shape.values(self.tp, True))
        return self._itemsize * (inside + shape.vocabulary * shape.width * (2 - shape.is_tied))

    @cached_property
    def page_bytes(self) -> int:
        return max(2 * PAGE * self.blocks * self.shape.widths(self.tp)[1] * self.machine.itemsize, 1)

    @property
    def pages(self) -> int:
        """For which there is room."""
        return int((FREE_SHARE * self.machine.memory_bytes - self.memory_bytes(0)) // self.page_bytes)

    def memory_bytes(self, pages: int) -> float:
        return runtime_bytes(self.machine) + self.weight_bytes + pages * self.page_bytes

    def stage_s(self, tokens: int, keys: float, pairs: float) -> float:
        """Of a pass with so many tokens, keys read from the cache, and pairs of a query and a key."""
        shape, machine, (queries, key_width) = self.shape, self.machine, self._widths
        dense, experts, used = self._values
        reached = 1 - (1 - used / experts) ** tokens if experts else 0.0
        reading_s = (
            self._itemsize * (dense + experts * reached) + 2 * keys * key_width * machine.itemsize
        ) / machine.memory_bytes_per_s
        computing_s = (
            2 * tokens * (dense + used) / machine.product_flops + 4 * pairs * queries / machine.attention_flops
        )
        # On a CPU, atoll's own kernels take a block in a few calls.
        block_s = computing_s + reading_s if machine.is_cpu else max(computing_s + reading_s, machine.block_s)
        if self.tp > 1:
            line = self._line(self.tp)
            hidden = tokens * shape.width * machine.itemsize
            trips = 1 if self.tp == 2 else 2
            block_s += 2 * trips * (line.latency_s + (self.tp - 1) * hidden / line.bytes_per_s)
        return self.blocks * block_s

    def head_s(self, logits: int) -> float:
        values = self.shape.vocabulary * self.shape.width * bool(logits)
        machine = self.machine
        return values * (self._itemsize / machine.memory_bytes_per_s + 2 * logits / machine.product_flops)

    def hop_s(self, tokens: int) -> float:
        line = self._line(self.size)
        return (self.pp > 1) * (line.latency_s + 4 * tokens * self.shape.width / line.bytes_per_s)

    @property
    def _itemsize(self) -> int:
        return 1 if self.is_int8 else self.machine.itemsize

    @cached_property
    def _widths(self) -> tuple[int, int]:
        return self.shape.widths(self.tp)

    @cached_property
    def _values(self) -> tuple[float, float, float]:
        """In a block: outside the experts, in all of them, and in those that one token uses."""
        used = sum(each.outer * each.part(self.tp) * each.uses for each in self.shape.matrices if each.is_expert)
        return self.shape.values(self.tp, False), self.shape.values(self.tp, True), used

    def _line(self, ranks: int) -> NetworkLink:
        """Ranks talk through sockets, even on one machine."""
        socket = self.machine.socket
        outside = self.machine.outside
        if ranks <= self.machine.devices:
            return socket
        return NetworkLink(min(socket.bytes_per_s, outside.bytes_per_s), socket.latency_s + outside.latency_s)
