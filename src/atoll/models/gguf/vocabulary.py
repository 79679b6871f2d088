"""From a GGUF file's vocabulary to a transformers tokenizer that gives llama.cpp's tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from atoll.models.gguf.header import Metadata
from atoll.models.gguf.pre_tokenizers import pre_tokenizer_named

SPACE = "\u2581"
"""SentencePiece's symbol for a space."""
PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
TOKEN_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
ALL_ENDS_KEY = "eos_token_ids"
"""Ollama's key."""
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
PENALTY_KEY = "general.sampling.penalty_repeat"
PHI3_NAMES = ("phi-3", "phi3")
"""If `general.name` has one of these, llama.cpp drops the whitespace after special tokens, but for the next three."""
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

_END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
"""llama.cpp ends a completion at these, whatever the file's keys say."""
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_MAX_PIECE_LENGTH = 256


class Vocabulary:
    """The tokenizer's part of a file's metadata. It raises `ValueError` for what it cannot reproduce."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._kind = metadata.required(PREFIX + "model", str)
        if self._kind not in ("gpt2", "llama"):
            raise ValueError(
                f"its tokenizer is {self._kind[:60]!r}, and atoll reads gpt2 (BPE) and llama (SentencePiece)"
            )
        listed = metadata.required(PREFIX + "tokens", list)
        self.tokens: list[str] = [token or f"[EMPTY_{index}]" for index, token in enumerate(listed)]
        if len(set(self.tokens)) != len(self.tokens):
            raise ValueError("its vocabulary has a token twice")
        self._types = self._for_each_token("token_type", TokenType.NORMAL)

    def special_ids(self) -> dict[str, int | None]:
        """By transformers' roles: bos, eos, unk and pad."""
        defaults = _SENTENCEPIECE_IDS if self._kind == "llama" else {}
        return {role: self._id(key, defaults.get(role)) for role, key in TOKEN_KEYS.items()}

    def generation_settings(self) -> dict[str, Any]:
        """The content of `generation_config.json`."""
        ids = self.special_ids()
        listed = self._metadata.optional(PREFIX + ALL_ENDS_KEY, np.ndarray)
        ends = [ids["eos"], *map(self._id, END_KEYS), *([] if listed is None else listed.tolist())]
        for index, token in enumerate(self.tokens):
            if token in _END_TOKENS and self._types[index] in _ADDED:
                ends.append(index)
        ends = [each for each in dict.fromkeys(ends) if type(each) is int and 0 <= each < len(self.tokens)]
        settings: dict[str, Any] = {}
        for name, key in SAMPLING_KEYS.items():
            settings[name] = self._metadata.optional(f"general.sampling.{key}", int if name == "top_k" else float)
        if any(value is not None for value in settings.values()):
            settings["do_sample"] = True
        settings["repetition_penalty"] = self._metadata.optional(PENALTY_KEY, float)
        settings |= {"bos_token_id": ids["bos"], "eos_token_id": ends or None, "pad_token_id": ids["pad"]}
        return {name: value for name, value in settings.items() if value is not None}

    def tokenizer(self) -> Any:
        # Unused tokens at the end only pad the embedding.
        size = 1 + max((index for index, kind in enumerate(self._types) if kind != TokenType.UNUSED), default=-1)
        ids = {token: index for index, token in enumerate(self.tokens[:size])}
        backend, adds_bos = self._sentencepiece(ids) if self._kind == "llama" else self._byte_level(ids)
        backend.add_tokens(self._added_tokens())
        named = {
            f"{role}_token": None if index is None or index >= size else self.tokens[index]
            for role, index in self.special_ids().items()
        }
        first = named["bos_token"] if self._metadata.or_default(PREFIX + "add_bos_token", adds_bos) else None
        last = named["eos_token"] if self._metadata.or_default(PREFIX + "add_eos_token", False) else None
        backend.post_processor = _framing(first, last, ids)
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self._templates(), clean_up_tokenization_spaces=False, **named
        )

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        pre_tokenizer = pre_tokenizer_named(self._metadata.optional(PREFIX + "pre", str))
        merges = []
        for merge in self._metadata.required(PREFIX + "merges", list):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise ValueError(f"its tokenizer merges {merge[:60]!r}, which is not in its vocabulary")
            merges.append((left, right))
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignore_merges))
        if self._metadata.or_default(PREFIX + "normalizer.nfc", pre_tokenizer.normalizes):
            backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizer.build()
        backend.decoder = decoders.ByteLevel()
        return backend, pre_tokenizer.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        if self._metadata.or_default(PREFIX + "remove_extra_whitespaces", False):
            raise ValueError("its tokenizer removes extra whitespace, which atoll's does not")
        merges = _merges_by_score(ids, self._for_each_token("scores", 0.0), self._types)
        unknown = self.special_ids()["unk"]
        unknown_token = self.tokens[unknown] if unknown is not None and unknown < len(ids) else None
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown_token, fuse_unk=True, byte_fallback=True))
        normalizing: list[Any] = [normalizers.Replace(" ", SPACE)]
        decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata.or_default(PREFIX + "add_space_prefix", True):
            # As in llama.cpp, the text after each special token gets the prefix too.
            normalizing.insert(0, normalizers.Prepend(SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(normalizing)
        backend.decoder = decoders.Sequence(decoding)
        return backend, True

    def _added_tokens(self) -> list[AddedToken]:
        name = self._metadata.or_default("general.name", "").lower()
        is_phi3 = any(each in name for each in PHI3_NAMES)
        return [
            AddedToken(
                token, special=kind in _SPECIAL, normalized=False, rstrip=is_phi3 and token not in PHI3_UNSTRIPPED
            )
            for token, kind in zip(self.tokens, self._types, strict=True)
            if kind in _ADDED
        ]

    def _templates(self) -> str | dict[str, str] | None:
        default = self._metadata.optional(TEMPLATE, str)
        # The others are never chosen, and their names would become names of files.
        for_tools = self._metadata.optional(f"{TEMPLATE}.tool_use", str)
        return {"default": default, "tool_use": for_tools} if default and for_tools else default or None

    def _id(self, key: str, default: int | None = None) -> int | None:
        """As in llama.cpp, an id outside the vocabulary counts as none."""
        candidates = (self._metadata.optional(PREFIX + key, int), default)
        return next((index for index in candidates if index is not None and 0 <= index < len(self.tokens)), None)

    def _for_each_token(self, key: str, default: float) -> list[Any]:
        values = self._metadata.optional(PREFIX + key, np.ndarray)
        if values is None:
            return [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise ValueError(f"its {PREFIX}{key} is shorter than its vocabulary")
        return values[: len(self.tokens)].tolist()


def _merges_by_score(ids: dict[str, int], scores: Sequence[float], types: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbors that make a token, the token with the highest score first."""
    pieces = [token for token, index in ids.items() if types[index] == TokenType.NORMAL]
    # A converter that had no scores writes one value for all. The ids are in the order of the real ones.
    has_scores = len({scores[ids[token]] for token in pieces}) > 1
    ranked = []
    for token in pieces:
        rank = -scores[ids[token]] if has_scores else ids[token]
        for cut in range(1, min(len(token), _MAX_PIECE_LENGTH)):
            if token[:cut] in ids and token[cut:] in ids:
                # Of equal scores it takes the leftmost, and so goes on with the piece that it has just made longer.
                ranked.append((rank, -cut, -len(token), token[:cut], token[cut:]))
    return [(left, right) for *_, left, right in sorted(ranked)]


def _framing(first: str | None, last: str | None, ids: dict[str, int]) -> Any:
    """Puts the tokens that are given around each text."""
    before = ["bos"] if first else []
    after = ["eos"] if last else []
    roles = {"bos": first, "eos": last}
    # A template is parsed, so it names the tokens by their roles and not by their text.
    tokens = [{"id": role, "ids": [ids[token]], "tokens": [token]} for role, token in roles.items() if token]
    single = [*before, "$A", *after]
    return processors.TemplateProcessing(single=single, pair=[*single, *before, "$B:1", *after], special_tokens=tokens)
