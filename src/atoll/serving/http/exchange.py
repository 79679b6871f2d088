"""One request from its submission to its last byte. However that ends, the engine is told."""

import asyncio
import time
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from atoll.serving.http.bodies import Generation
from atoll.serving.http.errors import Refused
from atoll.serving.http.metrics import Metrics, Stamps
from atoll.serving.http.orders import Choice
from atoll.serving.http.replies import Form, Json
from atoll.serving.messages import Update
from atoll.serving.router import Ask, Router
from atoll.serving.text import Delta

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Exchange(Response):
    """It submits the request when it is made."""

    def __init__(
        self,
        body: Generation,
        adapter: str | None,
        choices: list[Choice],
        form: Form,
        router: Router,
        metrics: Metrics,
        stamps: Stamps,
    ) -> None:
        super().__init__()
        self._body, self._choices, self._form = body, choices, form
        self._router, self._metrics, self._stamps = router, metrics, stamps
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Delta] | None]()
        self._answers, self._cached = [Delta() for _ in choices], [0] * len(choices)
        stamps.prepared = time.monotonic()
        asks = [Ask(c.prompt, c.sampling, partial(self._hear, index), adapter) for index, c in enumerate(choices)]
        self._ids = router.submit(asks)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watch, outcome = asyncio.create_task(self._watch(receive)), "cancelled"
        try:
            outcome = await (self._stream(send) if self._body.stream else self._reply(scope, receive, send))
        finally:
            watch.cancel()
            for id in self._ids:
                self._router.cancel(id)
            self._metrics.ended(outcome, self._stamps, self._usage(), max(len(a.tokens) for a in self._answers))

    def _hear(self, index: int, update: Update) -> bool:
        """On the replica's thread."""
        self._stamps.hear(update)
        self._cached[index] += update.cached_tokens
        self._answers[index].add(delta := self._choices[index].writer.take(update))
        if delta.finish or (self._body.stream and (delta.text or delta.tokens or delta.prompt_scores)):
            self._loop.call_soon_threadsafe(self._news.put_nowait, (index, delta))
        return not delta.finish

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._news.put_nowait(None)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> str:
        for _ in self._choices:
            if not (news := await self._news.get()):
                return "cancelled"
            if news[1].error:
                await json_response(self._failure(news[1]), 500)(scope, receive, send)
                return "error"
        whole = partial(self._form.whole, self._answers, self._usage())
        has_scores = self._choices[0].sampling.logprobs is not None
        await json_response(await asyncio.to_thread(whole) if has_scores else whole())(scope, receive, send)
        return "answered"

    async def _stream(self, send: Send) -> str:
        async def tell(*events: Json | bytes, is_last: bool = False) -> None:
            data = (event if isinstance(event, bytes) else msgspec.json.encode(event) for event in events)
            lines = b"".join(b"data: " + each + b"\n\n" for each in data)
            await send({"type": "http.response.body", "body": lines, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        form, left, counts = self._form, len(self._choices), self._body.stream_options.include_usage
        rest = {"usage": None} if counts else {}
        await tell(*(form.chunk([opening], **rest) for opening in form.openings()))
        while left:
            if not (news := await self._news.get()):
                return "cancelled"
            if news[1].error:
                await tell(self._failure(news[1]), b"[DONE]", is_last=True)
                return "error"
            await tell(form.chunk([form.choice(*news, is_whole=False)], **rest))
            left -= bool(news[1].finish)
        await tell(*[form.chunk([], usage=self._usage())] * counts, b"[DONE]", is_last=True)
        return "answered"

    def _failure(self, delta: Delta) -> Json:
        return Refused(500, delta.error, "generation_failed").body

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        n, written = self._body.n, sum(len(answer.tokens) for answer in self._answers)
        read, cached = sum(len(choice.prompt) for choice in self._choices[::n]), sum(self._cached[::n])
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
