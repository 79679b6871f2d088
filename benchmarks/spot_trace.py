"""Goodput on spot instances: a trace of machines that come and go, replayed on four islands.

The trace's machines are dealt to four slots by their number. An event counts if it fills an empty slot or takes a
slot's machine away, and the last machine is never taken. Events come at even intervals. A removal is a kill with no
notice, and an addition is a fresh process with an empty disk, whose start-up is on the clock. Goodput is the tokens
that were trained, over what the machines present at each moment do as separate runs. Needs Linux, iproute2 and root.
"""

import argparse
import csv
import re
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import harness
from fleet_harness import ENDLESS, PORT, Machines, lines, slow_link, wait_for, write_model
from harness import Record, Results, print_table, spread
from matplotlib.figure import Figure

SLOTS = 4


def slot_events(trace: Path) -> Iterator[tuple[str, int]]:
    """From the first moment at which every slot is filled."""
    holders: dict[int, str] = {}
    begun = False
    with trace.open(newline="", encoding="utf-8-sig") as file:
        for _, kind, node in filter(None, csv.reader(file)):
            slot = int(re.sub(r"\D", "", node)) % SLOTS
            if kind == "add" and slot not in holders:
                holders[slot] = node
            elif kind == "remove" and holders.get(slot) == node and len(holders) > 1:
                del holders[slot]
            else:
                continue
            if begun:
                yield kind, slot
            begun |= len(holders) == SLOTS


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        model = write_model(args.preset, scratch / "model")
        self.recipe = {"model": model, "data": args.data, "seq_len": args.seq_len, "lr": 1e-3, **ENDLESS}

    def apart(self, count: int) -> float:
        """Tokens a second of `count` islands that each train alone, on their share of the batch."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with slow_link(None, SLOTS) as network, Machines(network, folder) as machines:
            for host in range(count):
                flags = self.recipe | {"batch": self.args.batch // count, "threads": 1, "out": machines.out(host)}
                machines.start(host, harness.python("atoll", "train", **flags))
            wait_for(lambda: all(len(lines(machines.out(host))) > 3 for host in range(count)), 180)
            start = time.time()
            time.sleep(self.args.alone_seconds)
            runs = [[line for line in lines(machines.out(host)) if line["time"] > start] for host in range(count)]
        return sum((run[-1]["tokens"] - run[0]["tokens"]) / (run[-1]["time"] - run[0]["time"]) for run in runs)

    def replay(self) -> Record:
        args = self.args
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        events = list(islice(slot_events(args.trace), args.events))
        counts = [SLOTS]
        for kind, _ in events:
            counts.append(counts[-1] + (1 if kind == "add" else -1))
        before = {count: self.apart(count) for count in sorted(set(counts))}
        with slow_link(None, SLOTS) as network, Machines(network, folder) as machines:
            addresses = [f"{address}:{PORT}" for address in network.addresses]

            def join(host: int) -> None:
                shutil.rmtree(machines.out(host), ignore_errors=True)
                flags = {"join": ",".join(addresses[other] for other in machines.running), "advertise": addresses[host]}
                machines.start(host, harness.python("atoll", "train", threads=1, out=machines.out(host), **flags))

            flags = self.recipe | {"batch": args.batch, "listen": addresses[0], "min_islands": SLOTS, "sync": args.sync}
            machines.start(0, harness.python("atoll", "train", threads=1, out=machines.out(0), **flags))
            for host in range(1, SLOTS):
                join(host)
            wait_for(lambda: len(lines(machines.out(0))) > 3, 180)
            start = time.time()
            for index, (kind, host) in enumerate(events, 1):
                time.sleep(start + index * args.interval - time.time())
                join(host) if kind == "add" else machines.signal(host, signal.SIGKILL)
            time.sleep((end := start + len(counts) * args.interval) - time.time())
            found = max((lines(machines.out(host)) for host in machines.running), key=len)
        if [line["step"] for line in found] != list(range(1, len(found) + 1)):
            raise SystemExit("A step is missing or doubled.")
        after = {count: self.apart(count) for count in before}
        rates = [(before[count] + after[count]) / 2 for count in counts]
        tokens = [max(line["tokens"] for line in found if line["time"] <= edge) for edge in (start, end)]
        timed = [line | {"time": line["time"] - start} for line in found if start <= line["time"] <= end]
        goodput = (tokens[1] - tokens[0]) / (sum(rates) * args.interval)
        return {"goodput": goodput, "counts": counts, "apart": [before, after], "rates": rates, "lines": timed}


def over_steady(record: Record, interval: float) -> float:
    """The steps that were taken, over those that the islands present take when all are training."""
    gaps: dict[int, list[float]] = {}
    for before, line in pairwise(record["lines"]):
        present = record["counts"][min(int(line["time"] / interval), len(record["counts"]) - 1)]
        if before["islands"] == line["islands"] == present:
            gaps.setdefault(present, []).append(line["time"] - before["time"])
    return len(record["lines"]) / sum(interval / statistics.median(gaps[count]) for count in record["counts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--trace", type=Path, required=True, help="CSV rows of time, add or remove, and a machine's name"
    )
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--preset", default="tiny", help="the model, from random weights")
    parser.add_argument("--batch", type=int, default=24, help="rows per step, on all islands together")
    parser.add_argument("--seq-len", type=int, default=128, help="tokens per row")
    parser.add_argument("--sync", help="instead of atoll's default")
    parser.add_argument("--events", type=int, default=12, help="how many of the trace's are replayed")
    parser.add_argument("--interval", type=float, default=20, help="seconds between events")
    parser.add_argument("--alone-seconds", type=float, default=10, help="length of each timing of separate runs")
    harness.add_common_flags(parser, ["atoll"], ["atoll"])
    args = parser.parse_args()
    settings = {name: getattr(args, name) for name in ("preset", "batch", "seq_len", "sync", "events", "interval")}
    results = Results(args.out / "spot_trace.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        replay = Contest(args, Path(scratch)).replay
        records = [results.once(replay, contestant="atoll", repeat=repeat) for repeat in range(args.repeats)]
    print(f"{results.caption()}. Islands present, for {args.interval:g} s each: {records[0]['counts']}.")
    steps = spread((len(record["counts"]) * args.interval / len(record["lines"]) for record in records), "{:.2f}")
    steady = spread((over_steady(record, args.interval) for record in records), "{:.1%}")
    print_table(
        ["runs", "goodput", "over the same fleet with no faults", "seconds a step"],
        [[len(records), spread((r["goodput"] for r in records), "{:.1%}"), steady, steps]],
    )

    figure = Figure(figsize=(8, 5), layout="constrained")
    first = records[0]
    above, below = figure.subplots(2, sharex=True)
    times = [line["time"] for line in first["lines"]]
    above.stairs(first["counts"], [args.interval * index for index in range(len(first["counts"]) + 1)], label="present")
    above.step(times, [line["islands"] for line in first["lines"]], label="training")
    above.set(ylabel="islands")
    above.legend()
    below.plot(times, [line["loss"] for line in first["lines"]])
    below.set(xlabel="seconds", ylabel="loss")
    figure.savefig(args.out / "spot_trace.png", dpi=150)


if __name__ == "__main__":
    main()
