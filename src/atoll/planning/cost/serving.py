"""The memory of a serving replica, and the time of its forward passes."""

from dataclasses import dataclass
from functools import cached_property

from atoll.config.serve import DEFAULT_BATCH_TOKENS
from atoll.core import memory_model
from atoll.kernels.reference.kv_pages import CACHE_DTYPES, page_tensors
from atoll.planning.hardware.machines import Machine, NetworkLink
from atoll.planning.shape import ModelShape
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE


@dataclass(frozen=True)
class ReplicaCost:
    shape: ModelShape
    machine: Machine
    tp: int
    pp: int
    cache_dtype: str = "auto"

    @property
    def size(self) -> int:
        return self.tp * self.pp

    @cached_property
    def stage_layers(self) -> int:
        """The number of transformer blocks in the largest stage."""
        return -(-self.shape.num_blocks // self.pp)

    @cached_property
    def weight_bytes(self) -> float:
        """On the first rank, which also holds the embedding and the head."""
        in_layers = self.stage_layers * (self._dense_weights + self._expert_weights)
        return memory_model.frozen_weight_bytes(in_layers + self.shape.embedding_and_head_weights, self._itemsize)

    @property
    def embedding_and_head_bytes(self) -> float:
        return memory_model.frozen_weight_bytes(self.shape.embedding_and_head_weights, self._itemsize)

    @cached_property
    def kv_block_bytes(self) -> int:
        return max(self.stage_layers * BLOCK_SIZE * self._kv_token_bytes, 1)

    @property
    def max_kv_blocks(self) -> int:
        usable_bytes = memory_model.SERVING_MEMORY_SHARE * self.machine.memory_bytes
        return int((usable_bytes - self.memory_bytes(0)) // self.kv_block_bytes)

    def memory_bytes(self, num_kv_blocks: int) -> float:
        return self.machine.runtime_bytes + self.weight_bytes + num_kv_blocks * self.kv_block_bytes

    def stage_s(self, tokens: int, keys: float, pairs: float) -> float:
        """For a batch with so many tokens, keys read from the KV cache, and pairs of a query and a key."""
        shape = self.shape
        machine = self.machine
        weights_read = self._dense_weights
        if self._expert_weights:
            chosen_share = 1 - (1 - self._active_expert_weights / self._expert_weights) ** tokens
            weights_read += self._expert_weights * chosen_share
        bytes_read = self._itemsize * weights_read + keys * self._kv_token_bytes
        matmuls_s = 2 * tokens * (self._dense_weights + self._active_expert_weights) / machine.matmul_flops
        attention_s = 4 * pairs * shape.query_width(self.tp) / machine.attention_flops
        layer_s = matmuls_s + attention_s + bytes_read / machine.memory_bytes_per_s
        if not machine.is_cpu:  # On a CPU, atoll's own kernels take a layer in a few calls.
            layer_s = max(layer_s, machine.block_overhead_s)
        if self.tp > 1:
            link = self._link(self.tp)
            hidden_bytes = tokens * shape.hidden_size * machine.itemsize
            num_rounds = 1 if self.tp == 2 else 2
            layer_s += 2 * num_rounds * (link.latency_s + (self.tp - 1) * hidden_bytes / link.bytes_per_s)
        return self.stage_layers * layer_s

    def alone_s(self, prompt: int) -> tuple[float, float]:
        """The time to the first token and for each later one, for a request that has the replica to itself."""
        keys = self.shape.keys_at(prompt)
        num_chunks = -(-prompt // DEFAULT_BATCH_TOKENS)
        chunk_s = self.stage_s(prompt // num_chunks, keys / 2, prompt * keys / 2 / num_chunks)
        ttft_s = (num_chunks + self.pp - 1) * chunk_s
        tpot_s = self.pp * (self.stage_s(1, keys, keys) + self.hop_s(1)) + self.head_s(1)
        return ttft_s, tpot_s

    def head_s(self, num_logits: int) -> float:
        if not num_logits:
            return 0.0
        per_weight_s = self._itemsize / self.machine.memory_bytes_per_s + 2 * num_logits / self.machine.matmul_flops
        return self.shape.embedding_weights * per_weight_s

    def hop_s(self, tokens: int) -> float:
        """The time to send hidden states to the next stage."""
        if self.pp == 1:
            return 0.0
        link = self._link(self.size)
        return link.latency_s + memory_model.FP32_BYTES * tokens * self.shape.hidden_size / link.bytes_per_s

    @property
    def _itemsize(self) -> float:
        return self.shape.quantized_itemsize or self.machine.itemsize

    @cached_property
    def _kv_token_bytes(self) -> int:
        """In one layer of one rank."""
        shape = self.shape
        if self.cache_dtype == "auto":
            return memory_model.kv_cache_bytes(1, 1, shape.kv_width(self.tp), self.machine.itemsize)
        num_heads = -(-shape.num_kv_heads // self.tp)
        page = page_tensors(BLOCK_SIZE, num_heads, shape.head_dim, shape.head_dim, CACHE_DTYPES[self.cache_dtype])
        return sum(tensor.nbytes for tensor in page) // BLOCK_SIZE

    @cached_property
    def _dense_weights(self) -> float:
        return self.shape.dense_weights(self.tp)

    @cached_property
    def _expert_weights(self) -> float:
        return self.shape.expert_weights(self.tp)

    @cached_property
    def _active_expert_weights(self) -> float:
        """Those that one token uses in a layer."""
        return sum(m.outer * m.inner_shard(self.tp) * m.uses for m in self.shape.matrices if m.is_expert)

    def _link(self, num_ranks: int) -> NetworkLink:
        """Serving ranks talk through sockets, even on one machine."""
        socket = self.machine.socket
        network = self.machine.inter_node
        if num_ranks <= self.machine.devices:
            return socket
        return NetworkLink(min(socket.bytes_per_s, network.bytes_per_s), socket.latency_s + network.latency_s)
