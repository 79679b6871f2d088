"""`atoll eval`."""

from typing import Any

from atoll.cli.config import parse
from atoll.cli.results import print_result
from atoll.config.train import EvalConfig
from atoll.preflight import check_evaluation


def main(arguments: list[str]) -> None:
    config = parse(EvalConfig, "eval", arguments)
    check_evaluation(config)

    from atoll.training.evaluate import evaluate

    print_result(config.json, lambda: evaluate(config), _in_words)


def _in_words(result: dict[str, Any]) -> str:
    summary = "Loss {loss:.4f}, over {tokens:,} loss tokens in {rows:,} samples.".format(**result)
    return "\n".join([*result["notes"], summary])
