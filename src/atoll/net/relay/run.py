"""`atoll relay`, from options until a signal."""

import asyncio
import json
import socket
import sys
import threading
from concurrent.futures import wait

from atoll.config.relay import RelayConfig
from atoll.core.errors import UserError
from atoll.core.output import best_effort
from atoll.core.signals import on_signals
from atoll.net import address as addresses
from atoll.net.relay.limits import RelayLimits
from atoll.net.relay.server import RelayServer
from atoll.net.waiting import start

_BYTES_PER_MBIT = 1e6 / 8
_SPARE_DESCRIPTORS = 64
_BACKLOG = 1024
_POLL_S = 0.1


def run(config: RelayConfig) -> None:
    if not config.listen:
        raise UserError("A relay needs an address that all machines can reach. Give one, as in --listen 0.0.0.0:7800.")
    host, port = addresses.split(config.listen, "--listen")
    _allow_descriptors(config.max_connections)
    limits = RelayLimits(
        max_connections=config.max_connections,
        max_host_connections=config.max_host_connections,
        connections_per_s=config.connection_rate,
        bytes_per_s=config.max_mbit * _BYTES_PER_MBIT,
        host_bytes_per_s=config.max_host_mbit * _BYTES_PER_MBIT,
    )
    stopping = threading.Event()
    with addresses.listen_on(host, port, "--listen") as listener, on_signals(lambda _: stopping.set()):
        listener.listen(_BACKLOG)
        address = addresses.join(*listener.getsockname()[:2])
        if config.json:
            print(json.dumps({"address": address}), file=best_effort(sys.stdout), flush=True)
        _say(f"Relaying on {address}. Give each machine --relay {addresses.for_other_machines(address)}")
        # On a thread of its own, since the caller's may have an event loop already, as in a notebook.
        serving = start(lambda: asyncio.run(_serve(RelayServer(limits, _say), listener, stopping)))
        while not wait([serving], _POLL_S).done:
            pass  # Windows runs signal handlers only between waits.
        serving.result()


async def _serve(server: RelayServer, listener: socket.socket, stopping: threading.Event) -> None:
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(server.serve(listener))
        while not stopping.is_set():
            await asyncio.sleep(_POLL_S)
        serving.cancel()


def _allow_descriptors(max_connections: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    needed = max_connections + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise UserError(
            f"--max-connections {max_connections} needs {needed} open files, which this system does not allow. "
            "Lower it, or raise the limit that `ulimit -Hn` shows."
        ) from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
