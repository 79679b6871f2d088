from dataclasses import asdict
from typing import Any

from atoll.api import train
from atoll.cli.common import parse, report
from atoll.training.config import TrainConfig


def main(arguments: list[str]) -> None:
    config = parse(TrainConfig, "train", arguments)
    report(config.json, lambda: asdict(train(config)), _in_words)


def _in_words(result: dict[str, Any]) -> str:
    lines = ["Trained {steps:,} steps on {tokens:,} tokens in {seconds:,.1f} s, with a goodput of {goodput:.0%}."]
    if result["loss"] is not None:
        lines.append("Training loss: {first_loss:.4f} at the first step, {loss:.4f} at the last.")
    if result["eval_loss"] is not None:
        lines.append("Held-out loss: {first_eval_loss:.4f} before, {eval_loss:.4f} after.")
    lines.append("The model is in {out}/model.")
    if result["sample"] is not None:
        lines.append("\nSample:\n{sample}")
    return "\n".join(lines).format(**result)
