"""Builds a generation's link: the connections between its members, and a torch process group over them."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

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


class _Group(NamedTuple):
    proposal: Proposal
    members: list[Member]
    key: str
    """Tells its connections from those of any other group."""

    @classmethod
    def of(cls, proposal: Proposal, ranks: Sequence[int] | None) -> "_Group":
        if ranks is None:
            return cls(proposal, proposal.members, proposal.generation)
        return cls(proposal, [proposal.members[rank] for rank in ranks], f"{proposal.generation}-{ranks[0]}")


def make_link(
    proposal: Proposal,
    own: Member,
    connections: PeerConnections,
    device: torch.device,
    allows_nccl: bool,
    check: Check,
    pulse: Callable[[], None],
    ranks: Sequence[int] | None = None,
) -> GroupLink:
    """`device` holds this member's gradients. Raises `PeerLost` if the members cannot connect.

    With `ranks`, it joins only those members. Others may still carry their traffic.
    """
    group = _Group.of(proposal, ranks)
    names = [member.name for member in group.members]
    rank = group.members.index(own)
    local_members = [member for member in group.members if member.machine == own.machine]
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
            pipes = _open_pipes(group, own, connections, check, on_failure)
            store = Rendezvous(
                len(names),
                pipes,
                publish=lambda key, value: connections.broadcast(Publish(group.key, key, value), local_ids),
                look_up=lambda key: connections.mailbox.take((group.key, key), check_not_abandoned),
            )
            on_failure.callback(store.close)
            make_group = partial(_authenticated_group, store, rank, group, connections.token)
            # Not a daemon: the interpreter must outlast a thread that is inside torch.
            gloo = result(start(make_group, daemon=False), check)
            nccl = None
            if num_local_gpus == len(names) and result(start(partial(_all_agree, store, rank, wants_nccl)), check):
                nccl = _connect_nccl(store, rank, device, check)
        except (OSError, RuntimeError) as error:
            raise PeerLost(f"Island {own.name} could not connect to the others: {describe(error)}.") from error
        on_failure.pop_all()

    def quiet_s(rank: int) -> float:
        seconds = connections.quiet_s(group.members[rank].id)
        return seconds if math.isfinite(seconds) else 0.0

    return GroupLink(gloo, store, names, pulse, quiet_s, device, nccl)


def _all_agree(store: Rendezvous, rank: int, wants_nccl: bool) -> bool:
    store.set(f"wants-nccl/{rank}", bytes([wants_nccl]))
    return all(store.get(f"wants-nccl/{member}") == bytes([True]) for member in range(store.size))


def _connect_nccl(store: Rendezvous, rank: int, device: torch.device, check: Check) -> AbortableGroup:
    try:
        return AbortableGroup(nccl_group(store, rank, store.size, device, check))
    except RuntimeError as error:
        raise NcclFailed(f"NCCL could not connect the islands: {' '.join(describe(error).split())}.") from error


def _authenticated_group(store: Rendezvous, rank: int, group: _Group, token: str) -> Any:
    """A gloo group in which no other process of this machine has taken a member's place."""
    gloo = gloo_group(store, rank, len(group.members))
    proof = MemberProof(gloo, token, group.key)
    # This needs no answer from the other machine, and also finds an impostor that passes proofs on.
    for peer, relay in store.relays.items():
        deadline = time.monotonic() + PROOF_S
        while not relay.in_use.wait(POLL_S):
            if relay.ended.done():
                raise ConnectionError(f"the connection to island {group.members[peer].name} broke")
            if time.monotonic() > deadline:
                raise ConnectionError(f"another process on this machine has posed as island {group.members[peer].name}")
    proof.check(store.relays)
    return gloo


def _detour_between(proposal: Proposal, one: str, other: str) -> str | None:
    """The member that the proposal puts between these two."""
    return next((via for *ends, via in proposal.detours if {*ends} == {one, other}), None)


def _open_pipes(
    group: _Group, own: Member, connections: PeerConnections, check: Check, on_failure: ExitStack
) -> dict[int, TlsStream | MultipathRelay]:
    """A connection to each member on another machine. The higher rank opens it."""
    remote_members = {rank: member for rank, member in enumerate(group.members) if member.machine != own.machine}
    dialing = {}
    for rank, member in remote_members.items():
        if rank < group.members.index(own):
            default_via = member.id if connections.knows(member.id) else group.proposal.hub
            via = _detour_between(group.proposal, own.id, member.id) or default_via
            request = PipeRequest(own.id, group.key, own.id, member.id)
            dialing[rank] = start(partial(open_pipe, connections, via, request))
            on_failure.callback(dialing[rank].add_done_callback, close_result)
    pipes: dict[int, TlsStream | MultipathRelay] = {}
    for rank, member in remote_members.items():
        if rank in dialing:
            pipe = result(dialing[rank], check)
        else:
            pipe = connections.mailbox.take((group.key, member.id), check)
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
