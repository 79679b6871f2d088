"""Keeps other processes of the machine out of the process groups of an island that atoll has started."""

import itertools
import secrets
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from atoll.core.errors import ProcessLost
from atoll.net.collectives.member_proof import MemberProof
from atoll.parallel.mesh import NO_TIMEOUT, Rendezvous

_MAX_ATTEMPTS = 10


def with_member_proof(meet: Rendezvous, store: dist.Store, rank: int, size: int) -> Rendezvous:
    """Wrap `meet` so that a gloo group is formed again until every rank has found only members in it.

    Nobody but the island's owner may be able to read `store`.
    """
    secret = store.compare_set("member-secret", "", secrets.token_hex(16)).decode()
    attempts = itertools.count()

    def form_until_proven(form: Callable[[], Any]) -> Any:
        for _ in range(_MAX_ATTEMPTS):
            attempt = f"member-proof/{next(attempts)}"
            formed = form()
            store.set(f"{attempt}/{rank}", "passed" if _is_proven(formed, secret, attempt) else "failed")
            keys = [f"{attempt}/{other}" for other in range(size)]
            store.wait(keys, NO_TIMEOUT)
            if all(store.get(key) == b"passed" for key in keys):
                return formed
        raise ProcessLost(f"Another process of this machine has disturbed the ranks' connections {_MAX_ATTEMPTS} times")

    return lambda form: meet(lambda: form_until_proven(form))


def _is_proven(formed: Any, secret: str, label: str) -> bool:
    if isinstance(formed, tuple):
        formed, _ = formed  # This rank's subgroup, and all of them.
    if not isinstance(formed, dist.ProcessGroup) or dist.get_backend(formed) != "gloo":
        return True
    try:
        MemberProof(formed, secret, label).check()
    except RuntimeError:
        return False
    return True
