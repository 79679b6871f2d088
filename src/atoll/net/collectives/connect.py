"""Builds a generation's link: the connections between its members, and a torch process group over them."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from atoll.core.device import device_kind
from atoll.core.errors import PeerLost, describe
from atoll.net.collectives.group_link import GroupLink
from atoll.net.collectives.member_proof import PROOF_S, MemberProof
from atoll.net.collectives.multipath.relay import MultipathRelay
from atoll.net.collectives.nccl import AbortableGroup, nccl_group
from atoll.net.collectives.pipes import open_pipe
from atoll.net.collectives.rendezvous import Rendezvous, gloo_group
from atoll.net.membership.connections import PeerConnections
from atoll.net.messages import Member, PipeRequest, Proposal, Publish
from atoll.net.transport.tls import TlsStream
from atoll.net.waiting import POLL_S, Check, close_result, result, start


class NcclFailed(PeerLost):
    """The members have met, but NCCL cannot connect them."""


def make_link(
    proposal: Proposal,
    own: Member,
    connections: PeerConnections,
    device: torch.device,
    allows_nccl: bool,
    check: Check,
    pulse: Callable[[], None],
) -> GroupLink:
    """`device` holds this member's gradients. Raises `PeerLost` if the members cannot connect."""
    names = [member.name for member in proposal.members]
    rank = proposal.members.index(own)
    local_members = [member for member in proposal.members if member.machine == own.machine]
    local_ids = [member.id for member in local_members]
    num_local_gpus = len({member.gpu for member in local_members if member.gpu})
    wants_nccl = allows_nccl and device_kind(device) == "cuda"
    abandoned = threading.Event()

    def check_not_abandoned() -> None:
        if abandoned.is_set():
            raise PeerLost("The group is no longer wanted.")

    with ExitStack() as on_failure:
        on_failure.callback(abandoned.set)
        try:
            pipes = _open_pipes(proposal, own, connections, check, on_failure)
            store = Rendezvous(
                len(names),
                pipes,
                publish=lambda key, value: connections.broadcast(Publish(proposal.generation, key, value), local_ids),
                look_up=lambda key: connections.mailbox.take((proposal.generation, key), check_not_abandoned),
            )
            on_failure.callback(store.close)
            make_group = partial(_authenticated_group, store, rank, proposal, connections.token)
            # Not a daemon: the interpreter must outlast a thread that is inside torch.
            group = result(start(make_group, daemon=False), check)
            nccl = None
            if num_local_gpus == len(names) and result(start(partial(_all_agree, store, rank, wants_nccl)), check):
                nccl = _connect_nccl(store, rank, device, check)
        except (OSError, RuntimeError) as error:
            raise PeerLost(f"Island {own.name} could not connect to the others: {describe(error)}.") from error
        on_failure.pop_all()

    def quiet_s(rank: int) -> float:
        seconds = connections.quiet_s(proposal.members[rank].id)
        return seconds if math.isfinite(seconds) else 0.0

    return GroupLink(group, store, names, pulse, quiet_s, device, nccl)


def _all_agree(store: Rendezvous, rank: int, wants_nccl: bool) -> bool:
    store.set(f"wants-nccl/{rank}", bytes([wants_nccl]))
    return all(store.get(f"wants-nccl/{member}") == bytes([True]) for member in range(store.size))


def _connect_nccl(store: Rendezvous, rank: int, device: torch.device, check: Check) -> AbortableGroup:
    try:
        return AbortableGroup(nccl_group(store, rank, store.size, device, check))
    except RuntimeError as error:
        raise NcclFailed(f"NCCL could not connect the islands: {' '.join(describe(error).split())}.") from error


def _authenticated_group(store: Rendezvous, rank: int, proposal: Proposal, token: str) -> Any:
    """A gloo group in which no other process of this machine has taken a member's place."""
    group = gloo_group(store, rank, len(proposal.members))
    proof = MemberProof(group, token, proposal.generation)
    # This needs no answer from the other machine, and also finds an impostor that passes proofs on.
    for peer, relay in store.relays.items():
        deadline = time.monotonic() + PROOF_S
        while not relay.in_use.wait(POLL_S):
            if relay.ended.done():
                raise ConnectionError(f"the connection to island {proposal.members[peer].name} broke")
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"another process on this machine has posed as island {proposal.members[peer].name}"
                )
    proof.check(store.relays)
    return group


def _detour_between(proposal: Proposal, one: str, other: str) -> str | None:
    """The member that the proposal puts between these two."""
    return next((via for *ends, via in proposal.detours if {*ends} == {one, other}), None)


def _open_pipes(
    proposal: Proposal, own: Member, connections: PeerConnections, check: Check, on_failure: ExitStack
) -> dict[int, TlsStream | MultipathRelay]:
    """A connection to each member on another machine. The higher rank opens it."""
    remote_members = {rank: member for rank, member in enumerate(proposal.members) if member.machine != own.machine}
    dialing = {}
    for rank, member in remote_members.items():
        if rank < proposal.members.index(own):
            default_via = member.id if connections.knows(member.id) else proposal.hub
            via = _detour_between(proposal, own.id, member.id) or default_via
            request = PipeRequest(own.id, proposal.generation, own.id, member.id)
            dialing[rank] = start(partial(open_pipe, connections, via, request))
            on_failure.callback(dialing[rank].add_done_callback, close_result)
    pipes: dict[int, TlsStream | MultipathRelay] = {}
    for rank, member in remote_members.items():
        if rank in dialing:
            pipe = result(dialing[rank], check)
        else:
            pipe = connections.mailbox.take((proposal.generation, member.id), check)
        on_failure.callback(pipe.close)
        if isinstance(pipe, MultipathRelay):
            _report_paths(connections, member.name, list(pipe.meters))
            pipe.on_shift = partial(_report_shift, connections, member.name)
            pipes[rank] = pipe
        else:
            pipes[rank] = pipe.stream
    return pipes


def _report_paths(connections: PeerConnections, island: str, paths: list[str]) -> None:
    message = f"Traffic with island {island} is spread over {len(paths)} paths: {', '.join(paths)}."
    connections.on_event("paths", message, island=island, paths=paths)


def _report_shift(connections: PeerConnections, island: str, shares: dict[str, float]) -> None:
    split = ", ".join(f"{share:.0%} by {path}" for path, share in shares.items())
    with suppress(OSError):  # A full disk must not stop the relay. The training thread will meet it too.
        connections.on_event("paths", f"Traffic to island {island} now goes {split}.", island=island, shares=shares)
