"""All that serving needs of a model but its weights: the tokenizer, chat template, stop tokens and context length."""

import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from atoll.chat.messages import Chat
from atoll.chat.replies.format import ReplyFormat
from atoll.chat.template import ChatTemplate, leading_ids
from atoll.config.serve import EngineConfig
from atoll.core.errors import UserError
from atoll.models.loading import source
from atoll.models.loading.chat_template import read_chat_template
from atoll.models.loading.context_length import context_length
from atoll.serving.generation_config import read_generation_config
from atoll.serving.sampling.grammar import Grammars

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_DEFAULT_CONTEXT = 8192


class PromptTooLong(UserError):
    def __init__(self, length: int | str, context: int) -> None:
        super().__init__(
            # LangChain and LiteLLM know this error by "prompt is too long" and "model's maximum context length is".
            f"The prompt has {length} tokens, and the context holds {context} with the completion, so the prompt is "
            f"too long. This model's maximum context length is {context} tokens: shorten the prompt."
        )


class ModelInfo:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        source.quiet_libraries()
        self._name = config.model or "this model"
        self.folder = folder
        self.model_config = source.load_config(folder, config.trust_remote_code)
        self.tokenizer = source.load_tokenizer(folder, config.trust_remote_code)
        if config.chat_template:
            self.tokenizer.chat_template = read_chat_template(config.chat_template, config.trust_remote_code)
        text_config = self.model_config.get_text_config()
        saved = read_generation_config(folder)
        self.vocab_size: int = text_config.vocab_size
        self.context = _context_length(config, self.model_config)
        eos = saved.get("eos_token_id") or getattr(text_config, "eos_token_id", None)
        if eos is None:
            eos = self.tokenizer.eos_token_id
        eos_ids = eos if isinstance(eos, list) else [eos]
        self.stop_ids: list[int] = [token for token in eos_ids if isinstance(token, int)]
        self._bos = leading_ids(self.tokenizer)
        self._letter_id = self._encode("a")[-1]
        self.today: date | None = None
        """The date that the chat template prints. By default it reads the clock for each prompt."""
        self._token_bytes: dict[int, bytes] = {}
        self.special_tokens = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}

    def set_date(self, today: date | None) -> None:
        self.today = today
        vars(self).pop("template", None)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.today)

    @cached_property
    def replies(self) -> ReplyFormat:
        return ReplyFormat(self.tokenizer, self.template, self._name)

    @cached_property
    def chat_stop_ids(self) -> list[int]:
        return list(dict.fromkeys([*self.stop_ids, *self.template.stop_ids]))

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocab_size, self.stop_ids or [self.vocab_size - 1])

    def text_ids(self, text: str) -> list[int]:
        ids = self._encode(text)
        return self.checked(ids if ids[:1] == self._bos else self._bos + ids)

    def chat_ids(
        self, chat: Chat, *, add_generation_prompt: bool = True, continue_final_message: bool = False
    ) -> list[int]:
        prompt = self.template.prompt(
            chat, add_generation_prompt=add_generation_prompt, continue_final_message=continue_final_message
        )
        return self.checked(self._encode(prompt, self.template.encode))

    def checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise UserError("The prompt is empty.")
        if min(ids) < 0 or max(ids) >= self.vocab_size:
            raise UserError(f"The prompt has a token outside the model's {self.vocab_size}.")
        return ids

    def decode(self, ids: Sequence[int], keeps_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """The token's text in UTF-8, which may be only a part of a character."""
        if token not in self._token_bytes:
            # After another token, since some tokenizers drop the space that begins a text.
            before = self.decode([self._letter_id], keeps_special=True)
            both = self.decode([self._letter_id, token], keeps_special=True)
            text = both[len(before) :]
            raw = _raw_bytes(self.tokenizer.convert_ids_to_tokens(token)) if "\ufffd" in text else None
            self._token_bytes[token] = raw or text.encode()
        return self._token_bytes[token]

    def _encode(self, text: str, encode: Callable[[str], list[int]] | None = None) -> list[int]:
        """Tokenizing takes a hundred times a text's memory, so one that is far too long is refused by its start."""
        encode = encode or partial(self.tokenizer.encode, add_special_tokens=False)
        size = 1 << 16
        while size < len(text):
            count = len(encode(text[:size]))
            if count > 2 * self.context:
                raise PromptTooLong(f"about {count * len(text) // size}", self.context)
            size *= 4
        return encode(text)


def _raw_bytes(piece: str) -> bytes | None:
    """What an entry of the vocabulary stands for, under SentencePiece's byte fallback or in a byte-level BPE."""
    if found := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
        return bytes.fromhex(found[1])
    if all(character in _BYTES for character in piece):
        return bytes(_BYTES[character] for character in piece)
    return None


def _context_length(config: EngineConfig, model_config: Any) -> int:
    # One request's length must not alter the others in its batch.
    limit = context_length(model_config, fixed_rope=True)
    if limit and (config.context or 0) > limit:
        raise UserError(f"--context {config.context} is more than this model's {limit}.")
    return config.context or limit or _DEFAULT_CONTEXT
