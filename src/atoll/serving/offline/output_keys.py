"""The `key` of a line of `generate --out`, a digest of the model, the prompt and the settings.

Keys are stored, so what goes into them must stay as it is. Version 1 read fewer columns of a row and fewer keys of
`generation_config.json`. Its keys are still recognized, so that its files resume.
"""

import hashlib
from datetime import date
from functools import cached_property
from typing import Any

import msgspec

from atoll.chat.messages import Chat
from atoll.chat.rules_v1 import TemplateV1
from atoll.config.options import column_names
from atoll.config.serve import GenerateConfig
from atoll.core.errors import UserError
from atoll.core.files import remembered_sha256
from atoll.core.records import ReadNotes
from atoll.data.extra_columns import LEAVE_OUT
from atoll.models.loading import source
from atoll.serving.generation_config import read_generation_config
from atoll.serving.messages import SamplingParams
from atoll.serving.model_info import ModelInfo
from atoll.serving.prompts import read_records
from atoll.serving.prompts_v1 import COLUMNS_V1, content_v1

_VERSION = 2
_V1_MAX_TOKENS = 256


class OutputKeys:
    def __init__(self, config: GenerateConfig, model_info: ModelInfo, dtype_name: str) -> None:
        self._config = config
        self._model_info = model_info
        self._v1_templates: dict[date | None, TemplateV1] = {}
        files = [model_info.folder / "config.json", *source.weight_files(model_info.folder)]
        model = [remembered_sha256(path) for path in files]
        self._shared = [model, dtype_name, config.seed, config.quantize, config.top_pages, config.stop]
        is_default_cache = config.cache_dtype == "auto" or config.cache_dtype == dtype_name == "float32"
        if not is_default_cache:
            self._shared.append({"cache_dtype": config.cache_dtype})
        if config.pool_codec not in ("auto", "fp32"):
            self._shared.append({"pool_codec": config.pool_codec})

    def key(self, ids: list[int], sampling: SamplingParams, stops: list[str]) -> str:
        """Fields of `SamplingParams` that have their default are left out, so a new one changes no key."""
        return self._digest([_VERSION, ids, sampling, stops])

    def v1_prompt(self, index: int, key: str) -> list[int] | None:
        """The tokens with which version 1 asked this prompt, if the key is its."""
        config = self._config
        model_info = self._model_info
        content = self.v1_content(index)
        if content is None:
            return None
        try:
            ids = model_info.text_ids(content) if isinstance(content, str) else self._v1_template().prompt_ids(content)
        except UserError:
            return None
        max_tokens = min(config.max_tokens or _V1_MAX_TOKENS, model_info.context - len(ids))
        settings = [max_tokens, config.temperature or 0.0, *self._v1_defaults, self._v1_stop_ids(content)]
        return ids if key == self._digest([ids, *settings]) else None

    def v1_content(self, index: int) -> str | Chat | None:
        return self._v1_contents[index] if 0 <= index < len(self._v1_contents) else None

    def _v1_stop_ids(self, content: str | Chat) -> list[int]:
        """For a chat it added the token after an answer, which it did not find in every template."""
        own = self._model_info.stop_ids
        if self._config.ignore_eos:
            return []
        if isinstance(content, str):
            return own
        return list(dict.fromkeys(token for token in [*own, self._v1_template().end_id] if token is not None))

    def _v1_template(self) -> TemplateV1:
        model_info = self._model_info
        if model_info.today not in self._v1_templates:
            uses_default = source.has_only_processor_template(model_info.folder) and not self._config.chat_template
            self._v1_templates[model_info.today] = TemplateV1(model_info.tokenizer, model_info.today, uses_default)
        return self._v1_templates[model_info.today]

    @cached_property
    def _v1_defaults(self) -> list[Any]:
        """As the file spells them. In a key, 20 and 20.0 differ."""
        saved = {}
        if (self._model_info.folder / "generation_config.json").exists():
            saved = read_generation_config(self._model_info.folder)
        names = ["repetition_penalty", *(("top_p", "top_k") if saved.get("do_sample") else ())]
        numbers = {name: saved[name] for name in names if isinstance(saved.get(name), int | float)}
        top_p = self._config.top_p or numbers.get("top_p", 1.0)
        return [top_p, numbers.get("top_k", 0), numbers.get("repetition_penalty", 1.0)]

    @cached_property
    def _v1_contents(self) -> list[str | Chat]:
        if set(column_names(self._config.columns).values()) - {LEAVE_OUT}:
            return []  # Version 1 renamed no columns.
        try:
            records = read_records(self._config.prompts or "", ReadNotes(), COLUMNS_V1)
            return [content_v1(record.fields, bool(self._config.chat))[0] for record in records]
        except UserError:
            return []

    def _digest(self, own: list[Any]) -> str:
        return hashlib.sha256(msgspec.json.encode([self._shared, own])).hexdigest()[:16]
