"""HTML and SVG in which every string is text, unless `tag` made it."""

from html import escape

from atoll.core.text import printable


class Markup(str):
    """Whatever is done to it gives a plain string, which would be escaped again."""


def tag(element: str, /, *children: str | None, **attributes: str | float | None) -> Markup:
    """Children and attributes that are None are left out. `class_` stands for `class`, and `a_b` for `a-b`."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inside = "".join(child if isinstance(child, Markup) else _text(child) for child in children if child)
    return Markup(f"<{element}{''.join(pairs)}>" + ("" if element == "meta" else f"{inside}</{element}>"))


def section(key: str, title: str, *children: str | None, wide: bool = False) -> Markup:
    return tag("section", tag("h2", title), *children, id=key, class_="wide" if wide else None)


def note(*sentences: str | None) -> Markup | None:
    return tag("p", " ".join(filter(None, sentences)), class_="note") if any(sentences) else None


def legend(*keys: tuple[str, str]) -> Markup:
    """Of the class that gives a colour, and what it stands for."""
    return tag("ul", *(tag("li", tag("i", class_=style), label) for style, label in keys), class_="legend")


def _text(text: str) -> str:
    return escape(text if text.isprintable() else printable(text))
