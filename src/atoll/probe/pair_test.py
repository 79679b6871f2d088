"""One side of a pair test: time the link in each direction, and verify the bytes that cross it."""

import hashlib
import os
import threading
import time

from atoll.core.errors import ProtocolError
from atoll.net.files.stream import StreamReceiver, StreamSender
from atoll.net.transport.channel import Channel
from atoll.probe.protocol import PAIR_TEST, Inflow

_VERIFIED_S = 0.2
_MIN_BYTES = 2**14
_MAX_BYTES = 2**23
# On a slow link, a short transfer is a few packets, and one that is lost halves its rate. So this one is longer there.
_STEADY_BYTES = 2**18
_STEADY_S = 2.0


def exchange(connection: Channel, sends_first: bool, deadline: float) -> Inflow:
    """One direction at a time, as a full queue one way delays the other's acknowledgements. It closes `connection`."""
    connection.protocol = PAIR_TEST
    alarm = threading.Timer(deadline - time.monotonic(), connection.close)
    alarm.daemon = True
    alarm.start()
    try:
        if sends_first:
            _send(connection)
        inflow = _receive(connection)
        if not sends_first:
            _send(connection)
        return inflow
    finally:
        alarm.cancel()
        connection.close()


def _send(connection: Channel) -> None:
    sender = StreamSender(connection)
    wanted = max(sender.bytes_per_s * _VERIFIED_S, min(sender.bytes_per_s * _STEADY_S, _STEADY_BYTES), _MIN_BYTES)
    data = os.urandom(int(min(wanted, _MAX_BYTES)))
    sender.send(hashlib.sha256(data).digest(), memoryview(data))


def _receive(connection: Channel) -> Inflow:
    receiver = StreamReceiver(connection, lambda: None)
    bytes_per_s, latency_s = receiver.begin()
    start = time.perf_counter()
    data = receiver.fill(item := receiver.wait(), _MAX_BYTES, bytearray)
    seconds = time.perf_counter() - start
    if len(data) < _MIN_BYTES or hashlib.sha256(data).digest() != item.header:
        raise ProtocolError("the bytes that it received were not those sent")
    return Inflow(max(bytes_per_s, len(data) / seconds), 2 * latency_s)
