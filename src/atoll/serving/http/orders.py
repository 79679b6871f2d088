"""From a request's body to the answers that the engine is asked for."""

import secrets
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from atoll.chat.messages import Chat, read_tools, read_turns
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.serving.calls import CallFormat, CallReader
from atoll.serving.config import ServeConfig
from atoll.serving.http.bodies import ChatCompletion, Completion, Generation, NamedTool
from atoll.serving.http.errors import Refused
from atoll.serving.language import Language, TooLong
from atoll.serving.messages import Sampling
from atoll.serving.text import Writer

_MAX_PROMPT_SCORES = 500_000
_COMPLETION_TOKENS = 16
"""OpenAI's default for text completions."""


@dataclass(frozen=True)
class Choice:
    prompt: list[int]
    sampling: Sampling
    writer: Writer
    calls: CallReader | None = None


class Orders:
    def __init__(self, config: ServeConfig, language: Language) -> None:
        self._config, self._language = config, language

    @cached_property
    def _call_format(self) -> CallFormat:
        return CallFormat.of(self._language.template)

    def for_completion(self, body: Completion, context: int) -> list[Choice]:
        language, grammar = self._language, self._grammar(_schema_of(body))
        if body.best_of not in (None, body.n):
            raise Refused(400, "best_of must equal n here.", "unsupported_value", "best_of")
        most = next(n for n in (body.max_tokens, self._config.max_tokens, _COMPLETION_TOKENS) if n is not None)
        settings = {"logprobs": body.logprobs, "scores_prompt": body.echo and body.logprobs is not None}
        choices, num_scores = [], 0
        for given in prompts_of(body):
            prompt = language.text_ids(given) if isinstance(given, str) else language.checked(given)
            num_scores += body.n * len(prompt) * (1 + (body.logprobs or 0)) * bool(settings["scores_prompt"])
            if num_scores > _MAX_PROMPT_SCORES:
                raise Refused(
                    400,
                    f"echo would return more than {_MAX_PROMPT_SCORES:,} log-probabilities. Ask for fewer.",
                )
            for sampling in self._samplings(body, prompt, context, most, language.stop_ids, grammar, **settings):
                choices.append(Choice(prompt, sampling, Writer(language.decode, prompt, body.stops, sampling.stop_ids)))
        return choices

    def for_chat(self, body: ChatCompletion, context: int) -> list[Choice]:
        language, schema = self._language, _schema_of(body)
        try:
            # A client sends back an empty answer with null content.
            turns = read_turns(
                [
                    turn | {"content": turn.get("content") or ""} if turn.get("role") == "assistant" else turn
                    for turn in body.messages
                ],
                "messages",
            )
        except UserError as error:
            raise Refused(400, str(error), "invalid_value", "messages") from None
        tools, is_forced = _tools_of(body), body.tool_choice not in ("auto", "none")
        offered = [tool for tool in tools if _is_chosen(tool, body)]
        if is_forced and not offered:
            raise Refused(400, "tool_choice names no tool that is in tools.", "invalid_value", "tool_choice")
        format = self._call_format if offered and (is_forced or schema is None) else None
        prompt = language.chat_ids(
            Chat(turns, tools if offered else []), format.opening if format and is_forced else ""
        )
        grammar = self._grammar(format.schema(offered) if format and is_forced else schema)
        most = next(
            n for n in (body.max_completion_tokens, body.max_tokens, self._config.max_tokens, context) if n is not None
        )
        # A call's marker may be a special token.
        keeps = format is not None and any(token in format.opening for token in language.special_tokens)
        decode, logprobs = partial(language.decode, keeps_special=keeps), body.top_logprobs if body.logprobs else None
        names, most_calls = {tool["function"]["name"] for tool in offered}, None if body.parallel_tool_calls else 1
        return [
            Choice(
                prompt,
                s,
                Writer(decode, [], body.stops, s.stop_ids),
                CallReader(format, names, is_forced, most_calls) if format else None,
            )
            for s in self._samplings(body, prompt, context, most, language.chat_stop_ids, grammar, logprobs=logprobs)
        ]

    def _grammar(self, schema: dict[str, Any] | None) -> str | None:
        return None if schema is None else self._language.grammars.grammar_of(schema)

    def _samplings(
        self,
        body: Generation,
        prompt: list[int],
        context: int,
        most: int,
        ends: list[int],
        grammar: str | None,
        **rest: Any,
    ) -> list[Sampling]:
        if len(prompt) + bool(most) > context:
            raise TooLong(len(prompt), context)
        given = {name: getattr(body, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
        settings = {"temperature": 1.0} | self._language.defaults
        for source in ({"temperature": self._config.temperature}, given):
            settings |= {name: value for name, value in source.items() if value is not None}
        settings["top_k"] = max(settings.get("top_k", 0), 0)
        if not all(
            key.isascii() and key.isdigit() and len(key) < 10 and int(key) < self._language.vocabulary
            for key in body.logit_bias
        ):
            raise Refused(400, "logit_bias: its keys must be ids of the model's tokens.", "invalid_value", "logit_bias")
        rest |= settings | {"logit_bias": {int(key): bias for key, bias in body.logit_bias.items()}, "grammar": grammar}
        rest |= {"presence_penalty": body.presence_penalty, "frequency_penalty": body.frequency_penalty}
        seed, stop_ids = (
            secrets.randbits(63) if body.seed is None else body.seed,
            [] if body.ignore_eos and not grammar else ends,
        )
        most = min(most, context - len(prompt))
        return [Sampling(most, seed=derive(seed, index), stop_ids=stop_ids, **rest) for index in range(body.n)]


def prompts_of(body: Completion) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        # It runs on the event loop, for up to 2 million ids.
        return isinstance(value, list) and set(map(type, value)) <= {int}

    if isinstance(body.prompt, str) or is_ids(body.prompt):
        return [body.prompt]
    prompts = body.prompt
    if not all(isinstance(prompt, str) or is_ids(prompt) for prompt in prompts):
        raise Refused(400, "prompt must be a text, token ids, or a list of those.", "invalid_value", "prompt")
    return list(prompts)


def _schema_of(body: Generation) -> dict[str, Any] | None:
    if not body.response_format or body.response_format.type == "text":
        return None
    if body.response_format.type == "json_object":
        return {"type": "object"}
    if not body.response_format.json_schema:
        raise Refused(400, "response_format needs json_schema.", "invalid_value", "response_format")
    return body.response_format.json_schema.given


def _tools_of(body: ChatCompletion) -> list[dict[str, Any]]:
    tools = read_tools(body.tools)
    for function in (tool["function"] for tool in tools):
        if not (
            isinstance(function, dict)
            and isinstance(function.get("name"), str)
            and isinstance(function.get("parameters") or {}, dict)
        ):
            raise Refused(
                400,
                "Each tool needs a function with a name, and an object as its parameters.",
                "invalid_value",
                "tools",
            )
    return tools


def _is_chosen(tool: dict[str, Any], body: ChatCompletion) -> bool:
    choice = body.tool_choice
    return tool["function"]["name"] == choice.function.name if isinstance(choice, NamedTool) else choice != "none"
