"""The request rate at which 90% of a trace's requests meet both latency targets (DistServe's goodput).

Lengths are divided by --scale, and arrival times are stretched to each rate. The rate climbs or falls in steps of a
quarter until it crosses 90%, and the crossing is interpolated. First come first served is the same engine with
no targets.
"""

import argparse
import csv
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from harness import print_table, ratios, spread
from serve_harness import MODEL, Server, ask, noise, servers

GOAL = 0.9
STEP = 1.25
Trace = list[tuple[float, int, int]]


def read_trace(args: argparse.Namespace) -> Trace:
    """At one request a second."""
    with args.trace.open(newline="") as file:
        rows = list(csv.DictReader(file))[args.skip : args.skip + args.requests]
    times = [datetime.fromisoformat(row["TIMESTAMP"]).timestamp() for row in rows]
    lengths = [[max(int(row[key]) // args.scale, 2) for key in ("ContextTokens", "GeneratedTokens")] for row in rows]
    return [((t - times[0]) / (times[-1] - times[0]) * len(rows), *own) for t, own in zip(times, lengths, strict=True)]


def on_time(server: Server, trace: Trace, rate: float, args: argparse.Namespace) -> float:
    streams = ask(server, [(time / rate, noise(prompt), new) for time, prompt, new in trace])
    met = 0
    for stream, (_, _, new) in zip(streams, trace, strict=True):
        met += stream.times[0] - stream.sent <= args.ttft and stream.times[-1] - stream.times[0] <= args.tpot * (
            new - 1
        )
    print(f"  {rate:.2f}/s: {met / len(trace):.0%}", flush=True)
    return met / len(trace)


def rate_held(server: Server, trace: Trace, rate: float, args: argparse.Namespace) -> float:
    share = on_time(server, trace, rate, args)
    factor = STEP if share >= GOAL else 1 / STEP
    while ((after := on_time(server, trace, rate * factor, args)) >= GOAL) == (share >= GOAL):
        rate = rate * factor
        share = after
    return rate * factor ** ((share - GOAL) / (share - after))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--skip", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=150)
    parser.add_argument("--scale", type=int, default=16)
    parser.add_argument("--ttft", type=float, default=1.0)
    parser.add_argument("--tpot", type=float, default=0.1)
    parser.add_argument("--rate", type=float, default=7.0, help="the first to try")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    contestants = {
        "first come first served": {},
        "the same, `--batch-tokens 64`": {"batch_tokens": 64},
        "with the targets": {"ttft": args.ttft, "tpot": args.tpot},
    }
    trace = read_trace(args)
    rates = defaultdict(list)
    rate = args.rate
    print("Mean lengths:", *(sum(column) / len(trace) for column in list(zip(*trace, strict=True))[1:]))
    with servers() as start:
        started = {name: start(model=args.model, threads=2, **options).ready() for name, options in contestants.items()}
        for _ in range(args.repeats):
            for name, server in started.items():
                print(name)
                rate = rate_held(server, trace, rates[name][-1] / STEP**0.5 if rates[name] else rate, args)
                rates[name].append(rate)
    plain, small, _ = rates.values()
    rows = ([name, spread(own, "{:.1f}"), ratios(own, plain), ratios(own, small)] for name, own in rates.items())
    print_table(["", "requests/s", "over the first", "over the second"], rows)


if __name__ == "__main__":
    main()
