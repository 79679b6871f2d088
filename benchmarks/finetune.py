"""Fine-tuning on one machine: atoll against TRL's SFTTrainer at its fastest, full and with LoRA, both in fp32.

Speed is real (not padding) tokens per second after one warm-up step. Memory is the peak resident size of the whole
process, from loading to saving. TRL's fastest configuration is found by a short run of each, which is kept in --out.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
from harness import Record, Results, Run, median, print_table, spread
from matplotlib.figure import Figure
from peers.rows import write_rows

CONTESTANTS = ("atoll", "trl")
COMPILED = "atoll-compiled"
LORA_RANKS = {"full": None, "lora": 16}
REQUIRED_SPEED = 1.5
REQUIRED_MEMORY = 0.7
TRL_CONFIGURATIONS = {
    "defaults": "one padded batch, gradient checkpointing",
    "rows-1": "one row a pass: no padding and no mask",
    "rows-2": "two rows a pass, padding-free",
    "packs-3": "packing, three packs a step",
    "packs-2": "packing, two packs a step",
    "packs-3-compiled": "packs-3 under torch.compile",
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", required=True)
    add("--data", type=Path, required=True, help="conversations, one on each line")
    add("--modes", nargs="+", choices=list(LORA_RANKS), default=list(LORA_RANKS), help="what is trained")
    add("--steps", type=int, default=3, help="timed steps, after one to warm up")
    add("--batch", type=int, default=8, help="conversations per step")
    add("--seq-len", type=int, default=1024, help="longest conversation")
    add("--threads", type=int, default=2, help="for each contestant")
    add("--lr", type=float, default=1e-4, help="peak rate of full fine-tuning")
    add("--lora-lr", type=float, default=1e-3, help="peak rate with LoRA")
    add("--tune", action="store_true", help="time TRL's configurations afresh, and stop there")
    add("--tune-steps", type=int, default=2, help="timed steps of each configuration")
    # Compiling takes minutes, so it is tried only when asked for.
    uncompiled = [name for name in TRL_CONFIGURATIONS if "compiled" not in name]
    add("--trl", nargs="+", choices=list(TRL_CONFIGURATIONS), default=uncompiled, help="configurations to choose from")
    add("--target", type=float, help="also time the way to this held-out loss; choose it before seeing a curve")
    add("--target-steps", type=int, default=24, help="length of the schedule; a run stops at the target")
    add("--target-repeats", type=int, default=1, help="runs to the target")
    add("--eval-every", type=int, default=2, help="steps between evaluations")
    add("--held-out", type=int, default=8, help="how many of the file's last rows are held out")
    harness.add_common_flags(parser, [*CONTESTANTS, COMPILED], CONTESTANTS)
    return parser.parse_args()


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        lines = [line for line in args.data.read_bytes().splitlines(keepends=True) if line.strip()]
        self.files = {}
        self.rows = {}
        for split, part in (("train", lines[: -args.held_out]), ("eval", lines[-args.held_out :])):
            self.files[split] = scratch / f"{split}.jsonl"
            self.files[split].write_bytes(b"".join(part))
            self.rows[split] = write_rows(self.files[split], args.model, args.seq_len, scratch / f"{split}_rows.json")

    def speed(self, contestant: str, mode: str, configuration: str | None, steps: int) -> Record:
        run, peak_bytes = self._train(contestant, mode, configuration, steps + 1, target=None)
        first = run.steps[0]
        last = run.steps[-1]
        tokens = last["tokens"] - first["tokens"]
        return {
            "tokens_per_s": tokens / (last["time"] - first["time"]),
            "tokens_per_step": tokens / steps,
            "peak_gib": peak_bytes / 2**30,
            "losses": [line["loss"] for line in run.steps],
        }

    def descent(self, contestant: str, mode: str, configuration: str | None) -> Record:
        run, _ = self._train(contestant, mode, configuration, self.args.target_steps, self.args.target)
        return {"curve": run.curve()}

    def _train(
        self, contestant: str, mode: str, configuration: str | None, steps: int, target: float | None
    ) -> tuple[Run, int]:
        args = self.args
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            out = Path(folder) / "run"
            flags = {name: getattr(args, name) for name in ("model", "batch", "seq_len", "seed", "threads")}
            flags |= {"out": out, "steps": steps, "lora": LORA_RANKS[mode]}
            flags |= {"lr": args.lora_lr if LORA_RANKS[mode] else args.lr, "eval_every": target and args.eval_every}
            if contestant != "trl":
                flags["compile"] = "always" if contestant == COMPILED else None
                flags |= {"data": self.files["train"], "eval_data": target and self.files["eval"]}
                command = harness.python("atoll", "train", dtype="float32", **flags)
            else:
                flags |= {"rows": self.rows["train"], "eval_rows": target and self.rows["eval"]}
                command = harness.python("peers.trl_sft", configuration=configuration, **flags)

            def reached() -> bool:
                return target is not None and any(line["eval_loss"] <= target for line in Run.read(out).evaluations)

            peak_bytes = harness.run_together([command], Path(folder), harness.environment(args.threads), until=reached)
            return Run.read(out), peak_bytes


def fastest_trl(contest: Contest, settings: Record) -> dict[str, str]:
    """TRL's fastest configuration for each mode. The runs that choose it are not those that are compared."""
    args = contest.args
    if len(args.trl) == 1 and not args.tune:
        return dict.fromkeys(args.modes, args.trl[0])
    results = Results(args.out / "finetune_tuning.json", settings, resume=args.resume or not args.tune)
    table = []
    fastest = {}
    for mode in args.modes:
        speeds = {}
        for name in args.trl:
            measure = partial(contest.speed, "trl", mode, name, args.tune_steps)
            found = results.once(measure, contestant="trl", mode=mode, configuration=name)
            speeds[name] = found["tokens_per_s"]
            figures = f"{found['tokens_per_step']:.0f}", f"{speeds[name]:.0f}", f"{found['peak_gib']:.2f}"
            table.append([mode, f"{name}: {TRL_CONFIGURATIONS[name]}", *figures])
        fastest[mode] = max(speeds, key=speeds.__getitem__)
    print_table(["mode", "TRL's configuration", "tokens/step", "tokens/s", "peak GiB"], table)
    return fastest


def label(record: Record) -> str:
    return f"TRL, {record['configuration']}" if record["contestant"] == "trl" else record["contestant"]


def report(speeds: dict[str, dict[str, list[Record]]], descents: list[Record], target: float | None) -> None:
    table = []
    for mode, by_contestant in speeds.items():
        for records in by_contestant.values():
            styles = {"tokens_per_step": "{:.0f}", "tokens_per_s": "{:.0f}", "peak_gib": "{:.2f}"}
            figures = [spread((record[field] for record in records), style) for field, style in styles.items()]
            table.append([mode, label(records[0]), len(records), *figures])
        if set(CONTESTANTS) <= set(by_contestant):
            speed, memory = (
                median(by_contestant["atoll"], field) / median(by_contestant["trl"], field)
                for field in ("tokens_per_s", "peak_gib")
            )
            ratios = f"{speed:.2f}x (at least {REQUIRED_SPEED}x)", f"{memory:.2f}x (at most {REQUIRED_MEMORY}x)"
            table.append([mode, "atoll over TRL (required)", "", "", *ratios])
    if table:
        print_table(["mode", "contestant", "runs", "tokens/step", "tokens/s", "peak GiB"], table)
    if target is None:
        return
    curves: dict[tuple[str, str], list[list[Record]]] = {}
    for record in descents:
        curves.setdefault((record["mode"], label(record)), []).append(record["curve"])
    print_table(
        # Equal losses at the start show that both contestants measure the same thing.
        ["mode", "contestant", "held-out loss at the start", "at the end", "steps", f"seconds to {target}"],
        [
            [
                *key,
                *(spread((curve[at]["loss"] for curve in runs), "{:.4f}") for at in (0, -1)),
                spread((curve[-1]["step"] for curve in runs), "{:.0f}"),
                spread((harness.time_to_target(curve, target) for curve in runs), "{:.0f}"),
            ]
            for key, runs in curves.items()
        ],
    )


def plot(speeds: dict[str, dict[str, list[Record]]], descents: list[Record], target: float | None) -> Figure:
    panels = 3 if descents else 2
    figure = Figure(figsize=(5 * panels, 3.5), layout="constrained")
    axes = figure.subplots(1, panels)
    colours = {"atoll": "C0", "trl": "C1", COMPILED: "C2"}
    for panel, field, title in zip(axes, ("tokens_per_s", "peak_gib"), ("tokens/s", "peak GiB"), strict=False):
        for mode, by_contestant in speeds.items():
            for contestant, records in by_contestant.items():
                middle = median(records, field)
                values = [record[field] for record in records]
                whiskers = [[middle - min(values)], [max(values) - middle]]
                panel.barh(f"{mode}: {label(records[0])}", middle, xerr=whiskers, color=colours[contestant])
        panel.set_xlabel(title)
        panel.invert_yaxis()
    for record in descents:
        axes[2].plot(
            *([point[field] for point in record["curve"]] for field in ("seconds", "loss")),
            ".-" if record["mode"] == "full" else ".--",
            color=colours[record["contestant"]],
            label=None if record["repeat"] else f"{record['mode']}: {label(record)}",
        )
    if descents:
        axes[2].axhline(target, color="grey", linestyle=":", label="target")
        axes[2].set(xlabel="seconds of training", ylabel="held-out loss")
        axes[2].legend()
    return figure


def main() -> None:
    args = parse_flags()
    if args.data.suffix != ".jsonl" or not args.data.is_file():
        sys.exit(f"{args.data} is not a JSONL file. The held-out rows are its last lines, so --data must be one.")
    settings = {name: getattr(args, name) for name in ("model", "batch", "seq_len", "threads", "seed", "held_out")}
    settings["data"] = args.data.name
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        fastest = fastest_trl(contest, settings) if args.tune or "trl" in args.only else {}
        if args.tune:
            return
        results = Results(args.out / "finetune.json", settings, resume=args.resume, redo=args.redo)
        entries = [
            {"contestant": name, "mode": mode, "configuration": fastest[mode] if name == "trl" else None}
            for mode in args.modes
            for name in args.only
        ]
        speeds: dict[str, dict[str, list[Record]]] = {}
        for repeat in range(args.repeats):
            for entry in entries:
                measure = partial(contest.speed, **entry, steps=args.steps)
                record = results.once(measure, part="speed", **entry, steps=args.steps, repeat=repeat)
                speeds.setdefault(record["mode"], {}).setdefault(record["contestant"], []).append(record)
        recipe = {name: getattr(args, name) for name in ("target", "target_steps", "eval_every", "lr", "lora_lr")}
        descents = [
            results.once(partial(contest.descent, **entry), part="target", **entry, **recipe, repeat=repeat)
            for repeat in range(args.target_repeats if args.target else 0)
            for entry in entries
        ]
    print(f"{args.model} on {args.data.name}, fp32, {args.threads} threads. {results.caption()}. Median (range).")
    report(speeds, descents, args.target)
    figure = plot(speeds, descents, args.target)
    figure.suptitle(results.caption(), fontsize="medium")
    figure.savefig(args.out / "finetune.png", dpi=150)


if __name__ == "__main__":
    main()
