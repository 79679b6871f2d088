"""Point-to-point messages within a gloo group. The receiver need not ask for one, and the sender does not wait."""

import struct
import threading
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import ProtocolError
from atoll.net.collectives.link import DEADLINE_S, NO_BODY, OnMessage

_SIZES = struct.Struct("<QQ")
# gloo sends only to a receive that is waiting, so each further part costs a round trip. Most headers fit the first.
_FIRST_PART_BYTES = 1 << 14
_MAX_HEADER_BYTES = 256 << 20
_FOREVER = timedelta(days=3650)


class Messenger:
    """Two threads for each peer, so that one which is frozen holds up only its own messages."""

    def __init__(self, group: Any, peers: Sequence[int], tag: int, on_message: OnMessage, max_body_bytes: int) -> None:
        self.failure: str | None = None
        self._tag = tag
        self._on_message = on_message
        self._max_body_bytes = max_body_bytes
        self._outboxes: dict[int, SimpleQueue[list[Tensor] | None]] = {peer: SimpleQueue() for peer in peers}
        self._threads = [
            threading.Thread(target=self._run, args=(work, group, peer), name="atoll-mail", daemon=True)
            for peer in peers
            for work in (self._receive, self._send)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def post(self, targets: Collection[int], header: bytes, body: Tensor) -> None:
        head = torch.frombuffer(bytearray(_SIZES.pack(len(header), len(body)) + header), dtype=torch.uint8)
        parts = [part for part in (head[:_FIRST_PART_BYTES], head[_FIRST_PART_BYTES:], body) if len(part)]
        for target in targets:
            self._outboxes[target].put(parts)

    def close(self) -> list[threading.Thread]:
        """After the group's connections. The threads that it returns end soon, unless a receive was cut halfway."""
        for outbox in self._outboxes.values():
            outbox.put(None)
        return self._threads

    def _run(self, work: Callable[[Any, int], None], group: Any, peer: int) -> None:
        try:
            work(group, peer)
        except RuntimeError:
            self.failure = "A connection to another island broke."
        except ProtocolError as error:
            self.failure = str(error)

    def _send(self, group: Any, peer: int) -> None:
        while parts := self._outboxes[peer].get():
            for work in [group.send([part], peer, self._tag) for part in parts]:
                work.wait(timedelta(seconds=DEADLINE_S))

    def _receive(self, group: Any, peer: int) -> None:
        def start_receive(size: int) -> tuple[Tensor, Any]:
            if not size:
                return NO_BODY, None
            part = torch.empty(size, dtype=torch.uint8)
            return part, group.recv([part], peer, self._tag)

        # A message may be shorter than the tensor that takes it.
        first_part, arrival = start_receive(_FIRST_PART_BYTES)
        while True:
            arrival.wait(_FOREVER)
            head = first_part.numpy().tobytes()
            header_bytes, body_bytes = _SIZES.unpack_from(head)
            if header_bytes > _MAX_HEADER_BYTES or body_bytes > self._max_body_bytes:
                raise ProtocolError(f"An island announced {header_bytes + body_bytes} bytes, more than this run sends.")
            end = _SIZES.size + header_bytes
            rest, rest_arrival = start_receive(max(end - _FIRST_PART_BYTES, 0))
            body, body_arrival = start_receive(body_bytes)
            first_part, arrival = start_receive(_FIRST_PART_BYTES)
            for work in (rest_arrival, body_arrival):
                if work:
                    work.wait(timedelta(seconds=DEADLINE_S))
            header = (head + rest.numpy().tobytes())[_SIZES.size : end]
            self._on_message(peer, header, body)
