"""Seeds for random draws. They are keyed by what is drawn, never by who draws it."""

import hashlib


def derive(*key: int | str) -> int:
    """A 63-bit seed that depends on `key` alone, on any machine."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little") >> 1
