"""The routes of the OpenAI-compatible API, with the limits on a request's size and on the queue."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from atoll.config.options import size_bytes
from atoll.config.serve import ServeConfig
from atoll.core.errors import AtollError, UserError
from atoll.serving.api.access import AccessControl, cache_salt
from atoll.serving.api.bodies import (
    B,
    ChatCompletionBody,
    CompletionBody,
    GenerationBody,
    LoadAdapterBody,
    UnloadAdapterBody,
    parse,
)
from atoll.serving.api.buffers import OutputBudget
from atoll.serving.api.errors import ApiError
from atoll.serving.api.lora_registry import AdapterFolders, LoraRegistry, ServedModel
from atoll.serving.api.metrics import RequestTimes, ServerMetrics
from atoll.serving.api.openapi import openapi_schema
from atoll.serving.api.request_handler import RequestHandler, json_response
from atoll.serving.api.requests import Choice, prompts_of
from atoll.serving.api.responses import ChatFormatter, CompletionFormatter, ResponseFormatter
from atoll.serving.sampling.grammar import MAX_GRAMMARS, schema_error_message
from atoll.serving.service import Service


class Api:
    def __init__(self, config: ServeConfig, service: Service, access: AccessControl, folders: AdapterFolders) -> None:
        self.name = config.name or config.model or ""
        self._config = config
        self._service = service
        self._router = service.router
        self._access = access
        self._adapters = LoraRegistry(config, service, folders, self.name, len(access.clients))
        self._metrics = ServerMetrics(service.router)
        self._client_metrics = {client: ServerMetrics(service.router, self._metrics) for client in access.clients}
        self._max_body = size_bytes(config.max_body) or 0
        self._created = int(time.time())
        self._preparing: list[int] = []
        """How many sequences each request has that is not yet submitted."""
        self._budget = OutputBudget.of(config)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._access.refuse_web_pages)])
        self._access.allow_browsers(app)
        routes = APIRouter(dependencies=[Depends(self._access.authenticate)])
        routes.post("/v1/chat/completions")(self._chat)
        routes.post("/v1/completions")(self._complete)
        routes.get("/v1/models")(self._models)
        routes.get("/v1/models/{name:path}")(self._model)
        routes.post("/v1/load_lora_adapter")(self._load)
        routes.post("/v1/unload_lora_adapter")(self._unload)
        routes.get("/openapi.json")(openapi_schema)
        app.include_router(routes)
        app.get("/metrics")(self._show_metrics)
        app.get("/health")(self._health)
        for kind in (AtollError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, self._refuse)
        return app

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}.")
        refused = ApiError.of(error) if isinstance(error, AtollError) else ApiError(400, "The client has gone.")
        client = getattr(request.state, "client", None)
        metrics = self._metrics if client is None else self._client_metrics[client]
        metrics.record_refusal()
        response = json_response(refused.body, refused.status)
        if refused.status in (429, 503):
            response.headers["retry-after"] = "1"
        return response

    async def _read(self, request: Request, kind: type[B]) -> B:
        content = bytearray()
        size = int(request.headers.get("content-length", 0))
        too_large = ApiError(413, f"The body is larger than {self._config.max_body} (--max-body).", "request_too_large")
        if size > self._max_body:
            raise too_large
        async for chunk in request.stream():
            content += chunk
            if len(content) > self._max_body:
                raise too_large
        return parse(kind, bytes(content))

    async def _chat(self, request: Request) -> Response:
        times = RequestTimes()
        body = await self._read(request, ChatCompletionBody)
        model = self._served_model(request.state.client, body.model or self.name)
        model_info = model.model_info

        def prepare(context: int) -> tuple[list[Choice], ResponseFormatter]:
            choices = model.request_builder.for_chat(body, context)
            return choices, ChatFormatter(model_info, body.model or self.name, choices)

        return await self._generate(request.state.client, model, body, body.n, prepare, times)

    async def _complete(self, request: Request) -> Response:
        times = RequestTimes()
        body = await self._read(request, CompletionBody)
        model = self._served_model(request.state.client, body.model or self.name)
        model_info = model.model_info
        prompts = prompts_of(body)

        def prepare(context: int) -> tuple[list[Choice], ResponseFormatter]:
            choices = model.request_builder.for_completion(body, context)
            echoes = []
            if body.echo:
                for prompt in prompts:
                    text = prompt if isinstance(prompt, str) else model_info.decode(prompt)
                    echoes += [text] * body.n
            return choices, CompletionFormatter(model_info, body.model or self.name, choices, echoes)

        return await self._generate(request.state.client, model, body, body.n * len(prompts), prepare, times)

    async def _generate(
        self,
        client: int,
        model: ServedModel,
        body: GenerationBody,
        num_completions: int,
        prepare: Callable[[int], tuple[list[Choice], ResponseFormatter]],
        times: RequestTimes,
    ) -> Response:
        self._check_queue(num_completions)
        self._preparing.append(num_completions)
        try:
            choices, formatter = await asyncio.to_thread(prepare, self._router.context)
            if grammar := choices[0].sampling.grammar:
                await self._compile(grammar)
        finally:
            self._preparing.remove(num_completions)
        salt = cache_salt(client, body.cache_salt)
        metrics = self._client_metrics[client]
        return RequestHandler(
            body, model.router_name, salt, choices, formatter, self._router, metrics, times, self._budget
        )

    def _check_queue(self, num_completions: int) -> None:
        limit = self._config.max_requests
        if num_completions > limit:
            message = f"This asks for {num_completions} completions, and the limit is {limit} (--max-requests)."
            raise ApiError(400, message, param="n")
        total = self._router.num_requests + sum(self._preparing) + num_completions
        if total <= limit:
            return
        # The largest request counts for at most half of the limit, so that no single one shuts out all others.
        largest = max(self._router.largest_group, *self._preparing, 0)
        if total - largest + math.ceil(limit / 2) > limit:
            message = f"The server has its limit of {limit} unfinished completions. Try again soon."
            raise ApiError(429, message, "queue_full")

    async def _compile(self, grammar: str) -> None:
        """Runs before the response begins, so that a streaming client too gets status 400 for a bad schema."""
        matcher = self._service.model_info.grammars.matcher(grammar, [])
        if matcher is None:
            raise ApiError(
                429, f"The server has its limit of {MAX_GRAMMARS} schemas in use. Try again soon.", "queue_full"
            )
        with closing(matcher):
            # Other requests may be waiting for the same future, so it must not be cancelled.
            state = await asyncio.shield(asyncio.wrap_future(matcher.state))
        if state.error:
            raise ApiError(400, schema_error_message(state.error), "invalid_value")

    def _served_model(self, client: int, name: str) -> ServedModel:
        """The model itself or an adapter. Another key's adapter is as unknown as any name."""
        adapters = self._adapters.visible_to(client)
        if name != self.name and name not in adapters:
            raise ApiError(
                404,
                f"There is no model {name[:200]!r}. This server has {', '.join([self.name, *adapters])}.",
                "model_not_found",
                "model",
            )
        return adapters.get(name, self._adapters.base)

    def _model_card(self, name: str) -> dict[str, Any]:
        parent = None if name == self.name else self.name
        return {"id": name, "object": "model", "created": self._created, "owned_by": "atoll", "parent": parent}

    async def _models(self, request: Request) -> Response:
        names = [self.name, *self._adapters.visible_to(request.state.client)]
        return json_response({"object": "list", "data": [self._model_card(name) for name in names]})

    async def _model(self, request: Request, name: str) -> Response:
        self._served_model(request.state.client, name)
        return json_response(self._model_card(name))

    async def _load(self, request: Request) -> Response:
        body = await self._read(request, LoadAdapterBody)
        await asyncio.to_thread(self._adapters.load, request.state.client, body.lora_name, body.lora_path)
        return json_response(self._model_card(body.lora_name))

    async def _unload(self, request: Request) -> Response:
        name = (await self._read(request, UnloadAdapterBody)).lora_name
        if not self._served_model(request.state.client, name).router_name:
            raise UserError("The model itself cannot be unloaded.")
        await asyncio.to_thread(self._adapters.unload, request.state.client, name)
        return json_response({"id": name, "object": "model", "deleted": True})

    async def _show_metrics(self, request: Request) -> Response:
        client = await self._access.metrics_client(request)
        metrics = self._metrics if client is None else self._client_metrics[client]
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def _health(self) -> Response:
        """It needs no key, so it names no cause."""
        is_up = not self._router.unavailable_reason
        return json_response({"status": "ok" if is_up else "unavailable"}, 200 if is_up else 503)
