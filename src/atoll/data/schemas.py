"""Recognizes a record by its columns, and turns it into a text or a chat."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from atoll.chat.messages import Chat, Message, read_template_kwargs, read_tools, read_turns
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import as_structure, as_text, is_blank, plain_name
from atoll.data.extra_columns import (
    LEAVE_OUT,
    as_context,
    is_copied_in,
    is_good_label,
    is_weighted,
    last_answer,
    refuse_unread_input,
    same_turns,
)
from atoll.data.splits import SPLIT_COLUMN, split_of_row

_USUAL_PAIRS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
]
_ANSWER_COLUMNS = ("output", "response", "completion", "answer")
_OTHER_PAIRS = product(("instruction", "prompt", "question", "input"), _ANSWER_COLUMNS)
# In order of preference. Text is last, since many files carry a ready-formatted copy of each pair under that name.
_SCHEMAS: list[tuple[str, ...]] = [("messages",), ("conversations",), *_USUAL_PAIRS, *_OTHER_PAIRS, ("text",)]
_OPTIONAL_COLUMNS = (
    *("system", "tools", "input", "context", "history", "chat_template_kwargs"),
    *("label", "weight", "chosen", "rejected"),
)
_PROMPT_COLUMNS = ("messages", "conversations", "prompt", "question", "instruction", "text")
"""In order of preference, for a row that is read without its answer."""
_CHAT_COLUMNS = ("system", "tools", "input", "context", "history", "chat_template_kwargs")
_KNOWN_COLUMNS = list(dict.fromkeys([*(name for schema in _SCHEMAS for name in schema), *_OPTIONAL_COLUMNS]))
_ALIASES = {
    "conversation": "conversations",
    "functions": "tools",
    **dict.fromkeys(("system_prompt", "system_message", "system_instruction"), "system"),
    "passage": "context",
    "kto_tag": "label",
    **dict.fromkeys(("loss_weight", "sample_weight"), "weight"),
    "chosen_response": "chosen",
    "rejected_response": "rejected",
}
_LIST_OF_TEXTS = re.compile(r'\s*\[\s*("|\]\s*$)')
_START_OF_TURNS = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|name|tool_calls|reasoning_content)["']""", re.IGNORECASE
)
_SPEAKER = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model|function_call)["']""", re.IGNORECASE
)

_ColumnValues = dict[str, tuple[Any, str]]
"""By atoll's name, a column's value and what errors call it."""


class ColumnMapping:
    """Matches a file's columns to a schema that atoll knows, and reads records by it.

    `renames` maps atoll's column names to the file's, and letter case matters in neither. A column of the file that is
    mapped to `LEAVE_OUT` is not read.
    """

    def __init__(self, renames: Mapping[str, str]) -> None:
        plain = {plain_name(ours): plain_name(theirs) for ours, theirs in renames.items()}
        self.renames = {ours: theirs for ours, theirs in plain.items() if theirs != LEAVE_OUT}
        self.left_out = sorted(plain.keys() - self.renames.keys())
        for ours in self.renames:
            if ours not in _KNOWN_COLUMNS:
                raise UserError(
                    f"--columns cannot set {ours!r}. Write atoll's name first and the file's second, as in "
                    f"--columns prompt=YOURS,completion=YOURS. atoll's names are: {', '.join(_KNOWN_COLUMNS)}."
                )
        asked = set(self.renames) - set(_OPTIONAL_COLUMNS)
        self._schemas = [schema for schema in _SCHEMAS if asked <= set(schema)]
        if not self._schemas:
            raise UserError(
                f"--columns sets {' and '.join(sorted(asked))}, which do not go together. "
                "Set text, or messages, or prompt and completion."
            )

    def is_header(self, names: Sequence[str]) -> bool:
        return self._find_schema(self._match_columns(names)) is not None

    def read(self, fields: dict[str, Any], notes: ReadNotes) -> tuple[str, str | Chat]:
        """The name of the record's schema, and its content."""
        matched = self._match_columns(fields)
        schema = self._find_schema(matched)
        if schema is None:
            raise self._unknown_columns_error(fields)
        used = [*schema, *(name for name in self._optional_columns(schema) if name in matched)]
        for name in used:
            if name not in schema:
                matched[name] = _distinct_columns(matched[name], fields)
            if len(matched[name]) > 1:
                raise _ambiguous_columns_error(name, matched[name])
        columns = {name: matched[name][0] for name in used}
        unread = {name: value for name, value in fields.items() if name and name not in columns.values()}
        for name in unread:
            if plain_name(name) != SPLIT_COLUMN or SPLIT_COLUMN in self.left_out or not split_of_row(fields):
                notes.ignore_column(name)
        given = {
            name: (fields[column], repr(column))
            for name, column in columns.items()
            if name in schema or not is_blank(fields[column])
        }
        if schema == ("text",):
            return "text", as_text(*given["text"])

        chat = _build_chat(schema, given, notes)
        unread = {name: value for name, value in unread.items() if plain_name(name) not in self.left_out}
        is_guessed_pair = len(schema) > 1 and schema[0] not in self.renames
        refuse_unread_input(unread, chat.messages, is_guessed_pair)
        if "label" in given and not is_good_label(given["label"][0], columns["label"], "label" in self.renames):
            notes.count("Rows whose label marks a bad response")
            chat = chat._replace(messages=as_context(chat.messages))
        if "weight" in given and not is_weighted(given["weight"][0], columns["weight"]):
            chat = chat._replace(messages=as_context(chat.messages))
        schema_name = "sharegpt" if schema == ("conversations",) else "/".join(schema)
        return schema_name, chat

    def has_prompt(self, names: Sequence[str]) -> bool:
        """As `is_header`, for a table that need have no answers."""
        present = self._match_columns(names)
        return self._prompt_column(present, present, prefers_pair=False) is not None

    def read_prompt(self, fields: dict[str, Any], as_chat: bool | None) -> tuple[str | Chat, set[str]]:
        """What `read` puts before the record's answer, which it need not have, and the columns that are not read.

        A conversation keeps its last turn. `as_chat` says whether a text in `prompt` or `text` is a user's turn, and
        by default it is one if an answer column stands beside it.
        """
        matched = self._match_columns(fields)
        if any(ours not in matched and ours not in _ANSWER_COLUMNS for ours in self.renames):
            raise self._unknown_columns_error(fields)
        given = _prompt_values(fields, matched)
        asked = self._prompt_column(given, matched, prefers_pair=as_chat is None)
        if asked is None:
            raise BadRecord(
                f"a row needs text in `prompt`, or `messages`. Its columns are {_quoted_names(list(fields))}. "
                "Say which it is with --columns prompt=YOURS."
            )
        pair = self._find_pair({asked}, matched)
        is_chat = bool(pair) if as_chat is None else as_chat
        is_chat = is_chat or asked not in ("prompt", "text") or "system" in matched or "tools" in matched
        content: str | Chat
        if is_chat or isinstance(given[asked][0], list) or _turns_in(*given[asked]):
            schema = (asked,) if asked in ("messages", "conversations") else (asked, "completion")
            used = [asked, *(name for name in self._optional_columns(schema) if name in _CHAT_COLUMNS)]
            content = _build_chat(schema, {name: given[name] for name in used if name in given}, ReadNotes())
        else:
            used = [asked, "input"]
            content = "\n\n".join(as_text(*given[name]) for name in used if name in given)
        read = {column for name in (*used, *(pair or ())) for column in matched.get(name, ())}
        return content, {name for name, value in fields.items() if name and name not in read and not is_blank(value)}

    def _prompt_column(self, given: Collection[str], present: Collection[str], prefers_pair: bool) -> str | None:
        pair = self._find_pair(given, present)
        named = [name for name in _PROMPT_COLUMNS if name in self.renames]
        alone = next((name for name in named or _PROMPT_COLUMNS if name in given), None)
        is_conversation = alone != "text" and (alone,) in self._schemas
        if pair and (alone is None or (prefers_pair and not is_conversation)):
            return pair[0]
        return alone

    def _find_pair(self, given: Collection[str], present: Collection[str]) -> tuple[str, ...] | None:
        """The prompt and answer columns that training would read. An answer that `--columns` names may be absent."""
        answers = {*present, *self.renames}
        pairs = (schema for schema in self._schemas if len(schema) == 2)
        return next((pair for pair in pairs if pair[0] in given and pair[1] in answers), None)

    def _match_columns(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of atoll's names, the file's columns that stand for it."""
        found: dict[str, list[str]] = {}
        for name in names:
            plain = plain_name(name)
            if plain in self.left_out:
                continue
            meanings = [ours for ours, theirs in self.renames.items() if theirs == plain]
            usual_meaning = _ALIASES.get(plain, plain)
            if not meanings and usual_meaning not in self.renames:
                meanings = [usual_meaning]
            for ours in meanings:
                found.setdefault(ours, []).append(name)
        return found

    def _find_schema(self, present: Mapping[str, object]) -> tuple[str, ...] | None:
        if not all(name in present for name in self.renames):
            return None
        return next((schema for schema in self._schemas if all(name in present for name in schema)), None)

    def _optional_columns(self, schema: tuple[str, ...]) -> list[str]:
        if schema == ("text",):
            return []
        # Beside whole conversations, these two are copies of their turns.
        copies = ("input", "history") if len(schema) == 1 else ()
        return [name for name in _OPTIONAL_COLUMNS if name not in (*schema, *copies)]

    def _unknown_columns_error(self, fields: dict[str, Any]) -> BadRecord:
        names = [name for name in fields if name]
        missing = [theirs for theirs in self.renames.values() if theirs not in map(plain_name, names)]
        if missing:
            problem = f"--columns names {_quoted_names(missing)}, but the columns are {_quoted_names(names)}."
        else:
            problem = (
                f"the columns {_quoted_names(names)} are not ones that atoll knows: text; messages; conversations; "
                "instruction and output; prompt and completion; question and answer."
            )
        # Columns of words are likelier to be the content than columns of numbers or ids.
        wordy = [name for name in names if isinstance(fields[name], str) and " " in fields[name].strip()]
        lists = [name for name in names if isinstance(fields[name], list) and fields[name]]
        first, *rest = [name[:40] for name in (wordy if len(wordy) > 1 else names)] or ["YOURS"]
        asked = [name for name in names if plain_name(name) in ("prompt", "question", "instruction", "input")]
        chosen = next((name for name in names if _ALIASES.get(plain_name(name), plain_name(name)) == "chosen"), None)
        if chosen:
            example = _preference_example(chosen, fields, asked or wordy)
        elif lists and isinstance(fields[lists[0]][0], dict):
            if self.is_header(list(fields[lists[0]][0])):
                return BadRecord(f"the records are inside {lists[0]!r}. Save that list as the whole file.")
            example = f"messages={lists[0]}"
        else:
            example = f"prompt={first},completion={rest[0]}" if rest else f"text={first}"
        return BadRecord(f"{problem} Say which is which, as in --columns {shlex.quote(example)}")


def _prompt_values(fields: dict[str, Any], matched: dict[str, list[str]]) -> _ColumnValues:
    """The values that may belong to a prompt. It narrows `matched` to the one column that holds each."""
    given: _ColumnValues = {}
    for name in matched.keys() & {*_PROMPT_COLUMNS, *_CHAT_COLUMNS}:
        column, *others = _distinct_columns(matched[name], fields)
        if others:
            raise _ambiguous_columns_error(name, matched[name])
        matched[name] = [column]
        value = fields[column]
        if not is_blank(value) or (name == "prompt" and isinstance(value, str) and value):
            given[name] = (value, repr(column))
    return given


def _preference_example(chosen: str, fields: dict[str, Any], prompts: list[str]) -> str:
    """Advice for a preference pair, which must never make `rejected` the answer."""
    prompts = [name for name in prompts if not plain_name(name).startswith(("chosen", "rejected"))]
    value = fields[chosen]
    holds_turns = isinstance(value, list) or (isinstance(value, str) and _is_written_turns(value))
    if prompts:
        return f"prompt={prompts[0]},completion={chosen}"
    return f"messages={chosen}" if holds_turns else f"text={chosen}"


def _distinct_columns(columns: list[str], fields: dict[str, Any]) -> list[str]:
    """One column for each value that is not blank, or else the first."""
    if len(columns) < 2:
        return columns
    by_value = {str(fields[column]): column for column in columns if not is_blank(fields[column])}
    return list(by_value.values()) or columns[:1]


def _ambiguous_columns_error(name: str, columns: list[str]) -> BadRecord:
    return BadRecord(f"the columns {_quoted_names(columns)} both stand for {name!r}. Rename one.")


def _quoted_names(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return f"{shown} and more" if len(names) > 20 else shown


def _build_chat(schema: tuple[str, ...], given: _ColumnValues, notes: ReadNotes) -> Chat:
    if len(schema) == 1:
        messages = read_turns(*given[schema[0]])
        _add_inputs(messages, given, schema)
    else:
        prompt = _prompt_turns(*given[schema[0]])
        answer = _answer_turns(*given[schema[1]], prompt) if schema[1] in given else []
        _add_inputs(prompt, given, schema)
        # Answers inside a prompt are examples to follow, not targets.
        messages = [*as_context(prompt), *answer]
    if "chosen" in given or "rejected" in given:
        messages = _with_preference(messages, given, notes)
    if "history" in given and len(schema) > 1:
        messages = [*_history_turns(*given["history"]), *messages]
    if "system" in given:
        messages = _with_system(messages, as_text(*given["system"]))
    tools = read_tools(given["tools"][0]) if "tools" in given else []
    variables = read_template_kwargs(given["chat_template_kwargs"][0]) if "chat_template_kwargs" in given else {}
    return Chat(messages, tools, variables)


def _add_inputs(messages: list[Message], given: _ColumnValues, schema: tuple[str, ...]) -> None:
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


def _with_system(messages: list[Message], system: str) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    own = messages[0]["content"]
    if system.strip() in own:
        return messages
    return [{**messages[0], "content": "\n\n".join(filter(None, [system, own]))}, *messages[1:]]


def _with_preference(messages: list[Message], given: _ColumnValues, notes: ReadNotes) -> list[Message]:
    """Of a preference pair, only `chosen` is a good answer."""
    answers = {
        name: last_answer(_turns_in(*given[name]) or [{"role": "assistant", "content": given[name][0]}])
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
    notes.count("Preference pairs that are trained on their `chosen` response alone")
    prompt = messages[: len(messages) - len(own)] if is_rejected else messages
    return [*as_context(prompt), *read_turns(answers["chosen"], given["chosen"][1])]


def _prompt_turns(value: Any, what: str) -> list[Message]:
    return _turns_in(value, what) or [{"role": "user", "content": as_text(value, what)}]


def _answer_turns(value: Any, what: str, prompt: list[Message]) -> list[Message]:
    turns = _turns_in(value, what)
    if len(turns) > len(prompt) and same_turns(turns[: len(prompt)], prompt):
        turns = turns[len(prompt) :]
    # Text that holds a whole dialogue in JSON is what the model is to write.
    if turns and (turns[0]["role"] == "assistant" or not isinstance(value, str)):
        return turns
    return [{"role": "assistant", "content": as_text(value, what)}]


def _turns_in(value: Any, what: str) -> list[Message]:
    """The turns in a list or a table's cell. Text gives none."""
    if isinstance(value, str) and _is_written_turns(value):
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


def _is_written_turns(cell: str) -> bool:
    return bool(_START_OF_TURNS.match(cell) and cell.rstrip().endswith(("]", "}")) and _SPEAKER.search(cell))


def _history_turns(value: Any, what: str) -> list[Message]:
    messages = []
    for pair in as_structure(value, list, what):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"each item of {what} must be a list of a prompt and its response.")
        prompt = _prompt_turns(pair[0], what)
        messages += [*prompt, *_answer_turns(pair[1], what, prompt)]
    return messages
