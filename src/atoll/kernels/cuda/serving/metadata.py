"""What the kernels need to know of a forward pass, packed so that one upload takes it to the GPU."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from atoll.core.device import upload
from atoll.kernels.cuda.serving.attention_plan import AttentionPlan, AttentionPlanner, padded
from atoll.kernels.paged_batch import PagedBatch

NO_SLOT = -1
"""The slot of a padding token, whose key and value are not stored."""
_ALIGNMENT_WORDS = 4
"""Triton compiles another binary for a pointer that is not aligned to 16 bytes."""
_NO_ROTATIONS = torch.empty(0, 0)


class DevicePlan(NamedTuple):
    """An `AttentionPlan` on the GPU."""

    host: AttentionPlan
    items: Tensor
    tokens: Tensor
    first_partials: Tensor
    merges: Tensor


class DeviceMetadata(NamedTuple):
    """Flat views of one buffer. Each may be followed by padding."""

    positions: Tensor
    slots: Tensor
    rotations: Tensor
    plans: dict[int | None, DevicePlan]
    page_tables: Tensor


@dataclass(frozen=True)
class PassMetadata:
    positions: list[int]
    slots: list[int]
    rotations: Tensor
    """(tokens, head size) in fp32: RoPE's cosines, and then its sines."""
    plans: dict[int | None, AttentionPlan]
    """By sliding window."""
    page_tables: list[int]

    @classmethod
    def of(
        cls, batch: PagedBatch, plans: dict[int | None, AttentionPlan], rotations: Tensor = _NO_ROTATIONS
    ) -> "PassMetadata":
        page_tables = list(chain.from_iterable(span.pages for span in batch.spans))
        return cls(batch.positions, batch.slots, rotations, plans, page_tables)

    def pad(self, planner: AttentionPlanner, num_tokens: int, num_items: int) -> "PassMetadata":
        """Each view's place in the buffer then depends only on the two numbers."""
        return PassMetadata(
            padded(self.positions, num_tokens),
            padded(self.slots, num_tokens, NO_SLOT),
            torch.nn.functional.pad(self.rotations, (0, 0, 0, num_tokens - len(self.rotations))),
            {window: planner.pad(plan, num_tokens, num_items) for window, plan in self.plans.items()},
            self.page_tables,
        )

    @property
    def num_words(self) -> int:
        return sum(self._section_words)

    def pack(self, pin_memory: bool = False) -> Tensor:
        packed = torch.zeros(self.num_words, dtype=torch.int32, pin_memory=pin_memory)
        words = packed.numpy()
        start = 0
        for section, size in zip(self._sections, self._section_words, strict=True):
            words[start : start + len(section)] = section
            start += size
        return packed

    def upload(self, device: torch.device) -> DeviceMetadata:
        return self.views(upload(self.pack(), device))

    def views(self, buffer: Tensor) -> DeviceMetadata:
        """`buffer` starts with what `pack` gives. The page tables take the rest of it."""
        sizes = self._section_words[:-1]
        positions, slots, rotations, *of_plans, page_tables = buffer.split([*sizes, len(buffer) - sum(sizes)])
        remaining = iter(of_plans)
        plans = {window: DevicePlan(plan, *islice(remaining, 4)) for window, plan in self.plans.items()}
        return DeviceMetadata(positions, slots, rotations.view(torch.float32), plans, page_tables)

    @cached_property
    def _sections(self) -> list[list[int] | np.ndarray]:
        sections: list[list[int] | np.ndarray] = [self.positions, self.slots]
        sections.append(self.rotations.numpy().reshape(-1).view(np.int32))
        for plan in self.plans.values():
            sections += plan.items, plan.tokens, plan.first_partials, plan.merges
        return [*sections, self.page_tables]

    @cached_property
    def _section_words(self) -> list[int]:
        """None is empty, since an empty tensor has no address."""
        return [(len(section) // _ALIGNMENT_WORDS + 1) * _ALIGNMENT_WORDS for section in self._sections]
