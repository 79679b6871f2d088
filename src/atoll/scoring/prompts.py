"""The validation prompts that `--metric` has completed, and the file in which islands pass them on."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from atoll.core.errors import UserError
from atoll.core.files import cache_dir, write_text
from atoll.core.formats import Versioned, check_format

FORMAT = 1


class EvalPrompt(Struct, frozen=True):
    """One prompt, with what all of its rows say."""

    ids: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    is_chat: bool
    text: str
    """Its last turn, for people to read."""
    tools: list[dict[str, Any]]
    references: Annotated[list[str], Meta(min_length=1)]
    response_tokens: int
    """Of its longest reference response."""
    rows: list[dict[str, Any]] = []
    """Their columns, for a user's function."""


class EvalPrompts(Struct, frozen=True):
    prompts: list[EvalPrompt] = []
    num_positions: int = 0
    """The model's context length, within which each prompt leaves room for a token."""
    notes: list[str] = []
    format: int = FORMAT

    def context(self, max_tokens: int) -> int:
        """The context length that an engine needs for completions of so many tokens."""
        longest = max((len(prompt.ids) for prompt in self.prompts), default=1)
        return min(longest + max_tokens, self.num_positions or longest + max_tokens)

    def without_rows(self) -> "EvalPrompts":
        """For other machines, which are not given the columns that training does not read."""
        return replace(self, prompts=[replace(prompt, rows=[]) for prompt in self.prompts])


def store_prompts(prompts: EvalPrompts) -> Path:
    """A file in the cache, named for its content."""
    content = msgspec.json.encode(prompts)
    path = cache_dir("prompts") / f"{hashlib.sha256(content).hexdigest()[:32]}.json"
    write_text(path, content.decode(), is_private=True)
    return path


def load_prompts(path: Path) -> EvalPrompts:
    try:
        content = path.read_bytes()
        check_format(path, msgspec.json.decode(content, type=Versioned).format, FORMAT)
        return msgspec.json.decode(content, type=EvalPrompts)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"Cannot read the prompts of --metric from {path}: {error}. Run the command again.") from None
