"""Draws the simulators' timelines as one SVG picture."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from atoll.core.text import printable
from atoll.diagnose.report.units import clipped, duration

_WIDTH = 1000
_LABEL_WIDTH = 130
_TRACK_HEIGHT = 16
_PLOT_WIDTH = _WIDTH - _LABEL_WIDTH - 8
_MAX_TRACKS = 64
_COLORS = {
    **dict.fromkeys(("forward", "computing", "training", "decode"), "#3b82d9"),
    **dict.fromkeys(("backward", "sending", "prefill"), "#2fa37c"),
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


def draw_timeline(panels: dict[str, list[Track]]) -> str:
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
            top += _TRACK_HEIGHT
        shapes += _axis(top, length_s) + _legend(tracks, top)
        top += 48
    svg = _element(
        "svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {top}", font_family="sans-serif", font_size=12
    )
    svg.append(_element("rect", width=_WIDTH, height=top, fill="#fff"))
    svg.extend(shapes)
    return tostring(svg, encoding="unicode") + "\n"


def _axis(top: int, length_s: float) -> list[Element]:
    labels = []
    for tick, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        x = _LABEL_WIDTH + tick * _PLOT_WIDTH / 4
        labels.append(_element("text", duration(length_s * tick / 4), x=x, y=top + 12, text_anchor=anchor, fill="#667"))
    return labels


def _legend(tracks: list[Track], top: int) -> list[Element]:
    kinds = dict.fromkeys(span.kind for track in tracks for span in track.spans if span.end > span.start)
    elements = []
    for index, kind in enumerate(kinds):
        x = _LABEL_WIDTH + 110 * index
        elements.append(_element("rect", x=x, y=top + 21, width=10, height=10, fill=_COLORS[kind]))
        elements.append(_element("text", kind, x=x + 14, y=top + 30))
    return elements


def _bars(track: Track, top: int, length_s: float) -> list[Element]:
    """One path for each kind. A wide bar ends a little early, to stand apart from the next."""
    paths = dict[str, list[str]]()
    scale = _PLOT_WIDTH / length_s
    for start, end, kind in track.spans:
        width = scale * (end - start)
        if width > 0:
            left = _LABEL_WIDTH + scale * start
            width = width - 0.5 if width > 3 else max(width, 0.5)
            paths.setdefault(kind, []).append(f"M{left:.2f} {top}h{width:.2f}v14h-{width:.2f}z")
    return [_element("path", d="".join(path), fill=_COLORS[kind]) for kind, path in paths.items()]


def _element(name: str, text: str = "", **attributes: str | float) -> Element:
    """An underscore in an attribute's name stands for a hyphen."""
    element = Element(name, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable(text)
    return element
