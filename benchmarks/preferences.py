"""Full-parameter DPO on one machine: atoll against TRL's DPOTrainer, each at its fastest and at its leanest.

Both get the same tokens in the same order. Time runs from the first reference log-probability to the end of the last
step. Memory is the peak resident size of the whole process, from loading to saving. A CPU affords only a few pairs, so
they are drawn to have the whole file's mean lengths.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
from harness import Record, Results, Run, median, print_table, ratios, spread
from transformers import AutoTokenizer

from atoll.data.corpus import Corpus
from atoll.data.prepare import ReadOptions, prepare
from atoll.models.packing import shared_length

CONTESTANTS = ("atoll", "trl")
TRL_CONFIGURATIONS = {
    "defaults": "one padded batch, a resident reference model, gradient checkpointing",
    "pairs-1": "one pair a pass, precomputed reference",
    "pairs-2": "two pairs a pass, precomputed reference",
    "pairs-1-resident": "one pair a pass, a resident reference model",
    "pairs-1-checkpointed": "pairs-1 with gradient checkpointing",
    "pairs-1-bf16": "pairs-1 in bf16 mixed precision",
    "pairs-1-checkpointed-bf16": "pairs-1-checkpointed in bf16 mixed precision",
}
NUM_DRAWS = 1000
UNCUT_TOKENS = 2**20


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", type=Path, required=True, help="a JSON list of pairs, such as LLaMA-Factory's dpo_en_demo.json")
    add("--steps", type=int, default=2, help="at least 2, since the optimizer state exists only after the first")
    add("--batch", type=int, default=2, help="pairs per step")
    add("--seq-len", type=int, default=512, help="longest prompt with one response")
    add("--threads", type=int, default=2, help="for each contestant")
    add("--lr", type=float, default=1e-6, help="peak learning rate")
    add("--memory", default="2300MB", help="the --memory of atoll's leanest run")
    add("--trl-fastest", choices=list(TRL_CONFIGURATIONS), default="pairs-1", help="as --tune finds it")
    add("--trl-leanest", choices=list(TRL_CONFIGURATIONS), default="pairs-1-checkpointed", help="as --tune finds it")
    add("--lean-repeats", type=int, default=1, help="runs of the leanest settings, whose peaks hardly vary")
    add("--tune", nargs="*", choices=list(TRL_CONFIGURATIONS), help="only run these configurations of TRL, or all")
    harness.add_common_flags(parser, CONTESTANTS, CONTESTANTS)
    return parser.parse_args()


def token_counts(corpus: Corpus, row: int, seq_len: int) -> list[int]:
    """A pair's tokens when padded to the longer sample, with the shared prefix counted once, and with a loss."""
    chosen, rejected = (sample.ids[:seq_len] for sample in corpus.samples(row))
    loss_tokens = [int(sample.loss_mask[:seq_len].sum()) for sample in corpus.samples(row)]
    unique = len(chosen) + len(rejected) - shared_length(chosen, rejected)
    return [2 * max(len(chosen), len(rejected)), unique, sum(loss_tokens) if all(loss_tokens) else 0]


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.data = scratch / "pairs.json"
        self.data.write_text(json.dumps(self._typical_records()))
        corpus = self._read(self.data, args.seq_len)
        self.tokens = scratch / "tokens.json"
        self.tokens.write_text(json.dumps([self._for_trl(corpus, row) for row in range(len(corpus))]))

    def measure(self, contestant: str, configuration: str) -> Record:
        args = self.args
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            out = Path(folder) / "run"
            names = ("model", "steps", "batch", "seq_len", "seed", "threads", "lr")
            flags = {name: getattr(args, name) for name in names} | {"out": out}
            if contestant == "trl":
                command = harness.python("peers.trl_dpo", configuration=configuration, pairs=self.tokens, **flags)
            else:
                command = harness.python("atoll", "train", *configuration.split(), data=self.data, **flags)
            peak_bytes = harness.run_together([command], Path(folder), harness.environment(args.threads))
            run = Run.read(out)
        seconds = run.steps[-1]["time"] - (run.time_of("training") or run.time_of("started") or 0.0)
        if run.time_of("precomputed"):
            seconds += (run.time_of("precomputed") or 0.0) - (run.time_of("started") or 0.0)
        return {
            "pairs_per_s": args.steps * args.batch / seconds,
            "peak_gib": peak_bytes / 2**30,
            "losses": [line["loss"] for line in run.steps],
            "grad_norms": [line["grad_norm"] for line in run.steps],
        }

    def _read(self, path: Path, seq_len: int) -> Corpus:
        return prepare(str(path), self.tokenizer, ReadOptions(seq_len=seq_len, kind="pairs"))

    def _typical_records(self) -> list[Record]:
        """Of many random draws, the one whose mean token counts are nearest to the file's."""
        args = self.args
        records = json.loads(args.data.read_text("utf-8"))
        corpus = self._read(args.data, UNCUT_TOKENS)
        if len(corpus) != len(records):
            sys.exit(f"Some records of {args.data} are no pairs.")
        counts = np.array([token_counts(corpus, row, args.seq_len) for row in range(len(corpus))])
        usable = np.flatnonzero(counts[:, 2])
        means = counts[usable].mean(0)
        random = np.random.default_rng(args.seed)
        draws = [random.choice(usable, args.steps * args.batch, replace=False) for _ in range(NUM_DRAWS)]
        rows = min(draws, key=lambda draw: abs(counts[draw].mean(0) / means - 1).max())
        print_table(
            ["pairs", "padded tokens per pair", "with the prompt once", "loss tokens"],
            [
                [f"the file's {len(usable)}", *means.round()],
                [f"the {len(rows)} that are timed", *counts[rows].mean(0).round()],
            ],
        )
        return [records[row] for row in rows]

    @staticmethod
    def _for_trl(corpus: Corpus, row: int) -> Record:
        chosen, rejected = corpus.samples(row)
        start = int(chosen.loss_mask.argmax())
        return {
            "prompt_ids": chosen.ids[:start].tolist(),
            "chosen_ids": chosen.ids[start:].tolist(),
            "rejected_ids": rejected.ids[start:].tolist(),
        }


def print_runs(runs: list[list[Record]]) -> None:
    """Equal losses and gradient norms show that the contestants compute the same thing."""
    table = []
    for records in runs:
        first = records[0]
        table.append(
            [
                first["contestant"],
                TRL_CONFIGURATIONS.get(first["configuration"], first["configuration"] or "defaults"),
                len(records),
                spread((record["pairs_per_s"] for record in records), "{:.3f}"),
                spread((record["peak_gib"] for record in records), "{:.2f}"),
                f"{first['losses'][-1]:.5f}",
                f"{first['grad_norms'][-1]:.4f}",
            ]
        )
    print_table(["contestant", "settings", "runs", "pairs/s", "peak GiB", "last loss", "last gradient norm"], table)


def print_ratios(runs: dict[tuple[str, str], list[Record]]) -> None:
    table = []
    for ours, theirs in (("fastest", "fastest"), ("leanest", "fastest"), ("leanest", "leanest")):
        atoll = runs.get(("atoll", ours))
        trl = runs.get(("trl", theirs))
        if atoll and trl:
            paired = list(zip(atoll, trl, strict=False))
            speeds = ([pair[side]["pairs_per_s"] for pair in paired] for side in (0, 1))
            memory = median(atoll, "peak_gib") / median(trl, "peak_gib")
            table.append([ours, theirs, ratios(*speeds), f"{memory:.2f}x"])
    if table:
        print_table(["atoll", "TRL", "pairs/s (at least 2x)", "peak memory (at most 0.6x)"], table)


def main() -> None:
    args = parse_flags()
    settings = {name: getattr(args, name) for name in ("model", "steps", "batch", "seq_len", "threads", "seed", "lr")}
    name = "preferences.json" if args.tune is None else "preferences_tuning.json"
    results = Results(args.out / name, settings | {"data": args.data.name}, resume=args.resume, redo=args.redo)
    configurations = {
        ("atoll", "fastest"): "",
        ("trl", "fastest"): args.trl_fastest,
        ("atoll", "leanest"): f"--memory {args.memory}",
        ("trl", "leanest"): args.trl_leanest,
    }
    repeats = {"fastest": args.repeats, "leanest": args.lean_repeats}
    if args.tune is not None:
        configurations = {("trl", each): each for each in args.tune or TRL_CONFIGURATIONS}
    runs: dict[tuple[str, str], list[Record]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        for repeat in range(max(1, *repeats.values())):
            for (contestant, goal), configuration in configurations.items():
                if contestant in args.only and repeat < repeats.get(goal, 1):
                    measure = partial(contest.measure, contestant, configuration)
                    record = results.once(measure, contestant=contestant, configuration=configuration, repeat=repeat)
                    runs.setdefault((contestant, goal), []).append(record)
    print(f"{args.model} on {args.data.name}, {args.threads} threads. {results.caption()}. Median (range).")
    print_runs(list(runs.values()))
    print_ratios(runs)


if __name__ == "__main__":
    main()
