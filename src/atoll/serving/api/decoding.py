"""How a request's completions are sampled and detokenized: by its fields, or else by the defaults."""

import secrets
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

from atoll.config.serve import ServeConfig
from atoll.core.seeds import derive
from atoll.serving.api.bodies import CompletionBody, GenerationBody
from atoll.serving.api.errors import ApiError
from atoll.serving.detokenizer import TextStream, TextStreamFactory
from atoll.serving.generation_config import GenerationDefaults
from atoll.serving.messages import SamplingParams
from atoll.serving.model_info import ModelInfo, PromptTooLong

_COMPLETION_TOKENS = 16
"""OpenAI's default for text completions."""
_MAX_BAD_WORD_TOKENS = 16_384
_RANDOM_SEED = -1


class DecodingSettings:
    """The settings of one request, which may have several prompts."""

    def __init__(
        self,
        body: GenerationBody,
        context: int,
        config: ServeConfig,
        model_info: ModelInfo,
        defaults: GenerationDefaults,
        text_streams: TextStreamFactory,
    ) -> None:
        self._body = body
        self._context = context
        self._config = config
        self._model_info = model_info
        self._defaults = defaults
        self._text_streams = text_streams
        self._max_tokens = body.max_completion_tokens or body.max_tokens
        self._stop_token_ids = self._checked_token_ids("stop_token_ids", body.stop_token_ids)
        self._allowed = tuple(self._checked_token_ids("allowed_token_ids", body.allowed_token_ids or []))
        if self._max_tokens is not None and (body.min_tokens or 0) > self._max_tokens:
            raise ApiError(400, "min_tokens cannot be more than max_tokens.", "invalid_value", "min_tokens")

    def truncated(self, prompt: list[int]) -> list[int]:
        """Its last `truncate_prompt_tokens` tokens. -1 keeps as many as leave room for the completion."""
        kept = self._body.truncate_prompt_tokens
        if kept is None:
            return prompt
        if kept == -1:
            kept = self._context - (1 if self._max_tokens is None else self._max_tokens)
        if kept < 1:
            message = "truncate_prompt_tokens leaves nothing of the prompt. Raise it, or lower max_tokens."
            raise ApiError(400, message, "invalid_value", "truncate_prompt_tokens")
        return prompt[-kept:]

    def sampling_params(
        self, prompt: list[int], end_ids: list[int], grammar: str | None, **rest: Any
    ) -> list[SamplingParams]:
        """One for each of the prompt's `n` choices. `rest` are further fields of `SamplingParams`."""
        body = self._body
        min_length = len(prompt) if self._max_tokens == 0 else len(prompt) + 1
        if min_length > self._context:
            raise PromptTooLong(len(prompt), self._context)
        if grammar and body.min_tokens:
            message = "min_tokens does not work with structured output or a forced tool call. Leave it out."
            raise ApiError(400, message, "invalid_value", "min_tokens")
        max_tokens = min(self._max_new_tokens(len(prompt)), self._context - len(prompt))
        min_tokens = body.min_tokens
        if min_tokens is None:
            min_tokens = 0 if grammar else self._defaults.min_tokens(len(prompt))
        all_end_ids = [*end_ids, *self._stop_token_ids]
        rules = self._defaults.rules(len(prompt), max_tokens, all_end_ids, min_tokens, self._bad_words, self._allowed)
        stop_ids = self._stop_token_ids if body.ignore_eos and not grammar else all_end_ids
        seed = secrets.randbits(63) if body.seed in (None, _RANDOM_SEED) else body.seed
        shared = {"stop_ids": stop_ids, "grammar": grammar, "rules": rules, **self._settings, **rest}
        return [SamplingParams(max_tokens, seed=derive(seed, index), **shared) for index in range(body.n)]

    def text_stream(
        self, decode: Callable[[list[int]], str], before: Sequence[int], stop_ids: Collection[int]
    ) -> TextStream:
        body = self._body
        stops = [*body.stops, *self._defaults.stop_strings]
        return self._text_streams(
            decode, before, stops, stop_ids, body.include_stop_str_in_output, body.min_tokens or 0
        )

    def _max_new_tokens(self, prompt_length: int) -> int:
        if self._max_tokens is not None:
            return self._max_tokens
        if self._config.max_tokens:
            return self._config.max_tokens
        fallback = _COMPLETION_TOKENS if isinstance(self._body, CompletionBody) else self._context
        limit = min(self._defaults.max_tokens(prompt_length) or fallback, fallback)
        return max(limit, self._body.min_tokens or 0)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        body = self._body
        defaults = self._defaults
        fallback = 0.0 if defaults.do_sample is False else 1.0
        temperatures = (body.temperature, self._config.temperature, defaults.temperature, fallback)
        settings = defaults.sampling | {"temperature": next(each for each in temperatures if each is not None)}
        for name in ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"):
            if getattr(body, name) is not None:
                settings[name] = getattr(body, name)
        return settings | {"top_k": max(settings["top_k"], 0), "logit_bias": self._logit_bias()}

    def _logit_bias(self) -> dict[int, float]:
        given = self._body.logit_bias
        if not all(
            key.isascii() and key.isdigit() and len(key) < 10 and int(key) < self._model_info.vocab_size
            for key in given
        ):
            raise ApiError(
                400, "logit_bias: its keys must be ids of the model's tokens.", "invalid_value", "logit_bias"
            )
        return {int(key): bias for key, bias in given.items()}

    @cached_property
    def _bad_words(self) -> list[tuple[int, ...]]:
        """Each is banned at the start of a text and after a space."""
        words = [word.lstrip() for word in self._body.bad_words]
        if not all(words):
            raise ApiError(400, "bad_words cannot hold a word that is all white space.", "invalid_value", "bad_words")
        spellings = [space + word for word in words for space in ("", " ")]
        encoded = self._model_info.tokenizer(spellings, add_special_tokens=False)["input_ids"] if words else []
        if sum(map(len, encoded)) > _MAX_BAD_WORD_TOKENS:
            message = f"bad_words has more than {_MAX_BAD_WORD_TOKENS:,} tokens, with and without a leading space."
            raise ApiError(400, message, "invalid_value", "bad_words")
        return [tuple(ids) for ids in encoded if ids]

    def _checked_token_ids(self, field: str, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self._model_info.vocab_size:
            message = f"{field} has a token outside the model's {self._model_info.vocab_size}."
            raise ApiError(400, message, "invalid_value", field)
        return ids
