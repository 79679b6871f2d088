"""What parity in memory saves when one of three DiLoCo islands is killed late in a round. Needs root."""

import argparse
import signal
import tempfile
from functools import partial
from pathlib import Path

import harness
from fleet_harness import PORT, Machines, lines, slow_link, wait_for
from harness import Record, Results, Run, print_table, spread

ISLANDS = 3
CASES = ("undisturbed", "killed", "killed-with-parity")


def train(args: argparse.Namespace, case: str, seed: int) -> Record:
    flags = {name: getattr(args, name) for name in ("model", "data", "steps")}
    flags |= {"batch": 12, "seq_len": 128, "lr": 1e-3, "holdout": 256, "seed": seed, "sync": "diloco"}
    flags |= {"min_islands": ISLANDS, "snapshot_every": args.snapshot_every if case.endswith("parity") else None}
    with tempfile.TemporaryDirectory() as scratch, slow_link(None, ISLANDS) as network:
        first = f"{network.addresses[0]}:{PORT}"
        with Machines(network, Path(scratch)) as machines:
            for host in range(ISLANDS):
                own = {"join": first} if host else flags | {"listen": first}
                machines.start(host, harness.python("atoll", "train", out=machines.out(host), threads=1, **own))
            if case != "undisturbed":
                wait_for(lambda: len(lines(machines.out(0))) >= args.kill_at, 600)
                machines.signal(ISLANDS - 1, signal.SIGKILL)
            if machines.running[0].wait():
                raise SystemExit((Path(scratch) / "output0.log").read_text()[-3000:])
            run = Run.read(machines.out(0))
    return {"loss": run.evaluations[-1]["eval_loss"], "bytes_per_step": run.steps[-1]["bytes_sent"] / args.steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--steps", type=int, default=100, help="a round has 50")
    parser.add_argument("--kill-at", type=int, default=91, help="the step")
    parser.add_argument("--snapshot-every", type=int, default=10)
    harness.add_common_flags(parser, CASES, CASES)
    args = parser.parse_args()
    settings = {name: getattr(args, name) for name in ("model", "steps", "kill_at", "snapshot_every")}
    results = Results(args.out / "parity_gain.json", settings, resume=args.resume, redo=args.redo)
    seeds = range(args.seed, args.seed + args.repeats)
    found = {
        case: [results.once(partial(train, args, case, seed), contestant=case, seed=seed) for seed in seeds]
        for case in dict.fromkeys([CASES[0], *args.only])
    }
    rows = []
    for case, runs in found.items():
        ratios = (run["loss"] / whole["loss"] for run, whole in zip(runs, found[CASES[0]], strict=True))
        rows.append([case, spread(ratios, "{:.4f}x"), f"{harness.median(runs, 'bytes_per_step') / 1000:,.0f}"])
    print_table(["run", "held-out loss over undisturbed", "kB a step"], rows)


if __name__ == "__main__":
    main()
