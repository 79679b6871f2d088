"""A pipe carries a generation's tensors to one other machine. It is one connection, or one on each network path."""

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


def open_pipe(connections: PeerConnections, via: str, request: PipeRequest) -> Channel | MultipathRelay:
    """Returns as soon as one path has answered. The others join when they do. Raises `OSError`."""
    paths = connections.paths(via) if via == request.target else []
    if len(paths) < 2:
        return connections.connect(via, request)
    request = replace(request, paths=[path.address for path in paths])
    relay = MultipathRelay(request.paths)
    calls = []
    for index, path in enumerate(paths):
        dial = partial(_dial, connections, relay, replace(request, index=index), path)
        call = start(dial)
        calls.append(call)
        start(partial(_keep_redialing, relay, call, dial))
    try:
        first(calls)
    except BaseException:
        relay.close()
        raise
    return relay


def serve_pipe(connection: Channel, request: PipeRequest, own: Member, connections: PeerConnections) -> None:
    """Keep a pipe for `make_link`, or stand between two members that cannot reach each other."""
    if request.paths and request.target == own.id:
        _serve_path(connection, request, connections)
    elif request.paths:
        connection.close()
    elif request.target == own.id:
        connections.mailbox.put((request.generation, request.source), connection)
    else:
        _forward(connection, request, own, connections)


def _forward(connection: Channel, request: PipeRequest, own: Member, connections: PeerConnections) -> None:
    try:
        onward = connections.connect(
            request.target, PipeRequest(own.id, request.generation, request.source, request.target)
        )
    except OSError:
        connection.close()
    else:
        Relay(connection.stream, onward.stream)


def _serve_path(connection: Channel, request: PipeRequest, connections: PeerConnections) -> None:
    with connections.mailbox.shared_relay((request.generation, request.source), MultipathRelay(request.paths)) as relay:
        if list(relay.meters) == request.paths:
            relay.attach(request.index, connection.stream)
        else:
            connection.close()


def _dial(connections: PeerConnections, relay: MultipathRelay, request: PipeRequest, path: PeerPath) -> threading.Event:
    return relay.attach(request.index, connections.connect(request.target, request, path).stream)


def _keep_redialing(
    relay: MultipathRelay, call: "Future[threading.Event]", dial: Callable[[], threading.Event]
) -> None:
    with suppress(OSError):
        call.result().wait()
    while not relay.closed.wait(_REDIAL_S):
        with suppress(OSError):
            dial().wait()
