"""DDP under an elastic torchrun. Every worker starts again after a fault, from a checkpoint in a shared folder."""

import itertools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from peers.elastic import Trainer

CHECKPOINT_EVERY = 10


def main() -> None:
    trainer = Trainer()
    path = trainer.args.out.parent / "checkpoint.pt"
    first = 1
    if path.exists():
        trainer.load(saved := torch.load(path, weights_only=True))
        first = saved["step"] + 1
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    rank = dist.get_rank()
    size = dist.get_world_size()
    module = DistributedDataParallel(trainer.model)
    # Workers take seconds to start, but an exchange does not.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2.5))
    for step in itertools.count(first):
        trainer.commit(step, trainer.backward(module, step, rank, size), size)
        if rank == 0 and step % CHECKPOINT_EVERY == 0:
            torch.save(trainer.state() | {"step": step}, draft := path.with_suffix(f".{os.getpid()}"))
            draft.replace(path)


if __name__ == "__main__":
    main()
