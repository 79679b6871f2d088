from typing import Any

from atoll.api import rl
from atoll.cli.common import best_checkpoint, parse, report, results_in_words
from atoll.config.rl import RlConfig
from atoll.core.imports import preload


def main(arguments: list[str]) -> None:
    config = parse(RlConfig, "rl", arguments, trains=True)
    preload("atoll.reinforcement.run")
    report(config.json, lambda: rl(config), _in_words, is_saved=True)


def _in_words(result: dict[str, Any]) -> str:
    if "out" not in result:
        return "The trainer has stopped."
    lines = ["Trained {steps:,} steps on {samples:,} answers in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    lines += results_in_words(result, "reward")
    lines += best_checkpoint(result, "eval_reward", "Held-out reward")
    return "\n".join([*lines, "The model is in {out}/model."]).format(**result)
