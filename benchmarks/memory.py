"""Training under --memory, and with --optimizer zo. Name the tables to measure.

ceiling: a Llama of 400M parameters under 1200MB, against the unlimited run.
uncached: the same once, in a control group that leaves the system no room to cache the files.
early: the same once with --clip 0, which moves the update into backward.
peers: the same model under the offloading of accelerate, and of DeepSpeed, which you install.
large: a Llama of 2B parameters under 1500MB. It needs 70 GB of disk.
mezo: zo against a plain MeZO loop.
islands: zo on two islands at 1 Mbit/s against one, a thread each.
task: the held-out loss that zo and LoRA reach on --task.

uncached and islands need Linux and root.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import harness
import psutil
from fleet_harness import PORT, Forked, free_address, largest_difference, on_host, slow_link
from harness import Record, Run, print_table, rate, ratios, spread
from peers.rows import write_rows
from transformers import AutoTokenizer, LlamaConfig

from atoll.models.loading.source import resolve

TABLES = ("ceiling", "uncached", "early", "peers", "large", "mezo", "islands", "task")
SHAPES = {
    "400M": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24, "num_attention_heads": 16},
    "2B": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 36, "num_attention_heads": 16},
}
STEP = {"steps": 3, "batch": 8, "seq_len": 256}
RATES = {"adamw": 1e-4, "zo": 1e-5}
CEILING = "1200MB"


@dataclass(frozen=True)
class Measured:
    run: Run
    peak_bytes: int
    read_bytes: int
    """From the disk itself, by the whole machine, after the first step and before the last has ended."""

    @property
    def rate(self) -> float:
        return rate(self.run.steps)

    @property
    def losses(self) -> str:
        return ", ".join(f"{line['loss']:.5f}" for line in self.run.steps)

    @property
    def cells(self) -> list[str]:
        return [f"{self.peak_bytes / 1e6:,.0f}", f"{self.read_bytes / 1e9 / (len(self.run.steps) - 1):.1f}"]


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.llama = args, scratch, cache(self._llama)
        self.unlimited: dict[str, list[Measured]] = {name: [] for name in RATES}

    def _llama(self, size: str) -> Path:
        """With random weights in fp32, and the vocabulary of --model."""
        tokenizer = AutoTokenizer.from_pretrained(self.args.model)
        folder = self.scratch / size
        LlamaConfig(vocab_size=len(tokenizer), **SHAPES[size]).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        draw = "import sys, transformers as t; t.set_seed(0); t.LlamaForCausalLM(t.AutoConfig.from_pretrained("
        draw += "sys.argv[1])).save_pretrained(sys.argv[1])"  # Elsewhere, since a child inherits this process's peak.
        harness.run_together([[sys.executable, "-c", draw, str(folder)]], self.scratch, os.environ)
        return folder

    def measure(self, *words: str, before: Sequence[str] = (), **flags: object) -> Measured:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            out = Path(folder, "run")
            read = dict[int, int]()

            def note_reads() -> bool:
                read.setdefault(len(Run.read(out).steps), psutil.disk_io_counters().read_bytes)
                return False

            command = [*before, *harness.python(*words, out=out, **flags)]
            peak_bytes = harness.run_together([command], Path(folder), harness.environment(2), until=note_reads)
            note_reads()
            return Measured(Run.read(out), peak_bytes, read[max(read)] - read[min(read.keys() - {0})])

    def train(self, **flags: object) -> Measured:
        usual = {"data": self.args.data, "dtype": "float32", "compile": "never", "keep_checkpoints": 1}
        return self.measure("atoll", "train", **usual | flags)

    def _400m(self, optimizer: str, **flags: object) -> Measured:
        return self.train(model=self.llama("400M"), optimizer=optimizer, lr=RATES[optimizer], **STEP, **flags)

    def _print_beside_unlimited(self, found: dict[tuple[str, str], list[Measured]]) -> None:
        rows = []
        for (optimizer, name), runs in found.items():
            rates = [each.rate for each in runs]
            whole = self.unlimited[optimizer]
            gap = max(largest_difference(each.run.steps, whole[0].run.steps) for each in runs)
            shares = ratios(rates, [each.rate for each in whole[-len(runs) :]])
            worst = max(runs, key=lambda each: each.peak_bytes)
            rows.append([optimizer, name, spread(rates, "{:.1f}"), shares, *worst.cells, f"{gap:.0e}"])
        print_table(
            ["optimiser", "", "tokens/s", "of unlimited", "peak MB", "GB read a step", "losses differ by"], rows
        )

    def ceiling(self) -> None:
        for optimizer, whole in self.unlimited.items():
            held = []
            for _ in range(self.args.repeats):
                whole.append(self._400m(optimizer))
                held.append(self._400m(optimizer, memory=CEILING))
            print(next(event["message"] for event in held[0].run.events if event["kind"] == "loaded"), held[0].losses)
            self._print_beside_unlimited({(optimizer, "unlimited"): whole, (optimizer, CEILING): held})

    def early(self) -> None:
        deferred, early = (self._400m("adamw", memory=CEILING, clip=clip) for clip in (1, 0))
        print(f"With the update during backward: {early.rate / deferred.rate:.2f}x the speed, in {early.cells[0]} MB.")

    def peers(self) -> None:
        model = self.llama("400M")
        rows = []
        written = write_rows(self.args.data, model, STEP["seq_len"], self.scratch / "rows.json")
        for name, own in (
            ("accelerate", {"steps": 2}),
            ("deepspeed", {"steps": STEP["steps"], "lr": RATES["adamw"], "port": free_address().split(":")[1]}),
        ):
            found = self.measure(f"peers.{name}_disk", model=model, rows=written, batch=STEP["batch"], **own)
            rows.append([name, f"{found.rate:.1f}", *found.cells, found.losses])
        print_table(["peer", "tokens/s", "peak MB", "GB read a step", "losses"], rows)

    def uncached(self) -> None:
        for optimizer, whole in self.unlimited.items():
            whole += [] if whole else [self._400m(optimizer)]
            forget(self.llama("400M"))
            with harness.control_group(1_300_000_000) as inside:
                held = self._400m(optimizer, memory=CEILING, before=inside)
            self._print_beside_unlimited({(optimizer, f"{CEILING}, no cache"): [held]})

    def large(self) -> None:
        options = {"model": self.llama("2B"), "steps": 2, "batch": 1, "seq_len": 256}
        rows = []
        for optimizer, memory in (("zo", None), ("zo", "1500MB"), ("adamw", "1500MB")):
            found = self.train(optimizer=optimizer, lr=RATES[optimizer], memory=memory, **options)
            rows.append([optimizer, memory or "unlimited", f"{found.rate:.1f}", *found.cells, found.losses])
        print_table(["optimiser", "", "tokens/s", "peak MB", "GB read a step", "losses"], rows)

    def mezo(self) -> None:
        model = resolve(self.args.model)
        rows = []
        written = write_rows(self.args.data, model, 256, self.scratch / "rows.json")
        for batch in (8, 1):
            recipe = {"model": model, "steps": 3 if batch > 1 else 5, "batch": batch, "lr": 1e-6}
            ours = []
            theirs = []
            for _ in range(self.args.repeats):
                ours.append(self.train(optimizer="zo", seq_len=256, **recipe))
                theirs.append(self.measure("peers.mezo", rows=written, **recipe))
            rates = [[each.rate for each in runs] for runs in (ours, theirs)]
            peaks = " and ".join(runs[0].cells[0] for runs in (ours, theirs))
            rows.append([256 * batch, *(spread(each, "{:.0f}") for each in rates), ratios(*rates), peaks])
        print_table(["tokens a step", "atoll, tokens/s", "plain MeZO", "atoll over it", "peak MB"], rows)

    def islands(self) -> None:
        options = {"model": resolve(self.args.model), "data": self.args.data, "optimizer": "zo", "dtype": "float32"}
        options |= {"steps": 100, "batch": 4, "seq_len": 256, "compile": "never"}
        found: dict[int, list[Sequence[Record]]] = {1: [], 2: []}
        with slow_link(1) as network:
            for _ in range(self.args.repeats):
                for count, runs in found.items():
                    cues = [[on_host(network, host)] for host in range(count)]
                    with Forked(self.scratch, options, cues, address=f"{network.addresses[0]}:{PORT}") as fleet:
                        runs.append(fleet.wait(lambda: len(Run.read(fleet.out).steps) >= 5).steps[:5])
        one, two = ([rate(steps) for steps in runs] for runs in found.values())
        sent = found[2][0][-1]["bytes_sent"] - found[2][0][-2]["bytes_sent"]
        gap = largest_difference(found[2][0], found[1][0])
        cells = [spread(one, "{:.0f}"), spread(two, "{:.0f}"), ratios(two, one), sent, f"{gap:.0e}"]
        print_table(["one, tokens/s", "two", "two over one", "bytes a step", "losses differ by"], [cells])

    def task(self) -> None:
        options = {"model": self.args.model, "data": self.args.task, "columns": self.args.columns, "batch": 4}
        rows = []
        for name, own in (
            ("zo", {"optimizer": "zo", "steps": 200}),
            ("LoRA of rank 16, AdamW", {"lora": 16, "steps": 50}),
        ):
            found = self.train(holdout=64, **options, **own)
            first, last = (line["eval_loss"] for line in found.run.evaluations)
            seconds = found.run.steps[-1]["time"] - found.run.steps[0]["time"]
            rows.append([name, own["steps"], f"{seconds:.0f}", found.cells[0], f"{first:.3f}", f"{last:.3f}"])
        print_table(["", "steps", "seconds", "peak MB", "held-out loss before", "after"], rows)


def forget(folder: Path) -> None:
    """Take its files out of the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True, help="plain text")
    parser.add_argument("--task", type=Path, help="prompts and completions")
    parser.add_argument("--columns", help="of --task, as atoll takes them")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        for table in args.tables:
            getattr(bench, table)()


if __name__ == "__main__":
    main()
