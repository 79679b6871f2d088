"""`atoll rl`."""

from typing import Any

from atoll.api import rl
from atoll.cli.common import parse
from atoll.cli.results import best_checkpoint, print_result, results_in_words
from atoll.config.rl import RlConfig
from atoll.core.imports import preload
from atoll.preflight import check_rl


def main(arguments: list[str]) -> None:
    config = parse(RlConfig, "rl", arguments, trains=True)
    check_rl(config)
    preload("atoll.reinforcement.run")
    print_result(config.json, lambda: rl(config), _in_words, is_saved=True)


def _in_words(result: dict[str, Any]) -> str:
    if "out" not in result:
        return "The trainer has stopped."
    lines = ["Trained {steps:,} steps on {samples:,} rollouts in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    lines += results_in_words(result, "reward")
    lines += best_checkpoint(result, "eval_reward", "Held-out reward")
    return "\n".join([*lines, "The model is in {out}/model."]).format(**result)
