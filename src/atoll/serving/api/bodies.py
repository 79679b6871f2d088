"""The request bodies, and limits on their size. Nulls count as absent, and fields with no effect here are ignored."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from atoll.serving.api.errors import ApiError
from atoll.serving.api.unsupported import refuse_unsupported

B = TypeVar("B", bound="RequestBody")
MAX_CHOICES = 128
_MAX_CONTAINERS = 200_000
_MAX_COMMAS = 2_000_000
_MAX_ENTRIES = 20_000
_MAX_COLONS = 500_000
_MAX_PARTS = 50_000
_MAX_NESTED_VALUES = 400_000
_Stop = Annotated[str, Field(max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TokenId = Annotated[int, Field(ge=0)]
_Source = Annotated[str, Field(max_length=2_000_000)]
_Choices = Annotated[list[Annotated[str, Field(max_length=4096)]], Field(min_length=1, max_length=_MAX_ENTRIES)]
_NumTopLogprobs = Annotated[int, Field(ge=0, le=20)]


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


# These describe fields in /openapi.json. They are checked later, by code that gives better messages.
_TEXT = {"type": "string"}
_TOKEN_IDS = _array({"type": "integer", "minimum": 0})
_PROMPT = {"anyOf": [_TEXT, _TOKEN_IDS, _array({"anyOf": [_TEXT, _TOKEN_IDS]})]}
_CALL = _object(["function"], id=_TEXT, function=_object(["name"], name=_TEXT, arguments=_TEXT))
_MESSAGE = _object(
    ["role"],
    role={"enum": ["system", "developer", "user", "assistant", "tool"]},
    content={"anyOf": [_TEXT, _array(_object(["text"], type={"const": "text"}, text=_TEXT)), {"type": "null"}]},
    name=_TEXT,
    tool_calls=_array(_CALL),
    tool_call_id=_TEXT,
)
_FUNCTION = _object(["name"], name=_TEXT, description=_TEXT, parameters={"type": "object"})
_TOOL = _object(["function"], type={"const": "function"}, function=_FUNCTION)


def _has_too_many_values(value: Any) -> bool:
    count = 0
    containers = [value] if isinstance(value, list | dict) else []
    while containers:
        container = containers.pop()
        count += len(container)
        if count > _MAX_NESTED_VALUES:
            return True
        items = container.values() if isinstance(container, dict) else container
        containers += [item for item in items if isinstance(item, list | dict)]
    return False


class RequestBody(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # pydantic would first make an error of each bad entry.
        for key, value in given.items():
            if key != "prompt" and isinstance(value, list | dict) and len(value) > _MAX_ENTRIES:
                raise ApiError(400, f"{key[:80]} has more than {_MAX_ENTRIES:,} entries.", "invalid_value", key[:80])
            # A chat template would go through them all in Python, which holds up the engine.
            if key in ("messages", "tools", "chat_template_kwargs", "documents") and _has_too_many_values(value):
                raise ApiError(400, f"{key} holds more than {_MAX_NESTED_VALUES:,} values.", "invalid_value", key)
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(RequestBody):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(RequestBody):
    given: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(RequestBody):
    json_schema: dict[str, Any] | _Source | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Source | None = None
    choice: _Choices | None = None
    grammar: _Source | None = None
    disable_additional_properties: Literal[False] = False
    whitespace_pattern: None = None
    structural_tag: None = None


class GenerationBody(RequestBody):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0, le=2**30)] | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Annotated[int, Field(gt=0, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stop_token_ids: Annotated[list[_TokenId], Field(max_length=256)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    bad_words: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=1024)] = []
    allowed_token_ids: Annotated[list[_TokenId], Field(min_length=1)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)] = {}
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=4096)] = ""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=lambda: StructuredOutputs.model_validate({}))
    guided_json: dict[str, Any] | _Source | None = None
    guided_regex: _Source | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Source | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _only_supported(cls, given: Any) -> Any:
        if isinstance(given, dict):
            refuse_unsupported(given, cls.model_fields)
        return given

    @model_validator(mode="after")
    def _returns_every_choice(self) -> "GenerationBody":
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of must equal n here.", "unsupported_value", "best_of")
        return self

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[Any], WithJsonSchema(_PROMPT)]
    logprobs: _NumTopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True


class Function(RequestBody):
    name: str


class NamedTool(RequestBody):
    function: Function


class ChatCompletionBody(GenerationBody):
    messages: Annotated[list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: _NumTopLogprobs = 0
    tools: Annotated[list[Annotated[dict[str, Any], WithJsonSchema(_TOOL)]], Field(max_length=1024)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> "ChatCompletionBody":
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message does not work with add_generation_prompt. Leave one of them out."
            raise ApiError(400, message, "invalid_value", "continue_final_message")
        return self

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """As in vLLM, `reasoning_effort` also turns reasoning on or off for templates that have only that switch."""
        variables = dict(self.chat_template_kwargs)
        if self.reasoning_effort:
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
            variables["reasoning_effort"] = self.reasoning_effort
        if self.documents is not None:
            variables["documents"] = self.documents
        return variables

    @model_validator(mode="after")
    def _with_few_parts(self) -> "ChatCompletionBody":
        lists = (value for message in self.messages for value in message.values() if isinstance(value, list))
        if sum(map(len, lists)) > _MAX_PARTS:
            raise ApiError(400, f"messages has more than {_MAX_PARTS:,} parts and calls.", "invalid_value", "messages")
        return self


class UnloadAdapterBody(RequestBody):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


def parse(kind: type[B], content: bytes) -> B:
    if content.count(b"[") + content.count(b"{") > _MAX_CONTAINERS or content.count(b",") > _MAX_COMMAS:
        raise ApiError(
            413, f"The body has more than {_MAX_CONTAINERS:,} brackets or {_MAX_COMMAS:,} commas.", "request_too_large"
        )
    if content.count(b":") > _MAX_COLONS:
        raise ApiError(413, f"The body has more than {_MAX_COLONS:,} colons.", "request_too_large")
    try:
        return kind.model_validate(msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf")))
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        reason = first["msg"] if param else "it must be a JSON object"
        if param == "structured_outputs" and first["loc"][1:]:
            reason = f"{first['loc'][1]}: {reason}"
        raise ApiError(400, f"{param or 'The body'}: {reason}.", "invalid_value", param) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON that can be read: {error}.", "invalid_json") from None
