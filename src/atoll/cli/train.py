"""`atoll train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from atoll.api import train
from atoll.cli.config import parse
from atoll.cli.results import best_checkpoint, metrics_in_words, print_result, results_in_words, upload_in_words
from atoll.config.train import TrainConfig
from atoll.core.imports import preload
from atoll.planning.auto import resolve_training_layout
from atoll.preflight import check_training
from atoll.training.executors.sharded.rank_info import launched_rank
from atoll.training.result import trained_folder


def main(arguments: list[str]) -> None:
    config = parse(TrainConfig, "train", arguments)
    check_training(config)
    config = resolve_training_layout(config)
    if config.islands == 1:
        preload("atoll.training.run")
    rank_info = launched_rank(config)
    if rank_info and rank_info.rank:
        train(config)  # Only the first rank prints the result.
    else:
        print_result(config.json, lambda: asdict(train(config)), _in_words, is_saved=True)


def _in_words(result: dict[str, Any]) -> str:
    lines = ["Trained {steps:,} steps on {tokens:,} tokens in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    lines += results_in_words(result, "loss")
    lines += metrics_in_words(result)
    if result["model_step"] != result["steps"]:
        lines.append("The model is that of step {model_step:,}, the best checkpoint in {out}.")
    lines += [note.replace("{", "{{").replace("}", "}}") for note in result["notes"]]
    lines += best_checkpoint(result, "eval_loss", "Held-out loss")
    if result["runs"]:
        lines.append("The runs of the sweep are in {out}/sweep. The losses above and the model are the best one's.")
        lines += [f"  {name}: {'unknown' if loss is None else f'{loss:.4f}'}" for name, loss in result["runs"].items()]
    kind = trained_folder(Path(result["out"]).expanduser()).name
    lines.append(f"The {kind} is in {{out}}/{kind}.")
    lines += upload_in_words(result)
    if result["first_sample"] is not None:
        lines.append("\nSample before training:\n{first_sample}")
    if result["sample"] is not None:
        lines.append("\nSample:\n{sample}")
    return "\n".join(lines).format(**result)
