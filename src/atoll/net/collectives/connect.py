"""From a plan to a link: the connections between an epoch's members, and torch's group over them."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from atoll.core.errors import PeerLost, describe
from atoll.net.collectives.group_link import GroupLink
from atoll.net.collectives.member_proof import PROOF_S, MemberProof
from atoll.net.collectives.multipath.relay import MultipathRelay
from atoll.net.collectives.pipes import open_pipe
from atoll.net.collectives.rendezvous import Rendezvous, gloo_group, nccl_group
from atoll.net.membership.connections import PeerConnections
from atoll.net.messages import Member, PipeRequest, Proposal, Publish
from atoll.net.transport.tls import TlsStream
from atoll.net.waiting import POLL_S, Check, close_result, result, start


def gpu_id(device: torch.device) -> str | None:
    """Device numbers differ from one process to the next, with `CUDA_VISIBLE_DEVICES`."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def make_link(
    plan: Proposal, own: Member, mesh: PeerConnections, device: torch.device, check: Check, pulse: Callable[[], None]
) -> GroupLink:
    """Raises `PeerLost` if the members cannot connect."""
    names = [member.name for member in plan.members]
    rank = plan.members.index(own)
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
            group = result(start(partial(_proven_group, store, rank, plan, mesh.token), daemon=False), check)
            make_nccl = partial(nccl_group, store, rank, len(names), device)
            nccl = (result(start(make_nccl, daemon=False), check), device) if use_nccl else None
        except (OSError, RuntimeError) as error:
            raise PeerLost(f"Island {own.name} could not connect to the others: {describe(error)}.") from error
        on_failure.pop_all()

    def quiet_s(rank: int) -> float:
        seconds = mesh.quiet_s(plan.members[rank].id)
        return seconds if math.isfinite(seconds) else 0.0

    return GroupLink(group, store, names, pulse, quiet_s, nccl)


def _proven_group(store: Rendezvous, rank: int, plan: Proposal, token: str) -> Any:
    """A gloo group in which no other process of this machine has taken a member's place."""
    group = gloo_group(store, rank, len(plan.members))
    proof = MemberProof(group, token, plan.epoch)
    # This needs no answer from the other machine, and also finds an impostor that passes proofs on.
    for peer, relay in store.relays.items():
        deadline = time.monotonic() + PROOF_S
        while not relay.in_use.wait(POLL_S):
            if relay.ended.done():
                raise ConnectionError(f"the connection to island {plan.members[peer].name} broke")
            if time.monotonic() > deadline:
                raise ConnectionError(f"another process on this machine has posed as island {plan.members[peer].name}")
    proof.check(store.relays)
    return group


def detour(plan: Proposal, one: str, other: str) -> str | None:
    """The member that the plan puts between these two."""
    return next((via for *ends, via in plan.detours if {*ends} == {one, other}), None)


def _open_pipes(
    plan: Proposal, own: Member, mesh: PeerConnections, check: Check, on_failure: ExitStack
) -> dict[int, TlsStream | MultipathRelay]:
    """A connection to each member on another machine. The higher rank opens it."""
    far = {rank: member for rank, member in enumerate(plan.members) if member.machine != own.machine}
    calls = {}
    for rank, member in far.items():
        if rank < plan.members.index(own):
            via = detour(plan, own.id, member.id) or (member.id if mesh.knows(member.id) else plan.hub)
            calls[rank] = start(partial(open_pipe, mesh, via, PipeRequest(own.id, plan.epoch, own.id, member.id)))
            on_failure.callback(calls[rank].add_done_callback, close_result)
    pipes = {}
    for rank, member in far.items():
        end = result(calls[rank], check) if rank in calls else mesh.mailbox.take((plan.epoch, member.id), check)
        on_failure.callback(end.close)
        if isinstance(end, MultipathRelay):
            _report_paths(mesh, member.name, list(end.meters))
            end.on_shift = partial(_report_shift, mesh, member.name)
        pipes[rank] = end if isinstance(end, MultipathRelay) else end.stream
    return pipes


def _report_paths(mesh: PeerConnections, island: str, paths: list[str]) -> None:
    message = f"Traffic with island {island} is spread over {len(paths)} paths: {', '.join(paths)}."
    mesh.report("paths", message, island=island, paths=paths)


def _report_shift(mesh: PeerConnections, island: str, shares: dict[str, float]) -> None:
    split = ", ".join(f"{share:.0%} by {path}" for path, share in shares.items())
    with suppress(OSError):  # A full disk must not stop the relay. The training thread will meet it too.
        mesh.report("paths", f"Traffic to island {island} now goes {split}.", island=island, shares=shares)
