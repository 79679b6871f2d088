"""One request from its submission to its last byte. However that ends, the engine is told."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from atoll.serving.api.bodies import CompletionBody, GenerationBody
from atoll.serving.api.buffers import OutputBudget, OutputBuffer, OutputDropped
from atoll.serving.api.errors import ApiError
from atoll.serving.api.metrics import RequestTimes, ServerMetrics
from atoll.serving.api.requests import Choice
from atoll.serving.api.responses import Json, ResponseForm
from atoll.serving.messages import RequestUpdate
from atoll.serving.router import RoutedRequest, Router

T = TypeVar("T")
_SMALL_REPLY_TOKENS = 4096
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class RequestHandler(Response):
    """It submits the request when it is made."""

    def __init__(
        self,
        body: GenerationBody,
        adapter: str | None,
        cache_salt: bytes,
        choices: list[Choice],
        form: ResponseForm,
        router: Router,
        metrics: ServerMetrics,
        stamps: RequestTimes,
        budget: OutputBudget,
    ) -> None:
        super().__init__()
        self._body = body
        self._choices = choices
        self._form = form
        self._router = router
        self._metrics = metrics
        self._stamps = stamps
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Queue[int | ApiError | None]()
        """The index of a choice that has something to send, a failure, or None when the client has gone."""
        self._output = OutputBuffer(budget, len(choices), body.stream, self._on_overflow)
        self._lengths = [0] * len(choices)
        self._cached = [0] * len(choices)
        stamps.prepared = time.monotonic()
        asks = [
            RoutedRequest(c.prompt, c.sampling, partial(self._hear, index), adapter, cache_salt)
            for index, c in enumerate(choices)
        ]
        self._ids = router.submit(asks, as_group=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watch = asyncio.create_task(self._watch(receive))
        outcome = "cancelled"
        try:
            outcome = await (self._stream(send) if self._body.stream else self._reply(scope, receive, send))
        finally:
            watch.cancel()
            self._cancel()
            self._output.close()
            self._metrics.ended(outcome, self._stamps, self._usage(), max(self._lengths))

    def _cancel(self) -> None:
        for id in self._ids:
            self._router.cancel(id)

    def _hear(self, index: int, update: RequestUpdate) -> bool:
        """On the replica's thread."""
        self._stamps.hear(update)
        self._cached[index] += update.cached_tokens
        delta = self._choices[index].writer.take(update)
        self._lengths[index] += len(delta.tokens)
        if delta.error:
            status, code = (400, "invalid_value") if delta.is_bad_request else (500, "generation_failed")
            self._announce(ApiError(status, delta.error, code))
        elif delta.finish or delta.text or delta.tokens or delta.prompt_scores:
            self._output.add(index, delta)
            if delta.finish or self._body.stream:
                self._announce(index)
        return not delta.finish

    def _announce(self, news: int | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    def _on_overflow(self) -> None:
        """On any thread. The request's own task may be waiting for a client that has stopped reading."""
        advice = "Read the stream as it comes" if self._body.stream else "Set stream"
        message = f"The response outgrew the server's memory. {advice}, or lower n, max_tokens or the logprobs."
        self._announce(ApiError(400, message, "response_too_large"))
        self._loop.call_soon_threadsafe(self._cancel)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._news.put_nowait(None)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> str:
        for _ in self._choices:
            news = await self._news.get()
            if news is None:
                return "cancelled"
            if isinstance(news, ApiError):
                await json_response(news.body, news.status)(scope, receive, send)
                return "error"
        parts = self._form.whole(map(self._output.take_all, range(len(self._choices))), self._usage())
        has_scores = self._choices[0].sampling.logprobs is not None
        echoes = isinstance(self._body, CompletionBody) and self._body.echo
        if not (has_scores or echoes or sum(self._lengths) > _SMALL_REPLY_TOKENS):
            try:
                content = b"".join(parts)
            except OutputDropped:
                return await self._reply(scope, receive, send)
            await Response(content, media_type="application/json")(scope, receive, send)
            return "answered"
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        try:
            while part := await self._in_background(partial(next, parts, b"")):
                if not self._news.empty():
                    return "cancelled"
                await send({"type": "http.response.body", "body": part, "more_body": True})
        except OutputDropped:
            return "error"  # The connection closes in mid-body, which no client takes for a whole reply.
        await send({"type": "http.response.body", "body": b""})
        return "answered"

    async def _stream(self, send: Send) -> str:
        async def tell(*events: Json | bytes, is_last: bool = False) -> None:
            data = (event if isinstance(event, bytes) else msgspec.json.encode(event) for event in events)
            lines = b"".join(b"data: " + each + b"\n\n" for each in data)
            await send({"type": "http.response.body", "body": lines, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        form = self._form
        left = len(self._choices)
        counts = self._body.stream_options.include_usage
        rest: Json = {"usage": None} if counts else {}
        counts_each = counts and self._body.stream_options.continuous_usage_stats
        num_sent = 0
        if counts_each:
            rest["usage"] = self._usage(num_sent)
        await tell(*(form.chunk([opening], **rest) for opening in form.openings()))
        while left:
            await asyncio.sleep(0)  # With a backlog, nothing below gives other requests a turn.
            news = await self._news.get()
            if news is None:
                return "cancelled"
            if isinstance(news, ApiError):
                await tell(news.body, b"[DONE]", is_last=True)
                return "error"
            try:
                delta = self._output.take(news)
            except OutputDropped:
                continue  # The failure is further on in the queue.
            if delta.prompt_scores:
                choice = await self._in_background(partial(form.choice, news, delta, is_whole=False))
            else:
                choice = form.choice(news, delta, is_whole=False)
            if counts_each:
                num_sent += len(delta.tokens)
                rest["usage"] = self._usage(num_sent)
            await tell(form.chunk([choice], **rest))
            left -= bool(delta.finish)
        await tell(*[form.chunk([], usage=self._usage())] * counts, b"[DONE]", is_last=True)
        return "answered"

    async def _in_background(self, work: Callable[[], T]) -> T:
        """Python code on any thread all but stops the engine, which needs the GIL after each of torch's operations.

        So while the engine has work, it gets twice as long to itself afterwards.
        """

        def timed() -> tuple[T, float]:
            began = time.thread_time()
            return work(), time.thread_time() - began

        result, cpu_s = await asyncio.to_thread(timed)
        if self._router.num_jobs:
            await asyncio.sleep(2 * cpu_s)
        return result

    def _usage(self, written: int | None = None) -> Json:
        """A prompt counts once, however many choices it has."""
        n = self._body.n
        if written is None:
            written = sum(self._lengths)
        read = sum(len(choice.prompt) for choice in self._choices[::n])
        cached = sum(self._cached[::n])
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
