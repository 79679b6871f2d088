"""Reinforcement learning. Name the tables to measure.

peer: one process beside TRL's GRPOTrainer, on GSM8K's questions.
streaming: a trainer and a worker with one thread each, taking turns or not.
link: the same two, with the worker behind a slow link. It needs Linux, iproute2 and root.
learning: the held-out reward of examples/rl/sums.toml, for each --loss and --staleness.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from fleet_harness import slow_link
from harness import HERE, Record, Run, environment, print_table, python, ratios, read_lines, run_together, spread

EXAMPLES = HERE.parent / "examples/rl"


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.out = scratch / "run"
        self.job = {name: getattr(args, name) for name in ("model", "data", "steps", "batch", "max_tokens", "lora")}
        self.job |= {"reward": f"{HERE}/peers/graded.py:score", "group_size": 8, "lr": 1e-6, "seed": 0, "out": self.out}
        if not args.data:
            self.job |= {"data": self._sums(), "reward": "numeric", "lr": None}

    def peer(self) -> None:
        contestants = {
            f"TRL, {n} rows a pass": python("peers.trl_grpo", **self.job, threads=2, pass_rows=n)
            for n in self.args.pass_rows
        }
        self._contest(
            {name: [command] for name, command in (contestants | {"atoll": self._atoll(threads=2)}).items()}, 2
        )

    def streaming(self) -> None:
        """At staleness 0 the worker writes a step's answers in two halves, or all would end together."""
        two = {"islands": 2, "threads": 1}
        half = 4 * self.args.batch
        contestants = {
            "taking turns": self._atoll("--no-stream", **two),
            "staleness 0": self._atoll(staleness=0, max_running=half, **two),
            "staleness 1": self._atoll(staleness=1, **two),
        }
        self._contest({name: [command] for name, command in contestants.items()}, 1)

    def link(self) -> None:
        with slow_link(self.args.mbit) as network:
            address = f"{network.addresses[0]}:7700"
            worker = network.command(1, python("atoll", "rl", join=address, model=self.args.model, threads=1))
            trainers = {
                c: self._atoll(listen=address, min_islands=2, threads=1, weight_coding=c) for c in self.args.codings
            }
            self._contest({coding: [network.command(0, trainer), worker] for coding, trainer in trainers.items()}, 1)

    def learning(self) -> None:
        rows = []
        job = {"model": self.args.model, "data": self._sums(), "out": self.out, "dtype": "float32"}
        job |= {"steps": self.args.learning_steps}
        for loss, lag in product(self.args.loss, self.args.staleness):
            curves = []
            minutes = []
            for seed in range(self.args.repeats):
                islands = 2 if lag else 1
                flags = job | {"loss": loss, "staleness": lag, "islands": islands, "seed": seed}
                self._run([python("atoll", "rl", str(EXAMPLES / "sums.toml"), **flags)], 2 // islands)
                lines, events = (read_lines(self.out / name) for name in ("metrics.jsonl", "events.jsonl"))
                curves.append({line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line})
                minutes.append((events[-1]["time"] - events[0]["time"]) / 60)
            rewards = (spread((curve[step] for curve in curves), "{:.2f}") for step in curves[0])
            rows.append([loss, lag, *rewards, spread(minutes, "{:.1f}")])
        print_table(["loss", "staleness", *(f"step {step}" for step in curves[0]), "minutes"], rows)

    def _sums(self) -> Path:
        (path := self.scratch / "sums.jsonl").write_bytes(
            subprocess.check_output([sys.executable, EXAMPLES / "sums.py"])
        )
        return path

    def _atoll(self, *words: str, **flags: Any) -> list[str]:
        return python("atoll", "rl", *words, **self.job | flags, dtype="float32")

    def _run(self, commands: Sequence[Sequence[str]], threads: int, steps: int | None = None) -> int:
        """The peak memory. With `steps`, it ends once they are logged."""
        shutil.rmtree(self.out, ignore_errors=True)
        env = environment(threads) | {"ATOLL_TOKEN": "a secret for benchmarks"}
        return run_together(commands, self.scratch / "logs", env, until=lambda: len(Run.read(self.out).steps) == steps)

    def _contest(self, contestants: dict[str, list[list[str]]], threads: int) -> None:
        """The first step is left out. So are the last under a staleness, in which the workers have nothing to write."""
        runs: dict[str, list[Record]] = {name: [] for name in contestants}
        for name in [*contestants] * self.args.repeats:
            self._run(contestants[name], threads, timed := self.args.steps - 1)
            first, *steps = Run.read(self.out).steps[:timed]
            figures = {
                key: fmean(step.get(key, 0) for step in steps) for key in ("answer_tokens", "log_ratio", "tied_groups")
            }
            figures["megabytes"] = (steps[-1].get("bytes_sent", 0) - first.get("bytes_sent", 0)) / len(steps) / 1e6
            runs[name].append(
                figures | {"rate": sum(step["samples"] for step in steps) / (steps[-1]["time"] - first["time"])}
            )
            print(name, runs[name][-1], file=sys.stderr, flush=True)
        base = [run["rate"] for run in next(iter(runs.values()))]
        rows = []
        for name, own in runs.items():
            rates = [run["rate"] for run in own]
            mean = {key: fmean(run[key] for run in own) for key in own[0]}
            facts = "{answer_tokens:.0f} {tied_groups:.1f} {megabytes:.0f} {log_ratio:.1e}".format(**mean).split()
            rows.append([name, spread(rates, "{:.3f}"), ratios(rates, base), *facts])
        print_table(
            ["", "answers/s", "over the first", "tokens an answer", "tied groups", "MB a step", "log-ratio"], rows
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=("peer", "streaming", "link", "learning"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--data", type=lambda path: Path(path).absolute(), help="GSM8K's rows; by default the example's sums"
    )
    parser.add_argument("--steps", type=int, default=4, help="two of them are not timed")
    parser.add_argument("--batch", type=int, default=2, help="prompts in a step, with 8 answers each")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--lora", type=int)
    parser.add_argument("--pass-rows", type=int, nargs="+", default=[2], help="for peer: TRL's batch sizes")
    parser.add_argument("--mbit", type=float, default=20, help="for link")
    parser.add_argument("--codings", nargs="+", default=["int8", "auto"], help="for link")
    parser.add_argument(
        "--loss", nargs="+", default=["grpo"], choices=("grpo", "dapo", "dr_grpo", "gspo"), help="for learning"
    )
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1], help="for learning")
    parser.add_argument("--learning-steps", type=int, help="for learning; by default the example's")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing")
    args = parser.parse_args()
    if "peer" in args.tables and not args.data:
        parser.error("peer needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        for table in args.tables:
            getattr(bench, table)()


if __name__ == "__main__":
    main()
