"""Two islands of one thread on a slow link: atoll against DDP, PowerSGD and torchft's Streaming DiLoCo.

Goodput is the time that a contestant's own code takes with no communication, measured right before and after, over its
time on the link. atoll runs in full on each link. A peer's losses come from one full run on an open link and its speed
from a short run on each link, so its time to the target is derived; its start-up and last average cost it nothing.
Evaluation is off the clock. Needs Linux, iproute2 and root, for the network namespaces.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import harness
from harness import Record, Results, median, print_table, spread
from link_contest import ATOLL_SYNC, PEERS, Contest
from matplotlib.figure import Figure

LABELS = {
    "atoll": "atoll",
    "atoll-streaming": "atoll, streaming",
    "ddp": "DDP",
    "powersgd": "PowerSGD, rank 4",
    "torchft": "torchft Streaming DiLoCo",
}
TARGET_OVER_EXACT = 1.05
# A peer's timing is not repeated once it is this far below full speed: the link's rate sets it, and that is steady.
LINK_BOUND_GOODPUT = 0.2
SETTINGS = ("preset", "steps", "batch", "seq_len", "lr", "dtype", "seed", "eval_every", "eval_rows", "final_rows")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="plain text")
    add("--eval-data", type=Path, required=True, help="plain text, held out")
    add("--mbit", type=float, nargs="+", default=[10.0, 1.0], help="rates of the link")
    add("--preset", default="small", help="the model, from random weights")
    add("--steps", type=int, default=600, help="of a full run")
    add("--batch", type=int, default=16, help="rows per step, on both islands together")
    add("--seq-len", type=int, default=128, help="tokens per row")
    add("--lr", type=float, default=1e-3, help="peak rate")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="every contestant's compute")
    add("--target", type=float, help=f"loss to reach on the curve's rows; else {TARGET_OVER_EXACT} x the exact run's")
    add("--eval-every", type=int, default=25, help="steps between the points of a curve")
    add("--eval-rows", type=int, default=32, help="held-out rows for each point of a curve")
    add("--final-rows", type=int, default=2048, help="held-out rows for the final loss; 0 takes the whole file")
    add("--alone-steps", type=int, default=120, help="timed steps with no communication")
    add("--timed-seconds", type=float, default=20, help="rough length of a peer's timed run")
    harness.add_common_flags(parser, list(LABELS), [name for name in LABELS if name != "atoll-streaming"])
    args = parser.parse_args()
    for path in (args.data, args.eval_data):
        if not path.is_file():
            parser.error(f"{path} is not a file. Give a file of plain text.")
    if "torchft" in args.only and args.steps % PEERS["torchft"].period:
        parser.error(f"torchft needs whole periods. Make --steps a multiple of {PEERS['torchft'].period}.")
    return args


def measure(contest: Contest, results: Results) -> None:
    args = contest.args
    for repeat in range(args.repeats):
        for name in args.only:
            if name in PEERS and name != "ddp":
                results.once(partial(contest.peer_losses, name), contestant=name, part="losses")
        for name in args.only:
            for mbit in args.mbit:
                key = {"contestant": name, "part": "link", "mbit": mbit}
                if name in ATOLL_SYNC:
                    results.once(partial(contest.atoll, name, mbit), **key, repeat=repeat)
                elif all(record["goodput"] > LINK_BOUND_GOODPUT for record in results.select(**key)):
                    results.once(partial(contest.peer_speed, name, mbit), **key, repeat=repeat)
    results.once(contest.exact, contestant="exact", part="losses")


def runs_on_link(results: Results, name: str, mbit: float) -> list[Record]:
    """A contestant's runs on one link, each with its speed, its final loss and its curve in time."""
    records = results.select(contestant=name, part="link", mbit=mbit)
    if name in ATOLL_SYNC or not records:
        return records
    # DDP does the exact run's arithmetic.
    (losses,) = results.select(contestant="exact" if name == "ddp" else name, part="losses")
    return [
        record
        | {"loss": losses["loss"]}
        | {"curve": [point | {"seconds": point["step"] * record["step_s"]} for point in losses["curve"]]}
        for record in records
    ]


def report(runs: dict[float, dict[str, list[Record]]], exact_loss: float, target: float) -> None:
    print_table(
        ["Mbit/s", "contestant", "runs", "goodput", "loss over exact", "tokens/s", "kB/step", "seconds to target"],
        [
            [
                f"{mbit:g}",
                LABELS[name],
                len(records),
                spread((record["goodput"] for record in records), "{:.1%}"),
                spread({record["loss"] / exact_loss for record in records}, "{:.3f}x"),
                spread((record["tokens_per_s"] for record in records), "{:,.0f}"),
                f"{median(records, 'bytes_per_step') / 1000:,.1f}",
                spread((harness.time_to_target(record["curve"], target) for record in records), "{:,.0f}")
                + (", derived" if name in PEERS else ""),
            ]
            for mbit, by_name in runs.items()
            for name, records in by_name.items()
        ],
    )
    print("Bytes are one island's: atoll's own count of its payload, and the interface's count for the peers.")
    for mbit, by_name in runs.items():
        for record in by_name.get("atoll", []):
            # Unlike the goodput, this share does not move when the machine's speed drifts during a run.
            print(f"- {mbit:g} Mbit/s, run {record['repeat'] + 1}, computing {record['computing']:.1%} of the time:")
            print(" ", " Then: ".join(record["choices"]))


def plot(runs: dict[float, dict[str, list[Record]]], exact_loss: float, target: float) -> Figure:
    figure = Figure(figsize=(5 * len(runs), 7.5), layout="constrained")
    panels = figure.subplots(2, len(runs), squeeze=False, sharey="row")
    for (mbit, by_name), in_time, trade in zip(runs.items(), *panels, strict=True):
        for name, records in by_name.items():
            colour = f"C{list(LABELS).index(name)}"
            for index, record in enumerate(records):
                seconds, losses = ([point[field] for point in record["curve"][1:]] for field in ("seconds", "loss"))
                label = None if index else LABELS[name] + (" (derived)" if name in PEERS else "")
                in_time.plot(seconds, losses, ".--" if name in PEERS else ".-", color=colour, label=label)
            goodputs = [100 * record["goodput"] for record in records]
            trade.scatter(goodputs, [record["loss"] / exact_loss for record in records], c=colour, label=LABELS[name])
        in_time.axhline(target, color="grey", linestyle=":", label="target")
        in_time.set(title=f"{mbit:g} Mbit/s", xscale="log", xlabel="seconds of training", ylabel="held-out loss")
        trade.axhline(1, color="grey", linestyle=":")
        trade.set(xlim=(-3, 108), xlabel="goodput, %", ylabel="held-out loss over exact")
        in_time.legend(fontsize="small")
        trade.legend(fontsize="small")
    return figure


def main() -> None:
    args = parse_flags()
    settings = {name: getattr(args, name) for name in SETTINGS} | {"data": [args.data.name, args.eval_data.name]}
    results = Results(args.out / "slow_link.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Contest(args, Path(scratch)), results)

    (exact,) = results.select(contestant="exact")
    target = args.target or TARGET_OVER_EXACT * exact["curve"][-1]["loss"]
    runs = {
        mbit: {name: found for name in LABELS if (found := runs_on_link(results, name, mbit))} for mbit in args.mbit
    }
    print(f"Preset {args.preset}, {args.steps} steps, {args.dtype}. {results.caption()}. Median (range).")
    print(f"The exact run's held-out loss is {exact['loss']:.4f}. The target is {target:.4f}, on the curve's rows.")
    report(runs, exact["loss"], target)
    figure = plot(runs, exact["loss"], target)
    figure.suptitle(results.caption(), fontsize="small")
    figure.savefig(args.out / "slow_link.png", dpi=150)


if __name__ == "__main__":
    main()
