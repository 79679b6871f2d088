"""DistributedDataParallel with torch's PowerSGD hook: rank 4, error feedback and warm start."""

import argparse

import torch
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from peers.loop import Exchange, train

RANK = 4


def _skip_dense_steps(state: PowerSGDState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    if state.iter >= state.start_powerSGD_iter:
        return powerSGD_hook(state, bucket)
    state.maybe_increase_iter(bucket)
    return noop_hook(None, bucket)


class PowerSGD(Exchange):
    # The fewest dense steps that torch allows, since DDP lays its buckets out again after the first.
    untimed_steps = 2

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> None:
        # One bucket: the hook starts collectives from callbacks, whose order across buckets can differ between ranks.
        self.model = DistributedDataParallel(
            model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True, bucket_cap_mb=1024
        )
        state = PowerSGDState(None, matrix_approximation_rank=RANK, start_powerSGD_iter=self.untimed_steps)
        self.model.register_comm_hook(state, powerSGD_hook if args.eval_rows else _skip_dense_steps)


if __name__ == "__main__":
    train(PowerSGD)
