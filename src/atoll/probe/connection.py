"""A probe's view of the channel between its first island and another: the notes that arrive, and how it was lost."""

import queue
import threading
import time
from dataclasses import dataclass
from typing import Literal

from atoll.core.errors import PeerLost, ProtocolError, describe
from atoll.diagnose.probe_results import MAX_TEXT
from atoll.net.transport.channel import Channel, PeerLeft
from atoll.net.waiting import POLL_S, start
from atoll.probe import protocol as p

_HEARTBEAT_S = 0.1
_MAX_UNREAD = 4


@dataclass(frozen=True)
class ConnectionLoss:
    kind: Literal["crash", "hang", "bad_machine"]
    how: str
    """A clause that follows the island's name."""


class ProbeConnection:
    def __init__(self, channel: Channel, timeout_s: float) -> None:
        self.channel = channel
        self.loss: ConnectionLoss | None = None
        self._notes: queue.Queue[p.ProbeMessage] = queue.Queue(_MAX_UNREAD)
        self._ended = threading.Event()
        channel.start_heartbeats(_HEARTBEAT_S, timeout_s)
        start(self._listen)

    def take(self, within_s: float = float("inf")) -> p.ProbeMessage:
        """Raises `PeerLost` once the other end is lost, as it is if it only beats for `within_s`."""
        deadline = time.monotonic() + within_s
        while not (self.loss and self._notes.empty()):
            try:
                return self._notes.get(timeout=POLL_S)
            except queue.Empty:
                if time.monotonic() > deadline:
                    self.drop(ConnectionLoss("hang", f"is alive, but did not finish a test in {within_s:g} s"))
        raise PeerLost(self.loss.how)

    def drop(self, loss: ConnectionLoss) -> None:
        """The first cause stands."""
        self.loss = self.loss or loss
        self.channel.close()

    def leave(self, how: str) -> None:
        self.loss = self.loss or ConnectionLoss("crash", "was left")
        self.channel.say_goodbye(how[:MAX_TEXT])

    def wait_ended(self, timeout_s: float) -> None:
        self._ended.wait(timeout_s)

    def _listen(self) -> None:
        try:
            while True:
                self._notes.put_nowait(self.channel.receive())
        except PeerLeft as goodbye:
            self.drop(ConnectionLoss("crash", str(goodbye)[:MAX_TEXT]))
        except TimeoutError:
            self.drop(
                ConnectionLoss("hang", f"was silent for {self.channel.timeout_s:g} s: it froze, or its link went down")
            )
        except OSError as error:
            self.drop(ConnectionLoss("crash", f"went away: {describe(error)}"))
        except (ProtocolError, queue.Full) as error:
            self.drop(ConnectionLoss("bad_machine", f"broke the protocol: {describe(error) or 'too many messages'}"))
        finally:
            self._ended.set()
