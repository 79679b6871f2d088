"""The inputs of the cost model: the work of a step, an island's devices, and one way to run the step on them."""

from dataclasses import dataclass
from functools import cached_property

from atoll.config.layout import Degrees
from atoll.core import memory_model
from atoll.core.memory_model import StateShards
from atoll.parallel.pipeline.presets import owners
from atoll.planning.cost.links import GroupLinks
from atoll.planning.hardware.machines import Cluster, Machine
from atoll.planning.shape import ModelShape

DEFAULT_OPTIMIZER_STATES = 2
"""AdamW's two moments."""


@dataclass(frozen=True, eq=False)
class StepWorkload:
    """What is trained, on samples of what length."""

    shape: ModelShape
    mean_length: float
    token_weighted_length: float
    """The length of the sample that a mean token belongs to, which attention's time depends on."""
    max_length: int
    lora_rank: int = 0
    trains_embeddings: bool = True
    is_zeroth_order: bool = False
    num_optimizer_states: float = DEFAULT_OPTIMIZER_STATES
    """In fp32 tensors of the trained weights' size."""
    update_flops: float = 0.0
    """Of the matmuls in an optimizer step, such as Muon's. An island's ranks divide them."""
    largest_updated_matrix: int = 0
    """Its number of weights, if the optimizer updates matrices as a whole."""
    num_runs: int = 1
    """More than one in a sweep."""
    has_reference: bool = False
    """Whether the objective keeps a reference model."""
    teacher: memory_model.TeacherMemory | None = None
    has_dropout: bool = False
    is_compiled: bool = False
    has_balance_loss: bool = False
    num_sync_copies: int = 0
    """The fp32 copies of the trained weights that synchronization between islands keeps."""

    @property
    def can_pack(self) -> bool:
        return self.shape.can_pack and not self.has_dropout

    @cached_property
    def num_trainable(self) -> float:
        if not self.lora_rank:
            return self.shape.num_parameters
        in_embeddings = 2 * self.shape.embedding_weights if self.trains_embeddings else 0
        return self.shape.num_blocks * self.adapter_weights(1) + in_embeddings

    def adapter_weights(self, tp: int) -> float:
        """A rank's LoRA weights in one block."""
        return self.lora_rank * sum((m.outer + m.inner_shard(tp)) * m.count for m in self.shape.matrices)

    def num_state_tensors(self, is_sharded: bool) -> float:
        return memory_model.num_state_tensors(self.num_optimizer_states, self.num_runs, self.has_reference, is_sharded)


@dataclass(frozen=True, eq=False)
class IslandHardware:
    """An island's devices and its share of the batch. Its ranks run through the cluster's groups in order."""

    cluster: Cluster
    batch_size: int
    in_fleet: bool = False

    @cached_property
    def size(self) -> int:
        return self.cluster.devices

    @cached_property
    def ranks_per_machine(self) -> int:
        return min(min(group.machine.devices, group.devices) for group in self.cluster.groups)

    @property
    def first_machine(self) -> Machine:
        return self.cluster.groups[0].machine

    def pipeline_machines(self, pp: int) -> list[Machine]:
        """By pipeline rank. There are fewer than `pp` if a stage would span two kinds of machine."""
        return [group.machine for group in self.cluster.groups for _ in range(group.devices * pp // self.size)]

    def links(self, machine: Machine, size: int, stride: int) -> GroupLinks:
        """Those of a process group of `size` ranks that lie `stride` apart."""
        return GroupLinks(machine, size, stride, min(self.size, self.ranks_per_machine), self.cluster.is_rail_only)


@dataclass(frozen=True)
class Setup:
    """A layout, with the options of `train` that tune it."""

    degrees: Degrees
    num_micro_batches: int = 1
    recompute: float = 0.0
    """The share of the forward pass that is computed again."""
    weight_shards: int = 1
    gradient_shards: int = 1
    pipeline: str = "1f1b"
    chunks: int = 1
    overlap: str = "none"
    sequence_parallel: bool = True
    splits_sequences: bool = False
    """Whether context parallelism splits every sample. Otherwise its ranks take different samples."""
    zeropp: frozenset[str] = frozenset()
    spread_vocabulary: bool = False
    stages: tuple[int, ...] = ()
    """Each stage's number of blocks, if the user gave them."""
    cp_method: str = "auto"

    @cached_property
    def owners(self) -> tuple[int, ...]:
        """The pipeline rank of each stage."""
        return owners(self.pipeline, self.degrees.pp, self.chunks)

    @property
    def stages_per_rank(self) -> int:
        return len(self.owners) // self.degrees.pp

    @property
    def sequence_parts(self) -> int:
        return self.degrees.cp if self.splits_sequences else 1

    @property
    def vocabulary_stages(self) -> int:
        """How many pipeline ranks share the embedding, and the head."""
        return self.degrees.pp if self.spread_vocabulary else 1

    @property
    def shards(self) -> StateShards:
        return StateShards(self.weight_shards, self.gradient_shards, self.degrees.sharers)

    def samples_per_rank(self, island: IslandHardware) -> int:
        """In a step, on the busiest rank."""
        return -(-island.batch_size * self.sequence_parts // self.degrees.groups)

    def mean_tokens(self, work: StepWorkload, island: IslandHardware) -> float:
        """A rank's tokens in a mean micro-batch."""
        return self.samples_per_rank(island) * work.mean_length / self.num_micro_batches / self.sequence_parts

    def max_tokens(self, work: StepWorkload, island: IslandHardware) -> float:
        """A rank's tokens in the largest micro-batch."""
        num_samples = -(-self.samples_per_rank(island) // self.num_micro_batches)
        return max(num_samples * work.mean_length, work.max_length) / self.sequence_parts
