"""Bare clients of a relay, which send their own bytes through it."""

import queue
from contextlib import closing, contextmanager

from atoll.net.relay import client
from atoll.net.relay.protocol import Call
from atoll.net.relay.registration import RelayRegistration

TOKEN = "a secret for tests"


@contextmanager
def registered(relay, token=TOKEN, is_first=True):
    """Yields a queue of the sockets of its callers."""
    callers = queue.Queue()
    with closing(RelayRegistration(relay, token, "train", is_first, lambda *_, **__: None)) as registration:
        registration.deliver_to(lambda sock, _: callers.put(sock))
        registration.wait(30)
        yield callers


def call(relay, token=TOKEN, listener=None, verb="train"):
    return client.connect(relay, Call(listener), token, verb, 10)


def assert_forwards(relay):
    with registered(relay) as callers, call(relay) as near, callers.get(timeout=30) as far:
        near.sendall(b"there")
        far.sendall(b"back")
        assert (far.recv(10), near.recv(10)) == (b"there", b"back")
