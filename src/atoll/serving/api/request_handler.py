"""One HTTP request, from its submission to its last byte. However it ends, its sequences are cancelled."""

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
from atoll.serving.api.responses import Json, ResponseFormatter
from atoll.serving.messages import RequestUpdate
from atoll.serving.router import RoutedRequest, Router

T = TypeVar("T")
_SMALL_RESPONSE_TOKENS = 4096
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class RequestHandler(Response):
    """Submits a request's choices when it is built, and then sends their output, whole or as server-sent events."""

    def __init__(
        self,
        body: GenerationBody,
        adapter: str | None,
        cache_salt: bytes,
        choices: list[Choice],
        formatter: ResponseFormatter,
        router: Router,
        metrics: ServerMetrics,
        times: RequestTimes,
        budget: OutputBudget,
    ) -> None:
        super().__init__()
        self._body = body
        self._choices = choices
        self._formatter = formatter
        self._router = router
        self._metrics = metrics
        self._times = times
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[int | ApiError | None]()
        """The index of a choice that has something to send, a failure, or None when the client has gone."""
        self._output = OutputBuffer(budget, len(choices), body.stream, self._on_overflow)
        self._lengths = [0] * len(choices)
        self._num_cached_tokens = [0] * len(choices)
        times.prepared = time.monotonic()
        requests = [
            RoutedRequest(choice.prompt, choice.sampling, partial(self._on_update, index), adapter, cache_salt)
            for index, choice in enumerate(choices)
        ]
        self._request_ids = router.submit(requests, as_group=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        outcome = "cancelled"
        try:
            if self._body.stream:
                outcome = await self._send_stream(send)
            else:
                outcome = await self._send_whole(scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()
            self._output.close()
            self._metrics.record_end(outcome, self._times, self._usage(), max(self._lengths))

    def _cancel(self) -> None:
        for request_id in self._request_ids:
            self._router.cancel(request_id)

    def _on_update(self, index: int, update: RequestUpdate) -> bool:
        """Runs on the replica's thread. Returns whether the choice needs more tokens."""
        self._times.record(update)
        self._num_cached_tokens[index] += update.cached_tokens
        delta = self._choices[index].text_stream.take(update)
        self._lengths[index] += len(delta.tokens)
        if delta.error:
            if delta.is_bad_request:
                self._post_event(ApiError(400, delta.error, "invalid_value"))
            else:
                self._post_event(ApiError(500, delta.error, "generation_failed"))
        elif delta.finish or delta.text or delta.tokens or delta.prompt_logprobs:
            self._output.add(index, delta)
            if delta.finish or self._body.stream:
                self._post_event(index)
        return not delta.finish

    def _post_event(self, event: int | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def _on_overflow(self) -> None:
        """Runs on any thread. The request's own task may be waiting for a client that has stopped reading."""
        advice = "Read the stream as it comes" if self._body.stream else "Set stream"
        message = f"The response outgrew the server's memory. {advice}, or lower n, max_tokens or the logprobs."
        self._post_event(ApiError(400, message, "response_too_large"))
        self._loop.call_soon_threadsafe(self._cancel)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(None)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> str:
        for _ in self._choices:
            event = await self._events.get()
            if event is None:
                return "cancelled"
            if isinstance(event, ApiError):
                await json_response(event.body, event.status)(scope, receive, send)
                return "error"
        parts = self._formatter.whole(map(self._output.take_all, range(len(self._choices))), self._usage())
        has_logprobs = self._choices[0].sampling.logprobs is not None
        echoes = isinstance(self._body, CompletionBody) and self._body.echo
        if not (has_logprobs or echoes or sum(self._lengths) > _SMALL_RESPONSE_TOKENS):
            try:
                content = b"".join(parts)
            except OutputDropped:
                return await self._send_whole(scope, receive, send)
            await Response(content, media_type="application/json")(scope, receive, send)
            return "answered"
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        try:
            while part := await self._in_background(partial(next, parts, b"")):
                if not self._events.empty():
                    return "cancelled"
                await send({"type": "http.response.body", "body": part, "more_body": True})
        except OutputDropped:
            return "error"  # The connection closes in mid-body, which no client takes for a whole response.
        await send({"type": "http.response.body", "body": b""})
        return "answered"

    async def _send_stream(self, send: Send) -> str:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        formatter = self._formatter
        num_unfinished = len(self._choices)
        includes_usage = self._body.stream_options.include_usage
        extra_fields: Json = {"usage": None} if includes_usage else {}
        usage_in_every_chunk = includes_usage and self._body.stream_options.continuous_usage_stats
        num_sent = 0
        if usage_in_every_chunk:
            extra_fields["usage"] = self._usage(num_sent)
        await _send_events(send, *(formatter.chunk([opening], **extra_fields) for opening in formatter.openings()))
        while num_unfinished:
            await asyncio.sleep(0)  # With a backlog, nothing below gives other requests a turn.
            event = await self._events.get()
            if event is None:
                return "cancelled"
            if isinstance(event, ApiError):
                await _send_events(send, event.body, b"[DONE]", is_last=True)
                return "error"
            try:
                delta = self._output.take(event)
            except OutputDropped:
                continue  # The failure is further on in the queue.
            if delta.prompt_logprobs:
                choice = await self._in_background(partial(formatter.choice, event, delta, is_whole=False))
            else:
                choice = formatter.choice(event, delta, is_whole=False)
            if usage_in_every_chunk:
                num_sent += len(delta.tokens)
                extra_fields["usage"] = self._usage(num_sent)
            await _send_events(send, formatter.chunk([choice], **extra_fields))
            if delta.finish:
                num_unfinished -= 1
        last_chunks = [formatter.chunk([], usage=self._usage())] if includes_usage else []
        await _send_events(send, *last_chunks, b"[DONE]", is_last=True)
        return "answered"

    async def _in_background(self, work: Callable[[], T]) -> T:
        """Python code on any thread all but stops the engine, which needs the GIL after each of torch's operations.

        So while the engine has work, it gets twice as long to itself afterwards.
        """

        def timed() -> tuple[T, float]:
            began = time.thread_time()
            return work(), time.thread_time() - began

        result, cpu_s = await asyncio.to_thread(timed)
        if self._router.num_requests:
            await asyncio.sleep(2 * cpu_s)
        return result

    def _usage(self, completion_tokens: int | None = None) -> Json:
        """A prompt counts once, however many choices it has."""
        n = self._body.n
        if completion_tokens is None:
            completion_tokens = sum(self._lengths)
        prompt_tokens = sum(len(choice.prompt) for choice in self._choices[::n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_cached_tokens[::n])},
        }


async def _send_events(send: Send, *events: Json | bytes, is_last: bool = False) -> None:
    encoded = (event if isinstance(event, bytes) else msgspec.json.encode(event) for event in events)
    body = b"".join(b"data: " + data + b"\n\n" for data in encoded)
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
