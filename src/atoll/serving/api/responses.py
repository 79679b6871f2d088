"""Formats completions as OpenAI's chat or text responses, whole or in streamed chunks."""

import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from atoll.serving.api.requests import Choice
from atoll.serving.detokenizer import TextDelta
from atoll.serving.messages import TokenLogprobs
from atoll.serving.model_info import ModelInfo

Json = dict[str, Any]


class ResponseFormatter:
    """Builds the JSON of one response, and keeps its state from one chunk to the next."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model_info: ModelInfo, model: str, choices: list[Choice]) -> None:
        self._model_info = model_info
        self._choices = choices
        self._started = set[int]()
        self._common_fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def chunk(self, choices: list[Json], **extra_fields: Any) -> Json:
        return {**self._common_fields, "object": self.chunk_object, "choices": choices, **extra_fields}

    def whole(self, completions: Iterable[TextDelta], usage: Json) -> Iterator[bytes]:
        """The JSON in parts, so that only one choice at a time is in memory."""
        yield msgspec.json.encode({**self._common_fields, "object": self.whole_object})[:-1] + b',"choices":['
        for index, completion in enumerate(completions):
            yield (b"," if index else b"") + msgspec.json.encode(self.choice(index, completion, is_whole=True))
        yield b'],"usage":' + msgspec.json.encode(usage) + b"}"

    def choice(self, index: int, delta: TextDelta, is_whole: bool) -> Json:
        raise NotImplementedError

    def openings(self) -> list[Json]:
        """The chunks that come before any token."""
        return []

    def _is_first(self, index: int) -> bool:
        is_first = index not in self._started
        self._started.add(index)
        return is_first


class ChatFormatter(ResponseFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def openings(self) -> list[Json]:
        # OpenAI's client counts the logprobs of a choice's first chunk twice.
        return [self.choice(index, TextDelta(), is_whole=False) for index in range(len(self._choices))]

    def choice(self, index: int, delta: TextDelta, is_whole: bool) -> Json:
        parser = self._choices[index].parser
        assert parser
        added = parser.feed(delta.text, delta.finish)
        reply = parser.reply if is_whole else added
        message: Json = {"role": "assistant"} if self._is_first(index) else {}
        message["content"] = reply.content or (None if reply.tool_calls else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = reply.tool_calls
        ends_with_calls = delta.finish == "stop" and parser.reply.tool_calls
        logprobs = None
        if self._choices[index].sampling.logprobs is not None:
            pairs = zip(delta.tokens, delta.logprobs, strict=False)
            logprobs = {"content": [self._logprob_entry(token, each) for token, each in pairs]}
        return {
            "index": index,
            "message" if is_whole else "delta": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if ends_with_calls else delta.finish,
        }

    def _logprob_entry(self, token: int, logprobs: TokenLogprobs) -> msgspec.Raw:
        def entry(token: int, logprob: float) -> Json:
            token_bytes = self._model_info.token_bytes(token)
            return {"token": _token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}

        content = entry(token, logprobs.logprob) | {"top_logprobs": [entry(*pair) for pair in logprobs.top_logprobs]}
        return msgspec.Raw(msgspec.json.encode(content))  # A fifth of the memory that the objects take.


class CompletionFormatter(ResponseFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model_info: ModelInfo, model: str, choices: list[Choice], echoes: list[str] | None) -> None:
        super().__init__(model_info, model, choices)
        self._echoes = echoes
        self._offsets = [0] * len(choices)

    def choice(self, index: int, delta: TextDelta, is_whole: bool) -> Json:
        text = delta.text
        tokens = delta.tokens
        entries = list[TokenLogprobs | None](delta.logprobs)
        if self._is_first(index) and self._echoes:
            text = self._echoes[index] + text
            tokens = self._choices[index].prompt + tokens
            entries = [None, *delta.prompt_logprobs, *entries]
        logprobs = None if self._choices[index].sampling.logprobs is None else self._logprobs(index, tokens, entries)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _logprobs(self, index: int, tokens: list[int], entries: list[TokenLogprobs | None]) -> Json:
        texts = []
        offsets = []
        for token in tokens:
            token_bytes = self._model_info.token_bytes(token)
            text = _token_text(token_bytes)
            texts.append(text)
            offsets.append(self._offsets[index])
            if text not in self._model_info.special_tokens:
                self._offsets[index] += sum(byte >> 6 != 2 for byte in token_bytes)  # Bytes that begin a character.
        return {
            "tokens": texts,
            "token_logprobs": [entry.logprob if entry else None for entry in entries],
            "top_logprobs": [self._top_logprobs(entry) if entry else None for entry in entries],
            "text_offset": offsets,
        }

    def _top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        return {_token_text(self._model_info.token_bytes(token)): logprob for token, logprob in entry.top_logprobs}


def _token_text(token_bytes: bytes) -> str:
    return token_bytes.decode(errors="backslashreplace")
