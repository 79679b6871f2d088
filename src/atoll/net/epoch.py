"""What the host and its guests both do to start an epoch: collect their connections and make a link of them."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import torch

from atoll.core.errors import PeerLost
from atoll.net.group import GroupLink
from atoll.net.link import Link
from atoll.net.messages import Connect, Left, Message, Publish
from atoll.net.rendezvous import Rendezvous, gloo_group, nccl_group
from atoll.net.wire import Connection

CONNECT_S = 60.0
"""How long members have to connect to each other, once all have loaded what the epoch starts from."""
POLL_S = 0.1

Check = Callable[[], None]
"""Called several times a second during a wait, which it can end by raising."""


@dataclass(frozen=True)
class Epoch:
    """A fixed set of islands, with `names` in rank order. Numbers rise, and skip where forming had to start again."""

    number: int
    names: list[str]
    link: Link


def gpu_id(device: torch.device) -> str | None:
    """Device numbers differ from one process to the next, with `CUDA_VISIBLE_DEVICES`."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def relayed_peers(plan: Connect) -> list[int]:
    own = plan.members[plan.rank]
    return [rank for rank, peer in enumerate(plan.members) if rank != plan.rank and not (own.local and peer.local)]


class Mailbox:
    """Pipes and rendezvous values, which may arrive before this member has heard of their epoch."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: dict[tuple[int, object], Connection | bytes] = {}

    def put(self, epoch: int, key: object, item: Connection | bytes) -> None:
        with self._changed:
            self._items[epoch, key] = item
            self._changed.notify_all()

    def take(self, epoch: int, key: object, check: Check) -> Any:
        """Raises `TimeoutError` if it does not come in time."""
        deadline = time.monotonic() + CONNECT_S
        while time.monotonic() < deadline:
            with self._changed:
                if self._changed.wait_for(lambda: (epoch, key) in self._items, POLL_S):
                    return self._items.pop((epoch, key))
            check()
        raise TimeoutError(f"no connection within {CONNECT_S:g} s")

    def discard(self, before_epoch: float) -> None:
        with self._changed:
            for key in [key for key in self._items if key[0] < before_epoch]:
                if isinstance(item := self._items.pop(key), Connection):
                    item.close()


def make_link(
    plan: Connect,
    device: torch.device,
    pipes: Mapping[int, socket.socket],
    mailbox: Mailbox,
    broadcast: Callable[[Message], None],
    check: Check,
) -> GroupLink:
    """Join the group. `pipes` holds an authenticated connection to each of `relayed_peers(plan)`."""
    names = [member.name for member in plan.members]
    gpus = {member.gpu for member in plan.members if member.local and member.gpu}
    use_nccl = len(gpus) == len(names) and torch.distributed.is_nccl_available()
    abandoned = threading.Event()
    made: Future[Any] = Future()

    def still_wanted() -> None:
        if abandoned.is_set():
            raise PeerLost("The group is no longer wanted.")

    def make() -> None:
        try:
            if use_nccl:
                made.set_result(nccl_group(store, plan.rank, len(names), device))
            else:
                made.set_result(gloo_group(store, plan.rank, len(names)))
        except Exception as error:
            made.set_exception(error)

    def announce(num_collectives: int, reason: str) -> None:
        broadcast(Left(plan.epoch, plan.rank, num_collectives, reason))

    store = Rendezvous(
        len(names),
        pipes,
        publish=lambda key, value: broadcast(Publish(plan.epoch, key, value)),
        look_up=lambda key: mailbox.take(plan.epoch, key, still_wanted),
    )
    # On a thread, because torch cannot be interrupted while it waits for a peer that has just died.
    threading.Thread(target=make, name="atoll-connect", daemon=False).start()
    try:
        while not wait([made], POLL_S).done:
            check()
        return GroupLink(made.result(), store, names, announce, device if use_nccl else None)
    except BaseException:
        abandoned.set()
        for relay in list(store.relays.values()):
            relay.close()
        raise
