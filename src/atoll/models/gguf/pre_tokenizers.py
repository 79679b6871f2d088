"""llama.cpp's pre-tokenizers: how each value of `tokenizer.ggml.pre` splits a text before byte-level BPE."""

import random
from dataclasses import dataclass
from functools import cache
from typing import Any

from tokenizers import Regex, pre_tokenizers

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_ASIAN_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"


def _by_letters(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]
    """The first is the one that is written."""
    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges say."""
    adds_bos: bool = False
    """Unless the file says."""
    normalizes: bool = False
    """Whether the original tokenizers apply NFC. llama.cpp does not."""

    def build(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_LLAMA3 = (_by_letters(r"\p{N}{1,3}"),)
_QWEN = (_by_letters(r"\p{N}"),)
QWEN2 = PreTokenizer(("qwen2", "deepseek-r1-qwen", "megrez"), _QWEN, normalizes=True)
GPT2 = PreTokenizer(("gpt-2", "phi-2", "exaone4", "mellum", "trillion", "granite-docling"), (_GPT2,))
PRE_TOKENIZERS = (
    GPT2,
    PreTokenizer(("olmo", "mpt"), (_GPT2,), normalizes=True),
    PreTokenizer(("smollm", "starcoder", "refact", "command-r", "codeshell", "minerva-7b"), (r"\p{N}", _GPT2)),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3, ignore_merges=True, adds_bos=True),
    PreTokenizer(("dbrx", "smaug-bpe"), _LLAMA3),
    QWEN2,
    PreTokenizer(("stablelm2", "hunyuan"), _QWEN),
    PreTokenizer(("qwen35",), (_by_letters(r"\p{N}", r"\p{L}\p{M}"),), normalizes=True),
    PreTokenizer(("tekken", "pixtral"), (_by_case(r"\p{N}"),), ignore_merges=True, adds_bos=True),
    PreTokenizer(("gpt-4o", "llama4"), (_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),)),
    PreTokenizer(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, r"\p{N}")),
    PreTokenizer(("deepseek-v3", "hunyuan-dense"), (r"\p{N}{1,3}", _HAN_AND_KANA, f"{_DEEPSEEK_WORDS}|{_SPACES}")),
    PreTokenizer(("falcon",), (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
)


def pre_tokenizer_named(name: str | None) -> PreTokenizer:
    for each in PRE_TOKENIZERS:
        if name in each.names:
            return each
    if name in (None, "", "default"):
        raise ValueError(
            "it does not name its pre-tokenizer, so its tokens would not be those that the model was trained on. "
            "Convert the model again, or set the name with `gguf-new-metadata --pre-tokenizer`"
        )
    raise ValueError(f"its pre-tokenizer is {str(name)[:60]!r}, which atoll does not know")


def equal_pre_tokenizer(given: Any, ignore_merges: bool) -> PreTokenizer:
    """The one that splits the trial text as `given` does. A pattern can be spelled in many ways."""

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(trial_text())]

    expected = words(given) if given else None
    for each in PRE_TOKENIZERS:
        if each.ignore_merges == ignore_merges and words(each.build()) == expected:
            return each
    raise ValueError("its tokenizer splits text in a way for which atoll knows no pre-tokenizer of llama.cpp")


@cache
def trial_text() -> str:
    """Every class of character that a pre-tokenizer tells apart, in random neighborhoods."""
    parts = [
        *("the", "The", "THE", "camelCase", "x", "é", "Éa", "ß", "слово"),
        *("中文", "かな", "한", "ไม้", "हिंदी", "q\u0301"),
        *("1", "23", "4567", "1234567", "٣", "½", "'s", "'T", "'ll", "'RE", "'", '"', ".", ",", "?!", "/", "_", "-"),
        *("(", "]", "{", "$", "+", "=", "`", "~", "€", "。", "—", "😀", "\u200d", "\u00a0"),
        *(" ", " ", " ", " ", "  ", "   ", "\t", "\n", "\n\n", "\r\n"),
    ]
    return "Start" + "".join(random.Random(0).choices(parts, k=6000))
