"""OpenAI and ShareGPT turns, brought into the one form that chat templates take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from atoll.core.records import BadRecord
from atoll.core.values import as_fields, as_structure, as_text, check_json, is_blank, is_null

Message = dict[str, Any]
"""`role` and `content` are always text. `weight` is present, as 0, on an answer that has no loss."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_TRAIN_MARKS = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask", "has_loss", "compute_loss"),
    *("calculate_loss", "train", "trainable", "training", "train_on", "learn", "label"),
)
"""Keys with which data sets say whether a turn is trained on."""
_SKIP_MARKS = ("masked", "no_loss", "skip_loss")
_UNREAD_MARKS = ("mask", "train_detail", "training_detail")
"""Tools disagree on which way `mask` points, and the others mark parts of a turn."""
_MARKS = frozenset((*_TRAIN_MARKS, *_SKIP_MARKS, *_UNREAD_MARKS))
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_RENDERER_ARGUMENTS = (
    *("self", "messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    template_kwargs: Mapping[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`. `read_template_kwargs` checks them."""


def read_template_kwargs(value: Any) -> dict[str, Any]:
    """The `chat_template_kwargs` of a row or a request. A null stands for a variable that is not set."""
    if is_blank(value):
        return {}
    variables = as_structure(value, dict, "chat_template_kwargs")
    check_json(variables, "chat_template_kwargs")
    for name in variables:
        if name in _RENDERER_ARGUMENTS:
            raise BadRecord(f"chat_template_kwargs cannot set {name!r}, which is no template variable. Remove it.")
    return {name: item for name, item in variables.items() if item is not None}


def read_turns(value: Any, what: str) -> list[Message]:
    turns = as_structure(value, list, what)
    return [_message(turn, f"turn {number} of {what}") for number, turn in enumerate(turns, start=1)]


def read_tools(value: Any) -> list[dict[str, Any]]:
    if is_blank(value):
        return []
    tools = [as_structure(tool, dict, "each tool") for tool in as_structure(value, list, "the list of tools")]
    check_json(tools, "the list of tools")
    return [{"type": "function", "function": tool.get("function", tool)} for tool in tools]


def _message(turn: Any, what: str) -> Message:
    fields = as_fields(turn, what)
    speaker = as_text(fields.get("role", fields.get("from")), f"the role in {what}").strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"{what} has the unknown role {speaker[:40]!r}. Use system, user, assistant or tool.")
    role = _ROLES[speaker]
    content = fields.get("content", fields.get("value"))
    message: Message = {"role": role}
    for key in ("name", "tool_call_id"):
        if key in fields:
            message[key] = as_text(fields[key], f"the {key} in {what}")

    if role == "assistant":
        calls = fields.get("tool_calls") or ([fields["function_call"]] if fields.get("function_call") else [])
        if speaker == "function_call":
            calls = content if str(content).lstrip().startswith("[") else [content]
            content = None
        if calls:
            listed = as_structure(calls, list, f"the tool calls in {what}")
            message["tool_calls"] = [_call(call, f"a tool call in {what}") for call in listed]
            content = "" if content is None else content
        reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
        if reasoning:
            message["reasoning_content"] = as_text(reasoning, f"the reasoning in {what}")
        if not _is_trained(fields, what):
            message["weight"] = 0
        if isinstance(content, list) and not _are_parts_trained(content, what):
            message["weight"] = 0
    message["content"] = _content(content, f"the content of {what}")
    return message


def _is_trained(fields: dict[str, Any], what: str) -> bool:
    is_trained = True
    for key in sorted(_MARKS & fields.keys()):
        value = fields[key]
        if is_null(value) or value == []:
            continue
        if key in _UNREAD_MARKS:
            raise BadRecord(f"atoll cannot follow {key!r} in {what}. Mark whole responses, with a weight of 0 or 1.")
        truth = _TRUTH.get(str(value).lower())
        if truth is None and key == "label":
            continue  # An annotation, such as a topic.
        if truth is None:
            raise BadRecord(f"the {key} in {what} must be 0 or 1, but it is {str(value)[:40]}.")
        if truth == (key in _SKIP_MARKS):
            is_trained = False
    return is_trained


def _are_parts_trained(parts: list[Any], what: str) -> bool:
    marks = {_is_trained(as_fields(part, what), what) if isinstance(part, dict) else True for part in parts}
    if len(marks) > 1:
        raise BadRecord(f"only some parts of {what} are marked for training. Mark whole responses.")
    return False not in marks


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, what)
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else as_fields(part, f"each part of {what}")
        kind = str(fields.get("type", "text")).lower()
        if kind not in ("text", "input_text", "output_text"):
            raise BadRecord(f"{what} has a part of type {kind[:40]!r}. atoll reads only text parts: remove it.")
        texts.append(as_text(fields.get("text", fields.get("value", fields.get("content"))), f"a text part of {what}"))
    return "".join(texts)


def _call(call: Any, what: str) -> dict[str, Any]:
    outer = as_fields(call, what)
    function = as_fields(outer["function"], what) if "function" in outer else outer
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else as_structure(given, dict, f"the arguments of {what}")
    check_json(arguments, what)
    name = as_text(function.get("name"), f"the name of {what}")
    identity = {"id": as_text(outer["id"], f"the id of {what}")} if "id" in outer else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}
