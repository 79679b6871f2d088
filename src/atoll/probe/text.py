"""A probe's result as text."""

import textwrap
from collections.abc import Iterator

from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import ProbedIsland, ProbedLink, ProbeResult

_WIDTH = 118
_ISLAND_COLUMNS = [
    "island",
    "device",
    "threads",
    "float32",
    "bfloat16",
    "results",
    "free memory",
    "free disk",
    "writes",
]
_LINK_COLUMNS = ["from", "to", "bandwidth", "round trip", "port"]


def format_result(result: ProbeResult) -> str:
    parts = [_table(_ISLAND_COLUMNS, [_island_row(island) for island in result.islands])]
    if result.links:
        parts.append(_table(_LINK_COLUMNS, [_link_row(link) for link in result.links]))
    findings = [_wrap(f"{finding.kind}: {finding.evidence}") for finding in result.findings]
    parts.append("\n".join(["Found:", *findings]) if findings else "Found nothing wrong.")
    if result.recommendations:
        parts.append("\n".join(["Recommended:", *_recommendations(result)]))
    return "\n\n".join(parts)


def _island_row(island: ProbedIsland) -> list[str]:
    hardware = island.hardware
    if hardware is None:
        return [island.name] + ["-" for _ in _ISLAND_COLUMNS[1:]]
    compute = hardware.compute
    disk = hardware.disk
    return [
        island.name,
        compute.device,
        str(compute.threads),
        scaled(compute.float32_flops, "FLOP/s"),
        scaled(compute.bfloat16_flops, "FLOP/s") if compute.bfloat16_flops else "not native",
        "wrong" if compute.error else "correct",
        scaled(hardware.free_memory_bytes, "B"),
        scaled(disk.free_bytes, "B"),
        scaled(disk.write_bytes_per_s, "B/s") if disk.write_bytes_per_s else "failed",
    ]


def _link_row(link: ProbedLink) -> list[str]:
    return [
        link.source,
        link.target,
        "-" if link.bytes_per_s is None else bit_rate(link.bytes_per_s),
        "-" if link.round_trip_s is None else duration(link.round_trip_s),
        {True: "through the relay" if link.relayed else "open", False: f"unreachable: {link.error}", None: "-"}[
            link.reachable
        ],
    ]


def _recommendations(result: ProbeResult) -> Iterator[str]:
    for advice in result.recommendations:
        who = f"{', '.join(advice.islands)}: " if advice.islands and len(result.islands) > 1 else ""
        yield _wrap(f"{who}{advice.flags}. {advice.reason}" if advice.flags else f"{who}{advice.reason}")


def _wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def _table(header: list[str], rows: list[list[str]]) -> str:
    # A peer's text must not begin a line of its own.
    rows = [[" ".join(cell.split()) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
