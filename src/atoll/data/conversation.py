"""Builds a conversation from the values of a record's columns."""

import re
from contextlib import suppress
from typing import Any

from atoll.chat.messages import Chat, Message, read_template_kwargs, read_tools, read_turns
from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import as_structure, as_text
from atoll.data.extra_columns import LEAVE_OUT, as_context, is_copied_in, last_answer, same_turns

CHOSEN_ALONE = "Preference pairs that are trained on their `chosen` response alone"
_LIST_OF_TEXTS = re.compile(r'\s*\[\s*("|\]\s*$)')
_START_OF_TURNS = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|name|tool_calls|reasoning_content)["']""", re.IGNORECASE
)
_SPEAKER = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model|function_call)["']""", re.IGNORECASE
)

ColumnValues = dict[str, tuple[Any, str]]
"""By atoll's name, a column's value and what errors call it."""


def build_chat(schema: tuple[str, ...], given: ColumnValues, notes: ReadNotes) -> Chat:
    if len(schema) == 1:
        messages = read_turns(*given[schema[0]])
        _add_inputs(messages, given, schema)
    else:
        prompt = prompt_turns(*given[schema[0]])
        answer = _answer_turns(*given[schema[1]], prompt) if schema[1] in given else []
        _add_inputs(prompt, given, schema)
        # Answers inside a prompt are examples to follow, not targets.
        messages = [*as_context(prompt), *answer]
    if "chosen" in given or "rejected" in given:
        messages = _with_preference(messages, given, notes)
    if "history" in given and len(schema) > 1:
        messages = [*_history_turns(*given["history"]), *messages]
    if "system" in given:
        messages = with_system(messages, as_text(*given["system"]))
    tools = read_tools(given["tools"][0]) if "tools" in given else []
    variables = read_template_kwargs(given["chat_template_kwargs"][0]) if "chat_template_kwargs" in given else {}
    return Chat(messages, tools, variables)


def _add_inputs(messages: list[Message], given: ColumnValues, schema: tuple[str, ...]) -> None:
    """`input` and `context` follow the user's words: a prompt's last, or a conversation's first."""
    user_turns = [turn for turn in messages if turn["role"] == "user"] or messages
    for name in ("input", "context"):
        if name not in given or name in schema or not user_turns:
            continue
        text = _input_text(*given[name])
        if schema[0] == "instruction" or not is_copied_in(text, messages):
            turn = user_turns[0] if len(schema) == 1 else user_turns[-1]
            turn["content"] = "\n\n".join(filter(None, [turn["content"], text]))


def _input_text(value: Any, what: str) -> str:
    """A list, such as of passages or choices, gives a line for each item."""
    if isinstance(value, str) and _LIST_OF_TEXTS.match(value):
        with suppress(BadRecord):
            return _input_text(as_structure(value, list, what), what)
    try:
        return "\n".join(as_text(item, what) for item in (value if isinstance(value, list) else [value]))
    except BadRecord as error:
        raise BadRecord(f"{error} To leave it out, add --columns NAME={LEAVE_OUT}.") from None


def with_system(messages: list[Message], system: str) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    own = messages[0]["content"]
    if system.strip() in own:
        return messages
    return [{**messages[0], "content": "\n\n".join(filter(None, [system, own]))}, *messages[1:]]


def _with_preference(messages: list[Message], given: ColumnValues, notes: ReadNotes) -> list[Message]:
    """Of a preference pair, only `chosen` is a good answer."""
    answers = {
        name: last_answer(turns_in(*given[name]) or [{"role": "assistant", "content": given[name][0]}])
        for name in ("chosen", "rejected")
        if name in given
    }
    # A flag or a score under one of these names is no answer.
    answers = {name: turns for name, turns in answers.items() if turns and isinstance(turns[0]["content"], str)}
    own = last_answer(messages)
    is_rejected = "rejected" in answers and same_turns(own, answers["rejected"])
    has_good_answer = bool(own) and own[-1]["role"] == "assistant" and not is_rejected
    if not answers or has_good_answer or same_turns(own, answers.get("chosen", [])):
        return messages
    if "chosen" not in answers:
        return as_context(messages)
    notes.count(CHOSEN_ALONE)
    prompt = messages[: len(messages) - len(own)] if is_rejected else messages
    return [*as_context(prompt), *read_turns(answers["chosen"], given["chosen"][1])]


def prompt_turns(value: Any, what: str) -> list[Message]:
    return turns_in(value, what) or [{"role": "user", "content": as_text(value, what)}]


def _answer_turns(value: Any, what: str, prompt: list[Message]) -> list[Message]:
    turns = turns_in(value, what)
    if len(turns) > len(prompt) and same_turns(turns[: len(prompt)], prompt):
        turns = turns[len(prompt) :]
    # Text that holds a whole dialogue in JSON is what the model is to write.
    if turns and (turns[0]["role"] == "assistant" or not isinstance(value, str)):
        return turns
    return [{"role": "assistant", "content": as_text(value, what)}]


def turns_in(value: Any, what: str) -> list[Message]:
    """The turns in a list or a table's cell. Text gives none."""
    if isinstance(value, str) and is_written_turns(value):
        value = as_structure(value, list if value.lstrip().startswith("[") else dict, f"{what}, which holds turns,")
        if not all(map(_is_turn, value if isinstance(value, list) else [value])):
            return []
    if _is_turn(value):
        value = [value]
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return read_turns(value, what)
    return []


def _is_turn(value: Any) -> bool:
    keys = {str(key).lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls", "function_call"})


def is_written_turns(cell: str) -> bool:
    return bool(_START_OF_TURNS.match(cell) and cell.rstrip().endswith(("]", "}")) and _SPEAKER.search(cell))


def _history_turns(value: Any, what: str) -> list[Message]:
    messages = []
    for pair in as_structure(value, list, what):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"each item of {what} must be a list of a prompt and its response.")
        prompt = prompt_turns(pair[0], what)
        messages += [*prompt, *_answer_turns(pair[1], what, prompt)]
    return messages
