"""Version 1 of the rules that turn records into tokens. Like `chat/rules_v1.py`, it only identifies a run's data."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

from atoll.chat.messages import Chat, Message, read_tools
from atoll.chat.rules_v1 import TemplateV1, read_turns_v1
from atoll.core.files import cache_dir, scratch_folder
from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import as_structure, as_text, is_blank, is_blank_record, plain_name
from atoll.data.corpus import fingerprint_of
from atoll.data.encoder import SampleEncoder, tokenizer_definition
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.prepare import ReadOptions
from atoll.data.sources import find_parts
from atoll.data.writer import CorpusWriter

_SCHEMAS: list[tuple[str, ...]] = [
    *(("messages",), ("conversations",)),
    *(("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("question", "answer")),
    *product(("instruction", "prompt", "question", "input"), ("output", "response", "completion", "answer")),
    ("text",),
]
_OPTIONAL = ("system", "tools", "input", "history")
_ALIASES = {"conversation": "conversations", "functions": "tools"}


def fingerprint_v1(sources: Sequence[str], tokenizer: Any, options: ReadOptions, uses_default_template: bool) -> str:
    """The fingerprint that version 1 gave these files. It raises `UserError` if it could not have read them."""
    columns = _ColumnsV1(options.columns)
    template = cache(lambda: TemplateV1(tokenizer, options.today, uses_default_template))
    with scratch_folder(cache_dir("tokens")) as folder:
        writer = CorpusWriter(folder, largest_id=max(tokenizer.get_vocab().values()))
        definition = tokenizer_definition(tokenizer)
        encoder = SampleEncoder(tokenizer, definition, options.seq_len, options.overlong == "drop", writer.add)
        for part in find_parts(sources, columns.is_header, ReadNotes(), "v1"):
            if part.text:
                encoder.add_document(part.text(), ends_in_eos=False)
            if not part.records:
                continue
            for _, fields in part.records():
                if is_blank_record(fields):
                    continue
                content = columns.read(values_v1(fields))
                if isinstance(content, str):
                    encoder.add_document([content], ends_in_eos=True)
                else:
                    encoder.add_chat(*template().render_with_answers(content))
        encoder.flush()
        if not writer.num_rows:
            return ""
        writer.finish(format="", num_cut=0, num_dropped=0, num_without_loss=0, notes=[])
        return fingerprint_of(folder)


def values_v1(value: Any) -> Any:
    """A value as version 1 read it: a float did not keep its spelling."""
    if isinstance(value, dict):
        return {key: values_v1(item) for key, item in value.items()}
    if isinstance(value, list):
        return [values_v1(item) for item in value]
    return float(value) if isinstance(value, float) else value


class _ColumnsV1:
    def __init__(self, renames: Mapping[str, str]) -> None:
        # To resume, a run may need `--columns` for a column that is now refused. Version 1 had no such settings.
        known = {*_OPTIONAL, *(name for schema in _SCHEMAS for name in schema)}
        plain = {plain_name(ours): plain_name(theirs) for ours, theirs in renames.items()}
        self._renames = {ours: theirs for ours, theirs in plain.items() if ours in known and theirs != LEAVE_OUT}
        asked = set(self._renames) - set(_OPTIONAL)
        self._schemas = [schema for schema in _SCHEMAS if asked <= set(schema)]

    def is_header(self, names: Sequence[str]) -> bool:
        return self._schema(self._ours(names)) is not None

    def read(self, fields: dict[str, Any]) -> str | Chat:
        theirs = self._ours(fields)
        schema = self._schema(theirs)
        if schema is None:
            raise BadRecord("the columns are unknown.")
        given = {name: fields[theirs[name]] for name in schema}
        if schema == ("text",):
            return as_text(given["text"], "the text")
        optional = {name: fields[theirs[name]] for name in _OPTIONAL if name in theirs}
        optional = {name: value for name, value in optional.items() if not is_blank(value)}
        if len(schema) == 1:
            messages = read_turns_v1(given[schema[0]])
        else:
            prompt = _side("user", given[schema[0]])
            has_input = schema[0] == "instruction" or ("input" in self._renames and schema[0] != "input")
            if has_input and "input" in optional and prompt:
                texts = [prompt[-1]["content"], as_text(optional["input"], "the input")]
                prompt[-1]["content"] = "\n\n".join(filter(None, texts))
            messages = []
            for question, answer in as_structure(optional.get("history", []), list, "the history"):
                messages += [*_side("user", question), *_side("assistant", answer)]
            messages += [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
            messages += _side("assistant", given[schema[1]])
        if "system" in optional and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": as_text(optional["system"], "the system text")})
        return Chat(messages, read_tools(optional.get("tools")))

    def _ours(self, names: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in names:
            plain = plain_name(name)
            renamed = [ours for ours, theirs in self._renames.items() if theirs == plain]
            own = _ALIASES.get(plain, plain)
            for ours in renamed or ([] if own in self._renames else [own]):
                found.setdefault(ours, name)
        return found

    def _schema(self, present: Mapping[str, str]) -> tuple[str, ...] | None:
        if not all(name in present for name in self._renames):
            return None
        return next((schema for schema in self._schemas if all(name in present for name in schema)), None)


def _side(role: str, value: Any) -> list[Message]:
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return read_turns_v1(value)
    return [{"role": role, "content": as_text(value, "a turn")}]
