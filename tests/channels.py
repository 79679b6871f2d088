"""Both ends of an encrypted connection, in this process."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache

from atoll.net.messages import TRAINING
from atoll.net.transport.certificate import caller_context, new_identity
from atoll.net.transport.channel import Channel
from atoll.net.transport.tls import TlsStream

identity = cache(new_identity)


def connected_streams():
    """The caller's end and the listener's."""
    with socket.create_server(("127.0.0.1", 0)) as port:
        caller = TlsStream(socket.create_connection(port.getsockname()), caller_context())
        listener = TlsStream(port.accept()[0], identity().context)
    for stream in caller, listener:
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    deadline = time.monotonic() + 30
    with ThreadPoolExecutor(1) as pool:
        answered = pool.submit(listener.handshake, deadline)
        caller.handshake(deadline)
        answered.result()
    return caller, listener


def connected_channels(protocol=TRAINING):
    return [Channel(stream, protocol, "a secret for tests") for stream in connected_streams()]


@contextmanager
def stream_pair():
    one, other = connected_streams()
    with closing(one), closing(other):
        yield one, other


@contextmanager
def channel_pair(protocol=TRAINING):
    one, other = connected_channels(protocol)
    with closing(one), closing(other):
        yield one, other
