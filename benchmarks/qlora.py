"""QLoRA on one machine: its throughput, its held-out loss, and its peak memory.

speed:  real tokens per second after one warm-up step, beside atoll's LoRA on the unquantized model, and beside TRL
        with bitsandbytes' NF4. TRL's fastest settings are found by a short run of each, which is kept in --out.
loss:   the held-out loss after training with integer matmuls, over that with exact arithmetic on the same base.
memory: the peak resident size of the whole command, from loading to export, with default flags.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import harness
from harness import Record, Results, Run, median, print_table, spread
from peers.rows import write_rows

CONTESTANTS = ("qlora", "lora", "trl")
LABELS = {"qlora": "atoll, QLoRA", "lora": "atoll, LoRA on the unquantized model", "trl": "TRL with NF4"}
REQUIRED_SPEED = {"lora": 1.0, "trl": 3.0}
REQUIRED_LOSS = 1.005
TRL_CONFIGURATIONS = ("rows-1", "rows-2", "packs-3", "packs-2", "defaults")
DTYPES = ("bfloat16", "float32")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="+", choices=["speed", "loss", "memory"])
    add("--quantized", required=True, help="a quantized model, such as a GGUF file")
    add("--model", help="for speed, the same model unquantized")
    add("--data", type=Path, required=True, help="conversations")
    add("--lora", type=int, default=16, help="rank")
    add("--dtype", default="auto", choices=["auto", *DTYPES], help="for atoll")
    add("--steps", type=int, default=3, help="timed steps, after one to warm up")
    add("--batch", type=int, default=8, help="conversations per step")
    add("--seq-len", type=int, default=1024, help="longest conversation")
    add("--threads", type=int, default=2, help="for each contestant")
    add("--lr", type=float, default=1e-3, help="peak learning rate")
    add("--loss-steps", type=int, default=20, help="steps before the held-out loss is compared")
    add("--held-out", type=int, default=32, help="conversations that it is measured on")
    add("--trl", nargs="+", choices=TRL_CONFIGURATIONS, default=["rows-1", "packs-2"], help="settings to choose from")
    add("--trl-dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help="compute types to choose from")
    harness.add_common_flags(parser, CONTESTANTS, CONTESTANTS)
    args = parser.parse_args()
    if "speed" in args.parts and not args.model:
        parser.error("speed needs --model")
    return args


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch

    def speed(self, contestant: str, steps: int, **trl_settings: str) -> Record:
        args = self.args
        if contestant == "trl":
            rows = self.scratch / "rows.json"
            if not rows.exists():
                write_rows(args.data, args.model, args.seq_len, rows)
            flags = {"model": args.model, "rows": rows, "quantize": "nf4", **trl_settings}
            run, peak_bytes = self._train(["peers.trl_sft"], steps=steps + 1, **flags)
        else:
            run, peak_bytes = self._atoll(args.model if contestant == "lora" else args.quantized, steps=steps + 1)
        return {"tokens_per_s": harness.rate(run.steps), "peak_gb": peak_bytes / 1e9}

    def loss(self, **flags: str) -> Record:
        run, _ = self._atoll(self.args.quantized, steps=self.args.loss_steps, holdout=self.args.held_out, **flags)
        return {"first": run.evaluations[0]["eval_loss"], "last": run.evaluations[-1]["eval_loss"]}

    def _atoll(self, model: str, **flags: object) -> tuple[Run, int]:
        return self._train(
            ["atoll", "train"], **{"model": model, "data": self.args.data, "dtype": self.args.dtype} | flags
        )

    def _train(self, program: list[str], **flags: object) -> tuple[Run, int]:
        shared = {name: getattr(self.args, name) for name in ("batch", "seq_len", "seed", "threads", "lora", "lr")}
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            out = Path(folder) / "run"
            command = harness.python(*program, out=out, **shared, **flags)
            peak_bytes = harness.run_together([command], Path(folder), harness.environment(self.args.threads))
            return Run.read(out), peak_bytes


def fastest_trl(contest: Contest, results: Results) -> dict[str, str]:
    """The runs that choose its settings are not those that are compared."""
    args = contest.args
    choices = [{"configuration": name, "dtype": dtype} for name, dtype in product(args.trl, args.trl_dtypes)]
    if len(choices) == 1:
        return choices[0]
    records = [
        results.once(partial(contest.speed, "trl", 1, **choice), part="tuning", contestant="trl", **choice)
        for choice in choices
    ]
    table = [[record["configuration"], record["dtype"], f"{record['tokens_per_s']:.0f}"] for record in records]
    print_table(["TRL's configuration", "dtype", "tokens/s"], table)
    return choices[max(range(len(choices)), key=lambda index: records[index]["tokens_per_s"])]


def compare_speed(contest: Contest, results: Results) -> None:
    args = contest.args
    settings = {name: fastest_trl(contest, results) if name == "trl" else {} for name in args.only}
    records: dict[str, list[Record]] = {name: [] for name in args.only}
    for repeat, name in product(range(args.repeats), args.only):
        measure = partial(contest.speed, name, args.steps, **settings[name])
        records[name].append(results.once(measure, part="speed", contestant=name, repeat=repeat, **settings[name]))
    table = []
    for name, runs in records.items():
        ratio = ""
        if name in REQUIRED_SPEED and "qlora" in records:
            times = median(records["qlora"], "tokens_per_s") / median(runs, "tokens_per_s")
            ratio = f"{times:.2f}x (at least {REQUIRED_SPEED[name]}x)"
        speed = spread((run["tokens_per_s"] for run in runs), "{:.0f}")
        peak = spread((run["peak_gb"] for run in runs), "{:.2f}")
        table.append([", ".join([LABELS[name], *settings[name].values()]), speed, peak, ratio])
    print_table(["contestant", "tokens/s", "peak GB", "QLoRA's speed over it"], table)


def compare_loss(contest: Contest, results: Results) -> None:
    """Both runs repeat bit for bit, so one of each is enough."""
    kinds = {"integer": {"kernels": "native"}, "exact": {"kernels": "torch", "dtype": "float32"}}
    losses = {
        name: results.once(partial(contest.loss, **flags), part="loss", contestant="qlora", arithmetic=name)
        for name, flags in kinds.items()
    }
    table = [[name, f"{loss['first']:.4f}", f"{loss['last']:.4f}"] for name, loss in losses.items()]
    ratios = [f"{losses['integer'][when] / losses['exact'][when]:.4f}x" for when in ("first", "last")]
    table.append([f"integer over exact (at most {REQUIRED_LOSS}x)", *ratios])
    print_table(["arithmetic", "held-out loss at the start", f"after {contest.args.loss_steps} steps"], table)


def measure_memory(contest: Contest, results: Results) -> None:
    measure = partial(contest.speed, "qlora", contest.args.steps)
    runs = [
        results.once(measure, part="memory", contestant="qlora", repeat=each) for each in range(contest.args.repeats)
    ]
    figures = [
        spread((run[key] for run in runs), style) for key, style in (("peak_gb", "{:.2f}"), ("tokens_per_s", "{:.0f}"))
    ]
    print_table(["peak GB", "tokens/s"], [figures])


def main() -> None:
    args = parse_flags()
    names = ("model", "lora", "dtype", "steps", "batch", "seq_len", "threads", "lr", "seed", "loss_steps", "held_out")
    settings = {name: getattr(args, name) for name in names} | {"data": args.data.name}
    path = args.out / f"qlora-{Path(args.quantized).stem}.json"
    results = Results(path, settings, resume=args.resume, redo=args.redo)
    parts = {"speed": compare_speed, "loss": compare_loss, "memory": measure_memory}
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            parts[part](Contest(args, Path(scratch)), results)
    print(
        f"{Path(args.quantized).name} on {args.data.name}, {args.threads} threads. {results.caption()}. Median (range)."
    )


if __name__ == "__main__":
    main()
