"""The connection between the first island and another. Both ends beat, so each can tell a dead one from a frozen."""

import queue
import threading
import time
from dataclasses import dataclass
from typing import Literal

from atoll.core.errors import PeerLost, ProtocolError
from atoll.diagnose.probe import protocol as p
from atoll.diagnose.probe.results import MAX_TEXT
from atoll.net.waiting import POLL_S, start
from atoll.net.wire import Connection, describe, hang_up

_BEAT_S = 0.1
_MAX_UNREAD = 4


@dataclass(frozen=True)
class Loss:
    kind: Literal["crash", "hang", "bad_machine"]
    how: str
    """A clause that follows the island's name."""


class Line:
    def __init__(self, connection: Connection, timeout_s: float) -> None:
        self.loss: Loss | None = None
        self.longest_silence_s = 0.0
        self._connection, self._timeout_s = connection, timeout_s
        self._notes: queue.Queue[p.Note] = queue.Queue(_MAX_UNREAD)
        self._ended = threading.Event()
        start(self._listen)
        start(self._beat)

    def tell(self, note: p.Note) -> None:
        self._connection.tell(p.wrap(note))

    def take(self, within_s: float = float("inf")) -> p.Note:
        """Raises `PeerLost` once the other end is lost, as it is if it only beats for `within_s`."""
        deadline = time.monotonic() + within_s
        while not (self.loss and self._notes.empty()):
            try:
                return self._notes.get(timeout=POLL_S)
            except queue.Empty:
                if time.monotonic() > deadline:
                    self.drop(Loss("hang", f"is alive, but did not finish a test in {within_s:g} s"))
        raise PeerLost(self.loss.how)

    def drop(self, loss: Loss) -> None:
        """The first cause stands."""
        self.loss = self.loss or loss
        hang_up(self._connection.socket)

    def leave(self, how: str) -> None:
        self.tell(p.Bye(how[:MAX_TEXT]))
        self.drop(Loss("crash", "was left"))

    def wait_ended(self, timeout_s: float) -> None:
        self._ended.wait(timeout_s)

    def _listen(self) -> None:
        try:
            self.drop(Loss("crash", self._hear()))
        except TimeoutError:
            self.drop(Loss("hang", f"was silent for {self._timeout_s:g} s: it froze, or its link went down"))
        except OSError as error:
            self.drop(Loss("crash", f"went away: {describe(error)}"))
        except (ProtocolError, queue.Full) as error:
            self.drop(Loss("bad_machine", f"broke the protocol: {describe(error) or 'too many messages'}"))
        finally:
            self._ended.set()
            self._connection.close()

    def _hear(self) -> str:
        while True:
            since = time.monotonic()
            note = p.unwrap(self._connection.receive(self._timeout_s))
            self.longest_silence_s = max(self.longest_silence_s, time.monotonic() - since)
            if isinstance(note, p.Bye):
                return note.reason
            if not isinstance(note, p.Beat):
                self._notes.put_nowait(note)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_S):
            self.tell(p.Beat())
