"""`atoll probe`."""

import msgspec

from atoll.cli.config import parse
from atoll.cli.results import print_result
from atoll.config.probe import ProbeConfig
from atoll.core.imports import preload
from atoll.diagnose.probe_results import ProbeResult
from atoll.probe.text import format_result


def main(arguments: list[str]) -> None:
    config = parse(ProbeConfig, "probe", arguments)
    preload("atoll.probe.run")

    from atoll.probe.run import probe

    print_result(
        config.json,
        lambda: msgspec.to_builtins(probe(config)),
        lambda result: format_result(msgspec.convert(result, ProbeResult)),
    )
