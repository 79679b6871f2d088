"""`atoll rl`."""

from typing import Any

from atoll.api import rl
from atoll.cli.config import parse
from atoll.cli.results import best_checkpoint, print_result, results_in_words, upload_in_words
from atoll.config.rl import RlConfig
from atoll.core.imports import preload
from atoll.preflight import check_rl
from atoll.reinforcement.launch import RUN_MODULE, launched_trainer_rank


def main(arguments: list[str]) -> None:
    config = parse(RlConfig, "rl", arguments, trains=True)
    rank_info = launched_trainer_rank(config)
    check_rl(config)
    if config.trainers == 1:
        preload(RUN_MODULE)
    if rank_info and rank_info.rank:
        rl(config)  # Only the first rank prints the result.
    else:
        print_result(config.json, lambda: rl(config), _in_words, is_saved=True)


def _in_words(result: dict[str, Any]) -> str:
    if "out" not in result:
        return "The trainer has stopped."
    lines = ["Trained {steps:,} steps on {samples:,} rollouts in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    lines += results_in_words(result, "reward")
    lines += best_checkpoint(result, "eval_reward", "Held-out reward")
    return "\n".join([*lines, "The model is in {out}/model.", *upload_in_words(result)]).format(**result)
