"""Turns an HTTP request's body into its choices, each with a tokenized prompt and sampling parameters."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from atoll.chat.messages import Chat, read_template_kwargs, read_turns
from atoll.chat.replies.grammar import ReplyRules
from atoll.chat.replies.parser import ReplyParser
from atoll.chat.template import leading_ids
from atoll.config.serve import ServeConfig
from atoll.core.errors import UserError
from atoll.serving.api.bodies import ChatCompletionBody, CompletionBody, GenerationBody
from atoll.serving.api.constraints import constraint_of
from atoll.serving.api.decoding import DecodingSettings
from atoll.serving.api.errors import ApiError
from atoll.serving.api.reply_rules import rules_of, tools_of
from atoll.serving.detokenizer import TextStream, TextStreamFactory
from atoll.serving.generation_config import GenerationDefaults, read_generation_config
from atoll.serving.messages import SamplingParams
from atoll.serving.model_info import ModelInfo

_MAX_PROMPT_LOGPROBS = 500_000


@dataclass(frozen=True)
class Choice:
    """One completion that a request asks for. There are `n` for each prompt."""

    prompt: list[int]
    sampling: SamplingParams
    text_stream: TextStream
    parser: ReplyParser | None = None
    """Finds reasoning and tool calls in a chat completion."""


class RequestBuilder:
    def __init__(self, config: ServeConfig, model_info: ModelInfo) -> None:
        self._config = config
        self._model_info = model_info
        self._defaults = GenerationDefaults.of(
            read_generation_config(model_info.folder), config.override_generation_config
        )
        self._text_streams = TextStreamFactory(model_info.tokenizer)
        self._bos = leading_ids(model_info.tokenizer)

    def for_completion(self, body: CompletionBody, context: int) -> list[Choice]:
        model_info = self._model_info
        decoding = self._decoding_settings(body, context)
        constraint = constraint_of(body)
        grammar = constraint.grammar(model_info.grammars) if constraint else None
        decode = partial(model_info.decode, keeps_special=not body.skip_special_tokens)
        scores_prompt = body.echo and body.logprobs is not None
        choices = []
        num_logprobs = 0
        for given in prompts_of(body):
            prompt = decoding.truncated(self._completion_ids(given, body.add_special_tokens))
            if scores_prompt:
                num_logprobs += body.n * len(prompt) * (1 + (body.logprobs or 0))
            if num_logprobs > _MAX_PROMPT_LOGPROBS:
                raise ApiError(
                    400,
                    f"echo would return more than {_MAX_PROMPT_LOGPROBS:,} log-probabilities. Ask for fewer.",
                )
            all_params = decoding.sampling_params(
                prompt, model_info.stop_ids, grammar, logprobs=body.logprobs, scores_prompt=scores_prompt
            )
            for sampling in all_params:
                choices.append(Choice(prompt, sampling, decoding.text_stream(decode, prompt, sampling.stop_ids)))
        return choices

    def for_chat(self, body: ChatCompletionBody, context: int) -> list[Choice]:
        model_info = self._model_info
        decoding = self._decoding_settings(body, context)
        turns = _turns_of(body)
        tools = tools_of(body)
        rules = rules_of(body, tools, model_info.grammars)
        prompt = decoding.truncated(self._chat_ids(body, turns, tools if rules.tools else []))
        grammar = self._chat_grammar(body, prompt, rules)
        decode = model_info.replies.decoder(with_calls=bool(rules.tools))
        if not body.skip_special_tokens:
            decode = partial(model_info.decode, keeps_special=True)
        logprobs = body.top_logprobs if body.logprobs else None
        before = prompt if body.continue_final_message else []
        parsers = model_info.replies.parsers(prompt, rules)
        return [
            Choice(prompt, sampling, decoding.text_stream(decode, before, sampling.stop_ids), next(parsers))
            for sampling in decoding.sampling_params(prompt, model_info.chat_stop_ids, grammar, logprobs=logprobs)
        ]

    def _chat_grammar(self, body: ChatCompletionBody, prompt: list[int], rules: ReplyRules) -> str | None:
        model_info = self._model_info
        if not rules.needs_grammar:
            return None
        constraint = constraint_of(body)
        if constraint and not (rules.tools or model_info.replies.may_reason):
            return constraint.grammar(model_info.grammars)
        return model_info.replies.grammar(prompt, rules, model_info.chat_stop_ids, model_info.stop_ids)

    def _decoding_settings(self, body: GenerationBody, context: int) -> DecodingSettings:
        return DecodingSettings(body, context, self._config, self._model_info, self._defaults, self._text_streams)

    def _completion_ids(self, given: str | list[int], adds_bos: bool) -> list[int]:
        if not isinstance(given, str):
            return self._model_info.checked(given)
        ids = self._model_info.text_ids(given)
        if adds_bos or not self._bos or given.startswith(self._model_info.tokenizer.bos_token):
            return ids
        return self._model_info.checked(ids[1:])

    def _chat_ids(self, body: ChatCompletionBody, turns: list[Any], tools: list[Any]) -> list[int]:
        ids = self._model_info.chat_ids(
            Chat(turns, tools, read_template_kwargs(body.template_kwargs)),
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=body.continue_final_message,
        )
        return self._bos + ids if body.add_special_tokens else ids


def _turns_of(body: ChatCompletionBody) -> list[Any]:
    # A client sends back an empty completion with null content.
    messages = [
        turn | {"content": turn.get("content") or ""} if turn.get("role") == "assistant" else turn
        for turn in body.messages
    ]
    try:
        return read_turns(messages, "messages")
    except UserError as error:
        raise ApiError(400, str(error), "invalid_value", "messages") from None


def prompts_of(body: CompletionBody) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        # It runs on the event loop, for up to 2 million ids.
        return isinstance(value, list) and set(map(type, value)) <= {int}

    if isinstance(body.prompt, str) or is_ids(body.prompt):
        return [body.prompt]
    prompts = body.prompt
    if not all(isinstance(prompt, str) or is_ids(prompt) for prompt in prompts):
        raise ApiError(400, "prompt must be a text, token ids, or a list of those.", "invalid_value", "prompt")
    return list(prompts)
