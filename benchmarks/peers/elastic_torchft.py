"""torchft with short timeouts. Its DDP wrapper crashes on a failed gloo all-reduce, so this calls `allreduce`."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer

from peers.elastic import ISLANDS, Trainer

LIGHTHOUSE_PORT = 29510
TIMEOUT = timedelta(seconds=2.5)
"""As long as atoll's default."""


def main() -> None:
    trainer = Trainer()
    args = trainer.args
    address = args.addresses[args.rank]
    lighthouse = f"{args.addresses[0]}:{LIGHTHOUSE_PORT}"
    socket.gethostname = lambda: address  # Its checkpoint server advertises the host name, which all hosts share.
    servers = [dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)]
    if args.rank == 0:
        tuning = {"join_timeout_ms": 1000, "quorum_tick_ms": 20, "heartbeat_timeout_ms": 1000}
        servers.append(LighthouseServer(bind=lighthouse, min_replicas=ISLANDS - 1, **tuning))
    manager = Manager(
        pg=ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=trainer.load,
        state_dict=trainer.state,
        min_replica_size=ISLANDS - 1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        hostname=address,
        store_addr=address,
        store_port=servers[0].port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"island{args.rank}",
    )
    parameters = list(trainer.model.parameters())
    while True:
        manager.start_quorum()
        loss = trainer.backward(trainer.model, manager.current_step() + 1, args.rank, ISLANDS)
        flat = torch.cat([parameter.grad.flatten() for parameter in parameters])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                parameter.grad.copy_(part.view_as(parameter))
            trainer.commit(manager.current_step(), loss, manager.num_participants())


if __name__ == "__main__":
    main()
