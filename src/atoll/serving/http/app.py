"""The routes."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from atoll.core.errors import AtollError, UserError
from atoll.core.options import size_bytes
from atoll.models import source
from atoll.net.wire import describe
from atoll.serving.adapters import read_lora
from atoll.serving.config import ServeConfig
from atoll.serving.grammar import MAX_GRAMMARS, refusal
from atoll.serving.http.bodies import B, ChatCompletion, Completion, Generation, Load, Unload, parse
from atoll.serving.http.buffers import OutputBudget
from atoll.serving.http.errors import Refused
from atoll.serving.http.exchange import Exchange, json_response
from atoll.serving.http.metrics import Metrics, Stamps
from atoll.serving.http.openapi import openapi_schema
from atoll.serving.http.orders import Choice, Orders, prompts_of
from atoll.serving.http.replies import ChatForm, Form, TextForm
from atoll.serving.service import Service

_MAX_ADAPTERS = 256


class Api:
    def __init__(self, config: ServeConfig, service: Service, token: str | None) -> None:
        self.name = config.name or config.model or ""
        self._config, self._service, self._token, self._router = config, service, token, service.router
        self._orders, self._metrics = Orders(config, service.language), Metrics(service.router)
        self._max_body = size_bytes(config.max_body) or 0
        self._created = int(time.time())
        self._preparing: list[int] = []
        """How many sequences each request has that is not yet submitted."""
        self._budget = OutputBudget.of(config)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        routes = APIRouter(dependencies=[Depends(self._authorise)])
        routes.post("/v1/chat/completions")(self._chat)
        routes.post("/v1/completions")(self._complete)
        routes.get("/v1/models")(self._models)
        routes.get("/v1/models/{name:path}")(self._model)
        routes.post("/v1/load_lora_adapter")(self._load)
        routes.post("/v1/unload_lora_adapter")(self._unload)
        routes.get("/metrics")(self._show_metrics)
        routes.get("/openapi.json")(openapi_schema)
        app.include_router(routes)
        app.get("/health")(self._health)
        for kind in (AtollError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, self._refuse)
        return app

    def load_adapter(self, name: str, path: str) -> None:
        if not self._service.leader.replica.division:
            raise UserError("This model cannot take adapters beside it. Give one to --model, which merges it.")
        if name == self.name:
            raise UserError(f"{name} is the model's own name. Give the adapter another.")
        if len(self._router.adapters) >= _MAX_ADAPTERS and name not in self._router.adapters:
            raise UserError(f"{_MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one.")
        try:
            self._router.set_adapter(name, read_lora(path, self._empty_model))
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot read the adapter {path}: {describe(error)}.") from None

    @cached_property
    def _empty_model(self) -> Any:
        return source.empty_model(self._service.language.model_config, self._config.trust_remote_code)

    async def _authorise(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._token:
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._token.encode(errors="surrogateescape"))
            if not (matches and scheme.lower() == "bearer"):
                raise Refused(
                    401, "The API key is missing or wrong. It is the server's ATOLL_TOKEN.", "invalid_api_key"
                )
        elif "origin" in request.headers and request.method == "POST":
            raise Refused(403, "Web pages may call only a server that has a key. Set ATOLL_TOKEN.", "origin_refused")

    async def _refuse(self, _: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refused(error.status_code, f"{error.detail}.")
        refused = Refused.of(error) if isinstance(error, AtollError) else Refused(400, "The client has gone.")
        self._metrics.requests.labels("refused").inc()
        response = json_response(refused.body, refused.status)
        response.headers.update({"retry-after": "1"} if refused.status in (429, 503) else {})
        return response

    async def _read(self, request: Request, kind: type[B]) -> B:
        content, size = bytearray(), int(request.headers.get("content-length", 0))
        too_large = Refused(413, f"The body is larger than {self._config.max_body} (--max-body).", "request_too_large")
        if size > self._max_body:
            raise too_large
        async for chunk in request.stream():
            content += chunk
            if len(content) > self._max_body:
                raise too_large
        return parse(kind, bytes(content))

    async def _chat(self, request: Request) -> Response:
        stamps, body, language = Stamps(), await self._read(request, ChatCompletion), self._service.language

        def prepare(context: int) -> tuple[list[Choice], Form]:
            return (choices := self._orders.for_chat(body, context)), ChatForm(
                language, body.model or self.name, choices
            )

        return await self._answer(body, body.n, prepare, stamps)

    async def _complete(self, request: Request) -> Response:
        stamps, body, language = Stamps(), await self._read(request, Completion), self._service.language
        prompts = prompts_of(body)

        def prepare(context: int) -> tuple[list[Choice], Form]:
            choices = self._orders.for_completion(body, context)
            texts = [p if isinstance(p, str) else language.decode(p) for p in prompts if body.echo]
            return choices, TextForm(
                language, body.model or self.name, choices, [t for t in texts for _ in range(body.n)]
            )

        return await self._answer(body, body.n * len(prompts), prepare, stamps)

    async def _answer(
        self, body: Generation, count: int, prepare: Callable[[int], tuple[list[Choice], Form]], stamps: Stamps
    ) -> Response:
        adapter, most = self._adapter(body.model or self.name), self._config.max_requests
        if count > most:
            raise Refused(400, f"This asks for {count} answers, and the limit is {most} (--max-requests).", param="n")
        # The largest request counts for at most half of the limit, so that no single one shuts out all others.
        total = self._router.num_jobs + sum(self._preparing) + count
        if total > most and total - max(self._router.largest_group, *self._preparing, 0) + -(-most // 2) > most:
            raise Refused(429, f"The server has its limit of {most} unfinished answers. Try again soon.", "queue_full")
        self._preparing.append(count)
        try:
            choices, form = await asyncio.to_thread(prepare, self._router.context)
            if grammar := choices[0].sampling.grammar:
                await self._compile(grammar)
        finally:
            self._preparing.remove(count)
        return Exchange(body, adapter, choices, form, self._router, self._metrics, stamps, self._budget)

    async def _compile(self, grammar: str) -> None:
        """Before the reply begins, so that a streaming client too gets status 400 for a bad schema."""
        matcher = self._service.language.grammars.matcher(grammar, [])
        if matcher is None:
            raise Refused(
                429, f"The server has its limit of {MAX_GRAMMARS} schemas in use. Try again soon.", "queue_full"
            )
        with closing(matcher):
            # Other requests may be waiting for the same future, so it must not be cancelled.
            state = await asyncio.shield(asyncio.wrap_future(matcher.state))
        if state.error:
            raise Refused(400, refusal(state.error), "invalid_value")

    def _adapter(self, name: str) -> str | None:
        if name not in (names := [self.name, *self._router.adapters]):
            raise Refused(
                404,
                f"There is no model {name[:200]!r}. This server has {', '.join(names)}.",
                "model_not_found",
                "model",
            )
        return None if name == self.name else name

    def _card(self, name: str) -> dict[str, Any]:
        parent = self.name if self._adapter(name) else None
        return {"id": name, "object": "model", "created": self._created, "owned_by": "atoll", "parent": parent}

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, [self.name, *self._router.adapters])]})

    async def _model(self, name: str) -> Response:
        return json_response(self._card(name))

    async def _load(self, request: Request) -> Response:
        body = await self._read(request, Load)
        await asyncio.to_thread(self.load_adapter, body.lora_name, body.lora_path)
        return json_response(self._card(body.lora_name))

    async def _unload(self, request: Request) -> Response:
        if not (name := self._adapter((await self._read(request, Unload)).lora_name)):
            raise UserError("The model itself cannot be unloaded.")
        self._router.set_adapter(name, None)
        return json_response({"id": name, "object": "model", "deleted": True})

    async def _show_metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def _health(self) -> Response:
        """It needs no key, so it names no cause."""
        is_up = not self._router.trouble
        return json_response({"status": "ok" if is_up else "unavailable"}, 200 if is_up else 503)
