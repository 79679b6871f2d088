"""How a model is divided among an island's processes, as data that all of them are given."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from atoll.config.layout import Degrees
from atoll.models.staged import ModelTraits
from atoll.parallel.context.methods import Asked
from atoll.parallel.context.states import Passing
from atoll.parallel.pipeline.presets import owners

Overlap = Literal["none", "tiles", "halves", "ladder"]


@dataclass(frozen=True)
class ParallelPlan:
    degrees: Degrees
    traits: ModelTraits
    recompute: bool
    weight_shards: int
    gradient_shards: int
    zeropp: frozenset[str]
    sublayers: tuple[int, ...]
    """Those of the model's plan that are split, by their place in it."""
    sequence: bool
    overlap: Overlap
    pipeline: str
    chunks: int
    stages: tuple[int, ...]
    """How many blocks each has."""
    spread: bool
    cp_method: Asked
    cp_states: Passing
    expert_chunks: int | None
    balances: bool

    @cached_property
    def owners(self) -> tuple[int, ...]:
        return owners(self.pipeline, self.degrees.pp, self.chunks)

    @cached_property
    def blocks(self) -> list[range]:
        """Of each stage."""
        return [range(*ends) for ends in pairwise([0, *accumulate(self.stages)])]
