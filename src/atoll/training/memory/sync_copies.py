"""Counts the memory of synchronization between islands: copies of the trained weights, and codecs' temporaries."""

import math

from atoll.config.train import TrainConfig
from atoll.core.memory_model import CODEC_BYTES, CODEC_BYTES_PER_VALUE
from atoll.training.sync_options import may_exchange, wanted_sync


def accelerator_codec_bytes(config: TrainConfig, num_trainable: int) -> int:
    """The temporaries of compression on an accelerator. Those on a CPU fit its cache."""
    sync = wanted_sync(config)
    compresses = sync.kind != "exact" if sync else may_exchange(config)
    if config.optimizer == "zo" or not (compresses or config.zeropp):
        return 0
    all_at_once = CODEC_BYTES_PER_VALUE * num_trainable
    if sync and sync.codec == "mask":  # It selects from the whole tensor.
        return all_at_once
    return min(all_at_once, CODEC_BYTES)


def num_sync_copies(config: TrainConfig, num_state_tensors: float) -> int:
    """In fp32. `--memory` is a promise, so under it messages in flight and snapshots count too."""
    sync = wanted_sync(config)
    if config.optimizer == "zo" or not (sync or may_exchange(config)):
        return 0
    policy_copies = sync.copies(config.first_islands) if sync else 1
    if not config.memory:
        return policy_copies

    copies = policy_copies
    if sync and sync.kind != "exact":
        # The last messages are also kept, for an island that may lack them.
        messages = (1 + max(config.first_islands, 2)) * (2 + sync.delay // sync.every)
        copies += 1 + (messages if sync.codec == "fp32" else math.ceil(messages / 2))
    if config.snapshot_every and (sync is None or sync.steps_alone):
        # Two snapshots, and a third while it is made: the weights, parity, optimizer state and the policy's state.
        copies += math.ceil(3 * (3 + num_state_tensors + policy_copies))
    return copies
