"""Showing text that came from outside."""


def printable(text: str) -> str:
    """Text from files, peers and models, without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
