"""One side of a pair test: time the link in each direction, and verify the bytes that cross it."""

import hashlib
import os
import threading
import time

from atoll.core.errors import ProtocolError
from atoll.net.files.stream import StreamReceiver, StreamSender
from atoll.net.transport.channel import Channel
from atoll.probe.protocol import PAIR_TEST, Inflow

_PAYLOAD_S = 0.2
_MIN_BYTES = 2**14
_MAX_BYTES = 2**23
# On a slow link, a short transfer is a few packets, and a lost one halves its rate. So the payload takes longer there.
_SLOW_LINK_BYTES = 2**18
_SLOW_LINK_S = 2.0


def run_pair_test(connection: Channel, sends_first: bool, deadline: float) -> Inflow:
    """Test one direction at a time, since a full queue delays the other's acknowledgments. It closes `connection`."""
    connection.protocol = PAIR_TEST
    timer = threading.Timer(deadline - time.monotonic(), connection.close)
    timer.daemon = True
    timer.start()
    try:
        if sends_first:
            _send(connection)
        inflow = _receive(connection)
        if not sends_first:
            _send(connection)
        return inflow
    finally:
        timer.cancel()
        connection.close()


def _send(connection: Channel) -> None:
    sender = StreamSender(connection)
    slow_link_bytes = min(sender.bytes_per_s * _SLOW_LINK_S, _SLOW_LINK_BYTES)
    num_bytes = max(sender.bytes_per_s * _PAYLOAD_S, slow_link_bytes, _MIN_BYTES)
    data = os.urandom(int(min(num_bytes, _MAX_BYTES)))
    sender.send(hashlib.sha256(data).digest(), memoryview(data))


def _receive(connection: Channel) -> Inflow:
    receiver = StreamReceiver(connection, lambda: None)
    bytes_per_s, latency_s = receiver.begin()
    start = time.perf_counter()
    item = receiver.wait()
    data = receiver.fill(item, _MAX_BYTES, bytearray)
    seconds = time.perf_counter() - start
    if len(data) < _MIN_BYTES or hashlib.sha256(data).digest() != item.header:
        raise ProtocolError("the bytes that it received were not those sent")
    return Inflow(max(bytes_per_s, len(data) / seconds), round_trip_s=2 * latency_s)
