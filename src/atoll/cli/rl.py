from typing import Any

from atoll.api import rl
from atoll.cli.common import parse, report
from atoll.core.imports import preload
from atoll.reinforcement.config import RlConfig


def main(arguments: list[str]) -> None:
    config = parse(RlConfig, "rl", arguments)
    preload("atoll.reinforcement.run")
    report(config.json, lambda: rl(config), _in_words)


def _in_words(result: dict[str, Any]) -> str:
    if "out" not in result:
        return "The trainer has stopped."
    lines = ["Trained {steps:,} steps on {samples:,} answers in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    for label, key in (("Reward", "reward"), ("Held-out reward", "eval_reward")):
        if (pair := (result[f"first_{key}"], result[key])) != (None, None):
            before, after = ("unknown" if reward is None else f"{reward:.4f}" for reward in pair)
            lines.append(f"{label}: {before} before, {after} after.")
    return "\n".join([*lines, "The model is in {out}/model."]).format(**result)
