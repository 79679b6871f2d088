"""Checks that a new gloo group's connections lead to its own members.

gloo does not authenticate. While a group forms, any user of the machine can call a rank's loopback port and claim to
be one of its peers. So the members' first messages are proofs of a shared secret, and no tensor is sent before them.
"""

import hmac
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch

from atoll.net.transport.handshake import sign

PROOF_S = 10.0
"""How long a member on this machine may take to send its proof."""
_REMOTE_PROOF_S = 60.0
_TAG = 0


class MemberProof:
    """Making one starts the exchange with every peer. `label` must be new for each group."""

    def __init__(self, group: Any, secret: str, label: str) -> None:
        self._rank = group.rank()
        self._secret = secret
        self._label = label
        peers = [rank for rank in range(group.size()) if rank != self._rank]
        own = {peer: torch.tensor(list(self._proof(self._rank, peer)), dtype=torch.uint8) for peer in peers}
        self._received = {peer: torch.zeros_like(own[peer]) for peer in peers}
        self._works = {
            peer: [group.recv([self._received[peer]], peer, _TAG), group.send([own[peer]], peer, _TAG)]
            for peer in peers
        }

    def check(self, remote_ranks: Collection[int] = ()) -> None:
        """Raises `RuntimeError`, as gloo does, unless each rank's proof is right and comes in its time."""
        for peer, works in self._works.items():
            timeout_s = _REMOTE_PROOF_S if peer in remote_ranks else PROOF_S
            for work in works:
                work.wait(timedelta(seconds=timeout_s))
            if not hmac.compare_digest(self._received[peer].numpy().tobytes(), self._proof(peer, self._rank)):
                raise RuntimeError(f"another process on this machine has posed as rank {peer}")

    def _proof(self, sender: int, receiver: int) -> bytes:
        return sign(self._secret, f"member {self._label} {sender} {receiver}".encode())
