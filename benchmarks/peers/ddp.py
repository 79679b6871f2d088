"""torch's DistributedDataParallel: dense fp32 gradients, every step."""

import argparse

import torch
from torch.nn.parallel import DistributedDataParallel

from peers.loop import Exchange, train


class DDP(Exchange):
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> None:
        # Both islands loaded the same weights, so nothing needs broadcasting.
        self.model = DistributedDataParallel(
            model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True
        )


if __name__ == "__main__":
    train(DDP)
