"""Something else on the machine calls gloo's loopback port first, and claims to be one of the ranks."""

import itertools
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from atoll.net.collectives import member_proof
from atoll.net.collectives.rendezvous import GlooAddress
from atoll.training.executors.sharded import guarded_groups


class Impostor:
    """It reads all that gloo sends it. A `talkative` one sends that back, so that gloo goes on to its data."""

    def __init__(self, sock, talkative=False):
        self.heard = bytearray()
        threading.Thread(target=self._listen, args=(sock, talkative), daemon=True).start()

    def _listen(self, sock, talkative):
        with suppress(OSError), sock:
            sock.settimeout(None)
            while data := sock.recv(1 << 16):
                self.heard += data
                if talkative:
                    sock.sendall(data)


def let_an_impostor_in(log, group_number):
    """A cue for a sharded island of two ranks: into that one of the gloo groups that it forms, counted from 0."""
    member_proof.PROOF_S = 2.0
    groups = itertools.count()
    gloo = dist.distributed_c10d.ProcessGroupGloo
    is_proven = guarded_groups._is_proven

    class Store(dist.Store):
        def __init__(self, inner, rank):
            super().__init__()
            self.inner = inner
            self.peer = 1 - rank

        def set(self, key, value):
            Impostor(GlooAddress(bytes(value), 2).call_as(self.peer), talkative=True)
            time.sleep(0.1)  # gloo gives no sign that it has taken the connection.
            self.inner.set(key, value)

        def get(self, key):
            return self.inner.get(key)

        def wait(self, keys, timeout=None):
            self.inner.wait(keys)

        def check(self, keys):
            return self.inner.check(keys)

    class Gloo(gloo):
        kept = []  # noqa: RUF012

        def __init__(self, store, rank, size, **options):
            if next(groups) == group_number:
                self.kept.append(store := Store(store, rank))
            super().__init__(store, rank, size, **options)
            self.kept.append(self)

    def noting(*arguments):
        result = is_proven(*arguments)
        with Path(log).open("a") as file:
            print(result, file=file)
        return result

    dist.distributed_c10d.ProcessGroupGloo = Gloo
    guarded_groups._is_proven = noting
