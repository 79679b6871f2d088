"""Checking and showing text that came from outside."""

import re

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
"""How Python keeps a byte of a file name or an argument that is not UTF-8."""


def printable(text: str) -> str:
    """Text from files, peers and models, without the control characters that a terminal would obey."""
    text = _STRAY_BYTE.sub(lambda match: f"\\x{ord(match[0]) - 0xDC00:02x}", text)
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def is_utf8(text: str) -> bool:
    return not _STRAY_BYTE.search(text)
