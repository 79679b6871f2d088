from dataclasses import asdict
from typing import Any

from atoll.api import train
from atoll.cli.common import best_checkpoint, parse, report, results_in_words
from atoll.config.train import TrainConfig
from atoll.core.imports import preload
from atoll.planning.auto import settle_training
from atoll.training.executors.sharded.rank_info import launched_rank


def main(arguments: list[str]) -> None:
    config = settle_training(parse(TrainConfig, "train", arguments))
    if config.islands == 1:
        preload("atoll.training.run")
    if (seat := launched_rank(config)) and seat.rank:
        train(config)
    else:
        report(config.json, lambda: asdict(train(config)), _in_words, is_saved=True)


def _in_words(result: dict[str, Any]) -> str:
    lines = ["Trained {steps:,} steps on {tokens:,} tokens in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    lines += results_in_words(result, "loss")
    lines += best_checkpoint(result, "eval_loss", "Held-out loss")
    if result["runs"]:
        lines.append("The runs of the sweep are in {out}/sweep. The losses above and the model are the best one's.")
        lines += [f"  {name}: {'unknown' if loss is None else f'{loss:.4f}'}" for name, loss in result["runs"].items()]
    lines.append("The model is in {out}/model.")
    if result["sample"] is not None:
        lines.append("\nSample:\n{sample}")
    return "\n".join(lines).format(**result)
