"""Plain text, in blocks."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from atoll.core.errors import UserError
from atoll.data.readers.files import BLOCK_CHARS, content_suffix, open_text
from atoll.data.readers.table import SEPARATORS, trimmed

_ROWS_COMPARED = 20
_FEWEST_ROWS = 3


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
    """Read as prose, records would train the model on their own syntax and on their prompts."""
    separators = [separator for separator in SEPARATORS if _is_table(path, start, separator, is_header)]
    if re.match(r'\s*(\[\s*)?\{\s*"', start) and is_header(re.findall(r'"([^"\n]{1,80})"\s*:', start)[:50]):
        suffix = ".jsonl"
    elif separators:
        suffix = ".tsv" if separators[0] == "\t" else ".csv"
    else:
        return
    raise UserError(f"{path} is named as plain text, but it holds records. Rename it to end in {suffix}.")


def _is_table(path: Path, start: str, separator: str, is_header: Callable[[Sequence[str]], bool]) -> bool:
    reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
    rows = list(islice(filter(trimmed, reader), _ROWS_COMPARED))
    if len(start) == BLOCK_CHARS and 2 < len(rows) < _ROWS_COMPARED:
        rows.pop()  # The block may end inside it.
    if not rows or len(trimmed(rows[0])) < 2:
        return False
    names = trimmed(rows[0])
    if separator == "\t" and is_header(names):
        return True
    if content_suffix(path) not in (".txt", ".text") or len(rows) < 2:
        return False
    if is_header(names):
        return len(rows[1]) == len(rows[0]) and all(len(name.split()) <= 3 for name in names)
    # Names that atoll does not know must look like those of a program's output, above a longer table.
    is_compact = f"{separator} " not in start.lstrip().partition("\n")[0]
    is_even = len(rows) >= _FEWEST_ROWS and all(len(row) == len(rows[0]) for row in rows)
    has_sentences = any(" " in cell.strip() for cell in rows[1])
    return is_compact and is_even and has_sentences and all(name.isidentifier() for name in names)
