"""The connections that carry an epoch's tensors to one other machine: one, or one on each path."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from atoll.net.mesh import Mesh
from atoll.net.messages import Member, Pipe
from atoll.net.peer import Path
from atoll.net.relay import Relay
from atoll.net.striped import StripedRelay
from atoll.net.transport.channel import Channel
from atoll.net.waiting import first, start

_REDIAL_S = 1.0


def open_pipe(mesh: Mesh, via: str, pipe: Pipe) -> Channel | StripedRelay:
    """Returns as soon as one path has answered. The others join when they do. Raises `OSError`."""
    paths = mesh.paths(via) if via == pipe.target else []
    if len(paths) < 2:
        return mesh.connect(via, pipe)
    pipe = replace(pipe, paths=[path.address for path in paths])
    relay, calls = StripedRelay(pipe.paths), []
    for index, path in enumerate(paths):
        calls.append(call := start(dial := partial(_dial, mesh, relay, replace(pipe, index=index), path)))
        start(partial(_keep_up, relay, call, dial))
    try:
        first(calls)
    except BaseException:
        relay.close()
        raise
    return relay


def serve_pipe(connection: Channel, pipe: Pipe, own: Member, mesh: Mesh) -> None:
    """Keep a pipe for `make_link`, or stand between two members that cannot reach each other."""
    if pipe.paths:
        return _serve_path(connection, pipe, mesh) if pipe.target == own.id else connection.close()
    if pipe.target == own.id:
        return mesh.mailbox.put((pipe.epoch, pipe.source), connection)
    try:
        onward = mesh.connect(pipe.target, Pipe(own.id, pipe.epoch, pipe.source, pipe.target))
    except OSError:
        connection.close()
    else:
        Relay(connection.stream, onward.stream)


def _serve_path(connection: Channel, pipe: Pipe, mesh: Mesh) -> None:
    with mesh.mailbox.shared((pipe.epoch, pipe.source), StripedRelay(pipe.paths)) as relay:
        if list(relay.meters) == pipe.paths:
            relay.attach(pipe.index, connection.stream)
        else:
            connection.close()


def _dial(mesh: Mesh, relay: StripedRelay, pipe: Pipe, path: Path) -> threading.Event:
    return relay.attach(pipe.index, mesh.connect(pipe.target, pipe, path).stream)


def _keep_up(relay: StripedRelay, call: "Future[threading.Event]", dial: Callable[[], threading.Event]) -> None:
    with suppress(OSError):
        call.result().wait()
    while not relay.closed.wait(_REDIAL_S):
        with suppress(OSError):
            dial().wait()
