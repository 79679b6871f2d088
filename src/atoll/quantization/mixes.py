"""Which block types a model's matrices may take, and the choice among them by error per byte."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from atoll.kernels.quantized import block_types as types
from atoll.kernels.quantized.block_types import BlockType

_NARROW = {
    types.Q3_K: types.IQ4_NL,
    types.IQ4_XS: types.IQ4_NL,
    types.Q4_K: types.IQ4_NL,
    types.Q5_K: types.Q5_0,
    types.Q6_K: types.Q8_0,
}
"""The type that stands in for one with blocks of 256, in a matrix of another width."""
_K_TYPES = (types.Q4_K, types.Q5_K, types.Q6_K)
_ALL_TYPES = (types.Q3_K, types.IQ4_XS, *_K_TYPES, types.Q8_0)
_ALL_NARROW_TYPES = (types.IQ4_NL, types.Q4_1, types.Q5_0, types.Q5_1, types.Q8_0)


@dataclass(frozen=True)
class Mix:
    block_types: tuple[BlockType, ...]
    narrow_types: tuple[BlockType, ...]
    """For a matrix whose width is no multiple of 256."""
    bits: float
    """Per weight, by default. The head is given at least those of Q6_K, as in llama.cpp's mixes."""

    @classmethod
    def only(cls, block_type: BlockType) -> "Mix":
        return cls((block_type,), (_NARROW.get(block_type, block_type),), block_type.bits_per_weight)

    @property
    def is_uniform(self) -> bool:
        return len(self.block_types) == 1

    def choices(self, width: int, is_head: bool) -> tuple[BlockType, ...]:
        mix = Mix.only(types.Q6_K) if is_head and self.is_uniform and self.bits < types.Q6_K.bits_per_weight else self
        return mix.narrow_types if width % 256 else mix.block_types

    def default_bits(self, width: int, is_head: bool) -> float:
        bits = max(self.bits, types.Q6_K.bits_per_weight) if is_head else self.bits
        return max(bits, min(block_type.bits_per_weight for block_type in self.choices(width, is_head)))


_UNIFORM = (types.Q4_0, types.Q4_1, types.Q5_0, types.Q5_1, types.Q8_0, types.IQ4_NL, types.IQ4_XS, types.Q3_K)
MIXES = {
    "int4": Mix(_ALL_TYPES, _ALL_NARROW_TYPES, 4.75),
    "int8": Mix.only(types.Q8_0),
    **{block_type.name.lower(): Mix.only(block_type) for block_type in (*_UNIFORM, *_K_TYPES)},
    "q4_k_s": Mix(_K_TYPES, _ALL_NARROW_TYPES, 4.55),
    "q4_k_m": Mix(_K_TYPES, _ALL_NARROW_TYPES, 4.75),
    "q5_k_s": Mix(_K_TYPES, _ALL_NARROW_TYPES, 5.5),
    "q5_k_m": Mix(_K_TYPES, _ALL_NARROW_TYPES, 5.65),
}


class TypeChoice(NamedTuple):
    num_bytes: int
    error: float
    block_type: BlockType


def allocate(choices: Mapping[str, Sequence[TypeChoice]], max_bytes: int) -> dict[str, TypeChoice]:
    """Starts each matrix at its smallest type, and then takes the step with the most gain per byte while any fits."""
    chosen = {name: min(each, key=lambda choice: choice[:2]) for name, each in choices.items()}
    spare = max_bytes - sum(choice.num_bytes for choice in chosen.values())
    steps: list[tuple[float, str, int]] = []

    def offer_steps(name: str) -> None:
        """Only a matrix's best step waits in the heap."""
        now = chosen[name]
        own = [
            ((choice.error - now.error) / (choice.num_bytes - now.num_bytes), name, index)
            for index, choice in enumerate(choices[name])
            if 0 < choice.num_bytes - now.num_bytes <= spare and choice.error < now.error
        ]
        if own:
            heapq.heappush(steps, min(own))

    for name in choices:
        offer_steps(name)
    while steps:
        _, name, index = heapq.heappop(steps)
        extra = choices[name][index].num_bytes - chosen[name].num_bytes
        if extra <= spare:
            spare -= extra
            chosen[name] = choices[name][index]
        offer_steps(name)
    return chosen
