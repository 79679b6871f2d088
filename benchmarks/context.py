"""Long rows and mixtures of experts, with one thread for each process. Name the tables to measure.

losses: cp and ep, alone and mixed, against one process.
ceiling: the longest row that trains under one --memory.
long: one row of 16,384 tokens on two processes, against one.
methods: the bytes that each --cp-method moves.
mixed: rows of a real trace's lengths on a slow link, against splitting every row.
linear: the bytes of linear attention as its row grows.
skewed: skewed routing on a slow link, against plain all-to-all.
balance: what the balancing loss costs.
loads: what it does to the experts' loads.
prefill: a long prompt served by two processes, against one.
affinity: a real mixture's trips between ranks, on prompts that its placement has not seen.

mixed and skewed need Linux, iproute2 and root, for the network namespaces.
"""

import argparse
import csv
import itertools
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from fleet_harness import largest_difference, slow_link
from harness import Run, print_table, rate, ratios, spread
from layouts import Bench
from serve_harness import ask, noise, servers
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.models.loading import source
from atoll.models.loading.presets import PRESETS, byte_tokenizer
from atoll.serving.runner import placement

# isort: split
from families import save_model
from processes import Process, as_flags

MBIT = 100
MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256, "router_aux_loss_coef": 0.01}
Options = dict[str, Any]


class Context(Bench):
    def model(self, family: str = "llama", edit: Callable[[Any], None] = lambda _: None, **changes: Any) -> Path:
        """Of the shapes of the preset `small`, with no limit on a row's length."""
        ids = {"vocab_size": 258, "bos_token_id": None, "eos_token_id": 257, "max_position_embeddings": 2**20}
        config = AutoConfig.for_model(family, **ids | PRESETS["small"] | {"num_key_value_heads": 4} | changes)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with torch.no_grad():
            edit(model)
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return folder

    def race(self, contestants: dict[str, Options], **options: Any) -> dict[str, list[Run]]:
        """It prints each one's rate, also over the first's."""
        runs: dict[str, list[Run]] = {name: [] for name in contestants}
        for _, (name, own) in itertools.product(range(self.args.repeats), contestants.items()):
            runs[name].append(self.train(**options | own))
        rates = {name: [rate(run.steps) for run in each] for name, each in runs.items()}
        first = next(iter(contestants))
        rows = [
            [
                name,
                spread(rates[name], "{:,.0f}"),
                ratios(rates[name], rates[first]),
                f"{fmean(moved(line) for line in each[0].steps[1:]) / 1e6:,.1f}",
                f"{largest_difference(each[0].steps, runs[first][0].steps):.0e}",
            ]
            for name, each in runs.items()
        ]
        print_table(["", "tokens/s", "over the first", "MB a step", "largest difference of a loss"], rows)
        return runs

    def losses(self) -> None:
        rows = []
        mixes = ("{0}=2", "{0}=3", "{0}=2,tp=2", "{0}=2,fsdp=2")
        for key, families in (("cp", ("llama", "gemma2", "minimax")), ("ep", ("mixtral", "qwen3_moe"))):
            for family in families:
                model = save_model(self.scratch / family, family, router_aux_loss_coef=0.02 * (key == "ep"))
                options = {"model": model, "data": self.args.chats, "steps": 8, "batch": 7, "lr": 0.01}
                alone = self.train(**options).steps
                splits = {"split_rows": "all"} if key == "cp" else {}
                runs = (self.train(layout=mix.format(key), **options, **splits) for mix in mixes)
                rows.append([family, key, *(f"{largest_difference(run.steps, alone):.0e}" for run in runs)])
        print_table(["family", "key", "=2", "=3", "=2,tp=2", "=2,fsdp=2"], rows)

    def ceiling(self) -> None:
        options = {"model": self.model(), "memory": self.args.memory, "batch": 1, "steps": 1}
        found = {}
        for layout in ("cp=1", "cp=4"):
            low = 256
            high = 2**18
            while high > 1.02 * low:
                middle = round((low * high) ** 0.5)
                low, high = (middle, high) if self._starts(layout=layout, seq_len=middle, **options) else (low, middle)
            run = self.train(layout=layout, seq_len=low, **options)
            found[layout] = run.steps[0]["tokens"], self.peak_bytes
            print(next(event["message"] for event in run.events if event["kind"] == "loaded"))
        rows = [
            [k, f"{n:,}", f"{n / found['cp=1'][0]:.2f}x", f"{peak / 1e6:,.0f} MB"] for k, (n, peak) in found.items()
        ]
        print_table([f"under {self.args.memory}", "longest row", "over one process", "peak of a process"], rows)

    def _starts(self, **options: Any) -> bool:
        """Whether a run gets past its refusals. A step of a row that long would take minutes."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            flags = as_flags(self.usual | options | {"out": Path(folder, "run")})
            process = Process(["train", *flags], Path(folder, "log"))
            while process.process.is_alive() and not Run.read(Path(folder, "run")).time_of("loaded"):
                process.process.join(0.1)
            process.process.kill()
            process.process.join()
            assert process.process.exitcode != 1, process.errors
            return process.process.exitcode != 2

    def long(self) -> None:
        contestants = {"one process": {}, "cp=2": {"layout": "cp=2"}}
        self.race(contestants, model=self.model(), seq_len=16385, batch=1, steps=2)

    def methods(self) -> None:
        rows = []
        ways = ("auto", "ring", "token-ring", "ulysses", "ulysses-ring")
        for keys, window in ((8, None), (2, None), (1, None), (8, 128)):
            model = self.model("mistral", num_attention_heads=8, num_key_value_heads=keys, sliding_window=window)
            options = {"model": model, "layout": "cp=4", "batch": 1, "steps": 2}
            weights = moved(self.train(seq_len=32, **options).steps[-1])
            runs = (self.train(seq_len=2049, cp_method=way, split_rows="all", **options) for way in ways)
            rows.append([keys, window or "", *(f"{(moved(run.steps[-1]) - weights) / 1e6:,.1f}" for run in runs)])
        print_table(["key heads of 8", "window", *ways], rows)

    def mixed(self) -> None:
        text = self.args.data.read_text("utf-8").encode("ascii", "ignore").decode()
        data = self.scratch / "mixed.jsonl"
        with self.args.lengths.open() as file:
            lengths = [int(row["ContextTokens"]) for row in itertools.islice(csv.DictReader(file), 0, None, 40)]
        rows = ({"prompt": str(n), "completion": text[997 * n :][:length]} for n, length in enumerate(lengths))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"\nLengths: median {sorted(lengths)[len(lengths) // 2]:,}, longest {max(lengths):,}.")
        contestants = {"every row split": {"split_rows": "all"}, "the default": {}}
        contestants["rows over 4,096 split"] = {"micro_tokens": 4096}
        with slow_link(MBIT) as network:
            options = {"model": self.model(), "data": data, "seq_len": 8192, "batch": 12, "steps": 4}
            self.race(contestants, network=network, layout="cp=2", **options)

    def linear(self) -> None:
        model = self.model("minimax", layer_types=["linear_attention"] * 4, **MIXTURE)
        options = {"model": model, "layout": "cp=4", "batch": 1, "steps": 2, "balance": "none"}
        rows = []
        weights = moved(self.train(seq_len=32, **options).steps[-1])
        lengths = (1024, 4096, 16384)
        for way in ("gather", "scan"):
            runs = (self.train(seq_len=length, cp_states=way, **options) for length in lengths)
            rows.append([way, *(f"{moved(run.steps[-1]) - weights:,}" for run in runs)])
        print_table(["--cp-states", *(f"bytes at {length:,} tokens" for length in lengths)], rows)

    def skewed(self) -> None:
        contestants = {
            "plain all-to-all": {"hot_experts": 0, "expert_chunks": 1},
            "chunks": {"hot_experts": 0},
            "copies": {"expert_chunks": 1},
            "the default: both": {},
        }
        edit = partial(favour_few, self.args.skew)
        options = {"model": self.model("mixtral", edit, **MIXTURE), "seq_len": 512, "steps": 5, "lr": 1e-5}
        with slow_link(MBIT) as network:
            runs = self.race(contestants, network=network, layout="ep=2", **options)
        print(f"The busiest expert has {runs['chunks'][0].steps[-1]['expert_skew']:.1f} times the mean load.")

    def balance(self) -> None:
        options = {"model": self.model("mixtral", **MIXTURE), "seq_len": 128, "batch": 8, "steps": 40}
        contestants = {
            "none": {"balance": "none"},
            "one pass": {},
            "none, two passes": {"balance": "none", "micro_tokens": 512},
            "two passes": {"micro_tokens": 512},
        }
        self.race(contestants, **options)

    def loads(self) -> None:
        options = {"model": self.model("mixtral", **MIXTURE), "seq_len": 128, "batch": 4, "steps": 200, "lr": 1e-3}
        ends = {way: self.train(balance=way, **options).steps[-20:] for way in ("none", "global")}
        rows = []
        for way, steps in ends.items():
            summed = torch.tensor(list(steps[-1]["expert_loads"].values())).sum(0)
            means = (fmean(line[key] for line in steps) for key in ("loss", "expert_skew"))
            rows.append([way, *(f"{value:.2f}" for value in (*means, summed.max() * len(summed) / summed.sum()))])
        print_table(["--balance", "loss", "busiest expert over the mean, in a layer", "summed over the layers"], rows)

    def prefill(self) -> None:
        times: dict[str, list[float]] = {"cp=1": [], "cp=2": []}
        with servers() as start:
            running = {layout: start(model=self.args.model, layout=layout).ready() for layout in times}
            for _, (layout, server) in itertools.product(range(self.args.repeats), running.items()):
                (stream,) = ask(server, [(0.0, noise(4096), 1)])
                times[layout].append(stream.times[0] - stream.sent)
        rows = [[layout, spread(each, "{:.1f}"), ratios(times["cp=1"], each)] for layout, each in times.items()]
        print_table(["4,096 tokens", "seconds to the first", "speed over one process"], rows)

    def affinity(self) -> None:
        folder = source.resolve(self.args.mixture)
        rows = []
        tokenizer = source.load_tokenizer(folder)
        paragraphs = self.args.data.read_text("utf-8").splitlines()
        prompts = [tokenizer.encode(text) for text in paragraphs if len(text) > 500]
        sample, unseen = (placement.trace_expert_choices(folder, prompts[start::100], 0, False) for start in (0, 50))
        count = 1 + max(int(chosen.max()) for chosen in sample.values())
        for size in (2, 4, 8):
            plain = placement.contiguous_placement(count, size)
            before = fmean(placement.mean_remote_ranks(chosen, plain) for chosen in unseen.values())
            after = fmean(
                placement.mean_remote_ranks(unseen[i], placement.affinity_placement(sample[i], plain)) for i in sample
            )
            rows.append([f"ep={size}", f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.0%}"])
        print_table(["trips of a token in a layer", "in order", "by affinity", "change"], rows)


def moved(line: Options) -> int:
    return line.get("bytes_within_machines", 0) + line.get("bytes_between_machines", 0)


def favour_few(strength: float, model: Any) -> None:
    """One feature is the same for all tokens, and through it each layer prefers its experts in an order of its own."""
    model.model.embed_tokens.weight[:, 0] += 2.5 * strength
    for layer in model.model.layers:
        layer.mlp.gate.weight[:, 0] -= strength * (torch.randperm(8) + 1).log()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tables = [name for name in vars(Context) if f"\n{name}: " in __doc__]
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True, help="plain text")
    parser.add_argument("--chats", type=lambda path: Path(path).absolute(), help="for losses: rows of varying length")
    parser.add_argument("--lengths", type=Path, help="for mixed: a table with the column ContextTokens")
    parser.add_argument("--memory", default="900MB", help="for ceiling")
    parser.add_argument("--skew", type=float, default=0.04, help="for skewed: with 0, routers stay as they are drawn")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for prefill")
    parser.add_argument("--mixture", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="for affinity")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing")
    parser.set_defaults(dtype="float32")
    args = parser.parse_args()
    args.chats = args.chats or args.data
    with tempfile.TemporaryDirectory() as scratch:
        bench = Context(args, Path(scratch))
        for table in args.tables:
            getattr(bench, table)()


if __name__ == "__main__":
    main()
