"""GRPO with TRL's GRPOTrainer in fp32 on the CPU, on atoll's prompts, in its order and with its settings."""

import argparse
import json
import runpy
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainerState, set_seed
from trl import GRPOConfig, GRPOTrainer

from atoll.data.order import SampleOrder
from peers.recipe import BETAS, RunFolder


class Recorder(TrainerCallback):
    def __init__(self, out: Path, samples: int) -> None:
        self.folder = RunFolder(out)
        self.samples = samples

    def on_log(self, args: GRPOConfig, state: TrainerState, control: Any, **parts: Any) -> None:
        if "reward" in (logs := parts["logs"]):
            facts = {"reward": logs["reward"], "answer_tokens": logs["completions/mean_length"]}
            self.folder.step(state.global_step, tokens=logs["num_tokens"], samples=self.samples, **facts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--reward"):
        parser.add_argument(flag, required=True)
    for flag in ("--data", "--out"):
        parser.add_argument(flag, type=Path)
    for flag in ("--steps", "--batch", "--group-size", "--max-tokens", "--lora", "--seed", "--threads", "--pass-rows"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--lr", type=float)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    set_seed(args.seed)

    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    order = SampleOrder(len(rows), args.batch, args.seed)
    samples = args.batch * args.group_size
    rows = [rows[index] for step in range(1, args.steps + 1) for index in order.rows(step)]
    file, _, name = args.reward.rpartition(":")
    score = runpy.run_path(file)[name]

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [score(turns[0]["content"], {"answer": own}) for turns, own in zip(completions, answer, strict=True)]

    lora = args.lora and LoraConfig(
        r=args.lora, lora_alpha=2 * args.lora, lora_dropout=0.0, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    chats = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(args.model),
        reward_funcs=reward,
        train_dataset=Dataset.from_list(chats),
        peft_config=lora or None,
        callbacks=[Recorder(args.out, samples)],
        args=GRPOConfig(
            output_dir=str(args.out / "trainer"),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            # All of a step's answers are generated in one batch, however many passes train on them.
            per_device_train_batch_size=args.pass_rows,
            gradient_accumulation_steps=samples // args.pass_rows,
            num_generations=args.group_size,
            max_completion_length=args.max_tokens,
            temperature=1.0,
            beta=0.0,
            shuffle_dataset=False,
            max_steps=args.steps,
            learning_rate=args.lr,
            lr_scheduler_type="constant",
            adam_beta1=BETAS[0],
            adam_beta2=BETAS[1],
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            seed=args.seed,
        ),
    ).train()


if __name__ == "__main__":
    main()
