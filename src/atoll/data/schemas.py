"""Recognises a record by its columns, and turns it into a text or a chat."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from atoll.chat.messages import Chat, Message, read_tools, read_turns
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, Notes
from atoll.core.values import as_structure, as_text, is_blank, plain_name

_USUAL_PAIRS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
]
_OTHER_PAIRS = product(("instruction", "prompt", "question", "input"), ("output", "response", "completion", "answer"))
# In order of preference. Text is last, since many files carry a ready-formatted copy of each pair under that name.
_SCHEMAS: list[tuple[str, ...]] = [("messages",), ("conversations",), *_USUAL_PAIRS, *_OTHER_PAIRS, ("text",)]
_OPTIONAL = ("system", "tools", "input", "history")
_NAMES = list(dict.fromkeys([*(name for schema in _SCHEMAS for name in schema), *_OPTIONAL]))
_ALIASES = {"conversation": "conversations", "functions": "tools"}


class Columns:
    """`renames` maps atoll's column names to the file's. Letter case matters in neither."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        self.renames = {plain_name(ours): plain_name(theirs) for ours, theirs in renames.items()}
        for ours in self.renames:
            if ours not in _NAMES:
                raise UserError(
                    f"--columns cannot set {ours!r}. Write atoll's name first and the file's second, as in "
                    f"--columns prompt=YOURS,completion=YOURS. atoll's names are: {', '.join(_NAMES)}."
                )
        asked = set(self.renames) - set(_OPTIONAL)
        self._schemas = [schema for schema in _SCHEMAS if asked <= set(schema)]
        if not self._schemas:
            raise UserError(
                f"--columns sets {' and '.join(sorted(asked))}, which do not go together. "
                "Set text, or messages, or prompt and completion."
            )

    def is_header(self, names: Sequence[str]) -> bool:
        return self._schema(self._ours(names)) is not None

    def read(self, fields: dict[str, Any], notes: Notes) -> tuple[str, str | Chat]:
        """The name of the record's schema, and its content."""
        theirs = self._ours(fields)
        schema = self._schema(theirs)
        if schema is None:
            raise self._unknown(fields)
        used = [*schema, *(name for name in self._optional(schema) if name in theirs)]
        for name in used:
            if len(theirs[name]) > 1:
                raise BadRecord(f"the columns {_listed(theirs[name])} both stand for {name!r}. Rename one.")
        for name in fields.keys() - {theirs[name][0] for name in used}:
            if name:
                notes.ignore_column(name)
        values = {name: (fields[theirs[name][0]], repr(theirs[name][0])) for name in used}
        if schema == ("text",):
            return "text", as_text(*values["text"])
        return "sharegpt" if schema == ("conversations",) else "/".join(schema), _chat(schema, values)

    def _ours(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of atoll's names, the file's columns that stand for it."""
        found: dict[str, list[str]] = {}
        for name in names:
            plain = plain_name(name)
            renamed = [ours for ours, theirs in self.renames.items() if theirs == plain]
            own = _ALIASES.get(plain, plain)
            for ours in renamed or ([] if own in self.renames else [own]):
                found.setdefault(ours, []).append(name)
        return found

    def _schema(self, present: Mapping[str, object]) -> tuple[str, ...] | None:
        if not all(name in present for name in self.renames):
            return None
        return next((schema for schema in self._schemas if all(name in present for name in schema)), None)

    def _optional(self, schema: tuple[str, ...]) -> list[str]:
        if len(schema) == 1:
            return [] if schema == ("text",) else ["system", "tools"]
        has_input = schema[0] == "instruction" or ("input" in self.renames and schema[0] != "input")
        return [name for name in _OPTIONAL if name != "input" or has_input]

    def _unknown(self, fields: dict[str, Any]) -> BadRecord:
        names = [name for name in fields if name]
        missing = [theirs for theirs in self.renames.values() if theirs not in map(plain_name, names)]
        if missing:
            problem = f"--columns names {_listed(missing)}, but the columns are {_listed(names)}."
        else:
            problem = (
                f"the columns {_listed(names)} are not ones that atoll knows: text; messages; conversations; "
                "instruction and output; prompt and completion; question and answer."
            )
        # Columns of words are likelier to be the content than columns of numbers or ids.
        wordy = [name for name in names if isinstance(fields[name], str) and " " in fields[name].strip()]
        lists = [name for name in names if isinstance(fields[name], list) and fields[name]]
        first, *rest = [name[:40] for name in (wordy if len(wordy) > 1 else names)] or ["YOURS"]
        if lists and isinstance(item := fields[lists[0]][0], dict):
            if self.is_header(list(item)):
                return BadRecord(f"the records are inside {lists[0]!r}. Save that list as the whole file.")
            example = f"messages={lists[0]}"
        else:
            example = f"prompt={first},completion={rest[0]}" if rest else f"text={first}"
        return BadRecord(f"{problem} Say which is which, as in --columns {shlex.quote(example)}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (" and more" if len(names) > 20 else "")


def _chat(schema: tuple[str, ...], values: dict[str, tuple[Any, str]]) -> Chat:
    """`values` holds each column's value, and its name for use in errors."""
    given = {name: value for name, value in values.items() if name in schema or not is_blank(value[0])}
    if len(schema) == 1:
        messages = read_turns(*given[schema[0]])
    else:
        prompt = _side("user", *given[schema[0]])
        if "input" in given and schema[0] != "input" and prompt:
            prompt[-1]["content"] = "\n\n".join(filter(None, [prompt[-1]["content"], as_text(*given["input"])]))
        # Answers inside a prompt are examples to follow, not targets.
        prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        history = _history(*given["history"]) if "history" in given else []
        messages = [*history, *prompt, *_side("assistant", *given[schema[1]])]
    if "system" in given and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": as_text(*given["system"])})
    return Chat(messages, read_tools(given["tools"][0]) if "tools" in given else [])


def _side(role: str, value: Any, what: str) -> list[Message]:
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return read_turns(value, what)
    return [{"role": role, "content": as_text(value, what)}]


def _history(value: Any, what: str) -> list[Message]:
    messages = []
    for pair in as_structure(value, list, what):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"each item of {what} must be a list of a prompt and its answer.")
        messages += [*_side("user", pair[0], what), *_side("assistant", pair[1], what)]
    return messages
