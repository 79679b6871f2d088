"""Keeps a conversation's text from spelling the tokens with which its chat template structures it.

`ESCAPE` goes inside each such spelling, so that the tokenizer does not match the token. The tokenizer that
`literal_tokenizer` builds deletes it again as it normalizes, and so gives the tokens of the plain characters.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

ESCAPE = "\ufdd0"
"""A noncharacter, which Unicode reserves for a program's internal use."""
_NEVER_SCORE = -1e9


class TokenEscaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted({token for token in tokens if len(token) > 1}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def escape(self, value: Any) -> Any:
        """A text, or every text inside a JSON value."""
        if isinstance(value, str):
            while self._pattern.search(value):  # One spelling can lie inside another.
                value = self._pattern.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value


def literal_tokenizer(definition: str) -> Tokenizer:
    """The tokenizer for texts that hold `ESCAPE`, from the JSON of the model's own."""
    settings = json.loads(definition)
    unescape = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
    normalizers = [unescape, settings["normalizer"]] if settings["normalizer"] else [unescape]
    settings["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    tags = [token for token in settings["added_tokens"] if token["content"].strip()]
    for token in tags:
        token["normalized"] = False  # Or it would be matched after the escape has gone.
    if settings["model"]["type"] == "Unigram":
        # Its vocabulary holds the special tokens too, and plain text can reach any piece.
        special = {token["content"] for token in tags if token["special"]}
        vocabulary = settings["model"]["vocab"]
        settings["model"]["vocab"] = [[piece, _NEVER_SCORE if piece in special else s] for piece, s in vocabulary]
    return Tokenizer.from_str(json.dumps(settings | {"truncation": None, "padding": None, "post_processor": None}))
