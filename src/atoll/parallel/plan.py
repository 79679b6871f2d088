"""How a model is divided among an island's ranks. It is plain data, which rank 0 sends to all of them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from atoll.config.layout import Degrees
from atoll.models.staged import ModelTraits
from atoll.parallel.context.linear_attention import StatePassing
from atoll.parallel.context.methods import MethodName
from atoll.parallel.pipeline.presets import owners

Overlap = Literal["none", "tiles", "halves", "ladder"]
"""How tensor parallelism overlaps its communication with compute."""


@dataclass(frozen=True)
class ParallelPlan:
    degrees: Degrees
    traits: ModelTraits
    recompute: bool
    weight_shards: int
    gradient_shards: int
    zeropp: frozenset[str]
    sublayers: tuple[int, ...]
    """The sublayers that tensor parallelism splits, as indices into the model's `TensorPlan`."""
    sequence_parallel: bool
    overlap: Overlap
    pipeline: str
    """The name of the schedule."""
    pipeline_chunks: int
    blocks_per_stage: tuple[int, ...]
    spread_vocabulary: bool
    """Whether the vocabulary is split over the pipeline's ranks too."""
    cp_method: MethodName
    cp_states: StatePassing
    expert_chunks: int | None
    has_balance_loss: bool
    pool_blocks: tuple[int, int] | None = None
    """In a pool, the start and the stop of the only blocks that this island holds."""
    has_ends: bool = True
    """False on a pool's later stages, which hold nothing outside their blocks."""

    @cached_property
    def owners(self) -> tuple[int, ...]:
        """The pipeline rank of each stage."""
        return owners(self.pipeline, self.degrees.pp, self.pipeline_chunks)

    @cached_property
    def stage_blocks(self) -> list[range]:
        if self.pool_blocks:
            return [range(*self.pool_blocks)]
        return [range(start, stop) for start, stop in pairwise([0, *accumulate(self.blocks_per_stage)])]
