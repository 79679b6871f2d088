"""Recognizes a record by its columns, and turns it into a text, a chat, a preference pair or a labeled response."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from atoll.chat.messages import Chat
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import as_text, is_blank, plain_name
from atoll.data.conversation import CHOSEN_ALONE, ColumnValues, build_chat, is_written_turns, turns_in
from atoll.data.extra_columns import (
    LEAVE_OUT,
    as_context,
    is_good_label,
    is_true_or_false,
    is_weighted,
    kto_label,
    leave_out_flag,
    refuse_unread_input,
    require_kto_label,
)
from atoll.data.preferences import CONVERSATION_COLUMNS, SIDES, Continuation, build_sides, with_final_response_only
from atoll.data.sources import DataSource, find_mapped_parts
from atoll.data.splits import SPLIT_COLUMN, Purpose, split_of_row

if TYPE_CHECKING:  # The checks at start-up do without numpy.
    from atoll.data.corpus import CorpusKind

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
_PAIR_PROMPT_COLUMNS = ("messages", "conversations", "prompt", "question", "instruction", "input", "text")
_CHAT_COLUMNS = ("system", "tools", "input", "context", "history", "chat_template_kwargs")
_KNOWN_COLUMNS = list(dict.fromkeys([*(name for schema in _SCHEMAS for name in schema), *_OPTIONAL_COLUMNS]))
_ALIASES = {
    "conversation": "conversations",
    "functions": "tools",
    **dict.fromkeys(("system_prompt", "system_message", "system_instruction"), "system"),
    "passage": "context",
    "kto_tag": "label",
    **dict.fromkeys(("loss_weight", "sample_weight"), "weight"),
    **dict.fromkeys(("chosen_response", "preferred_output"), "chosen"),
    **dict.fromkeys(("rejected_response", "non_preferred_output"), "rejected"),
}
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")

Content = str | Chat | Continuation


class Example(NamedTuple):
    """What becomes one row of a corpus."""

    contents: tuple[Content, ...]
    """One, or the chosen and the rejected one."""
    label: bool | None = None


class _SelectedColumns(NamedTuple):
    """A record, divided into what its schema reads and the rest."""

    given: ColumnValues
    columns: dict[str, str]
    """By atoll's name, the file's."""
    unread: dict[str, Any]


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
        matched = self._match_columns(names)
        return self._find_schema(matched) is not None or self._has_chosen(matched)

    def kind_of(self, fields: dict[str, Any]) -> "CorpusKind | None":
        """The kind of corpus that a record asks for. None if later records must tell."""
        matched = self._match_columns(fields)
        if self._is_pair(fields, matched):
            return "samples" if self.renames.keys() & set(_ANSWER_COLUMNS) else "pairs"
        if self._has_chosen(matched) and not self._find_schema(matched) and "rejected" not in self.left_out:
            return None  # This record alone may lack its rejected response.
        schema = self._labeled_schema(matched)
        if schema is None:
            return "samples"
        column = matched["label"][0]
        value = fields[column]
        if is_blank(value):
            return None
        judges_response = "label" in self.renames or plain_name(column) == "kto_tag" or is_true_or_false(value)
        return "labeled" if judges_response else "samples"

    def is_undesirable(self, fields: dict[str, Any]) -> bool:
        return any(kto_label(fields[column]) is False for column in self._match_columns(fields).get("label", ()))

    def read_as(self, kind: "CorpusKind", fields: dict[str, Any], notes: ReadNotes) -> tuple[str, list[Example]]:
        """The name of the record's schema, and the rows that it gives a corpus of this kind."""
        if kind == "samples":
            format, content = self.read(fields, notes)
            return format, [Example((content,))]
        matched = self._match_columns(fields)
        if self._is_pair(fields, matched):
            format, (chosen, rejected) = self._read_pair(fields, matched, notes)
            if kind == "pairs":
                return format, [Example((chosen, rejected))]
            notes.count("Preference pairs that are split into a desirable and an undesirable sample")
            return format, [Example((chosen,), True), Example((rejected,), False)]
        schema = self._labeled_schema(matched)
        if kind == "pairs" or schema is None:
            raise self._wrong_kind_error(kind, fields, matched)
        return self._read_labeled(schema, fields, matched, notes)

    def read(self, fields: dict[str, Any], notes: ReadNotes) -> tuple[str, Content]:
        """The name of the record's schema, and what supervised fine-tuning trains on."""
        matched = self._match_columns(fields)
        schema = self._find_schema(matched)
        if schema is None and self._has_chosen(matched):
            notes.count(CHOSEN_ALONE)
            format, sides = self._read_pair(fields, matched, notes)
            return format, sides[0]
        if schema is None:
            raise self._unknown_columns_error(fields)
        row = self._select(fields, matched, schema, self._optional_columns(schema), notes)
        if schema == ("text",):
            return "text", as_text(*row.given["text"])

        chat = self._read_chat(schema, row, notes)
        label = row.given.get("label")
        if label and not is_good_label(label[0], row.columns["label"], "label" in self.renames):
            notes.count("Rows whose label marks a bad response")
            chat = chat._replace(messages=as_context(chat.messages))
        elif label and kto_label(label[0]) is False:
            notes.count("Rows that are trained on, though --objective kto would take their label for undesirable")
        return _format_name(schema), _weighted(chat, row)

    def _read_chat(self, schema: tuple[str, ...], row: _SelectedColumns, notes: ReadNotes) -> Chat:
        chat = build_chat(schema, row.given, notes)
        is_guessed_pair = len(schema) > 1 and schema[0] not in self.renames
        refuse_unread_input(row.unread, chat.messages, is_guessed_pair)
        return chat

    def _read_labeled(
        self, schema: tuple[str, ...], fields: dict[str, Any], matched: dict[str, list[str]], notes: ReadNotes
    ) -> tuple[str, list[Example]]:
        is_plain = schema[0] == "text"
        optional = ["label", "weight"] if is_plain else self._optional_columns(schema)
        row = self._select(fields, matched, schema, [name for name in optional if name not in SIDES], notes)
        format = _format_name([*schema, "label"])
        if "label" not in row.given:
            notes.count("Rows left out because their label is empty")
            return format, []
        label = require_kto_label(row.given["label"][0], row.columns["label"])
        content: Chat | Continuation
        if is_plain:
            content = Continuation(as_text(*row.given["text"]), as_text(*row.given["completion"]))
        else:
            content = with_final_response_only(self._read_chat(schema, row, notes))
        return format, [Example((_weighted(content, row),), label)]

    def _read_pair(
        self, fields: dict[str, Any], matched: dict[str, list[str]], notes: ReadNotes
    ) -> tuple[str, list[Chat | Continuation]]:
        named = [name for name in _PROMPT_COLUMNS if name in self.renames]
        present = named or [name for name in _PAIR_PROMPT_COLUMNS if name in matched]
        filled = [name for name in present if not is_blank(fields[matched[name][0]])]
        prompt = next(iter(filled or present), None)
        schema = tuple(name for name in (prompt, *SIDES) if name and name in matched)
        copies = ("input", "history") if prompt in CONVERSATION_COLUMNS else ()
        optional = [name for name in (*_CHAT_COLUMNS, "weight") if name not in (*schema, *copies)]
        row = self._select(fields, matched, schema, optional, notes)
        is_guessed = prompt not in (None, *CONVERSATION_COLUMNS, *self.renames)
        if prompt is None and not any(turns_in(*row.given[name]) for name in schema):
            _refuse_unnamed_prompt(row)
        sides = build_sides(prompt, row.given)
        if isinstance(sides[0], Chat):
            refuse_unread_input(row.unread, sides[0].messages, is_guessed)
        else:
            _refuse_chat_columns(row)
            refuse_unread_input(row.unread, [{"content": sides[0].prompt}], is_guessed)
        return _format_name(schema), [_weighted(side, row) for side in sides]

    def _select(
        self,
        fields: dict[str, Any],
        matched: dict[str, list[str]],
        required: Sequence[str],
        optional: Sequence[str],
        notes: ReadNotes,
    ) -> _SelectedColumns:
        used = [*required, *(name for name in optional if name in matched)]
        for name in used:
            if name not in required:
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
            if name in required or not is_blank(fields[column])
        }
        unread = {name: value for name, value in unread.items() if plain_name(name) not in self.left_out}
        return _SelectedColumns(given, columns, unread)

    def _has_chosen(self, matched: Mapping[str, object]) -> bool:
        """Whether the columns are those of a preference pair, which may lack its rejected response."""
        if "chosen" not in matched or not all(name in matched for name in self.renames):
            return False
        return any(name in matched for name in ("rejected", *_PAIR_PROMPT_COLUMNS))

    def _is_pair(self, fields: dict[str, Any], matched: dict[str, list[str]]) -> bool:
        if not (self._has_chosen(matched) and "rejected" in matched):
            return False
        # Beside a response in another column, a flag or a score under these names is no response.
        schema = self._find_schema(matched)
        has_other_response = schema is not None and (len(schema) > 1 or _ends_in_response(fields, matched, schema[0]))
        return not (has_other_response and all(_is_flag_or_score(fields[matched[name][0]]) for name in SIDES))

    def _labeled_schema(self, matched: Mapping[str, object]) -> tuple[str, ...] | None:
        schema = self._find_schema(matched) if "label" in matched else None
        if schema == ("text",):
            return ("text", "completion") if "text" in self.renames and "completion" in matched else None
        return schema

    def _wrong_kind_error(self, kind: "CorpusKind", fields: dict[str, Any], matched: Mapping[str, object]) -> BadRecord:
        if any(name not in matched for name in self.renames):
            return self._unknown_columns_error(fields)
        if kind == "pairs":
            needed = "preference pairs, with `chosen` and `rejected`"
            example = "chosen=YOURS,rejected=YOURS"
        else:
            needed = "a prompt and a response with a `label`, or preference pairs"
            example = "label=YOURS" if self._find_schema(matched) else "prompt=YOURS,completion=YOURS,label=YOURS"
        other = "kto" if self._labeled_schema(matched) else "sft"
        return BadRecord(
            f"the objective needs {needed}, but the columns are {_quoted_names([name for name in fields if name])}. "
            f"Name them with --columns {example}, or give --objective {other}."
        )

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
        if is_chat or isinstance(given[asked][0], list) or turns_in(*given[asked]):
            schema = (asked,) if asked in ("messages", "conversations") else (asked, "completion")
            used = [asked, *(name for name in self._optional_columns(schema) if name in _CHAT_COLUMNS)]
            content = build_chat(schema, {name: given[name] for name in used if name in given}, ReadNotes())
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
                "instruction and output; prompt and completion; question and answer; chosen and rejected."
            )
        # Columns of words are likelier to be the content than columns of numbers or ids.
        wordy = [name for name in names if isinstance(fields[name], str) and " " in fields[name].strip()]
        lists = [name for name in names if isinstance(fields[name], list) and fields[name]]
        first, *rest = [name[:40] for name in (wordy if len(wordy) > 1 else names)] or ["YOURS"]
        chosen = next((name for name in names if _ALIASES.get(plain_name(name), plain_name(name)) == "chosen"), None)
        if chosen and not missing:
            example = _preference_example(chosen, fields, wordy)
        elif lists and isinstance(fields[lists[0]][0], dict):
            if self.is_header(list(fields[lists[0]][0])):
                return BadRecord(f"the records are inside {lists[0]!r}. Save that list as the whole file.")
            example = f"messages={lists[0]}"
        else:
            example = f"prompt={first},completion={rest[0]}" if rest else f"text={first}"
        return BadRecord(f"{problem} Say which is which, as in --columns {shlex.quote(example)}")


def find_training_parts(
    sources: str | Sequence[str], columns: Mapping[str, str], notes: ReadNotes, purpose: Purpose, is_hashed: bool = True
) -> list[DataSource]:
    """Read each part with `ColumnMapping(part.columns)`."""
    return find_mapped_parts(sources, columns, lambda own: ColumnMapping(own).is_header, notes, purpose, is_hashed)


def _format_name(schema: Sequence[str]) -> str:
    return "/".join("sharegpt" if name == "conversations" else name for name in schema)


def _weighted(content: Chat | Continuation, row: _SelectedColumns) -> Chat | Continuation:
    """A row of weight 0 has no loss token."""
    if "weight" not in row.given or is_weighted(row.given["weight"][0], row.columns["weight"]):
        return content
    if isinstance(content, Chat):
        return content._replace(messages=as_context(content.messages))
    return content._replace(response="")


def _is_flag_or_score(value: Any) -> bool:
    if isinstance(value, list | dict):
        return False
    return is_blank(value) or kto_label(value) is not None or bool(_NUMBER.fullmatch(str(value).strip()[:40]))


def _ends_in_response(fields: dict[str, Any], matched: dict[str, list[str]], name: str) -> bool:
    """A document counts as one."""
    column = matched[name][0]
    turns = turns_in(fields[column], repr(column))
    return not turns or turns[-1]["role"] == "assistant"


def _refuse_unnamed_prompt(row: _SelectedColumns) -> None:
    """Two responses that happen to begin alike must not pass for transcripts that hold their prompt."""
    chosen = str(row.given["chosen"][0])
    for column, value in row.unread.items():
        is_wordy = isinstance(value, str) and (" " in value.strip() or not value.isascii())
        holds_turns = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        if holds_turns or (is_wordy and value.strip() not in chosen):
            raise BadRecord(
                f"the pair has no column that atoll knows as its prompt. If {column[:40]!r} is that, add "
                f"--columns {shlex.quote(f'prompt={column[:40]}')}. If the responses begin with their prompt, "
                f"add {leave_out_flag(column)}."
            )


def _refuse_chat_columns(row: _SelectedColumns) -> None:
    column = next((row.columns[name] for name in _CHAT_COLUMNS if name in row.given), None)
    if column:
        raise BadRecord(
            f"the pair is plain text, in which {column[:40]!r} has no place. Name the user's turn with "
            f"--columns prompt=YOURS, or add {leave_out_flag(column)}."
        )


def _prompt_values(fields: dict[str, Any], matched: dict[str, list[str]]) -> ColumnValues:
    """The values that may belong to a prompt. It narrows `matched` to the one column that holds each."""
    given: ColumnValues = {}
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
    """Advice for a chosen response with neither a known prompt nor a rejected response."""
    prompts = [name for name in prompts if not plain_name(name).startswith(SIDES)]
    value = fields[chosen]
    holds_turns = isinstance(value, list) or (isinstance(value, str) and is_written_turns(value))
    if prompts:
        return f"prompt={prompts[0]}"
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
