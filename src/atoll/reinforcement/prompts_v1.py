"""How version 1 made a run's prompts. It only identifies the data of a stored run, and must not change."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache

import numpy as np

from atoll.chat.messages import Chat
from atoll.chat.rules_v1 import TemplateV1
from atoll.core.records import ReadNotes
from atoll.core.values import is_blank, plain_name
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.rules_v1 import values_v1
from atoll.models.loading.source import has_only_processor_template
from atoll.reinforcement.prompts import PromptSettings
from atoll.serving.model_info import PromptTooLong
from atoll.serving.prompts import read_records
from atoll.serving.prompts_v1 import COLUMNS_V1, content_v1


def prompts_fingerprint_v1(source: str | Sequence[str], settings: PromptSettings) -> str:
    model_info = settings.model_info
    uses_default = has_only_processor_template(model_info.folder)
    as_chat = bool(settings.tools) if uses_default else settings.as_chat
    template = cache(lambda: TemplateV1(model_info.tokenizer, model_info.today, uses_default))
    digest = hashlib.sha256()
    renames = {ours: theirs for ours, theirs in settings.renames.items() if theirs != LEAVE_OUT}
    for record in read_records(source, ReadNotes(), [*COLUMNS_V1, *map(plain_name, renames.values())], "v1"):
        fields = values_v1(record.fields)
        plain = {plain_name(name): value for name, value in reversed(fields.items())}
        renamed = {plain_name(ours): plain.get(plain_name(theirs)) for ours, theirs in renames.items()}
        hidden = {*renamed, *COLUMNS_V1} if renamed.keys() & COLUMNS_V1 else set(renamed)
        shown = {name: value for name, value in fields.items() if plain_name(name) not in hidden}
        content, answer = content_v1(shown | renamed, as_chat)
        row = plain | fields | renamed
        if answer is not None and is_blank(row.get("answer")):
            row["answer"] = answer
        try:
            if isinstance(content, Chat):
                ids = template().prompt_ids(Chat(content.messages, settings.tools or content.tools))
            else:
                ids = model_info.text_ids(content)
        except PromptTooLong:
            continue
        if len(ids) < settings.seq_len:
            digest.update(len(ids).to_bytes(4) + np.array(ids, np.int32).tobytes())
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return digest.hexdigest()
