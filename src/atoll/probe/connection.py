"""The connection between a probe's coordinator and an island, with heartbeats and a record of how it was lost."""

import math
import queue
import threading
import time
from dataclasses import dataclass
from typing import Literal

from atoll.core.errors import PeerLost, ProtocolError, describe
from atoll.diagnose.probe_results import MAX_TEXT
from atoll.net.transport.channel import Channel, PeerLeft
from atoll.net.waiting import POLL_S, start
from atoll.probe import protocol

_HEARTBEAT_S = 0.1
_MAX_UNREAD = 4


@dataclass(frozen=True)
class ConnectionLoss:
    kind: Literal["crash", "hang", "bad_machine"]
    description: str
    """A clause that follows the island's name."""


class ProbeConnection:
    def __init__(self, channel: Channel, timeout_s: float) -> None:
        self.channel = channel
        self.loss: ConnectionLoss | None = None
        self._inbox: queue.Queue[protocol.ProbeMessage] = queue.Queue(_MAX_UNREAD)
        self._closed = threading.Event()
        channel.start_heartbeats(_HEARTBEAT_S, timeout_s)
        start(self._listen)

    def receive(self, timeout_s: float = math.inf) -> protocol.ProbeMessage:
        """Raises `PeerLost` once the other end is lost. One that sends only heartbeats for `timeout_s` is lost too."""
        deadline = time.monotonic() + timeout_s
        while not (self.loss and self._inbox.empty()):
            try:
                return self._inbox.get(timeout=POLL_S)
            except queue.Empty:
                if time.monotonic() > deadline:
                    self.drop(ConnectionLoss("hang", f"is alive, but did not finish a test in {timeout_s:g} s"))
        raise PeerLost(self.loss.description)

    def drop(self, loss: ConnectionLoss) -> None:
        """Close the connection. If it was lost before, the first cause stands."""
        self.loss = self.loss or loss
        self.channel.close()

    def leave(self, reason: str) -> None:
        self.loss = self.loss or ConnectionLoss("crash", "was left")
        self.channel.say_goodbye(reason[:MAX_TEXT])

    def wait_closed(self, timeout_s: float) -> None:
        self._closed.wait(timeout_s)

    def _listen(self) -> None:
        try:
            while True:
                self._inbox.put_nowait(self.channel.receive())
        except PeerLeft as goodbye:
            self.drop(ConnectionLoss("crash", str(goodbye)[:MAX_TEXT]))
        except TimeoutError:
            description = f"was silent for {self.channel.timeout_s:g} s: it froze, or its link went down"
            self.drop(ConnectionLoss("hang", description))
        except OSError as error:
            self.drop(ConnectionLoss("crash", f"went away: {describe(error)}"))
        except (ProtocolError, queue.Full) as error:
            self.drop(ConnectionLoss("bad_machine", f"broke the protocol: {describe(error) or 'too many messages'}"))
        finally:
            self._closed.set()
