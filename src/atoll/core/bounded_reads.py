"""Reads of files that should be small or have short lines, so that a wrong path does not fill the memory."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

MAX_LINE_BYTES = 16_000_000
MAX_TOML_CHARS = 1_000_000
_MAX_KEY_PARTS = 100
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_DOTTED_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{_MAX_KEY_PARTS}}}")


def read_text(path: Path, max_chars: int) -> str:
    """Raises `ValueError` for a file that is longer, or is not UTF-8."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(max_chars + 1)
    if len(text) > max_chars:
        raise ValueError(f"it is longer than {max_chars:,} characters")
    return text


def load_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_CHARS)
    # tomllib keeps every prefix of a dotted key, so its memory grows with the square of the key's length.
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(f"a key has more than {_MAX_KEY_PARTS} parts")
    return tomllib.loads(text)


def bounded_lines(file: BinaryIO) -> Iterator[bytes]:
    """A line longer than `MAX_LINE_BYTES` comes in parts, which then fail to parse."""
    return iter(lambda: file.readline(MAX_LINE_BYTES), b"")
