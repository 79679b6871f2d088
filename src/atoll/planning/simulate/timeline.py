"""What the simulators saw, drawn as one SVG picture."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from atoll.core.text import printable
from atoll.diagnose.report.units import clipped, duration

_WIDTH = 1000
_LEFT = 130
_ROW = 16
_MAX_TRACKS = 64
_COLOURS = {
    **dict.fromkeys(("forward", "computing", "training", "answers"), "#3b82d9"),
    **dict.fromkeys(("backward", "sending", "prompts"), "#2fa37c"),
    **dict.fromkeys(("weights", "waiting", "saving"), "#eba033"),
    **dict.fromkeys(("head", "restarting"), "#9268c9"),
    **dict.fromkeys(("lost work", "no machine"), "#e0483c"),
}


class TimelineSpan(NamedTuple):
    start: float
    end: float
    kind: str


class Track(NamedTuple):
    name: str
    spans: Sequence[TimelineSpan]


def draw(panels: dict[str, list[Track]]) -> str:
    """Each panel has a title, and a scale of its own."""
    shapes = []
    top = 8
    for title, all_tracks in panels.items():
        tracks = all_tracks[:: -(-len(all_tracks) // _MAX_TRACKS)]
        length_s = max((span.end for track in tracks for span in track.spans), default=0.0) or 1.0
        shapes.append(_element("text", f"{title} (simulated)", x=8, y=top + 14, font_weight="bold"))
        top += 24
        for track in tracks:
            shapes += [_element("text", clipped(track.name, 20), x=8, y=top + 11), *_bars(track, top, length_s)]
            top += _ROW
        for tick in range(5):
            x = _LEFT + tick * (_WIDTH - _LEFT - 8) / 4
            anchor = ("start", "middle", "middle", "middle", "end")[tick]
            shapes.append(
                _element("text", duration(length_s * tick / 4), x=x, y=top + 12, text_anchor=anchor, fill="#667")
            )
        for index, kind in enumerate(
            dict.fromkeys(span.kind for track in tracks for span in track.spans if span.end > span.start)
        ):
            shapes.append(_element("rect", x=_LEFT + 110 * index, y=top + 21, width=10, height=10, fill=_COLOURS[kind]))
            shapes.append(_element("text", kind, x=_LEFT + 110 * index + 14, y=top + 30))
        top += 48
    svg = _element(
        "svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {top}", font_family="sans-serif", font_size=12
    )
    svg.append(_element("rect", width=_WIDTH, height=top, fill="#fff"))
    svg.extend(shapes)
    return tostring(svg, encoding="unicode") + "\n"


def _bars(track: Track, top: int, length_s: float) -> list[Element]:
    """One path for each kind. A wide bar ends a little early, to stand apart from the next."""
    paths = dict[str, list[str]]()
    scale = (_WIDTH - _LEFT - 8) / length_s
    for start, end, kind in track.spans:
        if (width := scale * (end - start)) > 0:
            width = width - 0.5 if width > 3 else max(width, 0.5)
            paths.setdefault(kind, []).append(f"M{_LEFT + scale * start:.2f} {top}h{width:.2f}v14h-{width:.2f}z")
    return [_element("path", d="".join(path), fill=_COLOURS[kind]) for kind, path in paths.items()]


def _element(name: str, text: str = "", **attributes: str | float) -> Element:
    """An underscore in an attribute's name stands for a hyphen."""
    element = Element(name, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable(text)
    return element
