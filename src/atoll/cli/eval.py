from typing import Any

from atoll.cli.common import parse, report
from atoll.config.train import EvalConfig


def main(arguments: list[str]) -> None:
    config = parse(EvalConfig, "eval", arguments)

    from atoll.training.evaluate import evaluate

    report(config.json, lambda: evaluate(config), _in_words)


def _in_words(result: dict[str, Any]) -> str:
    return "\n".join(
        [*result["notes"], "Loss {loss:.4f}, over {tokens:,} scored tokens in {rows:,} rows.".format(**result)]
    )
