"""`atoll serve`: one port for clients and joiners, and an orderly end."""

import json
import os
import socket
import time
from contextlib import closing, suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from atoll.core.errors import UserError
from atoll.core.options import flag
from atoll.core.progress import Display
from atoll.core.signals import on_signals
from atoll.net import address as addresses
from atoll.net.gate import Gate
from atoll.net.waiting import start
from atoll.serving.cluster.terms import KNOCK
from atoll.serving.cluster.worker import Call, Worker
from atoll.serving.config import ServeConfig
from atoll.serving.http.app import Api
from atoll.serving.model.division import degrees_of
from atoll.serving.replica import Place, Say
from atoll.serving.router import Unavailable
from atoll.serving.service import Service

_ADDRESS, _BACKLOG = "127.0.0.1:8000", 2048
_POLL_S, _LAST_WORDS_S = 0.05, 2.0


def run(config: ServeConfig) -> None:
    token, say = os.environ.get("ATOLL_TOKEN") or None, Display().say
    if config.join:
        return _join(config, config.join, token, say)
    if config.remote_ranks and not config.joiners:
        raise UserError("--remote-ranks waits for joiners. Leave out --no-joiners.")
    host, port = addresses.split(config.listen or _ADDRESS, "--listen")
    with closing(addresses.listen_on(host, port, token, "--listen")) as listener:
        listener.listen(_BACKLOG)
        service = Service(config, say, config.remote_ranks or 0)
        api = Api(config, service, token)
        for name, equals, path in (adapter.partition("=") for adapter in config.adapters):
            if not (name and path and equals):
                raise UserError(f"--adapters {name}{equals}{path} must be written NAME=FOLDER.")
            api.load_adapter(name, path)
        server = _Server(
            config, service, api, listener, service.leader.gate_for_joiners(token) if config.joiners else None, say
        )
        with on_signals(server.hear_signal):
            service.run(server.run)


def _join(config: ServeConfig, address: str, token: str | None, say: Say) -> None:
    addresses.split(address, "--join")
    if (degrees := degrees_of(config)).dp > 1:
        raise UserError("A joiner is one replica or one rank. Leave dp out of --layout, and start a joiner for each.")
    for name in ("listen", "remote_ranks", "adapters", "name"):
        if getattr(config, name):
            raise UserError(f"{flag(name)} is the server's to set. Leave it out with --join.")
    say(f"Calling {address}.")
    Worker(config, Call(address, token, KNOCK), Place(0, degrees.size), say).work()
    say("The server has stopped.")


class _Server:
    def __init__(
        self, config: ServeConfig, service: Service, api: Api, listener: socket.socket, gate: Gate | None, say: Say
    ) -> None:
        self._config, self._service, self._listener, self._say, self._name = config, service, listener, say, api.name
        self._address = addresses.join(*listener.getsockname()[:2])
        options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none", "timeout_keep_alive": 75}
        self._uvicorn = uvicorn.Server(uvicorn.Config(api.app(), http=_protocol(gate), backlog=_BACKLOG, **options))
        self._deadline: float | None = None

    def hear_signal(self, number: int) -> None:
        if self._deadline or not self._uvicorn.started:
            os._exit(128 + number)  # Nothing needs saving, and the workers end with their pipes.
        self._deadline = time.monotonic() + self._config.drain_seconds
        os.write(2, b"\nFinishing the answers under way. Ctrl-C again exits at once.\n")

    def run(self) -> None:
        """Clients wait in the kernel's queue until the model is ready, unless joiners need the port first."""
        router = self._service.router
        if self._config.remote_ranks:
            self._say(f"Waiting for {self._config.remote_ranks} joiners: atoll serve --join {self._address}")
        else:
            self._service.wait_until_ready()
        serving = start(lambda: self._uvicorn.run([self._listener]))
        start(self._announce)
        while not (serving.done() or self._deadline or router.closed):
            time.sleep(_POLL_S)
        self._uvicorn.should_exit = True
        with suppress(TimeoutError):
            return serving.result(max((self._deadline or 0) - time.monotonic(), 0))
        router.close("The server is shutting down.")
        with suppress(TimeoutError):
            serving.result(_LAST_WORDS_S)

    def _announce(self) -> None:
        with suppress(Unavailable):
            self._service.wait_until_ready()
            while not self._uvicorn.started:
                time.sleep(_POLL_S / 10)
            facts = {"url": f"http://{self._address}/v1", "model": self._name, "context": self._service.router.context}
            if self._config.json:
                print(json.dumps(facts), flush=True)
            self._say("Serving {model} at {url}, with a context of {context:,} tokens.".format(**facts))


def _protocol(gate: Gate | None) -> Any:
    class Protocol(H11Protocol):
        is_new = True

        def data_received(self, data: bytes) -> None:
            was_new, self.is_new = self.is_new, False
            if gate and was_new and data == KNOCK:
                sock, peer = (self.transport.get_extra_info(name) for name in ("socket", "peername"))
                gate.take(sock.dup(), peer[0])
                self.transport.abort()
            else:
                super().data_received(data)

    return Protocol
