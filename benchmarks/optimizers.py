"""8-bit AdamW and Muon against AdamW, and atoll's time to a held-out loss against TRL's. All train in fp32.

The default learning rates are the best of a coarse search, which --search repeats over --grid.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import harness
from finetune import TRL_CONFIGURATIONS, Contest
from harness import Record, Results, Run, print_table, spread
from peers.recipe import WARMUP_SHARE

FINE_TUNING_LRS = {"trl": 2.5e-4, "adamw": 2.5e-4, "adamw8bit": 2.5e-4}
FINE_TUNING_GRID = (1e-4, 2.5e-4, 6e-4)
PRE_TRAINING_LRS = {"adamw": 1e-3, "adamw8bit": 1e-3, "muon": 1e-2}
PRE_TRAINING_GRID = (5e-4, 1e-3, 2e-3, 5e-3, 1e-2)
MULOCO_LRS = {"adamw": 2e-3, "muon": 1e-2}
"""Not searched, but chosen near those of `small`."""
EXCHANGES = {
    "exact": {"islands": 1},
    "diloco": {"islands": 2, "sync": "diloco", "sync_every": 10},
    "diloco-1-bit": {"islands": 2, "sync": "diloco", "sync_every": 10, "sync_codec": "sign", "sync_feedback": "plain"},
    "lowrank": {"islands": 2, "sync": "lowrank"},
}
"""One island gives the result of exact gradients on any number."""
TARGET_MARGIN = 1.005
"""The target is the baseline's last held-out loss times this, so that rounding cannot make the baseline miss it."""
MEMORY_STEPS = 2
"""The optimizer state is whole from the second step on."""
MEMORY_BATCH = 4
"""It fills atoll's micro-batch, so a larger batch takes no more memory."""

Measure = Callable[[str, float], Record]
"""Trains a contestant at a learning rate."""


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(run: Callable[..., None], contestants: Sequence[str], **defaults: object) -> Callable[..., object]:
        formatter = argparse.ArgumentDefaultsHelpFormatter
        command = commands.add_parser(run.__name__, help=run.__doc__, formatter_class=formatter)
        add = command.add_argument
        add("--model", help="what is trained")
        add("--data", type=Path, required=True, help="conversations in JSONL to fine-tune on, or text to pre-train on")
        add("--steps", type=int, help="length of the schedule")
        add("--batch", type=int, help="samples per step")
        add("--seq-len", type=int, help="longest sample")
        add("--held-out", type=int, help="samples to evaluate on")
        add("--threads", type=int, default=2, help="for each contestant")
        add("--search", action="store_true", help="search for each contestant's learning rate again")
        add("--grid", type=float, nargs="+", help="the learning rates to search")
        harness.add_common_flags(command, contestants, contestants)
        command.set_defaults(run=run, **defaults)
        return add

    fine_tuning = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "batch": 2, "seq_len": 1024, "held_out": 6}
    pre_training = {"batch": 16, "held_out": 32, "grid": PRE_TRAINING_GRID}
    add_to_memory = add_command(
        memory, list(FINE_TUNING_LRS), steps=16, repeats=1, grid=FINE_TUNING_GRID, **fine_tuning
    )
    add_to_finetune = add_command(finetune, ["trl", "adamw"], steps=8, grid=FINE_TUNING_GRID, **fine_tuning)
    add_to_pretrain = add_command(
        pretrain, list(PRE_TRAINING_LRS), model="small", steps=60, seq_len=128, **pre_training
    )
    add_to_muloco = add_command(
        muloco, list(MULOCO_LRS), model="tiny", steps=100, seq_len=64, repeats=1, **pre_training
    )
    for add in (add_to_memory, add_to_finetune):
        add("--trl", choices=list(TRL_CONFIGURATIONS), default="rows-1", help="the best of finetune.py --tune")
    add_to_finetune("--eval-every", type=int, default=2, help="steps between evaluations")
    add_to_pretrain("--eval-every", type=int, default=3, help="steps between evaluations")
    add_to_muloco("--exchanges", nargs="+", choices=list(EXCHANGES), default=list(EXCHANGES), help="how islands sync")
    return parser.parse_args()


class Runs:
    """Trains the contestants: TRL, and atoll with each optimizer. What has been measured is not measured again."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args = args
        self._scratch = scratch
        self._common = {name: getattr(args, name) for name in ("model", "steps", "batch", "seq_len", "seed", "threads")}
        self._split = Contest(args, scratch) if "trl" in args else None
        settings = self._common | {"data": args.data.name, "held_out": args.held_out, "trl": vars(args).get("trl")}
        path = args.out / f"optimizers_{args.command}.json"
        self.results = Results(path, settings, resume=args.resume, redo=args.redo)

    def get(self, contestant: str, lr: float, repeat: int = 0, target: float | None = None, **flags: object) -> Record:
        """A run stops at `target`. `flags` go to the trainer."""
        measure = partial(self._train, contestant, target, self._common | {"lr": lr} | flags)
        return self.results.once(measure, contestant=contestant, lr=lr, repeat=repeat, target=target, flags=flags)

    def _train(self, contestant: str, target: float | None, flags: Record) -> Record:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            out = Path(folder) / "run"

            def has_reached() -> bool:
                return target is not None and any(line["eval_loss"] <= target for line in Run.read(out).evaluations)

            command = self._command(contestant, flags | {"out": out})
            environment = harness.environment(flags["threads"])
            peak_bytes = harness.run_together([command], Path(folder), environment, until=has_reached)
            run = Run.read(out)
        bytes_per_step = run.steps[-1].get("bytes_sent", 0) / len(run.steps)
        return {"curve": run.curve(), "peak_gib": peak_bytes / 2**30, "bytes_per_step": bytes_per_step}

    def _command(self, contestant: str, flags: Record) -> list[str]:
        split = self._split
        if split is None:
            flags |= {"data": self._args.data, "holdout": self._args.held_out}
        elif contestant == "trl":
            flags = {"eval_every": flags["steps"], "rows": split.rows["train"], "eval_rows": split.rows["eval"]} | flags
            return harness.python("peers.trl_sft", configuration=self._args.trl, **flags)
        else:
            warmup = max(1, round(WARMUP_SHARE * flags["steps"]))  # As the peer's.
            flags |= {"data": split.files["train"], "eval_data": split.files["eval"], "warmup": warmup}
        return harness.python("atoll", "train", optimizer=contestant, dtype="float32", **flags)


def last_loss(record: Record) -> float:
    return record["curve"][-1]["loss"]


def tuned_lrs(args: argparse.Namespace, known: dict[str, float], measure: Measure) -> dict[str, float]:
    """For each contestant, the learning rate with the lowest held-out loss at the end of the schedule."""
    if not args.search:
        return known
    losses = {name: {lr: last_loss(measure(name, lr)) for lr in args.grid} for name in args.only}
    rows = [[name, *(f"{loss:.4f}" for loss in by_lr.values())] for name, by_lr in losses.items()]
    print_table(["held-out loss at the learning rate", *(f"{lr:g}" for lr in args.grid)], rows)
    return known | {name: min(by_lr, key=by_lr.__getitem__) for name, by_lr in losses.items()}


def race(args: argparse.Namespace, runs: Runs, known_lrs: dict[str, float], baseline: str) -> None:
    """Prints each contestant's time to the loss at which the tuned baseline ends. Evaluations are not timed."""
    get = partial(runs.get, eval_every=args.eval_every)
    lrs = tuned_lrs(args, known_lrs, get)
    target = TARGET_MARGIN * last_loss(get(baseline, lrs[baseline]))
    names = list(dict.fromkeys([baseline, *args.only]))
    curves: dict[str, list[list[Record]]] = {name: [] for name in names}
    for repeat in range(args.repeats):
        for name in names:
            curves[name].append(get(name, lrs[name], repeat, target if repeat else None)["curve"])

    seconds = {name: [harness.time_to_target(curve, target) for curve in curves[name]] for name in names}
    rows = []
    for name in names:
        whole = curves[name][0]
        steps = next((point["step"] for point in whole if point["loss"] <= target), math.inf)
        figures = (
            spread([steps], "{}"),
            spread(seconds[name], "{:.1f}"),
            harness.ratios(seconds[baseline], seconds[name]),
        )
        rows.append([name, f"{lrs[name]:g}", f"{whole[0]['loss']:.4f}", f"{whole[-1]['loss']:.4f}", *figures])
    head = ["contestant", "learning rate", "held-out loss at the start", "at the end", f"steps to {target:.4f}"]
    print_table([*head, "seconds", f"speed relative to {baseline}"], rows)


def memory(args: argparse.Namespace, runs: Runs) -> None:
    """Full fine-tuning with adamw8bit: peak memory relative to TRL's AdamW, and held-out loss relative to atoll's."""
    lrs = tuned_lrs(args, FINE_TUNING_LRS, runs.get)
    peaks: dict[str, list[float]] = {name: [] for name in dict.fromkeys(["trl", *args.only])}
    for repeat in range(args.repeats):
        for name, found in peaks.items():
            if name != "adamw" or not repeat:
                found.append(runs.get(name, lrs[name], repeat, steps=MEMORY_STEPS, batch=MEMORY_BATCH)["peak_gib"])
    rows = [
        [name, spread(found, "{:.2f}"), harness.ratios(found, peaks["trl"][: len(found)])]
        for name, found in peaks.items()
    ]
    print_table(["contestant", "peak GiB", "relative to TRL"], rows)

    curves = {name: runs.get(name, lrs[name])["curve"] for name in ("adamw", "adamw8bit")}
    baseline = curves["adamw"][-1]["loss"]
    rows = [
        [name, f"{first['loss']:.4f}", f"{last['loss']:.4f}", f"{last['loss'] / baseline:.4f}x"]
        for name, (first, *_, last) in curves.items()
    ]
    print_table(["optimizer", "held-out loss at the start", f"after {args.steps} steps", "relative to adamw"], rows)


def finetune(args: argparse.Namespace, runs: Runs) -> None:
    """Time to a held-out loss in full fine-tuning: atoll against TRL."""
    race(args, runs, FINE_TUNING_LRS, baseline="trl")


def pretrain(args: argparse.Namespace, runs: Runs) -> None:
    """Time to a held-out loss from random weights: Muon and 8-bit AdamW against AdamW."""
    race(args, runs, PRE_TRAINING_LRS, baseline="adamw")


def muloco(args: argparse.Namespace, runs: Runs) -> None:
    """Muon against AdamW as the inner optimizer of two islands. --search tunes them with exact gradients."""

    def get(name: str, lr: float, exchange: str = "exact", repeat: int = 0) -> Record:
        # A loss does not change from run to run, so each repeat takes another seed.
        return runs.get(name, lr, seed=args.seed + repeat, threads=1, **EXCHANGES[exchange])

    lrs = tuned_lrs(args, MULOCO_LRS, get)
    rows = []
    for exchange in args.exchanges:
        found = [[get(name, lrs[name], exchange, repeat) for repeat in range(args.repeats)] for name in args.only]
        losses = [spread(map(last_loss, records), "{:.3f}") for records in found]
        kilobytes = "" if exchange == "exact" else f"{found[0][0]['bytes_per_step'] / 1000:,.1f}"
        rows.append([exchange, kilobytes, *losses])
    print_table(["exchange", "kB/step", *(f"held-out loss with {name} at {lrs[name]:g}" for name in args.only)], rows)


def main() -> None:
    args = parse_flags()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(args, Path(scratch))
        args.run(args, runs)
    print(f"{args.model} on {args.data.name}. {runs.results.caption()}. Median (range).")


if __name__ == "__main__":
    main()
