"""A probe's result as text."""

import textwrap
from collections.abc import Iterator

from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import ProbedIsland, ProbedLink, ProbeResult

_WIDTH = 118


def in_words(result: ProbeResult) -> str:
    heads = ["island", "device", "threads", "float32", "bfloat16", "results", "free memory", "free disk", "writes"]
    parts = [_table(heads, [_island(island) for island in result.islands])]
    if result.links:
        parts.append(_table(["from", "to", "bandwidth", "round trip", "port"], [_link(link) for link in result.links]))
    findings = [_item(f"{finding.kind}: {finding.evidence}") for finding in result.findings]
    parts.append("\n".join(["Found:", *findings]) if findings else "Found nothing wrong.")
    if result.recommendations:
        parts.append("\n".join(["Recommended:", *_recommendations(result)]))
    return "\n\n".join(parts)


def _island(island: ProbedIsland) -> list[str]:
    if not (own := island.hardware):
        return [island.name, *["-"] * 8]
    compute = own.compute
    disk = own.disk
    return [
        island.name,
        compute.device,
        str(compute.threads),
        scaled(compute.float32_flops, "FLOP/s"),
        scaled(compute.bfloat16_flops, "FLOP/s") if compute.bfloat16_flops else "not native",
        "wrong" if compute.error else "correct",
        scaled(own.free_memory_bytes, "B"),
        scaled(disk.free_bytes, "B"),
        scaled(disk.write_bytes_per_s, "B/s") if disk.write_bytes_per_s else "failed",
    ]


def _link(link: ProbedLink) -> list[str]:
    return [
        link.source,
        link.target,
        "-" if link.bytes_per_s is None else bit_rate(link.bytes_per_s),
        "-" if link.round_trip_s is None else duration(link.round_trip_s),
        {True: "open", False: f"unreachable: {link.error}", None: "-"}[link.reachable],
    ]


def _recommendations(result: ProbeResult) -> Iterator[str]:
    for each in result.recommendations:
        who = f"{', '.join(each.islands)}: " if each.islands and len(result.islands) > 1 else ""
        yield _item(f"{who}{each.flags}. {each.reason}" if each.flags else f"{who}{each.reason}")


def _item(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def _table(heads: list[str], rows: list[list[str]]) -> str:
    # A peer's text must not begin a line of its own.
    rows = [[" ".join(cell.split()) for cell in row] for row in [heads, *rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
