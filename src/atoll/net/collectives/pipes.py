"""The connections that carry an epoch's tensors to one other machine: one, or one on each path."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from atoll.net.collectives.multipath.relay import MultipathRelay
from atoll.net.collectives.relay import Relay
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.peer import PeerPath
from atoll.net.messages import Member, PipeRequest
from atoll.net.transport.channel import Channel
from atoll.net.waiting import first, start

_REDIAL_S = 1.0


def open_pipe(mesh: PeerConnections, via: str, pipe: PipeRequest) -> Channel | MultipathRelay:
    """Returns as soon as one path has answered. The others join when they do. Raises `OSError`."""
    paths = mesh.paths(via) if via == pipe.target else []
    if len(paths) < 2:
        return mesh.connect(via, pipe)
    pipe = replace(pipe, paths=[path.address for path in paths])
    relay = MultipathRelay(pipe.paths)
    calls = []
    for index, path in enumerate(paths):
        calls.append(call := start(dial := partial(_dial, mesh, relay, replace(pipe, index=index), path)))
        start(partial(_keep_up, relay, call, dial))
    try:
        first(calls)
    except BaseException:
        relay.close()
        raise
    return relay


def serve_pipe(connection: Channel, pipe: PipeRequest, own: Member, mesh: PeerConnections) -> None:
    """Keep a pipe for `make_link`, or stand between two members that cannot reach each other."""
    if pipe.paths:
        return _serve_path(connection, pipe, mesh) if pipe.target == own.id else connection.close()
    if pipe.target == own.id:
        return mesh.mailbox.put((pipe.epoch, pipe.source), connection)
    try:
        onward = mesh.connect(pipe.target, PipeRequest(own.id, pipe.epoch, pipe.source, pipe.target))
    except OSError:
        connection.close()
    else:
        Relay(connection.stream, onward.stream)


def _serve_path(connection: Channel, pipe: PipeRequest, mesh: PeerConnections) -> None:
    with mesh.mailbox.shared((pipe.epoch, pipe.source), MultipathRelay(pipe.paths)) as relay:
        if list(relay.meters) == pipe.paths:
            relay.attach(pipe.index, connection.stream)
        else:
            connection.close()


def _dial(mesh: PeerConnections, relay: MultipathRelay, pipe: PipeRequest, path: PeerPath) -> threading.Event:
    return relay.attach(pipe.index, mesh.connect(pipe.target, pipe, path).stream)


def _keep_up(relay: MultipathRelay, call: "Future[threading.Event]", dial: Callable[[], threading.Event]) -> None:
    with suppress(OSError):
        call.result().wait()
    while not relay.closed.wait(_REDIAL_S):
        with suppress(OSError):
            dial().wait()
