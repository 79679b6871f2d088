"""Trains with TRL's DPOTrainer on the CPU, in one of the configurations worth trying there."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainerState, set_seed
from trl import DPOConfig, DPOTrainer

from atoll.data.order import SampleOrder
from peers.recipe import RunFolder, train_and_save, trainer_options


def configuration(name: str, batch: int) -> dict[str, Any]:
    """The DPOConfig fields that a name stands for. This release of TRL has turned `padding_free` off."""
    if name == "defaults":
        return {"per_device_train_batch_size": batch, "bf16": False}
    _, count, *extras = name.split("-")
    return {
        "per_device_train_batch_size": int(count),
        "gradient_accumulation_steps": batch // int(count),
        "precompute_ref_log_probs": "resident" not in extras,
        "gradient_checkpointing": "checkpointed" in extras,
        "bf16": "bf16" in extras,
        "pad_to_multiple_of": None,
    }


class TimedTrainer(DPOTrainer):
    """It takes the tokens that it is given. Its clock starts with the reference pass, which `__init__` runs."""

    folder: RunFolder

    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Dataset:
        self.folder.event("started")
        dataset = super()._precompute_ref_logps(*arguments, **options)
        self.folder.event("precomputed")
        return dataset


class Recorder(TrainerCallback):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.folder.event("training")

    def on_log(self, args: DPOConfig, state: TrainerState, control: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if "loss" in logs:
            self.folder.step(
                state.global_step, loss=logs["loss"], tokens=logs["num_tokens"], grad_norm=logs["grad_norm"]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--configuration"):
        parser.add_argument(flag, required=True)
    for flag in ("--pairs", "--out"):
        parser.add_argument(flag, type=Path)
    for flag in ("--steps", "--batch", "--seq-len", "--seed", "--threads"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--lr", type=float)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    set_seed(args.seed)

    pairs = json.loads(args.pairs.read_text())
    order = SampleOrder(len(pairs), args.batch, args.seed)
    pairs = [pairs[index] for step in range(1, args.steps + 1) for index in order.rows(step)]
    TimedTrainer.folder = RunFolder(args.out)
    trainer = TimedTrainer(
        model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(args.model),
        train_dataset=Dataset.from_list(pairs),
        callbacks=[Recorder(TimedTrainer.folder)],
        args=DPOConfig(
            max_length=args.seq_len,
            train_sampling_strategy="sequential",
            **trainer_options(args),
            **configuration(args.configuration, args.batch),
        ),
    )
    train_and_save(trainer, args.steps)


if __name__ == "__main__":
    main()
