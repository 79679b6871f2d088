"""Which sublayers tensor parallelism splits: by the model's `base_model_tp_plan`, or inferred where it has none."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from atoll.models.transforms import blocks
from atoll.parallel.tensor.rules import find_sublayers
from atoll.parallel.tensor.sublayer import Sublayer


@dataclass(frozen=True)
class TensorPlan:
    sublayers: tuple[Sublayer, ...]
    """Everything else is replicated on every rank."""

    @property
    def max_degree(self) -> int:
        """The largest tensor-parallel degree. Every smaller one works too."""
        return min((sublayer.max_degree for sublayer in self.sublayers), default=1)

    def refusal(self, size: int) -> str | None:
        """Why the model cannot be divided among `size` ranks, as a clause."""
        if size <= self.max_degree:
            return None
        if not self.sublayers:
            return "its blocks have no attention or MLP that can be split"
        heads = min(self.sublayers, key=lambda sublayer: sublayer.max_degree).heads
        if heads is None:
            return f"its narrowest MLP is only {self.max_degree} wide"
        if self.max_degree < heads.num_queries:
            return f"it has only {self.max_degree} key/value heads, in one weight with the queries"
        return f"it has only {self.max_degree} attention heads"


def find_plan(model: Any) -> TensorPlan:
    """For a Hugging Face model without adapters. Only shapes are read, so it may be on the meta device."""
    tp_plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}

    def style(name: str) -> str | None:
        pattern = re.sub(r"\.\d+\.", ".*.", f".{name}")
        return next((value for key, value in tp_plan.items() if pattern.endswith(f".{key}")), None)

    num_uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_tied(sublayer: Sublayer) -> bool:
        return any(num_uses[parameter] > 1 for parameter in model.get_submodule(sublayer.scope).parameters())

    block_modules = set(blocks(model))
    by_block = [
        find_sublayers(name, module, style) for name, module in model.named_modules() if module in block_modules
    ]
    # What sits directly on a block is found first, but runs after the block's attention.
    ordered = [sublayer for block in by_block for sublayer in sorted(block, key=lambda sublayer: bool(sublayer.entry))]
    return TensorPlan(tuple(sublayer for sublayer in ordered if not is_tied(sublayer)))
