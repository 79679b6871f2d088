"""Fine-tunes with TRL's SFTTrainer on the CPU, in one of the configurations worth trying there."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    TrainerCallback,
    TrainerState,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

from atoll.data.order import SampleOrder
from peers.recipe import Row, RunFolder, read_rows, train_and_save, trainer_options


def configuration(name: str, rows: list[Row], batch: int) -> dict[str, Any]:
    """The SFTConfig fields that a name stands for. All take about `batch` rows a step, and keep rows apart.

    Fused AdamW and the chunked loss are TRL's defaults, and its entropy and accuracy metrics have no switch. On a CPU,
    rows in one sequence are kept apart by a dense mask, so longer sequences trade attention for larger matmuls.
    """
    if name == "defaults":
        return {"per_device_train_batch_size": batch}
    kind, count, *extras = name.split("-")
    size = int(count)
    fields: dict[str, Any] = {"gradient_checkpointing": False, "torch_compile": "compiled" in extras}
    if kind == "rows":
        passes = max(1, batch // size)
        return fields | {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": passes,
            "padding_free": size > 1,
        }
    lengths = [len(row["input_ids"]) for row in rows]
    # A pack that is shorter than a row would cut it, and so score fewer tokens.
    pack_length = max(math.ceil(batch * sum(lengths) / len(lengths) / size), *lengths)
    return fields | {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": size,
        "packing": True,
        "max_length": pack_length,
        # Packs come sorted by the length of their rows.
        "train_sampling_strategy": "random",
    }


class Recorder(TrainerCallback):
    def __init__(self, args: argparse.Namespace) -> None:
        self.folder = RunFolder(args.out)
        self.held_out = read_rows(args.eval_rows) if args.eval_rows else []
        self.steps = args.steps
        self.eval_every = args.eval_every

    def on_train_begin(self, args: SFTConfig, state: TrainerState, control: Any, **parts: Any) -> None:
        if self.held_out:
            self.folder.evaluate(0, parts["model"], self.held_out)
        self.folder.event("started")

    def on_log(self, args: SFTConfig, state: TrainerState, control: Any, **parts: Any) -> None:
        step = state.global_step
        logs = parts["logs"]
        if "loss" not in logs:
            return
        self.folder.step(step, loss=logs["loss"], tokens=logs["num_tokens"])
        if step == self.steps:
            self.folder.event("finished")
        if self.held_out and (step % self.eval_every == 0 or step == self.steps):
            self.folder.evaluate(step, parts["model"], self.held_out)


def load_model(args: argparse.Namespace) -> Any:
    dtype = getattr(torch, args.dtype)
    if not args.quantize:
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, quantization_config=nf4, device_map="cpu")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--configuration"):
        parser.add_argument(flag, required=True)
    for flag in ("--rows", "--eval-rows", "--out"):
        parser.add_argument(flag, type=Path)
    for flag in ("--steps", "--batch", "--seq-len", "--lora", "--seed", "--threads", "--eval-every"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantize", choices=["nf4"], help="QLoRA with bitsandbytes")
    parser.add_argument("--lora-settings", type=json.loads, default={}, help="further fields of LoraConfig, as JSON")
    args = parser.parse_args(arguments)
    torch.set_num_threads(args.threads)
    set_seed(args.seed)

    rows = read_rows(args.rows)
    fields = {"max_length": args.seq_len, "train_sampling_strategy": "sequential"}
    fields |= configuration(args.configuration, rows, args.batch)
    if not fields.get("packing"):
        order = SampleOrder(len(rows), args.batch, args.seed)
        rows = [rows[index] for step in range(1, args.steps + 1) for index in order.rows(step)]
    lora_settings = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | args.lora_settings
    lora = args.lora and LoraConfig(r=args.lora, lora_alpha=2 * args.lora, **lora_settings)
    trainer = SFTTrainer(
        model=load_model(args),
        processing_class=AutoTokenizer.from_pretrained(args.model),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora or None,
        callbacks=[Recorder(args)],
        args=SFTConfig(
            bf16=args.dtype == "bfloat16",
            **trainer_options(args),
            **fields,
        ),
    )
    train_and_save(trainer, args.steps)


if __name__ == "__main__":
    main()
