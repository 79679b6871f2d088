"""`atoll serve`: starts the HTTP server and the engine, and drains requests on a signal."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from atoll.config.options import flag
from atoll.config.serve import ServeConfig
from atoll.core.errors import UserError
from atoll.core.output import best_effort, say_from_handler
from atoll.core.progress import ProgressDisplay
from atoll.core.signals import is_forceful, on_signals
from atoll.net import address as addresses
from atoll.net.rendezvous import Presence, join_addresses
from atoll.net.transport.token import given_token
from atoll.net.waiting import start
from atoll.serving.api.access import AccessControl
from atoll.serving.api.app import Api
from atoll.serving.api.credentials import read_credentials
from atoll.serving.api.lora_registry import AdapterFolders
from atoll.serving.api.port import SharedPortServer, tls_context
from atoll.serving.replica import Say, first_position
from atoll.serving.router import NoReplica
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.service import Service
from atoll.serving.workers.join_config import SERVING
from atoll.serving.workers.worker import LeaderAddress, ServingWorker

_DEFAULT_ADDRESS = "127.0.0.1:8000"
_BACKLOG = 2048
_POLL_S = 0.05
_FINAL_ERRORS_S = 2.0

OnReady = Callable[[dict[str, Any], Callable[[], None]], None]
"""Gets the server's url, model, context and api_key, and a function that stops it. It runs on a thread of its own."""


def run(config: ServeConfig, on_ready: OnReady = lambda *_: None) -> None:
    say = ProgressDisplay().say
    if config.join:
        return _join(config, config.join, say)
    tls = tls_context(config.ssl_certfile, config.ssl_keyfile)
    folders = AdapterFolders(config.adapter_folders)
    host, port = addresses.split(config.listen or _DEFAULT_ADDRESS, "--listen")
    with closing(addresses.listen_on(host, port, "--listen")) as listener, ExitStack() as stack:
        listener.listen(_BACKLOG)
        address = addresses.join(*listener.getsockname()[:2])
        credentials = read_credentials(config, address)
        service = Service(config, say, config.remote_ranks or 0)
        access = AccessControl(credentials.api_keys, credentials.metrics_key, host)
        api = Api(config, service, access, folders)
        if credentials.worker_token:
            take_worker = service.leader.accept_joiners(credentials.worker_token, SERVING).take
            presence = Presence.of_first(listener, config.relay, credentials.worker_token, SERVING.verb, say)
            stack.callback(presence.close)
            presence.deliver_to(take_worker)
        else:
            take_worker = _WorkerRefusal(say).take
        for notice in credentials.notices:
            say(notice)
        port_server = SharedPortServer(api.app(), listener, tls, take_worker)
        url = f"{'https' if tls else 'http'}://{address}/v1"
        api_key = credentials.api_keys[0] if credentials.api_keys else None

        def tell_caller(facts: dict[str, Any]) -> None:
            on_ready(facts | {"api_key": api_key}, server.drain)

        server: _Server = _Server(config, service, port_server, url, api.name, say)
        with on_signals(server.on_signal):
            service.run(lambda: server.run(tell_caller))


def _join(config: ServeConfig, join: str, say: Say) -> None:
    degrees = degrees_of(config)
    if degrees.dp > 1:
        raise UserError("A joiner is one replica or one rank. Leave dp out of --layout, and start a joiner for each.")
    for name in ("listen", "ssl_certfile", "ssl_keyfile", "remote_ranks", "adapters", "adapter_folders", "name"):
        if getattr(config, name):
            raise UserError(f"{flag(name)} is the server's to set. Leave it out with --join.")
    if config.pool or config.pool_codec != "auto":
        raise UserError(
            f"{'--pool' if config.pool else '--pool-codec'} is the server's to set. Leave it out with --join."
        )
    token = given_token()
    address = ",".join(join_addresses(join, config.relay, token, SERVING.verb))
    say(f"Calling {address}.")
    ServingWorker(config, LeaderAddress(address, token), first_position(config, degrees.size), say).work()
    say("The server has stopped.")


class _WorkerRefusal:
    """Turns workers away from a server that did not ask for any, and tells the operator once."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._has_told = False

    def take(self, sock: socket.socket, host: str) -> None:
        if not self._has_told:
            self._has_told = True
            self._say(f"Refused a worker from {host}. To accept workers, start this server with --joiners.")
        with sock, suppress(OSError):
            sock.send(b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")


class _Server:
    def __init__(
        self, config: ServeConfig, service: Service, port_server: SharedPortServer, url: str, name: str, say: Say
    ) -> None:
        self._config = config
        self._service = service
        self._uvicorn = port_server
        self._url = url
        self._name = name
        self._say = say
        self._deadline: float | None = None
        self._has_had_forceful = False

    def on_signal(self, number: int) -> None:
        if (self._has_had_forceful and is_forceful(number)) or not self._uvicorn.started:
            os._exit(128 + number)  # Nothing needs saving, and the workers end with their pipes.
        self._has_had_forceful |= is_forceful(number)
        if not self._deadline:
            self.drain()
            say_from_handler("Finishing the running requests. Ctrl-C again exits at once.")

    def drain(self) -> None:
        """Take no more requests, and end once the running ones have."""
        self._deadline = time.monotonic() + self._config.drain_seconds

    def run(self, on_ready: Callable[[dict[str, Any]], None]) -> None:
        """Clients wait in the kernel's queue until the model is ready, unless joiners need the port first."""
        router = self._service.router
        if self._config.remote_ranks:
            self._say(f"Waiting for {self._config.remote_ranks} joiners.")
        elif not self._config.pool:
            self._service.wait_until_ready()
        serving = start(self._uvicorn.run)
        start(lambda: self._announce(on_ready))
        while not (serving.done() or self._deadline or router.closed_reason):
            time.sleep(_POLL_S)
        self._uvicorn.should_exit = True
        with suppress(TimeoutError):
            return serving.result(max((self._deadline or 0) - time.monotonic(), 0))
        router.close("The server is shutting down.")
        with suppress(TimeoutError):
            serving.result(_FINAL_ERRORS_S)

    def _announce(self, on_ready: Callable[[dict[str, Any]], None]) -> None:
        with suppress(NoReplica):
            self._service.wait_until_ready()
            while not self._uvicorn.started:
                time.sleep(_POLL_S / 10)
            facts = {"url": self._url, "model": self._name, "context": self._service.router.context}
            if self._config.json:
                print(json.dumps(facts), file=best_effort(sys.stdout), flush=True)
            self._say("Serving {model} at {url}, with a context of {context:,} tokens.".format(**facts))
            on_ready(facts)
