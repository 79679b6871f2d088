"""From a plan to a link: the connections between an epoch's members, and torch's group over them."""

import math
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import torch

from atoll.core.errors import PeerLost
from atoll.net.group import GroupLink
from atoll.net.mesh import Mesh
from atoll.net.messages import Member, Pipe, Plan, Publish
from atoll.net.relay import Relay
from atoll.net.rendezvous import Rendezvous, gloo_group, nccl_group
from atoll.net.waiting import Check, result, start
from atoll.net.wire import Connection, describe


def gpu_id(device: torch.device) -> str | None:
    """Device numbers differ from one process to the next, with `CUDA_VISIBLE_DEVICES`."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def make_link(
    plan: Plan, own: Member, mesh: Mesh, device: torch.device, check: Check, pulse: Callable[[], None]
) -> GroupLink:
    """Raises `PeerLost` if the members cannot connect."""
    names, rank = [member.name for member in plan.members], plan.members.index(own)
    near = [member for member in plan.members if member.machine == own.machine]
    use_nccl = (
        len({member.gpu for member in near if member.gpu}) == len(names) and torch.distributed.is_nccl_available()
    )
    abandoned = threading.Event()

    def still_wanted() -> None:
        if abandoned.is_set():
            raise PeerLost("The group is no longer wanted.")

    with ExitStack() as on_failure:
        on_failure.callback(abandoned.set)
        try:
            pipes = _open_pipes(plan, own, mesh, check, on_failure)
            store = Rendezvous(
                len(names),
                pipes,
                publish=lambda key, value: mesh.tell(Publish(plan.epoch, key, value), [member.id for member in near]),
                look_up=lambda key: mesh.mailbox.take((plan.epoch, key), still_wanted),
            )
            on_failure.callback(store.close)
            # Not a daemon: the interpreter must outlast a thread that is inside torch.
            group = result(start(partial(gloo_group, store, rank, len(names)), daemon=False), check)
            make_nccl = partial(nccl_group, store, rank, len(names), device)
            nccl = (result(start(make_nccl, daemon=False), check), device) if use_nccl else None
        except (OSError, RuntimeError) as error:
            raise PeerLost(f"Island {own.name} could not connect to the others: {describe(error)}.") from error
        on_failure.pop_all()

    def quiet_s(rank: int) -> float:
        seconds = mesh.quiet_s(plan.members[rank].id)
        return seconds if math.isfinite(seconds) else 0.0

    return GroupLink(group, store, names, pulse, quiet_s, nccl)


def detour(plan: Plan, one: str, other: str) -> str | None:
    """The member that the plan puts between these two."""
    return next((via for *ends, via in plan.detours if {*ends} == {one, other}), None)


def serve_pipe(connection: Connection, pipe: Pipe, own: Member, mesh: Mesh) -> None:
    """Keep a pipe for `make_link`, or stand between two members that cannot reach each other."""
    if pipe.target == own.id:
        return mesh.mailbox.put((pipe.epoch, pipe.source), connection)
    try:
        onward = mesh.connect(pipe.target, Pipe(own.id, pipe.epoch, pipe.source, pipe.target))
    except OSError:
        connection.close()
    else:
        Relay(connection.socket, onward.socket, forwarding=True)


def _open_pipes(plan: Plan, own: Member, mesh: Mesh, check: Check, on_failure: ExitStack) -> dict[int, socket.socket]:
    """A connection to each member on another machine. The higher rank opens it."""
    far = {rank: member for rank, member in enumerate(plan.members) if member.machine != own.machine}
    calls = {}
    for rank, member in far.items():
        if rank < plan.members.index(own):
            via = detour(plan, own.id, member.id) or (member.id if mesh.knows(member.id) else plan.hub)
            calls[rank] = start(partial(mesh.connect, via, Pipe(own.id, plan.epoch, own.id, member.id)))
            on_failure.callback(calls[rank].add_done_callback, _close_result)
    pipes = {}
    for rank, member in far.items():
        connection = result(calls[rank], check) if rank in calls else mesh.mailbox.take((plan.epoch, member.id), check)
        on_failure.callback(connection.close)
        pipes[rank] = connection.socket
    return pipes


def _close_result(call: "Future[Connection]") -> None:
    if not call.exception():
        call.result().close()
