"""Turns the records of validation data into prompts with their reference responses."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from atoll.chat.messages import Chat, Message
from atoll.chat.template import ChatTemplate, leading_ids
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import is_blank, plain_name
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.prepare import RowRecord
from atoll.scoring.prompts import EvalPrompt, EvalPrompts
from atoll.scoring.responses import make_response


def collect_prompts(
    records: Iterable[RowRecord], tokenizer: Any, template: ChatTemplate, num_positions: int, keeps_rows: bool
) -> EvalPrompts:
    """Rows with one prompt give it several references. Of a preference pair, the chosen response is the reference."""
    notes = ReadNotes()
    by_ids: dict[tuple[int, ...], EvalPrompt] = {}
    for record in records:
        if record.label is False:
            notes.count("Undesirable responses, which --metric does not take as references")
            continue
        try:
            prompt = _read_prompt(record, tokenizer, template)
        except BadRecord as error:
            raise UserError(f"{record.place}: {error}") from None
        if prompt is None:
            notes.count("Samples that --metric leaves out, since they have no prompt and response")
            continue
        if len(prompt.ids) >= num_positions:
            notes.count("Prompts that --metric leaves out, since they fill the model's context")
            continue
        if keeps_rows:
            prompt.rows.append(_row_for_functions(record.fields, record.columns, prompt.references[0]))
        _merge(by_ids, prompt)
    return EvalPrompts(list(by_ids.values()), num_positions, notes.sentences())


def _merge(by_ids: dict[tuple[int, ...], EvalPrompt], prompt: EvalPrompt) -> None:
    key = tuple(prompt.ids)
    known = by_ids.setdefault(key, prompt)
    if known is not prompt:
        known.references.extend(prompt.references)
        known.rows.extend(prompt.rows)
        by_ids[key] = replace(known, response_tokens=max(known.response_tokens, prompt.response_tokens))


def _read_prompt(record: RowRecord, tokenizer: Any, template: ChatTemplate) -> EvalPrompt | None:
    content = record.content
    if isinstance(content, str):
        return None
    if not isinstance(content, Chat):
        ids = tokenizer.encode(content.prompt, add_special_tokens=False)
        bos = leading_ids(tokenizer)
        if ids[:1] != bos:
            ids = bos + ids
        reference = make_response(content.response.removesuffix(tokenizer.eos_token or ""), "", []).text
        num_tokens = len(tokenizer.encode(content.response, add_special_tokens=False))
        return EvalPrompt(ids, False, content.prompt, [], [reference], num_tokens) if ids else None

    position = _last_trained_response(content.messages)
    if not position:
        return None
    turns = content.messages[:position]
    turn = content.messages[position]
    words = turn["content"]
    stop = template.layout().stop
    if turns[0].get("preformatted") and stop:
        words = words.partition(stop)[0]
    response = make_response(words, turn.get("reasoning_content") or "", turn.get("tool_calls") or [])
    ids = template.encode(template.prompt(content._replace(messages=turns)))
    num_tokens = len(tokenizer.encode(response.reasoning + response.text, add_special_tokens=False))
    return EvalPrompt(ids, True, turns[-1]["content"], content.tools, [response.text], num_tokens)


def _last_trained_response(messages: list[Message]) -> int | None:
    for position in reversed(range(len(messages))):
        turn = messages[position]
        says_something = turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content")
        if turn["role"] == "assistant" and turn.get("weight") != 0 and says_something:
            return position
    return None


def _row_for_functions(fields: dict[str, Any], columns: Mapping[str, str], reference: str) -> dict[str, Any]:
    """As a reward function gets it: the file's columns, those of `--columns`, and the reference as `answer`."""
    by_plain_name = {plain_name(name): value for name, value in reversed(fields.items())}
    row = by_plain_name | fields
    for ours, theirs in columns.items():
        if theirs != LEAVE_OUT:
            row[plain_name(ours)] = by_plain_name.get(plain_name(theirs))
    if is_blank(row.get("answer")):
        row["answer"] = reference
    # All islands of a machine get the same values, such as a date as its text.
    return dict(json.loads(json.dumps(row, default=str)))
