"""What each way to sync costs in held-out loss, on any model and data.

A preset does the same arithmetic on any link, so the islands run on this machine with no limit between them. Flags
that are not this script's go to every `atoll train`, and must include --eval-data or --holdout.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import harness
from harness import Record, Results, Run, print_table, spread
from matplotlib.figure import Figure

EXCHANGES = {
    "exact": {"islands": 1},
    "delta": {"sync": "delta"},
    "rank-8": {"sync": "lowrank"},
    "rank-4-in-2-bits": {"sync": "lowrank", "sync_rank": 4, "sync_bits": 2},
    "rank-2": {"sync": "lowrank", "sync_rank": 2},
    "rank-1": {"sync": "lowrank", "sync_rank": 1, "sync_bits": 2},
    "rank-16-every-4": {"sync": "lowrank", "sync_rank": 16, "sync_bits": 2, "sync_every": 4, "sync_delay": 4},
    "streaming": {"sync": "streaming"},
    "diloco": {"sync": "diloco"},
}
FEDERATED = {
    "fedavg": {"sync": "fedavg"},
    "cellm": {"sync": "cellm"},
    "cellm-faster": {"sync": "cellm", "outer_lr": 3e-3},
    "fedavg-masked": {"sync": "fedavg", "sync_codec": "mask", "sync_feedback": "plain"},
}
"""A step of theirs is a round of many, so they are compared with `fedavg` and not with exact training."""


def train(name: str, seed: int, islands: int, recipe: list[str]) -> Record:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        flags = {"islands": islands, "seed": seed} | (EXCHANGES | FEDERATED)[name]
        command = harness.python("atoll", "train", *recipe, out=out, **flags)
        harness.run_together([command], Path(scratch), harness.environment(threads=1))
        run = Run.read(out)
    return {
        "first_loss": run.evaluations[0]["eval_loss"],
        "loss": run.evaluations[-1]["eval_loss"],
        "bytes_per_step": run.steps[-1]["bytes_sent"] / len(run.steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--label", required=True, help="names the workload's files in --out")
    parser.add_argument("--islands", type=int, default=2)
    harness.add_common_flags(parser, [*EXCHANGES, *FEDERATED], list(EXCHANGES))
    args, recipe = parser.parse_known_args()
    settings = {"recipe": recipe, "islands": args.islands}
    results = Results(args.out / f"sync_quality_{args.label}.json", settings, resume=args.resume, redo=args.redo)
    if len(references := {"fedavg" if name in FEDERATED else "exact" for name in args.only}) > 1:
        parser.error("Federated presets cannot be compared with the others.")
    (reference,) = references
    # A loss does not change from run to run, so each repeat takes another seed.
    seeds = range(args.seed, args.seed + args.repeats)
    names = list(dict.fromkeys([reference, *args.only]))
    found = {
        name: [results.once(partial(train, name, s, args.islands, recipe), contestant=name, seed=s) for s in seeds]
        for name in names
    }
    base = found[reference]
    title = f"held-out loss over {reference}"
    ratios = {name: [a["loss"] / b["loss"] for a, b in zip(runs, base, strict=True)] for name, runs in found.items()}
    sizes = {name: harness.median(runs, "bytes_per_step") / 1000 for name, runs in found.items()}
    before, after = (spread((run[field] for run in base), "{:.4f}") for field in ("first_loss", "loss"))
    print(f"{args.label}, {args.islands} islands. With {reference}, the held-out loss goes from {before} to {after}.")
    shown = [name for name in found if name != "exact"]  # It runs on one island, and sends nothing.
    rows = [[name, f"{sizes[name]:,.1f}", spread(ratios[name], "{:.3f}x")] for name in shown]
    print_table(["exchange", "kB/step", title], rows)

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name in shown:
        axes.scatter([sizes[name]] * len(seeds), ratios[name], label=name)
    axes.axhline(1, color="grey", linestyle=":")
    axes.set(title=args.label, xscale="log", xlabel="kB sent per step", ylabel=title)
    axes.legend(fontsize="small")
    figure.savefig(args.out / f"sync_quality_{args.label}.png", dpi=150)


if __name__ == "__main__":
    main()
