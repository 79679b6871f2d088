"""Answers in OpenAI's two forms, whole or in chunks."""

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


class ResponseForm:
    """It keeps what it must know between the chunks of one reply."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model_info: ModelInfo, model: str, choices: list[Choice]) -> None:
        self._model_info = model_info
        self._choices = choices
        self._begun = set[int]()
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def chunk(self, choices: list[Json], **rest: Any) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": choices, **rest}

    def whole(self, answers: Iterable[TextDelta], usage: Json) -> Iterator[bytes]:
        """The JSON in parts, so that only one choice at a time is in memory."""
        yield msgspec.json.encode({**self._head, "object": self.whole_kind})[:-1] + b',"choices":['
        for index, answer in enumerate(answers):
            yield (b"," if index else b"") + msgspec.json.encode(self.choice(index, answer, is_whole=True))
        yield b'],"usage":' + msgspec.json.encode(usage) + b"}"

    def choice(self, index: int, delta: TextDelta, is_whole: bool) -> Json:
        raise NotImplementedError

    def openings(self) -> list[Json]:
        """The chunks that come before any token."""
        return []

    def _is_first(self, index: int) -> bool:
        is_first = index not in self._begun
        self._begun.add(index)
        return is_first


class ChatForm(ResponseForm):
    prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def openings(self) -> list[Json]:
        # OpenAI's client counts the scores of a choice's first chunk twice.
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
        scored = [self._scored(token, score) for token, score in zip(delta.tokens, delta.scores, strict=False)]
        return {
            "index": index,
            "message" if is_whole else "delta": message,
            "logprobs": None if self._choices[index].sampling.logprobs is None else {"content": scored},
            "finish_reason": "tool_calls" if ends_with_calls else delta.finish,
        }

    def _scored(self, token: int, score: TokenLogprobs) -> msgspec.Raw:
        def entry(token: int, logprob: float) -> Json:
            spelling = self._model_info.spelling(token)
            return {"token": _shown(spelling), "logprob": logprob, "bytes": list(spelling)}

        scored = entry(token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.likeliest]}
        return msgspec.Raw(msgspec.json.encode(scored))  # A fifth of the memory that the objects take.


class TextForm(ResponseForm):
    prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model_info: ModelInfo, model: str, choices: list[Choice], echoes: list[str] | None) -> None:
        super().__init__(model_info, model, choices)
        self._echoes = echoes
        self._offsets = [0] * len(choices)

    def choice(self, index: int, delta: TextDelta, is_whole: bool) -> Json:
        text = delta.text
        tokens = delta.tokens
        scores = list[TokenLogprobs | None](delta.scores)
        if self._is_first(index) and self._echoes:
            text = self._echoes[index] + text
            tokens = self._choices[index].prompt + tokens
            scores = [None, *delta.prompt_scores, *scores]
        logprobs = None if self._choices[index].sampling.logprobs is None else self._logprobs(index, tokens, scores)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _logprobs(self, index: int, tokens: list[int], scores: list[TokenLogprobs | None]) -> Json:
        spell = self._model_info.spelling
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            if _shown(spell(token)) not in self._model_info.special_tokens:
                self._offsets[index] += sum(byte >> 6 != 2 for byte in spell(token))  # Bytes that begin a character.
        return {
            "tokens": [_shown(spell(token)) for token in tokens],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and {_shown(spell(t)): p for t, p in score.likeliest} for score in scores],
            "text_offset": offsets,
        }


def _shown(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")
