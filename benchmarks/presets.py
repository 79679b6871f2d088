"""Every way to sync two islands on the slow-link benchmark, on links of three rates, near and far.

With equal shares, a preset does the same arithmetic on any link. So its losses come from one whole run on an open link,
and its time from a short run on each link, which leaves out the last exchange. `auto` depends on the link, and runs in
full on each. Evaluation is off the clock. Needs Linux, iproute2 and root, for the network namespaces.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import harness
from fleet_harness import PORT, Forked, lines, on_host, slow_link, write_model
from harness import Record, Results, Run, print_table, spread
from link_contest import write_sample
from matplotlib.figure import Figure

from atoll.sync.presets import CODED, FEDERATED, PRESETS

NAMES = ["auto", *(name for name, choice in PRESETS.items() if choice.kind not in (*CODED, *FEDERATED))]
SETTINGS = ("preset", "steps", "batch", "seq_len", "lr", "seed", "eval_every", "eval_rows")
TIMED_S = 5
TIMED_STEPS = 20


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.recipe = {name: getattr(args, name) for name in ("steps", "batch", "seq_len", "lr", "seed")}
        self.recipe |= {
            "model": write_model(args.preset, scratch / "model"),
            "dtype": "float32",
            "data": args.data.resolve(),
        }
        self.held_out = write_sample(args.eval_data, args.eval_rows, args.seq_len, scratch / "held_out.txt")

    def whole(self, name: str, mbit: float | None = None, latency_ms: float = 0) -> Record:
        run = self._run(name, mbit, latency_ms, eval_data=self.held_out, eval_every=self.args.eval_every)
        sent = {0: 0} | {line["step"]: line["bytes_sent"] for line in run.steps}
        return {
            "curve": [point | {"bytes": sent[point["step"]]} for point in run.curve()],
            "choices": [event["message"] for event in run.events if event["kind"] == "sync"],
        }

    def timed(self, name: str, mbit: float, latency_ms: float, bytes_per_step: float) -> Record:
        """Whole periods, from the first step that comes after an exchange has begun."""
        period = PRESETS[name].every
        wire_s = 8 * bytes_per_step / (mbit * 1e6) + 2 * latency_ms / 1000
        count = period * max(1, min(TIMED_STEPS, round(TIMED_S / wire_s)) // period)
        first = period + PRESETS[name].steps_alone
        steps = self._run(name, mbit, latency_ms, steps=first + count).steps
        return {"step_s": (steps[-1]["time"] - steps[first - 1]["time"]) / count, "timed_steps": count}

    def _run(self, name: str, mbit: float | None, latency_ms: float, **flags: object) -> Run:
        options = self.recipe | {"sync": name, "share": None if name == "auto" else "equal"} | flags
        with slow_link(mbit, round_trip_s=latency_ms / 1000) as network:
            cues = [[on_host(network, host)] for host in range(2)]
            address = f"{network.addresses[0]}:{PORT}"
            with Forked(self.scratch, options, cues, address=address) as fleet:
                return fleet.wait(lambda: len(lines(fleet.out)) == flags.get("steps"))


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="plain text")
    add("--eval-data", type=Path, required=True, help="plain text, held out")
    add("--mbit", type=float, nargs="*", default=[100.0, 10.0, 1.0], help="rates of the link; none gives only losses")
    add("--latency-ms", type=float, nargs="+", default=[0.0, 100.0], help="added to a round trip")
    add("--preset", default="small", help="the model, from random weights")
    add("--steps", type=int, default=600)
    add("--batch", type=int, default=16, help="rows per step, on both islands together")
    add("--seq-len", type=int, default=128)
    add("--lr", type=float, default=1e-3)
    add("--eval-every", type=int, default=50, help="steps between the points of a curve")
    add("--eval-rows", type=int, default=128)
    harness.add_common_flags(parser, NAMES, NAMES)
    return parser.parse_args()


def curves_on(results: Results, name: str, mbit: float, latency_ms: float) -> list[list[Record]]:
    records = results.select(contestant=name, mbit=mbit, latency_ms=latency_ms)
    if name == "auto" or not records:
        return [record["curve"] for record in records]
    (whole,) = results.select(contestant=name, part="losses")
    return [[point | {"seconds": point["step"] * record["step_s"]} for point in whole["curve"]] for record in records]


def report(results: Results, links: list[tuple[float, float]]) -> None:
    ends = {record["contestant"]: record["curve"][-1] for record in results.select(part="losses")}

    def cell(name: str, link: tuple[float, float]) -> str:
        found = [curve[-1] for curve in curves_on(results, name, *link)]
        seconds = spread((end["seconds"] for end in found), "{:,.0f}") if found else ""
        return seconds + (f", {found[0]['loss'] / ends['exact']['loss']:.3f}x" if found and name == "auto" else "")

    print(f"{results.caption()}. The exact run's held-out loss is {ends['exact']['loss']:.4f}. Seconds for the run:")
    print_table(
        ["--sync", "loss over exact", "kB a step", *(f"{mbit:g} Mbit/s, {ms:g} ms" for mbit, ms in links)],
        [
            [
                name,
                f"{end['loss'] / ends['exact']['loss']:.3f}x" if (end := ends.get(name)) else "",
                f"{end['bytes'] / end['step'] / 1000:,.1f}" if end else "",
                *(cell(name, link) for link in links),
            ]
            for name in NAMES
            if results.select(contestant=name)
        ],
    )
    for record in results.select(contestant="auto"):
        print(f"- auto at {record['mbit']:g} Mbit/s and {record['latency_ms']:g} ms:", record["choices"][-1])


def plot(results: Results, links: list[tuple[float, float]]) -> Figure:
    figure = Figure(figsize=(16, 8), layout="constrained")
    by_bytes, legend, *in_time = figure.subplots(2, 1 + -(-len(links) // 2), squeeze=False, sharey=True).T.flat

    def draw(axes: object, name: str, curve: list[Record], field: str) -> None:
        index = NAMES.index(name)
        style = {"color": "black" if name == "auto" else f"C{index}", "linestyle": "-" if index <= 10 else "--"}
        axes.plot([point[field] for point in curve[1:]], [point["loss"] for point in curve[1:]], label=name, **style)

    for record in results.select(part="losses"):
        draw(by_bytes, record["contestant"], record["curve"], "bytes")
    by_bytes.set(xscale="log", xlabel="bytes sent by one island", ylabel="held-out loss", ylim=(None, 3.0))
    for axes, (mbit, latency_ms) in zip(in_time, links, strict=False):
        for name in NAMES:
            for curve in curves_on(results, name, mbit, latency_ms)[:1]:
                draw(axes, name, curve, "seconds")
        axes.set(title=f"{mbit:g} Mbit/s, {latency_ms:g} ms", xscale="log", xlabel="seconds of training")
    legend.legend(*(in_time or [by_bytes])[0].get_legend_handles_labels(), loc="center", ncols=2)
    legend.set_axis_off()
    return figure


def main() -> None:
    args = parse_flags()
    settings = {name: getattr(args, name) for name in SETTINGS} | {"data": [args.data.name, args.eval_data.name]}
    results = Results(args.out / "presets.json", settings, resume=args.resume, redo=args.redo)
    links = list(product(args.mbit, args.latency_ms))
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        ends = {
            name: results.once(partial(contest.whole, name), contestant=name, part="losses")["curve"][-1]
            for name in dict.fromkeys(["exact", *args.only])
            if name != "auto"
        }
        for repeat, (mbit, latency_ms), name in product(range(args.repeats), links, args.only):
            measure = partial(contest.whole, name, mbit, latency_ms)
            if name != "auto":
                measure = partial(contest.timed, name, mbit, latency_ms, ends[name]["bytes"] / args.steps)
            results.once(measure, contestant=name, mbit=mbit, latency_ms=latency_ms, repeat=repeat)
    report(results, links)
    plot(results, links).savefig(args.out / "presets.png", dpi=90)


if __name__ == "__main__":
    main()
