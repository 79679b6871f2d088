"""Distillation against plain fine-tuning: healing a model that has lost most of its blocks, on little text.

The student is the teacher's first blocks and its last one. All contestants train on the same tokens for the same steps,
and are scored by their cross-entropy on held-out text. Fine-tuning is given its best evaluation, and distillation
only its last.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness import Record, Results, Run, add_common_flags, environment, print_table, python, spread

CONTESTANTS = {"sft": {}, "exact": {"teacher_top_k": None}, "top-32": {"teacher_top_k": 32}}
BYTES_PER_TOKEN = 4.3


def save_student(teacher: str, num_blocks: int, folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(teacher)
    blocks = model.model.layers
    model.model.layers = torch.nn.ModuleList([*blocks[: num_blocks - 1], blocks[-1]])
    model.config.num_hidden_layers = num_blocks
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(teacher).save_pretrained(folder)


def save_opening(source: Path, num_tokens: int, path: Path) -> Path:
    with source.open(encoding="utf-8") as file:
        path.write_text(file.read(int(num_tokens * BYTES_PER_TOKEN)), encoding="utf-8")
    return path


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.data = save_opening(args.data, args.tokens, scratch / "train.txt")
        self.eval_data = save_opening(args.eval_data, args.eval_tokens, scratch / "eval.txt")
        save_student(args.teacher, args.blocks, scratch / "student")

    def measure(self, contestant: str, seed: int) -> Record:
        args = self.args
        out = self.scratch / f"{contestant}-{seed}"
        flags = {"model": self.scratch / "student", "data": self.data, "out": out, "seed": seed}
        flags |= {"epochs": args.epochs, "batch": 4, "lr": args.lr, **CONTESTANTS[contestant]}
        if contestant == "sft":
            flags |= {"eval_data": self.eval_data, "eval_every": 8}
        else:
            flags["teacher"] = args.teacher
        started_at = time.monotonic()
        self._atoll("train", **flags)
        seconds = time.monotonic() - started_at
        run = Run.read(out)
        if contestant == "sft":
            loss = min(line["eval_loss"] for line in run.evaluations)
        else:
            loss = self._atoll("eval", model=out, data=self.eval_data)["loss"]
        return {"loss": loss, "seconds": seconds, "training_s": run.seconds_to(run.steps[-1]["step"])}

    def _atoll(self, verb: str, **flags: object) -> Record:
        command = python("atoll", verb, "--json", seq_len=128, dtype="float32", threads=self.args.threads, **flags)
        # The teacher's outputs are cached, so with several seeds only the first has it run.
        env = environment(self.args.threads) | {"ATOLL_CACHE": str(self.scratch / "cache")}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_common_flags(parser, list(CONTESTANTS), ["sft", "exact"])
    parser.set_defaults(repeats=1)
    parser.add_argument("--data", type=Path, required=True, help="a text file, whose opening is trained on")
    parser.add_argument("--eval-data", type=Path, required=True, help="another text file")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--blocks", type=int, default=4, help="of the student")
    parser.add_argument("--tokens", type=int, default=8000, help="roughly, to train on")
    parser.add_argument("--eval-tokens", type=int, default=2000)
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()

    names = ("data", "eval_data", "teacher", "blocks", "tokens", "eval_tokens", "epochs", "lr", "threads")
    settings = {name: str(getattr(args, name)) for name in names}
    results = Results(args.out / "distillation.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        for seed in range(args.seed, args.seed + args.repeats):
            for name in args.only:
                results.once(lambda name=name, seed=seed: bench.measure(name, seed), contestant=name, seed=seed)
    rows = []
    for name in args.only:
        records = results.select(contestant=name)
        styles = {"loss": "{:.3f}", "training_s": "{:.0f}", "seconds": "{:.0f}"}
        rows.append([name, *(spread((record[key] for record in records), style) for key, style in styles.items())])
    print(results.caption())
    print_table(["contestant", "held-out cross-entropy", "seconds in steps", "seconds in all"], rows)


if __name__ == "__main__":
    main()
