"""Makes a torch process group whose sockets listen on loopback only, with no `TCPStore`.

Each gloo rank publishes its address, and of each pair the rank with the greater address calls the other. For a peer
on another machine we hand gloo the greatest loopback address there is, so that gloo waits to be called on both
machines. We then call our own gloo in the peer's name, and relay that connection.
"""

import socket
import struct
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from atoll.core.errors import UserError
from atoll.net.collectives.link import DEADLINE_S
from atoll.net.collectives.multipath.relay import MultipathRelay
from atoll.net.collectives.relay import Relay
from atoll.net.transport.tls import TlsStream

LOOPBACK = "127.0.0.1"
_NEVER_CALLED = "127.255.255.254"
_CONNECT_S = 10
_WORD = struct.Struct("n")
_SOCKADDR_STORAGE_BYTES = 128


class GlooAddress:
    """What a gloo rank publishes: its host name and address, each after its length, then a number for each peer."""

    def __init__(self, value: bytes, size: int) -> None:
        self._value = value
        try:
            self._address_offset = _WORD.unpack_from(value)[0] + 2 * _WORD.size
            address_bytes, family, port, ip = struct.unpack_from("nH2s4s", value, self._address_offset - _WORD.size)
            self._peer_numbers = [
                number for (number,) in _WORD.iter_unpack(value[self._address_offset + address_bytes :])
            ]
            is_recognized = (
                (address_bytes, family) == (_SOCKADDR_STORAGE_BYTES + _WORD.size, socket.AF_INET)
                and ip == socket.inet_aton(LOOPBACK)
                and len(self._peer_numbers) in (0, size)
            )
        except (struct.error, OverflowError):
            is_recognized = False
        if not is_recognized:
            raise UserError(
                f"gloo in torch {torch.__version__} describes its address in a way that atoll does not know, so this "
                "island cannot train with other machines. Use Linux and torch 2.13, and unset GLOO_DEVICE_TRANSPORT."
            )
        self._port = int.from_bytes(port)

    def placeholder(self) -> bytes:
        """An address to give gloo for a remote peer, so that it waits to be called."""
        return (
            self._value[: self._address_offset + 4]
            + socket.inet_aton(_NEVER_CALLED)
            + self._value[self._address_offset + 8 :]
        )

    def call_as(self, rank: int) -> socket.socket:
        sock = socket.create_connection((LOOPBACK, self._port), _CONNECT_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(_WORD.pack(self._peer_numbers[rank] if self._peer_numbers else rank))
        return sock


class Rendezvous(dist.Store):
    """The store of one group, which it must outlive. Ranks that are in `pipes` are relayed; others are local."""

    def __init__(
        self,
        size: int,
        pipes: Mapping[int, TlsStream | MultipathRelay],
        publish: Callable[[str, bytes], None],
        look_up: Callable[[str], bytes],
    ) -> None:
        super().__init__()
        self.size = size
        self._pipes = pipes
        self._publish = publish
        self._look_up = look_up
        self._known: dict[str, bytes] = {}
        self.relays: dict[int, Relay | MultipathRelay] = {}

    def set(self, key: str, value: Any) -> None:
        value = bytes(value)
        self._known[key] = value
        if len(self._pipes) < self.size - 1:
            self._publish(key, value)
        if self._pipes:
            address = GlooAddress(value, self.size)
            prefix, slash, _ = key.rpartition("/")
            for rank, pipe in self._pipes.items():
                self._known[f"{prefix}{slash}{rank}"] = address.placeholder()
                near = address.call_as(rank)
                self.relays[rank] = pipe.start(near) if isinstance(pipe, MultipathRelay) else Relay(near, pipe)

    def get(self, key: str) -> bytes:
        if key not in self._known:
            self._known[key] = self._look_up(key)
        return self._known[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._known for key in keys)

    def close(self) -> None:
        for relay in list(self.relays.values()):
            relay.close()


def gloo_group(store: Rendezvous, rank: int, size: int) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=LOOPBACK, lazy_init=False)]
    options._timeout = timedelta(seconds=_CONNECT_S)
    group = gloo(store, rank, size, options)
    group.set_timeout(timedelta(seconds=DEADLINE_S))
    return group
