"""Notes between the members of a gloo group, which nobody has to ask for and nobody waits to deliver."""

import struct
import threading
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import ProtocolError
from atoll.net.collectives.link import DEADLINE_S, NO_BODY, OnMail

_SIZES = struct.Struct("<QQ")
# gloo sends only to a receive that is waiting, so each further part costs a round trip. Most notes fit the first.
_ENVELOPE_BYTES = 1 << 14
_MAX_NOTE_BYTES = 256 << 20
_FOR_EVER = timedelta(days=3650)


class Messenger:
    """Two threads for each peer, so that one which is frozen holds up only its own mail."""

    def __init__(self, group: Any, peers: Sequence[int], tag: int, on_mail: OnMail, max_body_bytes: int) -> None:
        self.failure: str | None = None
        self._tag = tag
        self._on_mail = on_mail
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

    def post(self, targets: Collection[int], note: bytes, body: Tensor) -> None:
        text = torch.frombuffer(bytearray(_SIZES.pack(len(note), len(body)) + note), dtype=torch.uint8)
        parts = [part for part in (text[:_ENVELOPE_BYTES], text[_ENVELOPE_BYTES:], body) if len(part)]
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
        def expect(size: int) -> tuple[Tensor, Any]:
            part = torch.empty(size, dtype=torch.uint8) if size else NO_BODY
            return part, group.recv([part], peer, self._tag) if size else None

        # A message may be shorter than the tensor that takes it.
        envelope, arrival = expect(_ENVELOPE_BYTES)
        while True:
            arrival.wait(_FOR_EVER)
            text = envelope.numpy().tobytes()
            note_bytes, body_bytes = _SIZES.unpack_from(text)
            if note_bytes > _MAX_NOTE_BYTES or body_bytes > self._max_body_bytes:
                raise ProtocolError(f"An island announced {note_bytes + body_bytes} bytes, more than this run sends.")
            end = _SIZES.size + note_bytes
            rest = expect(max(end - _ENVELOPE_BYTES, 0))
            body = expect(body_bytes)
            envelope, arrival = expect(_ENVELOPE_BYTES)
            for _, work in (rest, body):
                if work:
                    work.wait(timedelta(seconds=DEADLINE_S))
            self._on_mail(peer, (text + rest[0].numpy().tobytes())[_SIZES.size : end], body[0])
