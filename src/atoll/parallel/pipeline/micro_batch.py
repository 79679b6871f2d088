"""A micro-batch as a rank of a sharded island is given it, and as it packs it for its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from atoll.models.packing import MaskedSample, Packing
from atoll.models.token_loss import Extras
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.tensor.region import RegionComm


@dataclass(frozen=True)
class MicroBatch:
    halves: Sequence[Sequence[MaskedSample]]
    """The samples that this rank has whole: one list, or two under `--overlap halves`."""
    dropout_key: int | None = None
    split_samples: Sequence[SplitSamples] = ()
    """The samples that context parallelism shares with other ranks."""
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For the objective: a value for each loss token of the `split_samples`, and then of the `halves`."""
    is_filler: bool = False
    """A filler adds nothing to the loss. It only keeps this rank in step with those that have more samples."""
    lora_dropout_seed: int | None = None


@dataclass(frozen=True)
class PackedHalf:
    """One half of a micro-batch, or all of one that is not split."""

    packing: Packing
    comm: RegionComm

    @property
    def num_tokens(self) -> int:
        return len(self.packing.ids)

    @property
    def num_local_tokens(self) -> int:
        """How many of its tokens this rank has between blocks."""
        return self.comm.num_local_tokens(self.num_tokens)


@dataclass(frozen=True)
class PackedMicroBatch:
    halves: list[PackedHalf]
    dropout_key: int | None
    extras: Extras
    is_filler: bool
    loss_token_counts: Sequence[int]
    """Of the samples that this rank has whole."""

    @property
    def ids(self) -> Tensor:
        return torch.cat([half.packing.ids for half in self.halves])

    @property
    def targets(self) -> Tensor:
        return torch.cat([half.packing.targets for half in self.halves])

    @property
    def num_local_tokens(self) -> int:
        return sum(half.num_local_tokens for half in self.halves)

    def split(self, hidden: Tensor) -> list[Tensor]:
        """Divide this rank's hidden states, or their gradient, among the halves."""
        return list(hidden.split([half.num_local_tokens for half in self.halves], 1))
