"""Who may call the API: clients' keys, and what a server without a key refuses."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware

from atoll.core.errors import UserError
from atoll.net import address as addresses
from atoll.serving.api.errors import ApiError

OPERATOR = 0
"""The client number of whoever started the server. Every caller of a server without a key counts as the operator."""


def cache_salt(client: int, requested: str) -> bytes:
    """Requests share a prefix cache only if they have the same key and the same `cache_salt` field."""
    return hashlib.sha256(f"{client}:{requested}".encode()).digest()


class AccessControl:
    """Gives each request a client number: the position of its key, from 1."""

    def __init__(self, keys: Sequence[str], metrics_key: str | None, listen_host: str) -> None:
        self._keys = [os.fsencode(key) for key in keys]
        self._metrics_key = os.fsencode(metrics_key) if metrics_key else None
        self._listen_host = listen_host

    @property
    def clients(self) -> range:
        return range(1, len(self._keys) + 1) if self._keys else range(OPERATOR, OPERATOR + 1)

    def allow_browsers(self, app: FastAPI) -> None:
        """A page on any origin may call a server that has keys, since a browser never adds a bearer key by itself."""
        if self._keys:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=["*"],
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after"],
            )

    async def refuse_web_pages(self, request: Request) -> None:
        """Without a key, only the headers tell a local program from a page that the user happens to have open."""
        if self._keys:
            return
        if not self._is_local_name(request.headers.get("host", "localhost")):
            raise ApiError(
                403,
                "A server without a key answers only to localhost. Set ATOLL_API_KEY to call it by another name.",
                "host_refused",
            )
        if "origin" in request.headers and request.method == "POST":
            raise ApiError(403, "Web pages may call only a server that has a key. Set ATOLL_API_KEY.", "origin_refused")

    async def authenticate(self, request: Request) -> None:
        """Sets `request.state.client`, or refuses the request."""
        if not self._keys:
            request.state.client = OPERATOR
            return
        given = _bearer_key(request)
        matches = [hmac.compare_digest(given, key) for key in self._keys]
        if not (given and any(matches)):
            raise ApiError(401, "The API key is missing or wrong. Send it as a bearer token.", "invalid_api_key")
        request.state.client = 1 + matches.index(True)

    async def metrics_client(self, request: Request) -> int | None:
        """The client whose requests `/metrics` shows, or None for the whole server.

        The server's totals give away when other clients ask, and how long their prompts are.
        """
        if self._metrics_key and hmac.compare_digest(_bearer_key(request), self._metrics_key):
            return None
        await self.authenticate(request)
        return request.state.client if len(self._keys) > 1 else None

    def _is_local_name(self, header: str) -> bool:
        """A page that has rebound its DNS name to 127.0.0.1 still sends that name as its Host."""
        try:
            host, _ = addresses.split(header, "Host", default_port=80)
        except UserError:
            return False
        return addresses.is_loopback(host) or host.endswith(".localhost") or host == self._listen_host


def _bearer_key(request: Request) -> bytes:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.encode("latin-1").strip() if scheme.lower() == "bearer" else b""
