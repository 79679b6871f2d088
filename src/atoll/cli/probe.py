import msgspec

from atoll.cli.common import parse, report
from atoll.core.imports import preload
from atoll.diagnose.probe.results import Result
from atoll.diagnose.probe.words import in_words
from atoll.training.probing.config import ProbeConfig


def main(arguments: list[str]) -> None:
    config = parse(ProbeConfig, "probe", arguments)
    preload("atoll.training.probing.run")

    from atoll.training.probing.run import probe

    report(
        config.json,
        lambda: msgspec.to_builtins(probe(config)),
        lambda result: in_words(msgspec.convert(result, Result)),
    )
