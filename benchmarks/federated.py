"""Four sites with different data and speeds: the time to a target loss, against synchronous averaging.

Each site is a process that trains the `tiny` preset on one file, and is held to a set time for a token so that all fit
on a few cores. Every contestant trains for the same time at a constant rate. Its checkpoints are evaluated afterwards,
at equal intervals of time; the loss is the mean of the sites' held-out losses. The target is the lowest loss that
either schedule of synchronous averaging reaches. Each repeat hands the speeds to the sites in another order.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import torch
from fleet_harness import ENDLESS, Forked, lines, machine, write_model
from harness import Record, Results, print_table, spread
from matplotlib.figure import Figure

from atoll.checkpoint.format import read
from atoll.config.train import TrainConfig
from atoll.training.build import build_learner
from atoll.training.job import prepare_job

CONTESTANTS = {
    "fedavg-20": {"sync": "fedavg"},
    "fedavg-5": {"sync": "fedavg", "sync_every": 5},
    "fedfix-20": {"sync": "fedfix"},
    "fedfix-5": {"sync": "fedfix", "sync_every": 5},
    "fedcompass-20": {"sync": "fedcompass"},
    "fedcompass-10": {"sync": "fedcompass", "sync_every": 10},
}
SETTINGS = ("slowness", "token_s", "seconds", "batch", "seq_len", "lr", "holdout", "points")


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.recipe = {name: getattr(args, name) for name in ("batch", "seq_len", "lr")} | ENDLESS
        self.recipe |= {"model": write_model("tiny", scratch / "model"), "dtype": "float32"}
        columns = args.columns + [None] * len(args.data)
        self.sites = [
            {"data": data.resolve(), "columns": own or None, "holdout": args.holdout, "compile": "never"}
            for data, own in zip(args.data, columns, strict=False)
        ]
        self.jobs = [prepare_job(TrainConfig(**self.recipe | site)) for site in self.sites]
        self.learner, *_ = build_learner(self.jobs[0], torch.device("cpu"), scratch)

    def measure(self, name: str, repeat: int) -> Record:
        args = self.args
        cues = [
            [machine(args.token_s * args.slowness[(site + repeat) % len(self.sites)])]
            for site in range(len(self.sites))
        ]
        options = self.recipe | CONTESTANTS[name] | {"checkpoint_every": 1, "keep_checkpoints": 10**6, "seed": repeat}
        with Forked(self.scratch, options, cues, self.sites) as fleet:
            fleet.wait(lambda: lines(fleet.out, "eval_loss"))
            end = time.time() + args.seconds + 1
            run = fleet.wait(lambda: time.time() > end)
        times = {line["step"]: run.seconds_to(line["step"]) for line in run.steps}
        saved = {step: path for step in times if (path := fleet.out / f"checkpoints/step-{step:08d}").exists()}
        marks = (args.seconds * (point + 1) / args.points for point in range(args.points))
        steps = {max((step for step in saved if times[step] <= mark), default=0) for mark in marks} - {0}
        curve = [{"seconds": times[step], "loss": self._loss(saved[step])} for step in sorted(steps)]
        shutil.rmtree(fleet.folder)
        return {"curve": curve, "rounds": len(times), "tokens": run.steps[-1]["tokens"]}

    def _loss(self, checkpoint: Path) -> float:
        saved = read(checkpoint).tensors["weights"]
        for name, tensor in self.learner.state()["weights"].items():
            tensor.copy_(saved[name])
        held_out = [(corpus, list(rows)) for corpus, rows in (job.held_out for job in self.jobs)]
        return statistics.mean(
            self.learner.evaluate(c, rows, lambda: None)[0] / int(c.loss_token_counts[rows].sum())
            for c, rows in held_out
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, nargs=4, required=True, help="a file for each site")
    add("--columns", nargs="+", default=[], help="for each site in turn; an empty word gives none")
    add("--slowness", type=float, nargs=4, default=[1, 2, 4, 8], help="each site's time for a token, over --token-s")
    add("--token-s", type=float, default=2.5e-4)
    add("--seconds", type=float, default=50, help="of training, for each contestant")
    add("--batch", type=int, default=2, help="rows in a site's step")
    add("--seq-len", type=int, default=256)
    add("--lr", type=float, default=1e-3)
    add("--holdout", type=int, default=12, help="rows of each site")
    add("--points", type=int, default=20, help="evaluations of each run")
    harness.add_common_flags(parser, list(CONTESTANTS), list(CONTESTANTS))
    args = parser.parse_args()
    settings = {name: getattr(args, name) for name in SETTINGS} | {"data": [path.name for path in args.data]}
    results = Results(args.out / "federated.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        for repeat in range(args.repeats):
            for name in args.only:
                results.once(partial(contest.measure, name, repeat), contestant=name, repeat=repeat)

    figure = Figure(figsize=(5 * args.repeats, 4), layout="constrained")
    gains: dict[str, list[float]] = {}
    for repeat, axes in enumerate(figure.subplots(1, args.repeats, squeeze=False)[0]):
        curves = {record["contestant"]: record["curve"] for record in results.select(repeat=repeat)}
        averaging = (point for name, curve in curves.items() if name.startswith("fedavg") for point in curve)
        best = min(averaging, key=lambda point: point["loss"])
        for name, curve in curves.items():
            gains.setdefault(name, []).append(best["seconds"] / harness.time_to_target(curve, best["loss"]))
            axes.plot([point["seconds"] for point in curve], [point["loss"] for point in curve], label=name)
        axes.axhline(best["loss"], color="grey", linestyle=":")
        axes.set(xlabel="seconds of training", ylabel="mean held-out loss", ylim=(None, best["loss"] + 0.6))
        axes.legend(fontsize="small")
    figure.savefig(args.out / "federated.png", dpi=120)
    print(f"{results.caption()}. A speed of 0 means that the target was not reached.")
    print_table(
        ["contestant", "speed to the target", "last loss", "rounds", "tokens"],
        [
            [
                name,
                spread(gain, "{:.2f}x"),
                spread((record["curve"][-1]["loss"] for record in results.select(contestant=name)), "{:.3f}"),
                *(f"{harness.median(results.select(contestant=name), field):,.0f}" for field in ("rounds", "tokens")),
            ]
            for name, gain in gains.items()
        ],
    )


if __name__ == "__main__":
    main()
