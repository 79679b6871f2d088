"""Plain text, in blocks."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from atoll.core.errors import UserError
from atoll.data.readers.files import BLOCK_CHARS, open_text


def read_plain(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        block = file.read(BLOCK_CHARS)
        _refuse_records(path, block, is_header)
        while block:
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise UserError(
                    f"{path}, line {line}: a NUL character is not text. Save the file as UTF-8, without it."
                )
            yield block
            line += block.count("\n")
            block = file.read(BLOCK_CHARS)


def _refuse_records(path: Path, start: str, is_header: Callable[[Sequence[str]], bool]) -> None:
    """Read as prose, records would train the model on their own syntax and score their prompts."""
    cells = start.lstrip().partition("\n")[0].split("\t")
    if re.match(r'\s*(\[\s*)?\{\s*"', start) and is_header(re.findall(r'"([^"\n]{1,80})"\s*:', start)[:50]):
        suffix = ".jsonl"
    elif len(cells) > 1 and is_header(cells):
        suffix = ".tsv"
    else:
        return
    raise UserError(f"{path} is named as plain text, but it holds records. Rename it to end in {suffix}.")
