"""What every peer shares with atoll: the optimiser's settings, the held-out loss and the files of a run folder."""

import argparse
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.nn.utils.rnn import pad_sequence

BETAS = (0.9, 0.95)
CLIP = 1.0
WARMUP_SHARE = 0.05
FINAL_LR_SHARE = 0.1
IGNORED = -100


class Row(TypedDict):
    input_ids: list[int]
    labels: list[int]


def make_parser(*counts: str) -> argparse.ArgumentParser:
    """The flags that every peer needs, and further ones that take a whole number."""
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--rows", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--batch", *counts):
        parser.add_argument(flag, type=int, required=True)
    return parser


def lr_share(step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 1: a linear warm-up, then a cosine."""
    warmup = max(1, round(WARMUP_SHARE * steps))
    if step <= warmup:
        return step / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    return FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * (1 + math.cos(math.pi * progress)) / 2


def trainer_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that the configs of TRL's trainers share."""
    return {
        "output_dir": str(args.out / "model"),
        "use_cpu": True,
        "max_steps": args.steps,
        "learning_rate": args.lr,
        "adam_beta1": BETAS[0],
        "adam_beta2": BETAS[1],
        "max_grad_norm": CLIP,
        "seed": args.seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train_and_save(trainer: Any, steps: int) -> None:
    """On atoll's schedule: transformers' own warm-up starts from a rate of zero, which would waste TRL's first step."""
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda n: lr_share(n + 1, steps))
    trainer.train()
    trainer.save_model()


def read_rows(path: Path) -> list[Row]:
    return json.loads(path.read_text())


def collate(rows: Sequence[Row]) -> dict[str, torch.Tensor]:
    # Causal attention never looks at padding on the right, so no mask is needed and the fused kernel applies.
    return {
        name: pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=padding)
        for name, padding in (("input_ids", 0), ("labels", IGNORED))
    }


class RunFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path

    def event(self, kind: str) -> None:
        self._append("events.jsonl", kind=kind)

    def step(self, step: int, **fields: float) -> None:
        self._append("metrics.jsonl", step=step, **fields)

    @torch.no_grad()
    def evaluate(self, step: int, model: torch.nn.Module, rows: Sequence[Row]) -> None:
        """Record the mean loss per scored token, which is what atoll's evaluation lines hold."""
        began = time.time()
        total = 0.0
        count = 0
        model.eval()
        for row in rows:
            scored = sum(label != IGNORED for label in row["labels"][1:])
            if scored:
                total += scored * model(**collate([row]), use_cache=False).loss.item()
                count += scored
        model.train()
        self._append("metrics.jsonl", step=step, eval_loss=total / count, seconds=time.time() - began)

    def _append(self, name: str, **fields: object) -> None:
        with (self.path / name).open("a") as stream:
            stream.write(json.dumps({"time": time.time(), **fields}) + "\n")
