"""Two islands with two wires between them, of which one is throttled in mid-run: a measured split against an even one.

The runs sum exact gradients of a small model over few rows, so the wires set the pace. `even` is the same relay, made
to give each path half of the bytes and never to send a piece again. `alone` joins by one address, and so has the plain
relay. Both paths' sum is what the same run does on the fast wire alone, plus what it does on the throttled wire alone.
The bytes are the tensors', with no piece counted twice. They are also set against the rates of the shapers, which no
contestant can reach: those count headers, and a wire idles while islands compute or gloo waits for its peer. Rates
count from the moment of the throttle. Needs Linux, iproute2 and root, for the network namespaces.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
from fleet_harness import ENDLESS, PORT, Forked, lines, on_host, write_model
from harness import Record, Results, print_table, spread
from namespaces import two_paths
from processes import until

from atoll.net.collectives.multipath.scheduler import PathScheduler

CONTESTANTS = ["measured", "even", "alone"]
SETTINGS = ("preset", "batch", "seq_len", "mbit", "steps_before", "seconds", "seed")


def split_evenly() -> None:
    PathScheduler._choose = lambda self, sizes, _now: min(sizes, key=self.carried.__getitem__)
    PathScheduler._is_overdue = lambda *_: False


def measure(args: argparse.Namespace, scratch: Path, name: str, mbit: float) -> Record:
    """The second wire drops to `mbit`."""
    options = {"model": scratch / "model", "data": args.data, "sync": "exact", "dtype": "float32", **ENDLESS}
    options |= {"batch": args.batch, "seq_len": args.seq_len, "seed": args.seed}
    with two_paths(None) as network:
        join = ",".join(f"{network.address(0, path)}:{PORT}" for path in ([1] if name == "alone" else [0, 1]))
        cues = [[on_host(network, host), *[split_evenly] * (name == "even")] for host in range(2)]
        own = [{"compile": "never"}, {"compile": "never", "join": join}]
        for path in range(2):
            network.set_rate(args.mbit, path=path)
        with Forked(scratch, options, cues, own, f"0.0.0.0:{PORT}") as islands:
            islands.wait(lambda: lines(islands.out))
            before = max(args.steps_before, len(lines(islands.out)) + 1)
            until(lambda: len(lines(islands.out)) >= before)
            network.set_rate(mbit, path=1)
            end = time.time() + args.seconds
            run = islands.wait(lambda: lines(islands.out)[-1]["time"] > end)
    if any(event["kind"] == "lost" for event in run.events) or {line["islands"] for line in run.steps} != {2}:
        raise SystemExit(f"The islands lost each other: {run.events}")
    after = run.steps[before - 1 :]
    return {
        "tokens_per_s": rate(after),
        "before": rate(run.steps[:before]),
        "sent_mbit": rate(after, "bytes_sent") * 8e-6,
    }


def rate(log: list[Record], of: str = "tokens") -> float:
    return (log[-1][of] - log[0][of]) / (log[-1]["time"] - log[0]["time"])


def rows(results: Results, full: float, mbit: float) -> list[list[str]]:
    fast, slow = (results.select(contestant="alone", mbit=at) for at in (full, mbit))
    measured, even = (results.select(contestant=name, mbit=mbit) for name in ("measured", "even"))

    def ratios(records: list[Record], field: str, parts: list[list[Record]], style: str) -> str:
        repeats = zip(records, *parts, strict=False)
        found = [ours[field] / sum(other[field] for other in others) for ours, *others in repeats]
        return spread(found, style) if found else ""

    named = {"measured split": measured, "even split": even, "fast path alone": fast, "throttled path alone": slow}
    return [
        [
            f"{full:g} + {mbit:g}",
            name,
            spread((record["tokens_per_s"] for record in records), "{:,.1f}"),
            ratios(records, "tokens_per_s", [even], "{:.2f}x"),
            ratios(records, "sent_mbit", [fast, slow], "{:.1%}"),
            spread((record["sent_mbit"] / (full + mbit) for record in records), "{:.1%}"),
        ]
        for name, records in named.items()
        if records
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--preset", default="tiny", help="the model, from random weights")
    parser.add_argument("--batch", type=int, default=2, help="rows per step, on both islands together")
    parser.add_argument("--seq-len", type=int, default=32)
    parser.add_argument("--mbit", type=float, default=40, help="of each wire, in each direction")
    parser.add_argument("--throttles", type=float, nargs="+", default=[20, 5], help="Mbit/s to which one wire drops")
    parser.add_argument("--steps-before", type=int, default=4, help="at full speed")
    parser.add_argument("--seconds", type=float, default=7, help="of the timed part, which ends with a whole step")
    harness.add_common_flags(parser, CONTESTANTS, CONTESTANTS)
    args = parser.parse_args()
    args.data = args.data.resolve()
    settings = {name: getattr(args, name) for name in SETTINGS}
    results = Results(args.out / "paths.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        write_model(args.preset, Path(scratch, "model"))
        for repeat in range(args.repeats):
            for name in args.only:
                for mbit in [args.mbit] * (name == "alone") + args.throttles:
                    take = partial(measure, args, Path(scratch), name, mbit)
                    results.once(take, contestant=name, mbit=mbit, repeat=repeat)
    print(results.caption())
    print_table(
        ["Mbit/s", "contestant", "tokens/s", "over the even split", "bytes, of both paths' sum", "of the wires' rates"],
        [row for mbit in args.throttles for row in rows(results, args.mbit, mbit)],
    )


if __name__ == "__main__":
    main()
