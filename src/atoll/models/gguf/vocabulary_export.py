"""From a transformers tokenizer to the GGUF vocabulary with which llama.cpp gives the same tokens."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import TokenType
from jinja2 import TemplateError

from atoll.models.gguf.header import Metadata
from atoll.models.gguf.pre_tokenizers import GPT2, QWEN2, equal_pre_tokenizer, trial_text
from atoll.models.gguf.vocabulary import (
    ALL_ENDS_KEY,
    END_KEYS,
    PHI3_NAMES,
    PHI3_UNSTRIPPED,
    PREFIX,
    SPACE,
    TEMPLATE,
    TOKEN_KEYS,
    Vocabulary,
)

_TRIAL_CHAT = [
    {"role": "user", "content": "What is 12 + 7?"},
    {"role": "assistant", "content": "It is 19."},
    {"role": "user", "content": "Thanks!"},
]
_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}


def encode_vocabulary(tokenizer: Any, config: Any, name: str, end_tokens: Sequence[int] = ()) -> Metadata:
    """With `general.name`, on which llama.cpp's tokens depend. Raises `ValueError` if they would be others."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise ValueError("its tokenizer is neither byte-level BPE nor SentencePiece BPE")
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    tokens, types = _token_table(tokenizer, config.vocab_size)
    if model["byte_fallback"]:
        entries = _sentencepiece_entries(tokenizer, tokens, types, merges)
    else:
        entries = _byte_level_entries(tokenizer, config, model["ignore_merges"], merges)
    entries |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    entries |= _special_entries(tokenizer, len(tokens), end_tokens)
    metadata = Metadata({"general.name": _model_name(tokenizer, name, tokens)})
    metadata |= {PREFIX + key: value for key, value in entries.items()}
    metadata |= template_entries(tokenizer.chat_template)
    if model["byte_fallback"]:
        _choose_space_prefix(tokenizer, metadata)
    else:
        read_back = Vocabulary(metadata).tokenizer()
        for text in (trial_text(), _trial_chat(tokenizer)):
            _require_same_tokens(tokenizer, read_back, text)
    return metadata


def differ_by_leading_spaces(tokenizer: Any, ours: Sequence[int], theirs: Sequence[int]) -> bool:
    """Whether they spell the same but for SentencePiece's spaces at the start and after special tokens."""
    added = tokenizer.added_tokens_decoder

    def fragments(ids: Sequence[int]) -> list[str]:
        tokens = zip(ids, tokenizer.convert_ids_to_tokens(list(ids)), strict=True)
        return "".join(f"{token}\0" if index in added else token for index, token in tokens).split("\0")

    spellings = [fragments(ours), fragments(theirs)]
    stripped = [[fragment.lstrip(SPACE) for fragment in spelling] for spelling in spellings]
    return spellings[0] != spellings[1] and stripped[0] == stripped[1]


def template_entries(template: str | dict[str, str] | None) -> dict[str, Any]:
    named = dict(template) if isinstance(template, dict) else {"default": template}
    default = named.pop("default", None)
    entries: dict[str, Any] = {TEMPLATE: default} if default else {}
    if named:
        entries[f"{TEMPLATE}s"] = sorted(named)
    return entries | {f"{TEMPLATE}.{name}": text for name, text in named.items()}


def _token_table(tokenizer: Any, size: int) -> tuple[list[str], list[int]]:
    """One token for each row of the embedding."""
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types: list[int] = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)]
    for index, added in tokenizer.added_tokens_decoder.items():
        if index < size:
            types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return tokens, types


def _byte_level_entries(tokenizer: Any, config: Any, ignore_merges: bool, merges: list[Any]) -> dict[str, Any]:
    backend = tokenizer.backend_tokenizer
    if merges:
        pre_tokenizer = equal_pre_tokenizer(backend.pre_tokenizer, ignore_merges)
    else:
        pre_tokenizer = QWEN2 if config.model_type == "qwen2" else GPT2  # Every byte is a token, however it is split.
    return {
        "model": "gpt2",
        "pre": pre_tokenizer.names[0],
        "merges": [" ".join(merge) for merge in merges],
        "normalizer.nfc": bool(backend.normalizer) and backend.normalizer.normalize_str("e\u0301") == "\u00e9",
    }


def _sentencepiece_entries(tokenizer: Any, tokens: list[str], types: list[int], merges: list[Any]) -> dict[str, Any]:
    """It also corrects `tokens` and `types`."""
    if not _BYTE_TOKENS.issubset(tokens):
        raise ValueError("its SentencePiece vocabulary lacks tokens for some bytes, which llama.cpp needs")
    scores = _scores(merges)
    added = tokenizer.added_tokens_decoder
    for index, token in enumerate(tokens):
        if token in _BYTE_TOKENS:
            types[index] = TokenType.BYTE
        elif index == tokenizer.unk_token_id:
            types[index] = TokenType.UNKNOWN
        elif types[index] == TokenType.USER_DEFINED and SPACE in token:
            # llama.cpp looks for user-defined tokens before it replaces spaces. Gemma's runs of spaces are such.
            if token in scores:
                types[index] = TokenType.NORMAL
            elif added[index].normalized:
                tokens[index] = token.replace(SPACE, " ")
    lowest = -len(merges) - 1.0
    return {
        "model": "llama",
        "pre": "default",
        "scores": np.array([scores.get(token, lowest) for token in tokens], np.float32),
    }


def _scores(merges: list[Any]) -> dict[str, float]:
    """From the ranks of the merges. Tokens whose merges alternate had the same score."""
    last_ranks = {left + right: rank for rank, (left, right) in enumerate(merges)}
    scores: dict[str, float] = {}
    group_start = 0
    group_end = -1
    for rank, (left, right) in enumerate(merges):
        if rank > group_end:
            group_start = rank
        group_end = max(group_end, last_ranks[left + right])
        scores[left + right] = -float(group_start)
    return scores


def _special_entries(tokenizer: Any, size: int, end_tokens: Sequence[int]) -> dict[str, Any]:
    entries = {key: getattr(tokenizer, f"{role}_token_id") for role, key in TOKEN_KEYS.items()}
    ends = [index for index in dict.fromkeys([tokenizer.eos_token_id, *end_tokens]) if index is not None]
    entries |= dict(zip(END_KEYS, ends, strict=False))
    entries = {key: index for key, index in entries.items() if index is not None and index < size}
    if len(ends) > 1:
        entries[ALL_ENDS_KEY] = np.array(ends, np.int32)
    bare = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a")
    entries["add_bos_token"] = framed != bare and framed[:1] == [tokenizer.bos_token_id]
    entries["add_eos_token"] = framed != bare and framed[-1:] == [tokenizer.eos_token_id]
    if len(framed) != len(bare) + entries["add_bos_token"] + entries["add_eos_token"]:
        raise ValueError("its tokenizer puts other tokens around a text than BOS and EOS")
    return entries


def _model_name(tokenizer: Any, name: str, tokens: list[str]) -> str:
    """llama.cpp takes from the name whether special tokens swallow the whitespace after them."""
    is_stripping = any(added.rstrip for added in tokenizer.added_tokens_decoder.values())
    is_phi3 = is_stripping and {"</s>", *PHI3_UNSTRIPPED}.issubset(tokens)
    is_named_so = any(each in name.lower() for each in PHI3_NAMES)
    if is_phi3 == is_named_so:
        return name
    return f"{name} ({PHI3_NAMES[0]})" if is_phi3 else name.replace("3", " 3")


def _choose_space_prefix(tokenizer: Any, metadata: Metadata) -> None:
    """llama.cpp puts a space before a text and after every special token, or nowhere.

    A tokenizer that does only the first has no equal. Then chats decide, if they can match.
    """
    key = PREFIX + "add_space_prefix"
    metadata[key] = "".join(tokenizer.tokenize("a")).startswith(SPACE)
    read_back = Vocabulary(metadata).tokenizer()
    _require_same_tokens(tokenizer, read_back, trial_text())
    chat = _trial_chat(tokenizer)
    if metadata[key] and _ids(tokenizer, chat) != _ids(read_back, chat):
        without_prefix = Vocabulary(Metadata(metadata | {key: False})).tokenizer()
        metadata[key] = _ids(tokenizer, chat) != _ids(without_prefix, chat)


def _trial_chat(tokenizer: Any) -> str:
    try:
        return tokenizer.apply_chat_template(_TRIAL_CHAT, tokenize=False, add_generation_prompt=True)
    except (ValueError, TypeError, TemplateError):
        return ""


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _require_same_tokens(tokenizer: Any, read_back: Any, text: str) -> None:
    ours = _ids(tokenizer, text)
    theirs = _ids(read_back, text)
    if ours != theirs:
        first = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
        excerpt = tokenizer.decode(ours[max(first - 2, 0) : first + 3])
        raise ValueError(f"llama.cpp has no tokenizer that equals this model's. They would differ on {excerpt!r}")
