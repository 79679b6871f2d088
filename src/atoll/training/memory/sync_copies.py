"""Counts the copies of the trained weights that synchronization between islands keeps in memory."""

import math

from atoll.config.train import TrainConfig
from atoll.training.sync_options import may_exchange, wanted_sync


def num_sync_copies(config: TrainConfig, num_state_tensors: int) -> int:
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
        copies += 3 * (3 + num_state_tensors + policy_copies)
    return copies
