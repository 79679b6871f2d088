"""torchft's Streaming DiLoCo: two fragments, each sent every 50 steps and merged 24 steps late.

The outer optimiser is DiLoCo's published one. The exchange is in fp32, since torchft's quantisation needs a GPU.
"""

import argparse

import torch
import torch.distributed as dist
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

from peers.loop import ISLANDS, TIMEOUT, Exchange, train

PERIOD = 50
DELAY = 24
LIGHTHOUSE_PORT = 29510


class StreamingDiLoCo(Exchange):
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> None:
        self.model = model
        address = args.addresses[args.rank]
        lighthouse = f"{args.addresses[0]}:{LIGHTHOUSE_PORT}"
        if args.rank == 0:
            # Heartbeats queue behind the fragments on a full link, and nobody dies in this benchmark.
            patience_ms = round(TIMEOUT.total_seconds() * 1000)
            self.lighthouse = LighthouseServer(bind=lighthouse, min_replicas=ISLANDS, heartbeat_timeout_ms=patience_ms)
        self.store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        dist.barrier()
        self.manager = Manager(
            pg=ProcessGroupGloo(timeout=TIMEOUT),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=ISLANDS,
            use_async_quorum=False,
            init_sync=False,
            timeout=TIMEOUT,
            rank=0,
            world_size=1,
            hostname=address,
            store_addr=address,
            store_port=self.store.port,
            lighthouse_addr=f"http://{lighthouse}",
            replica_id=f"island{args.rank}",
        )
        # The first quorum connects the group, which is start-up rather than training.
        self.manager.start_quorum()

        # Blocks are strided, as in the paper, and the two fragments are of one size.
        body = model.model
        fragments = [
            torch.nn.ModuleList([body.embed_tokens, *body.layers[0::2]]),
            torch.nn.ModuleList([*body.layers[1::2], body.norm, model.lm_head]),
        ]
        outer = [torch.optim.SGD(part.parameters(), lr=0.7, momentum=0.9, nesterov=True) for part in fragments]
        self.diloco = DiLoCo(self.manager, fragments, optimizer, outer, sync_every=PERIOD, fragment_sync_delay=DELAY)
        self.diloco.__enter__()
        self.merges_due = args.steps // (PERIOD // len(fragments))
        self.keeps_weights = args.eval_rows is not None

    def finish(self) -> None:
        # torchft answers a failed exchange by dropping the round, which would pass for speed.
        if self.manager.current_step() != self.merges_due:
            raise RuntimeError(f"torchft committed {self.manager.current_step()} of {self.merges_due} merges.")
        if self.keeps_weights:
            # One fragment has trained alone since its last merge. Averaging keeps both islands' work on it.
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.data)
                parameter.data /= ISLANDS
        dist.barrier()
        self.manager.shutdown(wait=False)


if __name__ == "__main__":
    train(StreamingDiLoCo)
